"""Matches newly read entries with the stored entries of the same source."""

from collections.abc import Iterator
from typing import Any

import msgspec

from firsthop.core.catalogue import SerializedEntry, create_serialized_entry
from firsthop.core.strict_json import encode_compact
from firsthop.descriptors.read import find_parser
from firsthop.index.catalogue.document_reader import ParsedSource
from firsthop.store import entry_store, source_store
from firsthop.store.database import Connection


class _EntryMembers(msgspec.Struct):
    """An operator's row may have members of these names with any type."""

    name: str
    server: str = ""
    invoke_url: str = ""
    product_id: str = ""
    capability_id: str = ""
    identifier: Any = None
    descriptor_url: Any = None
    record_key: Any = None
    endpoints: Any = None

    @property
    def match_key(self) -> str:
        return str(self.identifier or self.name)


_decode_members = msgspec.json.Decoder(_EntryMembers).decode
_decode_raw_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class SourceReconciler:
    """Reconciles `parsed` with the entries that `source` has stored, which it reads from `connection`."""

    def __init__(self, connection: Connection, source: str, parsed: ParsedSource) -> None:
        self.stored_ids = source_store.get_entry_ids(connection, source)
        self.deleted_ids: set[str] = set()
        """The stored entries of the servers that the source marks as deleted, and unconverted cards."""
        self.retained_entries: dict[str, SerializedEntry] = {}
        """By identifier, the stored entries that stay because their linked descriptor is unreadable."""
        self._source, self._parsed = source, parsed
        self._unmatched: dict[str, list[_EntryMembers]] = {}
        if not (self.stored_ids and len(parsed.records)):
            return
        new_ids = {entry.entry_id for entry in parsed.entries}
        record_names = {record.name for record in parsed.records}
        for entry in entry_store.get_entries(
            connection,
            entry_store.LOCAL,
            sorted(self.stored_ids if parsed.incomplete_keys else self.stored_ids - new_ids),
        ):
            stored = _decode_members(entry.body)
            if str(stored.record_key) in parsed.deleted_keys:
                self.deleted_ids.add(entry.entry_id)
            elif f"ard-entry:{stored.identifier}" in parsed.incomplete_keys and stored.invoke_url not in (
                "",
                stored.descriptor_url,
            ):
                self.retained_entries[stored.match_key] = entry
            elif entry.entry_id not in new_ids:
                self._unmatched.setdefault(stored.match_key, []).append(stored)
                # Release 0.1.0 stored each card of an array or of JSON Lines unchanged, as one entry.
                if not stored.record_key and stored.name in record_names and find_parser(entry.document):
                    self.deleted_ids.add(entry.entry_id)

    @property
    def changes_entries(self) -> bool:
        """False if `iterate_entries` yields the parsed entries unchanged."""
        return bool(self._unmatched or self.retained_entries)

    def iterate_entries(self) -> Iterator[SerializedEntry]:
        """Yield the entries to store. One that continues a stored entry keeps that entry's identity."""
        for entry in self._parsed.entries:
            new = _decode_members(entry.body)
            if new.identifier and new.match_key in self.retained_entries:
                yield self.retained_entries[new.match_key]
                continue
            candidates = (
                self._unmatched.get(new.match_key, []) if entry.entry_id not in self.stored_ids else []
            )
            if stored := next(
                (stored for stored in candidates if self._is_same_capability(stored, new)), None
            ):
                candidates.remove(stored)
                entry = _assign_identity(entry, new.name, stored)
            yield entry

    def _is_same_capability(self, stored: _EntryMembers, new: _EntryMembers) -> bool:
        if stored.record_key or not new.record_key:
            return bool(stored.record_key) and stored.record_key == new.record_key
        # Release 0.1.0 stored no record key, and sometimes no server, no URL or only a part of the URL.
        urls = ["", new.invoke_url, new.invoke_url.partition("?")[0], new.descriptor_url]
        urls += [endpoint["url"] for endpoint in new.endpoints or ()]
        is_same_server = stored.server in ("", new.server, self._source.partition("?")[0])
        return bool(stored.identifier) or (is_same_server and stored.invoke_url.partition("?")[0] in urls)


def _assign_identity(entry: SerializedEntry, name: str, stored: _EntryMembers) -> SerializedEntry:
    capability_id = stored.capability_id or stored.name
    identity = {
        "name": name,
        "product_id": stored.product_id,
        "capability_id": "" if capability_id == name else capability_id,
    }
    members = {
        member: value for member, value in (_decode_raw_members(entry.body) | identity).items() if value != ""
    }
    return create_serialized_entry(identity, encode_compact(members))
