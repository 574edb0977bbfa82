"""Catalogue entries by origin: the local index or an admitted peer. Writers must hold `LOCK`.

Entries themselves are written by `entry_writer`.
"""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import NamedTuple

from firsthop.core.catalogue import SerializedEntry
from firsthop.store import staged_write
from firsthop.store.database import Connection, Row
from firsthop.store.table import Table, format_placeholders

LOCAL = "local"
LOCK = staged_write.LOCK
NO_LIMIT = 2**62


class Origin(NamedTuple):
    """Metadata of the entries from one origin."""

    origin: str
    version: int
    """Changes exactly when the entries change. It is random, so a restore cannot reuse a version."""
    entry_count: int
    verified_at: float
    expires_at: float | None
    size: int = 0
    """The total size of the entries in bytes."""


class EntryState(NamedTuple):
    """The metadata of a stored entry."""

    digest: bytes
    source: str | None
    position: int
    size: int


class ChangeCounts(NamedTuple):
    """The numbers of entries that one write added, updated and removed."""

    added: int = 0
    updated: int = 0
    removed: int = 0


_ORIGINS = Table("catalogue_origins", "origin version entry_count verified_at expires_at size")
_MAX_IDS_PER_QUERY = 500


def list_origins(connection: Connection) -> list[Origin]:
    """Return all origins, including expired ones."""
    return [Origin(*row) for row in connection.fetch_all(f"{_ORIGINS.select} ORDER BY origin")]


def get_origin(connection: Connection, origin: str) -> Origin | None:
    row = connection.fetch_one(f"{_ORIGINS.select} WHERE origin = ?", (origin,))
    return Origin(*row) if row else None


def get_entry_states(connection: Connection, origin: str, entry_ids: Sequence[str]) -> dict[str, EntryState]:
    """Return the state of each entry in `entry_ids` that exists, by ID."""
    rows = _select_by_ids(connection, "digest, source, position, length(body)", origin, entry_ids)
    return {entry_id: EntryState(*state) for entry_id, *state in rows}


def list_entry_ids(connection: Connection, origin: str) -> list[str]:
    query = "SELECT entry_id FROM catalogue_entries WHERE origin = ?"
    return [entry_id for (entry_id,) in connection.stream_rows(query, (origin,))]


def get_last_position(connection: Connection, origin: str) -> int:
    query = "SELECT max(position) FROM catalogue_entry_versions WHERE origin = ?"
    return connection.fetch_scalar(query, (origin,)) or 0


def stream_entries(
    connection: Connection, origin: str, offset: int = 0, limit: int = NO_LIMIT
) -> Iterator[SerializedEntry]:
    """Iterate over the entries of `origin` in insertion order."""
    query = "SELECT entry_id, digest, body FROM catalogue_entries WHERE origin = ? ORDER BY position"
    return map(
        SerializedEntry._make, connection.stream_rows(query + " LIMIT ? OFFSET ?", (origin, limit, offset))
    )


def stream_entry_digests(connection: Connection, origin: str) -> Iterator[SerializedEntry]:
    """Iterate as `stream_entries` does, but leave each body empty."""
    query = "SELECT entry_id, digest FROM catalogue_entries WHERE origin = ? ORDER BY position"
    return (
        SerializedEntry(entry_id, digest, b"")
        for entry_id, digest in connection.stream_rows(query, (origin,))
    )


def get_entries(connection: Connection, origin: str, entry_ids: Sequence[str]) -> list[SerializedEntry]:
    """Return the entries in `entry_ids` that exist, in unspecified order."""
    return list(map(SerializedEntry._make, _select_by_ids(connection, "digest, body", origin, entry_ids)))


def save_origin(connection: Connection, origin: Origin) -> None:
    connection.execute(_ORIGINS.build_upsert("origin"), origin)


def mark_verified(connection: Connection, origin: str, now: float, expires_at: float | None) -> bool:
    """Update the timestamps of an origin whose entries are unchanged. Return False if it is not stored."""
    update = "UPDATE catalogue_origins SET verified_at = ?, expires_at = ? WHERE origin = ?"
    return connection.execute(update, (now, expires_at, origin)).rowcount == 1


def delete_origin(connection: Connection, origin: str) -> None:
    """Hide all entries of `origin` in constant time. `entry_writer.purge_deleted_origins` deletes them."""
    if connection.execute("DELETE FROM catalogue_origins WHERE origin = ?", (origin,)).rowcount:
        insert = "INSERT INTO catalogue_deleted_origins (origin) VALUES (?) ON CONFLICT DO NOTHING"
        connection.execute(insert, (origin,))


def list_deleted_origins(connection: Connection) -> list[str]:
    return [origin for (origin,) in connection.fetch_all("SELECT origin FROM catalogue_deleted_origins")]


def _select_by_ids(
    connection: Connection, columns: str, origin: str, entry_ids: Sequence[str]
) -> Iterator[Row]:
    query = f"SELECT entry_id, {columns} FROM catalogue_entries WHERE origin = ? AND entry_id IN "
    for batch in batched(entry_ids, _MAX_IDS_PER_QUERY, strict=False):
        yield from connection.fetch_all(f"{query}({format_placeholders(len(batch))})", (origin, *batch))
