"""Stages changes to the entries of one origin, writing only the differences."""

import secrets
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import batched

from firsthop.core.catalogue import SerializedEntry
from firsthop.core.limits import MB
from firsthop.store import entry_store
from firsthop.store.database import Connection, Database
from firsthop.store.entry_store import ChangeCounts, EntryState, Origin
from firsthop.store.staged_write import STEP_ROW_COUNT, StagedWrite, open_staged_write
from firsthop.store.versioned_tables import ENTRIES

_BATCH_BYTES = 4 * MB


class EntryWriter:
    """Adds changes to the entries of `origin` to `write`. Each entry ID may be changed once.

    Call `save_origin` in the commit of `write`. All methods raise Unavailable if the database fails.
    """

    def __init__(self, write: StagedWrite, origin: str) -> None:
        self._write, self._origin = write, origin
        with write.database.read() as connection:
            is_deleted = origin in entry_store.list_deleted_origins(connection)
            stored = entry_store.get_origin(connection, origin)
            self._last_position = entry_store.get_last_position(connection, origin)
        if is_deleted:
            _purge_origin(write, origin)
        self.entry_count, self.size = (stored.entry_count, stored.size) if stored else (0, 0)
        self._added_count = self._updated_count = self._removed_count = 0

    @property
    def changes(self) -> ChangeCounts:
        """The numbers of entries changed so far."""
        return ChangeCounts(self._added_count, self._updated_count, self._removed_count)

    def get_states(self, entry_ids: Sequence[str]) -> dict[str, EntryState]:
        """Return the committed state of each entry in `entry_ids` that exists."""
        with self._write.database.read() as connection:
            return entry_store.get_entry_states(connection, self._origin, entry_ids)

    def upsert_entries(self, entries: Iterable[SerializedEntry], source: str | None = None) -> None:
        """Insert or replace `entries`, and assign them to `source`. A replaced entry keeps its position."""
        for batch in iterate_entry_batches(entries):
            states = self.get_states([entry.entry_id for entry in batch])
            replaced_keys, rows = [], []
            for entry in batch:
                if (state := states.get(entry.entry_id)) is None:
                    position = self._last_position = self._last_position + 1
                    self._added_count += 1
                    self.entry_count += 1
                elif (state.digest, state.source) != (entry.digest, source):
                    position = state.position
                    self._updated_count += state.digest != entry.digest
                    self.size -= state.size
                    replaced_keys.append((self._origin, entry.entry_id))
                else:
                    continue
                self.size += len(entry.body)
                rows.append((self._origin, entry.entry_id, position, entry.digest, source, entry.body))
            self._write.delete_rows(ENTRIES, replaced_keys)
            self._write.insert_rows(ENTRIES, rows)

    def delete_entries(self, entry_ids: Iterable[str]) -> None:
        """Delete the entries in `entry_ids`. Unknown IDs are ignored."""
        for batch in batched(entry_ids, STEP_ROW_COUNT, strict=False):
            states = self.get_states(batch)
            self._removed_count += len(states)
            self.entry_count -= len(states)
            self.size -= sum(state.size for state in states.values())
            self._write.delete_rows(ENTRIES, ((self._origin, entry_id) for entry_id in states))

    def replace_entries(self, entries: Collection[SerializedEntry]) -> None:
        """Replace all entries of the origin with `entries`."""
        with self._write.database.read() as connection:
            removed_ids = set(entry_store.list_entry_ids(connection, self._origin))
        removed_ids.difference_update(entry.entry_id for entry in entries)
        self.delete_entries(sorted(removed_ids))
        self.upsert_entries(entries)

    def save_origin(self, connection: Connection, now: float, expires_at: float | None = None) -> None:
        """Store the origin as verified at `now`, with a new version if its entries changed."""
        if any(self.changes) or not entry_store.mark_verified(connection, self._origin, now, expires_at):
            version = 1 + secrets.randbits(52)
            entry_store.save_origin(
                connection, Origin(self._origin, version, self.entry_count, now, expires_at, self.size)
            )


def iterate_entry_batches(entries: Iterable[SerializedEntry]) -> Iterator[list[SerializedEntry]]:
    """Group `entries` into lists that are bounded in both length and total size."""
    batch, size = [], 0
    for entry in entries:
        batch.append(entry)
        size += len(entry.body)
        if len(batch) == STEP_ROW_COUNT or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def purge_deleted_origins(database: Database) -> None:
    """Delete the entries that `entry_store.delete_origin` has hidden. Raises Unavailable."""
    with database.read() as connection:
        if not entry_store.list_deleted_origins(connection):
            return
    with open_staged_write(database) as write:
        # Another writer may have stored one of the origins again before the lease was acquired.
        with database.read() as connection:
            origins = entry_store.list_deleted_origins(connection)
        for origin in origins:
            _purge_origin(write, origin)


def _purge_origin(write: StagedWrite, origin: str) -> None:
    write.purge_versions(ENTRIES, "origin = ?", origin)
    with write.open_step() as connection:
        connection.execute("DELETE FROM catalogue_deleted_origins WHERE origin = ?", (origin,))
