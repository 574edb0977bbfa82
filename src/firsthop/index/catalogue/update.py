"""One atomic change to the local entries, of any size. It blocks, so run it in a thread."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import batched

from firsthop.core.catalogue import SerializedEntry
from firsthop.core.errors import MalformedRequest, Unauthorized
from firsthop.descriptors.read_result import Record
from firsthop.index.catalogue.name_collisions import NameCollisionResolver
from firsthop.index.context import Index
from firsthop.index.identity import require_recovery_complete
from firsthop.index.servers.view import encode_record, get_record_key
from firsthop.store import record_store, server_store, source_store
from firsthop.store.database import Connection
from firsthop.store.entry_store import LOCAL, ChangeCounts
from firsthop.store.entry_writer import EntryWriter, iterate_entry_batches
from firsthop.store.record_store import RecordKey
from firsthop.store.staged_write import StagedWrite, open_staged_write
from firsthop.store.versioned_tables import RECORDS

MAX_HEADER_BYTES = 1000
"""Upper bound on the size of the members outside the entry array, with two signatures."""


@contextmanager
def open_update(index: Index) -> Iterator[CatalogueUpdate]:
    """Yield an update of the local entries of `index`, which is discarded unless it is committed.

    Updates run one at a time. Raises Unavailable if the database fails or a recovery is pending.
    """
    with index.db.read() as connection:
        require_recovery_complete(index.read_identity(connection))
    with open_staged_write(index.db) as write:
        yield CatalogueUpdate(index, write)


class CatalogueUpdate:
    """Changes to local entries, staged in `write`. Each entry ID may be changed once; see `open_update`."""

    def __init__(self, index: Index, write: StagedWrite) -> None:
        self.write = write
        self.warnings: list[str] = []
        self._index, self._entry_writer = index, EntryWriter(write, LOCAL)
        self._has_new_entries = self._has_changed_records = False
        self._suffixed_ids: set[str] = set()

    @property
    def changes(self) -> ChangeCounts:
        """The numbers of entries changed so far."""
        return self._entry_writer.changes

    @property
    def entry_count(self) -> int:
        """The number of local entries, including the changes so far."""
        return self._entry_writer.entry_count

    def add_entries(
        self, entries: Collection[SerializedEntry], source: str | None = None, *, is_restricted: bool = False
    ) -> set[str]:
        """Insert or replace `entries`, assign them to `source`, and return their IDs after suffixing.

        Raises MalformedRequest if an entry exceeds `entry_bytes`, and Unauthorized if `is_restricted` is
        true and it would replace an entry of another source.
        """
        resolver = NameCollisionResolver(
            {entry.entry_id for entry in entries} | self._suffixed_ids, self._entry_writer.get_states, source
        )
        max_bytes, stored_ids = self._index.limits.entry_bytes, set[str]()
        for batch in iterate_entry_batches(entries):
            resolved_entries = list(resolver.resolve_batch(batch))
            # A suffix can push an entry over the limit, and readers would then reject the whole catalogue.
            if max(len(entry.body) for entry in resolved_entries) > max_bytes:
                raise MalformedRequest(f"an entry would exceed the limit of {max_bytes:,} bytes")
            if is_restricted:
                self.require_source([entry.entry_id for entry in resolved_entries], source)
            self._entry_writer.upsert_entries(resolved_entries, source)
            stored_ids.update(entry.entry_id for entry in resolved_entries)
            self._suffixed_ids.update(
                resolved.entry_id
                for entry, resolved in zip(batch, resolved_entries, strict=True)
                if resolved is not entry
            )
            self._has_new_entries = True
        self.warnings += resolver.format_warnings()
        return stored_ids

    def require_source(self, entry_ids: list[str], source: str | None) -> None:
        """Raise Unauthorized if a stored entry in `entry_ids` does not belong to `source`."""
        for entry_id, state in self._entry_writer.get_states(entry_ids).items():
            if state.source != source:
                raise Unauthorized(f"entry {entry_id} belongs to another source than this token's")

    def remove_entries(self, entry_ids: Iterable[str]) -> None:
        """Delete the entries in `entry_ids`. Unknown IDs are ignored."""
        self._entry_writer.delete_entries(entry_ids)

    def replace_source(self, entries: Collection[SerializedEntry], source: str) -> None:
        """Make `entries` the only entries of `source`. See `add_entries`."""
        with self._index.db.read() as connection:
            previous_ids = source_store.get_entry_ids(connection, source)
        self.remove_entries(previous_ids - self.add_entries(entries, source))

    def store_records(
        self, records: Iterable[Record], source: str | None, *, replace: bool = False
    ) -> list[RecordKey]:
        """Insert or replace `records` of `source`, and return the keys of those that changed.

        Of two with the same key and version, the first is kept. `replace` deletes the source's other records.
        A record is deleted automatically when no entry has its key any more, unless it is a mirror's.
        """
        seen_keys, changed_keys = set[RecordKey](), list[RecordKey]()
        for batch in batched(records, record_store.MAX_IDS_PER_QUERY, strict=False):
            bodies = {}
            for record in batch:
                if (key := get_record_key(record, source or "")) not in seen_keys:
                    seen_keys.add(key)
                    bodies[key] = encode_record(record)
            changed_keys += record_store.upsert_records(self.write, bodies)
        self._has_changed_records |= bool(changed_keys)
        if replace:
            with self._index.db.read() as connection:
                stored_keys = record_store.list_source_keys(connection, source or "")
            self.remove_records(stored_keys - seen_keys)
        return changed_keys

    def remove_records(self, keys: Collection[RecordKey]) -> None:
        """Delete the records with `keys`. Unknown keys are ignored."""
        self.write.delete_rows(RECORDS, keys)
        self._has_changed_records |= bool(keys)

    @contextmanager
    def commit(self) -> Iterator[Connection]:
        """Run the final transaction, for small writes to other tables. An exception discards everything.

        Raises MalformedRequest if a catalogue limit would be exceeded.
        """
        limits, entry_count = self._index.limits, self._entry_writer.entry_count
        if self._has_new_entries and (
            entry_count > limits.catalogue_entries
            or self._entry_writer.size + entry_count + MAX_HEADER_BYTES > limits.catalogue_bytes
        ):
            raise MalformedRequest(
                f"the catalogue would exceed the limit of {limits.catalogue_entries:,} entries "
                f"or {limits.catalogue_bytes:,} bytes"
            )
        with self.write.commit() as connection:
            require_recovery_complete(self._index.read_identity(connection))
            self._entry_writer.save_origin(connection, self._index.clock())
            if self._has_changed_records:
                server_store.mark_records_changed(connection)
            yield connection
