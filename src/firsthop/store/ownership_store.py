"""Queries on the `ownership` table. Only `index.registry.ownership` writes it."""

import msgspec

from firsthop.store.database import Connection
from firsthop.store.table import Table, format_placeholders


class Owner(msgspec.Struct, frozen=True, array_like=True):
    """One member of a subject's owner set."""

    name: str
    """A did:key or a platform account; its keyed hash after an erasure."""
    first_event: int = 0
    """The leaf index from which this owner may read the subject's history."""
    endorser: str | None = None
    """The owner that endorsed this key, until the key's first write."""


class Ownership(msgspec.Struct, frozen=True):
    """Who owns one subject. The default value means that it has never had an owner."""

    owners: tuple[Owner, ...] = ()
    generation: int = 0
    """1 for the first owner; incremented whenever a key that no owner endorsed writes the subject."""
    changed_at: int | None = None
    """The Unix time at which the current generation began, unless it is the first."""
    first_binding_id: str = ""
    """Bindings with a lower id predate the last change that left none of the previous owners."""


_TABLE = Table("ownership", "subject owners generation changed_at first_binding_id")
_SAVE = _TABLE.build_upsert("subject")
_decode_owners = msgspec.json.Decoder(tuple[Owner, ...]).decode


def get_ownerships(connection: Connection, *row_keys: str) -> dict[str, Ownership]:
    """Return the stored rows among `row_keys`, by key."""
    query = f"{_TABLE.select} WHERE subject IN ({format_placeholders(len(row_keys))})"
    return {
        row_key: Ownership(_decode_owners(owners), *fields)
        for row_key, owners, *fields in connection.fetch_all(query, row_keys)
    }


def save_ownership(connection: Connection, row_key: str, ownership: Ownership) -> None:
    """Insert or replace the row `row_key`."""
    owners, *fields = msgspec.structs.astuple(ownership)
    connection.execute(_SAVE, (row_key, msgspec.json.encode(owners).decode(), *fields))


def delete_ownership(connection: Connection, row_key: str) -> None:
    """Delete the row `row_key`, if it exists."""
    connection.execute("DELETE FROM ownership WHERE subject = ?", (row_key,))


def is_erased(connection: Connection, subject_fingerprint: bytes) -> bool:
    """Return whether the subject with `subject_fingerprint` was erased, and no owner has written it since."""
    return bool(get_ownerships(connection, "#" + subject_fingerprint.hex()))
