"""Offline proofs that a receipt is in the log, in the C2SP tlog-proof format."""

import base64
import re
from collections.abc import Sequence
from math import inf

import msgspec

from firsthop.core.errors import MalformedRequest, Reason, Unverifiable
from firsthop.core.merkle_proofs import compute_root_from_proof
from firsthop.core.receipts import Receipt
from firsthop.core.witness_policy import WitnessPolicy

_HEADER = "c2sp.org/tlog-proof@v1"
_PROOF = re.compile(
    rf"{re.escape(_HEADER)}\nextra (?P<extra>\S+)\nindex (?P<index>0|[1-9][0-9]{{0,17}})\n"
    r"(?P<hashes>(?:[A-Za-z0-9+/]{43}=\n){0,63})\n(?P<note>.+)",
    re.DOTALL,
)


class _Extra(msgspec.Struct):
    """The `extra` line. It needs no authentication of its own, because the leaf commits to both members."""

    salt: str
    record: str


class VerifiedProof(msgspec.Struct, frozen=True):
    """The content of a verified tlog-proof."""

    receipt: Receipt
    origin: str
    size: int
    witnesses: dict[str, int]
    """The Unix time of each valid cosignature, by the witness's name in the policy."""


def format_tlog_proof(receipt: Receipt, hashes: Sequence[bytes], note: str) -> str:
    """Return the proof file for `receipt`, with the inclusion proof `hashes` and the checkpoint `note`."""
    extra = base64.b64encode(msgspec.json.encode(_Extra(receipt.salt, receipt.record))).decode()
    hash_lines = "".join(base64.b64encode(item).decode() + "\n" for item in hashes)
    return f"{_HEADER}\nextra {extra}\nindex {receipt.position}\n{hash_lines}\n{note}"


def verify_tlog_proof(text: str, policy: WitnessPolicy, now: float) -> VerifiedProof:
    """Verify the proof file `text` under `policy`. Cosignatures of any age count.

    Raises:
        MalformedRequest: `text` is not a tlog-proof that contains a receipt.
        Unverifiable: The log's signature, the quorum or the inclusion proof fails.
    """
    match = _PROOF.fullmatch(text.replace("\r\n", "\n"))
    if not match:
        raise MalformedRequest(f"expected the lines `{_HEADER}`, `extra`, `index`, hashes and a checkpoint")
    try:
        extra = msgspec.json.decode(base64.b64decode(match["extra"], validate=True), type=_Extra)
    except (ValueError, RecursionError) as error:
        raise MalformedRequest(f"the `extra` line contains no receipt: {error}") from None
    receipt = Receipt(int(match["index"]), extra.salt, extra.record)
    checkpoint = policy.verify_log_signature(match["note"])
    witnesses = policy.verify_quorum(match["note"], now, inf)
    hashes = [base64.b64decode(line) for line in match["hashes"].split()]
    if compute_root_from_proof(receipt.leaf, receipt.position, checkpoint.size, hashes) != checkpoint.root:
        raise Unverifiable(
            f"the proof does not link position {receipt.position} to the checkpoint",
            reason=Reason.NOT_INCLUDED,
        )
    return VerifiedProof(receipt, checkpoint.origin, checkpoint.size, witnesses)
