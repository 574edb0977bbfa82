"""Decides which records of a registry a mirror stores, and converts them."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import msgspec

from firsthop.core.formatting import format_truncated_repr
from firsthop.descriptors.card_conversion import redact_document
from firsthop.descriptors.json_documents import JsonObject, as_dict, as_string_list, encode_json, get_string
from firsthop.descriptors.mcp import unwrap_server
from firsthop.descriptors.read_result import Record
from firsthop.descriptors.registry_lists import is_public_registry
from firsthop.index.catalogue.entry_parser import decode_row
from firsthop.index.context import Index
from firsthop.index.servers.registry_names import is_registry_name
from firsthop.index.servers.releases import FIRSTHOP_META, get_index_id, get_official_time
from firsthop.index.servers.view import MIRROR_PREFIX, get_record_key
from firsthop.store.mirror_store import Mirror
from firsthop.store.record_store import RecordKey

_MAX_NOTICE_COUNT = 20


@dataclass
class RecordBatch:
    """Changes that are not stored yet. A record is None if a stored copy must be deleted."""

    records: dict[RecordKey, Record | None] = field(default_factory=dict)
    size: int = 0


class RecordSelector:
    """Collects the records of one run of `mirror` in `batch`, and counts them."""

    def __init__(self, index: Index, mirror: Mirror) -> None:
        self.batch = RecordBatch()
        self.seen_keys: set[RecordKey] = set()
        self.read_count = self.skipped_count = 0
        self.notices: dict[str, None] = {}
        self.last_updated_at = 0.0
        self._mirror, self._limits, self._index_id = mirror, index.limits, get_index_id(index)
        self._publish_values = mirror.publish_values or (
            is_public_registry(mirror.url) and not mirror.encrypted_token
        )

    def add_items(self, items: list[msgspec.Raw]) -> None:
        """Add the `items` of a page. One that is invalid is skipped and reported."""
        for item in items:
            self.read_count += 1
            try:
                self._add_item(bytes(item))
            except (ValueError, RecursionError) as error:
                self.skipped_count += 1
                self.add_notice(f"skipped: item {self.read_count}: {error}")

    def add_notice(self, text: str) -> None:
        """Keep `text` for the operator, unless there are many notices already."""
        if len(self.notices) < _MAX_NOTICE_COUNT:
            self.notices[text] = None

    def _add_item(self, item: bytes) -> None:
        document = decode_row(item, self._limits)
        server = unwrap_server(document)
        document = {"server": server} if server is document else document
        name = get_string(server, "name")
        if not is_registry_name(name):
            raise ValueError(f"its name {format_truncated_repr(name)} is not of the form namespace/name")
        record = Record(
            kind="server-json",
            key=f"server-json:{name}",
            name=name,
            version=get_string(server, "version"),
            json=b"",
        )
        key = get_record_key(record, MIRROR_PREFIX + self._mirror.url)
        self.seen_keys.add(key)
        self.last_updated_at = max(self.last_updated_at, get_official_time(document, "updatedAt") or 0)
        if len(item) > self._limits.entry_bytes:
            raise ValueError(f"{name} exceeds the limit of {self._limits.entry_bytes:,} bytes")
        if not self._is_selected(name, document):
            self.skipped_count += 1
            self.batch.records[key] = None
            return
        if not self._publish_values:
            document, notices = redact_document(document, name)
            for notice in notices:
                self.add_notice(f"{notice.kind}: {notice.item}: {notice.detail}")
        self.batch.records[key] = msgspec.structs.replace(record, json=encode_json(document))
        self.batch.size += len(item)

    def _is_selected(self, name: str, document: JsonObject) -> bool:
        provenance = as_dict(as_dict(document.get("_meta")).get(FIRSTHOP_META))
        return (
            not provenance.get("thirdParty")
            and self._index_id not in as_string_list(provenance.get("indexes"))
            and _matches_pattern(name, self._mirror.allow or ("*",))
            and not _matches_pattern(name, self._mirror.deny)
        )


def _matches_pattern(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)
