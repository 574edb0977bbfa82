"""Witness keys and their cosignatures on a checkpoint, as specified by C2SP tlog-cosignature."""

import base64
from collections.abc import Mapping
from typing import NamedTuple

from firsthop.core import transparency_log
from firsthop.core.errors import ConfigurationError, Reason, Unverifiable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.keys import PublicKey

LOG_KEY_TYPES = {0x01: 32}
"""Maps the type byte of a verifier key to the length of its public key. 0x01 is Ed25519."""
_ED25519_COSIGNER, _ML_DSA_44_COSIGNER = 0x04, 0x06
WITNESS_KEY_TYPES = {_ED25519_COSIGNER: 32, _ML_DSA_44_COSIGNER: 1312}


class VerifierKey(NamedTuple):
    """A named public key of a log or a witness."""

    name: str
    type: int
    raw: bytes

    @property
    def key_id(self) -> bytes:
        """The four bytes that precede each of this key's signatures."""
        return transparency_log.compute_key_id(self.name, bytes([self.type]) + self.raw)


class Cosignature(NamedTuple):
    """A verified cosignature: the witness's Unix time, and the note's signature line."""

    timestamp: int
    line: str


def parse_verifier_key(text: str, key_types: Mapping[int, int]) -> VerifierKey:
    """Parse NAME+ID+BASE64. Raise ConfigurationError unless it is valid and its type is in `key_types`."""
    label = f"the verifier key {format_truncated_repr(text, 60)}"
    try:
        name, key_id, encoded_key = text.split("+", 2)
        key_type, *raw = base64.b64decode(encoded_key, validate=True)
    except ValueError:
        raise ConfigurationError(f"{label} is not of the form NAME+ID+BASE64") from None
    if key_types.get(key_type) != len(raw):
        expected_types = " or ".join(f"{number:#04x}" for number in key_types)
        raise ConfigurationError(
            f"{label} has the type {key_type:#04x} and {len(raw)} bytes; expected a {expected_types} key"
        )
    key = VerifierKey(name, key_type, bytes(raw))
    if not name or len(name.encode()) > 255 or key.key_id.hex() != key_id.lower():
        raise ConfigurationError(f"{label} has an id that does not match its name and key")
    return key


def verify_cosignature(note: str, key: VerifierKey) -> Cosignature | None:
    """Return the cosignature of `key` on the checkpoint `note`, or None if it has none.

    Raises Unverifiable if `note` is malformed or the cosignature is invalid.
    """
    text, signatures = transparency_log.parse_note(note)
    data = next((data for name, data in signatures if name == key.name and data[:4] == key.key_id), None)
    if data is None:
        return None
    timestamp, signature = int.from_bytes(data[4:12]), data[12:]
    try:
        if key.type == _ED25519_COSIGNER:
            PublicKey(key.raw).verify(f"cosignature/v1\ntime {timestamp}\n{text}".encode(), signature)
        else:
            _verify_ml_dsa(transparency_log.parse_unverified_checkpoint(note), key, timestamp, signature)
    except Unverifiable:
        raise Unverifiable(
            f"the cosignature of the witness {key.name} is invalid", reason=Reason.BAD_SIGNATURE
        ) from None
    return Cosignature(timestamp, transparency_log.format_signature_line(key.name, data))


def _verify_ml_dsa(
    checkpoint: transparency_log.Checkpoint, key: VerifierKey, timestamp: int, signature: bytes
) -> None:
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.mldsa import MLDSA44PublicKey

    name, origin = key.name.encode(), checkpoint.origin.encode()
    try:
        message = b"".join(
            [
                b"subtree/v1\n\0",
                bytes([len(name)]) + name + timestamp.to_bytes(8),
                bytes([len(origin)]) + origin + bytes(8) + checkpoint.size.to_bytes(8),
                checkpoint.root,
            ]
        )
        MLDSA44PublicKey.from_public_bytes(key.raw).verify(signature, message)
    except InvalidSignature, ValueError:
        raise Unverifiable("the ML-DSA-44 signature is invalid") from None
