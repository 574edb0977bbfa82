"""The ed25519-pipe-2 signature profile: JSON digests (section 5.3 of the draft) and the signature object.

The `successor_*` members of the signature object are firsthop's extension for key rotation.
"""

import base64
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any

import msgspec
import rfc8785

from firsthop.core import strict_json
from firsthop.core.discovery import SERVED_VERSION, decode_signature_value, parse_optional_key
from firsthop.core.errors import Reason, Unverifiable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.keys import PrivateKey, PublicKey

type NumberFormat = Callable[[float], str]

# Small enough that a batch's objects fit in the CPU cache and are freed before garbage collection runs.
_BATCH_BYTES = 32 * 1024
_MAX_CACHED_NUMBERS = 10_000
_EMPTY_OBJECT_DIGEST = hashlib.sha256(b"{}").hexdigest()


def format_deployed_number(value: float) -> str:
    """Format `value` as deployed hubs do for hashing: `1.0`, `1e-05`."""
    return repr(value)


def format_literal_number(value: float) -> str:
    """Format `value` as rule 4 of the draft specifies, in ECMAScript notation: `1`, `0.00001`."""
    text = rfc8785.dumps(value).decode()
    # ECMAScript pads a large double with zeros, which would collide with an integer of another value.
    return repr(value) if text.lstrip("-").isdigit() and int(text) != value else text


def format_number_for_signing(value: float) -> str:
    """Format `value` for our own catalogue. Integral values have no fraction, so both formats agree."""
    return str(int(Decimal(repr(value)))) if value.is_integer() else repr(value)


class NumberFormatter:
    """Provides a JSON `decoder` that formats all floats of one document with one `number_format`.

    If `number_format` is None, it is inferred from the first number on which the deployed and literal
    formats differ, because signers normally hash numbers as they serialize them.
    """

    def __init__(self, number_format: NumberFormat | None = None) -> None:
        self.number_format = number_format
        self._cache: dict[str, msgspec.Raw] = {}
        self.decoder: msgspec.json.Decoder[Any] = msgspec.json.Decoder(float_hook=self._format_token)

    def get_alternative(self) -> NumberFormatter | None:
        """Return a formatter for the other format, or None if both gave the same output so far."""
        if self.number_format is None:
            return None
        is_deployed = self.number_format is format_deployed_number
        return NumberFormatter(format_literal_number if is_deployed else format_deployed_number)

    def _format_token(self, token: str) -> msgspec.Raw:
        if formatted := self._cache.get(token):
            return formatted
        value = float(token)
        if math.isinf(value):
            raise ValueError(f"the number {format_truncated_repr(token)} is too large for a double")
        if self.number_format is None and (value.is_integer() or abs(value) < 1e-4):
            literal = format_literal_number(value)
            if literal != format_deployed_number(value):
                self.number_format = format_literal_number if token == literal else format_deployed_number
        formatted = msgspec.Raw((self.number_format or format_deployed_number)(value))
        if len(self._cache) < _MAX_CACHED_NUMBERS:
            self._cache[token] = formatted
        return formatted


def add_digest_separators(compact_json: bytes) -> bytes:
    """Add a space after each `,` and `:` separator in `compact_json`, as the digest rule requires."""
    return msgspec.json.format(compact_json, indent=0)


def compute_json_digest(text: bytes, max_depth: int, formatter: NumberFormatter) -> str:
    """Return the hex digest of the JSON `text`. Raise ValueError if it is invalid or exceeds `max_depth`."""
    _, compact_json = strict_json.decode_document(text, max_depth, formatter.decoder)
    return hashlib.sha256(add_digest_separators(compact_json)).hexdigest()


