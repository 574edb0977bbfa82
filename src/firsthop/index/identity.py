"""The public URL and signing keys of an index.

Both are stored in the database, so every node sees a rotation immediately. The keys are encrypted with
the secret file, so a dump or a replica is not sufficient to sign.
"""

import hashlib
import hmac
import secrets
from functools import cached_property
from pathlib import Path

import msgspec
from nacl.exceptions import CryptoError
from nacl.secret import SecretBox

from firsthop.core.errors import ConfigurationError, FileError, Reason, Unavailable
from firsthop.core.keys import PrivateKey
from firsthop.core.urls import parse_origin
from firsthop.files import create_private_file
from firsthop.store import meta_store
from firsthop.store.database import Connection

_META_KEY = "identity"


class Identity(msgspec.Struct, frozen=True, dict=True):
    """The URL, signing keys and recovery state of an index."""

    url: str
    keys: tuple[PrivateKey, ...]
    """The current key and, during a rotation, its announced successor. Everything is signed by each."""
    epoch: int
    """Incremented when the URL or the keys change; entries of an earlier epoch are re-signed."""
    url_is_configured: bool
    """False while the URL is derived from the listen address."""
    recovery_pending: bool = False
    """True for a copy that may lack later changes. Lookups and writes fail until recovery completes."""
    feed_start: int = 0
    """The feed reports a gap for positions below this revision."""

    @cached_property
    def host(self) -> str:
        """The host of `url`, with the colons of an IPv6 address replaced by hyphens."""
        return parse_origin(self.url)[1].replace(":", "-")


class _StoredIdentity(msgspec.Struct):
    """The stored JSON form of Identity: the same field order, and member names that must not change."""

    url: str
    sealed_keys: list[bytes]
    epoch: int
    url_is_chosen: bool
    held: bool
    feed_start: int


class KeyStore:
    """Encrypts the stored identity with `secret`, and derives other secrets from it."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._box = SecretBox(self.derive_secret("index keys"))
        self._cached_identity: tuple[bytes, Identity] | None = None

    @classmethod
    def open(cls, path: Path, connection: Connection) -> KeyStore:
        """Read the secret at `path`, creating it only if the database has no keys yet.

        Raises ConfigurationError if the database has keys and `path` does not exist.
        """
        if not path.exists():
            if has_identity(connection):
                raise FileError(
                    f"this database's keys are encrypted, and {path} is missing. Copy index.key from the "
                    "node that created the index, or set --secret-file"
                )
            create_private_file(path, secrets.token_hex(32).encode() + b"\n")
        return cls(path.read_bytes().strip())

    def derive_secret(self, purpose: str) -> bytes:
        """Derive the secret for the label `purpose`. It is the same on every node."""
        return hmac.digest(self._secret, purpose.encode(), hashlib.sha256)

    def load_identity(self, connection: Connection) -> Identity | None:
        """Return the stored identity or None. Raises ConfigurationError if its keys cannot be decrypted."""
        encoded = meta_store.get_value(connection, _META_KEY)
        if encoded is None:
            return None
        cached = self._cached_identity
        if cached is None or cached[0] != encoded:
            stored = msgspec.json.decode(encoded, type=_StoredIdentity)
            try:
                keys = tuple(PrivateKey(self._box.decrypt(ciphertext)) for ciphertext in stored.sealed_keys)
            except CryptoError:
                raise ConfigurationError(
                    "index.key does not decrypt this database's keys: it belongs to another index"
                ) from None
            url, _, *other_fields = msgspec.structs.astuple(stored)
            cached = self._cached_identity = encoded, Identity(url, keys, *other_fields)
        return cached[1]

    def save_identity(self, connection: Connection, identity: Identity) -> None:
        """Store `identity` with its keys encrypted."""
        url, keys, *other_fields = msgspec.structs.astuple(identity)
        stored = _StoredIdentity(url, [bytes(self._box.encrypt(key.seed)) for key in keys], *other_fields)
        meta_store.set_value(connection, _META_KEY, msgspec.json.encode(stored))


def has_identity(connection: Connection) -> bool:
    """Return whether the database of `connection` stores an identity."""
    return meta_store.get_value(connection, _META_KEY) is not None


def require_recovery_complete(identity: Identity) -> None:
    """Raise Unavailable if `identity` has a recovery pending."""
    if identity.recovery_pending:
        raise Unavailable(
            "this index was restored, moved or rolled back, "
            "and is held until its operator completes the recovery",
            reason=Reason.RESTORED,
        )
