"""Receipts for transparency log entries. The log stores only salted commitments, so it reveals no subject."""

import hashlib

import msgspec

from firsthop.core.keys import encode_base64url


class Receipt(msgspec.Struct, frozen=True):
    """The salt and record from which one log entry can be recomputed."""

    position: int
    """The leaf index in the log."""
    salt: str
    """In base64url. After the index erases it, the leaf cannot be linked to its record."""
    record: str
    """The event, as the exact JSON text that was hashed."""

    @property
    def leaf(self) -> bytes:
        """The log entry for this receipt."""
        return compute_commitment(self.salt, self.record)


def compute_commitment(salt: str, record: str) -> bytes:
    """Return the log entry for `salt` and `record`: their SHA-256, as 43 base64url characters."""
    return encode_base64url(hashlib.sha256(f"{salt}.{record}".encode()).digest()).encode()
