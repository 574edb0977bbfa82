"""Stages a mirror's records, and the entries of each server's latest version. These methods block."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from itertools import batched

from firsthop.descriptors.card_conversion import convert_card
from firsthop.descriptors.json_documents import get_string
from firsthop.descriptors.mcp import read_server
from firsthop.descriptors.read_result import Record
from firsthop.descriptors.versions import get_version_sort_key
from firsthop.index.catalogue.entry_parser import EntryCollector
from firsthop.index.catalogue.update import CatalogueUpdate
from firsthop.index.context import Index
from firsthop.index.servers.releases import get_official_meta, get_official_time, is_deleted
from firsthop.index.servers.view import MIRROR_PREFIX, decode_record, identify_server
from firsthop.store import entry_store, mirror_store, record_store, server_store
from firsthop.store.database import Connection
from firsthop.store.entry_store import LOCAL
from firsthop.store.record_store import MAX_IDS_PER_QUERY, RecordKey
from firsthop.store.server_store import Precedence


class MirrorStorage:
    """Writes the mirror of `url` in `index` during one run. `report` receives a message for each skip."""

    def __init__(self, index: Index, url: str, report: Callable[[str], None]) -> None:
        self._index, self._url, self._source, self._report = index, url, MIRROR_PREFIX + url, report
        self._entry_ids_by_record_id: defaultdict[str, set[str]] | None = None

    def stage_records(self, update: CatalogueUpdate, records: dict[RecordKey, Record | None]) -> int:
        """Store `records`, delete those that are None, and return the number that changed."""
        changed_keys = set(update.store_records(filter(None, records.values()), self._source))
        removed_keys = {key for key, record in records.items() if record is None}
        with self._index.db.read() as connection:
            removed_keys &= record_store.get_bodies(
                connection, {key.record_id for key in removed_keys}
            ).keys()
        update.remove_records(removed_keys)
        changed_keys |= removed_keys
        if changed_keys:
            record_ids = {key.record_id: None for key in records if key in changed_keys}
            self.stage_entries(update, record_ids, {key: records[key] for key in changed_keys})
        return len(changed_keys)

    def stage_entries(
        self, update: CatalogueUpdate, record_ids: Iterable[str], staged: dict[RecordKey, Record | None]
    ) -> None:
        """Replace the entries of the servers in `record_ids`. `staged` has the uncommitted records."""
        staged_by_id = defaultdict[str, dict[RecordKey, Record | None]](dict)
        for key, record in staged.items():
            staged_by_id[key.record_id][key] = record
        with self._index.db.read() as connection:
            taken_names = self._list_taken_names(connection)
        for batch in batched(record_ids, MAX_IDS_PER_QUERY, strict=False):
            versions_by_id = {record_id: staged_by_id[record_id] for record_id in batch}
            with self._index.db.read() as connection:
                for key, body in record_store.get_bodies(connection, batch).items():
                    if key.source == self._source:
                        versions_by_id[key.record_id].setdefault(key, decode_record(body))
            collector = EntryCollector(self._index.limits)
            for versions in versions_by_id.values():
                latest = max(filter(None, versions.values()), key=_get_recency, default=None)
                if latest and latest.name not in taken_names and not is_deleted(latest.document):
                    self._collect_entries(collector, latest)
            self._replace_entries(update, batch, collector)

    def find_mismatched_record_ids(self, connection: Connection) -> list[str]:
        """Return the servers that have entries although their name is taken, or none although it is free."""
        taken_names = self._list_taken_names(connection)
        return [
            row.record_id
            for row in server_store.stream_named_servers(connection)
            if row.source == self._source and (row.entry_id is None) != (row.registry_name in taken_names)
        ]

    def _list_taken_names(self, connection: Connection) -> set[str | None]:
        sources = [MIRROR_PREFIX + mirror.url for mirror in mirror_store.list_mirrors(connection)]
        earlier_sources = sources[: sources.index(self._source)] if self._source in sources else []
        return {
            row.registry_name
            for row in server_store.stream_named_servers(connection)
            if row.entry_id and (row.precedence < Precedence.MIRROR or row.source in earlier_sources)
        }

    def _collect_entries(self, collector: EntryCollector, record: Record) -> None:
        # The record has already been redacted.
        for entry in convert_card(read_server(record.document), publish_values=True).entries:
            try:
                collector.add_document(entry | {"record_key": record.key, "mirror_url": self._url})
            except ValueError as error:
                self._report(f"skipped: {record.name}: {error}")

    def _replace_entries(
        self, update: CatalogueUpdate, record_ids: Collection[str], collector: EntryCollector
    ) -> None:
        entries = list(collector.entries)
        with self._index.db.read() as connection:
            entry_ids_by_record_id = self._get_entry_ids(connection)
            previous_ids = set[str]().union(*(entry_ids_by_record_id.pop(id_, ()) for id_ in record_ids))
            states = entry_store.get_entry_states(
                connection, LOCAL, [*previous_ids, *(entry.entry_id for entry in entries)]
            )
        # The operator may have replaced an entry, which then belongs to another source.
        foreign_ids = {entry_id for entry_id, state in states.items() if state.source != self._source}
        entries = [entry for entry in entries if entry.entry_id not in foreign_ids]
        update.remove_entries(previous_ids - foreign_ids - update.add_entries(entries, self._source))
        for entry in entries:
            entry_ids_by_record_id[self._get_record_id(entry.entry_id, entry.body)].add(entry.entry_id)

    def _get_entry_ids(self, connection: Connection) -> defaultdict[str, set[str]]:
        if self._entry_ids_by_record_id is None:
            self._entry_ids_by_record_id = defaultdict(set)
            for entry_id, body in server_store.stream_source_entries(connection, self._source):
                self._entry_ids_by_record_id[self._get_record_id(entry_id, body)].add(entry_id)
        return self._entry_ids_by_record_id

    def _get_record_id(self, entry_id: str, body: bytes) -> str:
        return identify_server(LOCAL, self._source, entry_id, body).record_id


def _get_recency(record: Record) -> tuple[object, ...]:
    """Order versions. An incremental walk does not report that a version has lost its `isLatest` flag."""
    document = record.document
    meta = get_official_meta(document)
    is_flagged = meta.get("isLatest") is True
    return (
        is_flagged,
        (is_flagged and get_official_time(document, "publishedAt")) or 0,
        not is_deleted(document),
        get_version_sort_key(record.version, get_string(meta, "publishedAt")),
    )