class ArrayDigest:
    """Computes the digest of a JSON array incrementally."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256(b"[")
        self._separator = b""

    def add_batch(self, compact_json: bytes) -> None:
        """Append the elements of `compact_json`, a non-empty compact array with sorted member names."""
        self._hash.update(self._separator)
        self._hash.update(memoryview(add_digest_separators(compact_json))[1:-1])
        self._separator = b", "

    def finalize_digest(self) -> str:
        """Close the array and return its hex digest. Call this only once."""
        self._hash.update(b"]")
        return self._hash.hexdigest()


def iterate_batches[Element: (bytes, msgspec.Raw)](
    elements: Iterable[Element], size: int = _BATCH_BYTES
) -> Iterator[bytes]:
    """Group the encoded JSON values `elements` into JSON arrays of about `size` bytes."""
    batch: list[Any] = []
    remaining_bytes = size
    for element in elements:
        batch.append(element)
        remaining_bytes -= len(element)
        if remaining_bytes <= 0:
            yield b"[%b]" % b",".join(batch)
            batch, remaining_bytes = [], size
    if batch:
        yield b"[%b]" % b",".join(batch)


def build_signed_string(
    entry_count: int, generated_at: str, protocol_version: str, entries_digest: str, by_hub_digest: str
) -> bytes:
    """Return the pipe-separated message that a catalogue signature covers."""
    return (
        f"capabilities_count:{entry_count}|generated_at:{generated_at}|protocol_version:{protocol_version}|"
        f"tools_hash:{entries_digest}|by_hub_hash:{by_hub_digest}"
    ).encode()


def build_endorsement_string(key: PublicKey, successor: PublicKey) -> bytes:
    """Return the message that `key` signs to endorse `successor`."""
    return f"key_rotation:1|from:{key.base64}|to:{successor.base64}".encode()


def sign_catalogue_header(
    keys: Sequence[PrivateKey], entry_count: int, generated_at: str, entries_digest: str
) -> dict[str, Any]:
    """Return all catalogue members except the entry array. A second key in `keys` is the successor."""

    def sign_base64(signer: PrivateKey, message: bytes) -> str:
        return base64.b64encode(signer.sign(message)).decode()

    key = keys[0]
    message = build_signed_string(
        entry_count, generated_at, SERVED_VERSION, entries_digest, _EMPTY_OBJECT_DIGEST
    )
    signature = {"algorithm": "ed25519", "public_key": key.public.base64, "value": sign_base64(key, message)}
    for successor in keys[1:]:
        endorsement = build_endorsement_string(key.public, successor.public)
        signature["successor_public_key"] = successor.public.base64
        signature["successor_value"] = sign_base64(successor, message)
        signature["successor_endorsement"] = sign_base64(key, endorsement)
    return {
        "protocol_version": SERVED_VERSION,
        "generated_at": generated_at,
        "capabilities_count": entry_count,
        "signature": signature,
    }


def verify_catalogue_signature(signature: dict[str, Any], message: bytes, key: PublicKey) -> PublicKey | None:
    """Verify the signature object `signature` over `message`, and return any successor that `key` endorsed.

    Raise Unverifiable if `key` did not sign, with Reason.KEY_CHANGED if another key did.
    """
    successor = parse_optional_key(signature.get("successor_public_key"))
    if successor == key:
        key.verify(message, decode_signature_value(signature.get("successor_value")))
        return None
    try:
        key.verify(message, decode_signature_value(signature.get("value")))
    except Unverifiable as error:
        offered_key = parse_optional_key(signature.get("public_key"))
        if (
            offered_key
            and offered_key != key
            and _is_valid_signature(signature.get("value"), message, offered_key)
        ):
            raise Unverifiable(
                f"the catalogue is signed by {offered_key.base64}, not by {key.base64}",
                reason=Reason.KEY_CHANGED,
                offeredKey=offered_key.base64,
                signed={"string": message.decode(), "value": signature["value"]},
            ) from error
        raise
    if successor is None:
        return None
    # An intermediary can add members to the signature object, so invalid successor members are ignored.
    endorsement = build_endorsement_string(key, successor)
    if not _is_valid_signature(signature.get("successor_endorsement"), endorsement, key):
        return None
    return successor if _is_valid_signature(signature.get("successor_value"), message, successor) else None


def _is_valid_signature(value: object, message: bytes, key: PublicKey) -> bool:
    try:
        key.verify(message, decode_signature_value(value))
    except Unverifiable:
        return False
    return True
