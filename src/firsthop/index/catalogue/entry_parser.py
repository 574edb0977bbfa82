"""Validates catalogue entries, and converts them to their stored form."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Annotated, Any, Literal

import jsonschema_rs
import msgspec

from firsthop.core import strict_json
from firsthop.core.catalogue import SerializedEntry, create_serialized_entry
from firsthop.core.catalogue_signature import NumberFormatter, format_number_for_signing
from firsthop.core.errors import MalformedRequest
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.limits import Limits
from firsthop.descriptors.catalogue_entries import derive_product_id
from firsthop.descriptors.json_documents import JsonObject
from firsthop.descriptors.read_result import Notice
from firsthop.index.catalogue.document_rows import Row as Row
from firsthop.index.catalogue.json_size import is_small_enough_to_decode
from firsthop.index.catalogue.name_collisions import SuffixAllocator
from firsthop.store.spool import Spool

_Count = Annotated[float, msgspec.Meta(ge=0, multiple_of=1)]
_Price = Annotated[float, msgspec.Meta(ge=0)]
_Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]


class _KnownMembers(msgspec.Struct):
    """The members that readers rely on, typed as in the schemas of deployed hubs.

    Others are not validated.
    """

    name: Annotated[str, msgspec.Meta(pattern=r"\S")]
    description: str = ""
    input_schema: dict[str, Any] = {}
    output_schema: dict[str, Any] = {}
    server: str = ""
    invoke_url: str = ""
    protocol: str = ""
    product_id: str = ""
    capability_id: str = ""
    source_hub: Literal["local"] = "local"
    price_per_call_usd: _Price = 0
    routed_price_usd: _Price = 0
    p50_latency_ms: _Count = 0
    routing_fee_bps: _Count = 0
    success_rate_30d: _Fraction = 0
    trust_score: _Fraction = 0


_KNOWN_NAMES = frozenset(_KnownMembers.__struct_fields__)
_CANONICAL_NAMES = {name.replace("_", ""): name for name in _KNOWN_NAMES} | {"parameters": "input_schema"}

_ENTRY_ONLY_NAMES = _KNOWN_NAMES - {"name", "description", "protocol", "server"}
_TOOL_NAMES = _KNOWN_NAMES | {"title", "annotations", "tags", "examples", "type", "function"}
_KNOWN_DIALECTS = frozenset(
    (
        *(f"http://json-schema.org/draft-0{number}/schema" for number in (4, 6, 7)),
        *(f"https://json-schema.org/draft/{date}/schema" for date in ("2019-09", "2020-12")),
    )
)


class EntryCollector:
    """Collects valid `entries` without exact duplicates. `server` is the default for entries without one."""

    def __init__(self, limits: Limits, server: str | None = None) -> None:
        self.entries = Spool(SerializedEntry)
        self.notices: list[Notice] = []
        self._limits, self._server = limits, server
        self._number_formatter = NumberFormatter(format_number_for_signing)
        self._entry_ids: set[str] = set()
        self._digests: set[bytes] = set()
        self._allocator = SuffixAllocator()

    def add_document(self, value: Any) -> None:
        """Decode, normalize and add the JSON text or value `value`. Raises ValueError if it is invalid."""
        self.add_entry(self.normalize_entry(decode_row(value, self._limits)))

    def normalize_entry(self, row: JsonObject) -> JsonObject:
        """Return `row` with canonical member names and defaults. Raises ValueError if it is invalid."""
        if row.get("type") == "function" and isinstance(row.get("function"), dict):
            row = row["function"]
        document = _canonicalize_member_names(row)
        msgspec.convert(document, _KnownMembers)
        document.setdefault("description", "")
        document.setdefault("input_schema", {"type": "object"})
        if self._server and not document.get("server"):
            document["server"] = self._server
        if not document.get("product_id") and (product_id := derive_product_id(document)):
            document["product_id"] = product_id
        return document

    def add_entry(self, document: JsonObject) -> None:
        """Add a normalized `document`. Raises ValueError if it is too large or its identity is taken."""
        if schema_error := _find_schema_error(document["input_schema"]):
            document["input_schema_error"] = schema_error
            detail = f"its input schema is not valid JSON Schema: {schema_error}"
            self.notices.append(Notice("warning", format_truncated_repr(document["name"]), detail))
        body = strict_json.encode_compact(
            self._number_formatter.decoder.decode(msgspec.json.encode(document))
        )
        if len(body) > self._limits.entry_bytes:
            raise ValueError(f"the entry exceeds the limit of {self._limits.entry_bytes} bytes")
        entry = create_serialized_entry(document, body)
        if entry.digest in self._digests:
            return
        self._digests.add(entry.digest)
        if entry.entry_id in self._entry_ids:
            if "capability_id" in document:
                raise ValueError("a previous row has the same product_id and capability_id")
            entry = self._allocator.assign_free_suffix(entry, lambda other: other.entry_id in self._entry_ids)
        self._entry_ids.add(entry.entry_id)
        self.entries.append(entry)

    def check_entry_count(self) -> None:
        """Raise MalformedRequest if there are more entries than a catalogue may have."""
        if len(self.entries) > self._limits.catalogue_entries:
            raise MalformedRequest(f"it has more than the limit of {self._limits.catalogue_entries} entries")


def parse_entries(rows: Iterable[Row], limits: Limits, server: str | None = None) -> list[SerializedEntry]:
    """Validate `rows`, which the index built itself, and convert them to entries without exact duplicates.

    `server` is the default for rows without one. Raises MalformedRequest with the row number and the cause.
    """
    collector = EntryCollector(limits, server)
    for row in rows:
        try:
            collector.add_document(row.value)
        except (ValueError, RecursionError) as error:
            raise MalformedRequest(f"{row.unit} {row.number}: {error}", row=row.number) from None
        collector.check_entry_count()
    return list(collector.entries)


def decode_row(value: Any, limits: Limits) -> JsonObject:
    """Return the JSON text or value `value` as an object. Raises ValueError unless it is strict JSON."""
    text = value if isinstance(value, bytes) else msgspec.json.encode(value)
    if len(text) > limits.entry_bytes and not is_small_enough_to_decode(text):
        raise ValueError(f"the entry exceeds the limit of {limits.entry_bytes} bytes")
    # In the catalogue, an entry is nested two levels deep.
    row, _ = strict_json.decode_document(text, limits.json_depth - 2)
    if not isinstance(row, dict):
        raise ValueError(f"an entry must be a JSON object, not {format_truncated_repr(row)}")
    return row


def has_entry_members(document: JsonObject) -> bool:
    """Return whether `document` has a member that entries have and descriptors lack."""
    return not _ENTRY_ONLY_NAMES.isdisjoint(map(_get_canonical_name, document))


def is_single_entry(document: JsonObject) -> bool:
    """Return whether a file that contains only `document` is an entry, and not unrelated JSON with a name."""
    names = {_get_canonical_name(name) for name, value in document.items() if value is not None}
    return has_entry_members(document) or names <= _TOOL_NAMES or names >= {"name", "server"}


def _find_schema_error(schema: JsonObject) -> str | None:
    if str(schema.get("$schema")).removesuffix("#") not in _KNOWN_DIALECTS and "$schema" in schema:
        # The validator would fetch an unknown meta-schema. MCP's default dialect is 2020-12.
        schema = {name: value for name, value in schema.items() if name != "$schema"}
    try:
        jsonschema_rs.meta.validate(schema)
    except jsonschema_rs.ValidationError as error:
        return f"at /{'/'.join(map(str, error.instance_path))}: {error.message}"[:300]
    except ValueError as error:
        return str(error)[:300]
    return None


def _canonicalize_member_names(row: dict[str, Any]) -> dict[str, Any]:
    document = {}
    for input_name, value in row.items():
        name = _get_canonical_name(input_name)
        if name != input_name and name in row:
            name = input_name
        if name in document:
            raise ValueError(
                f"{format_truncated_repr(input_name)} and a previous member are both spellings of {name}"
            )
        if value is not None or name not in _KNOWN_NAMES:
            document[name] = value
    return document


@lru_cache(maxsize=1024)
def _get_canonical_name(input_name: str) -> str:
    return _CANONICAL_NAMES.get("".join(filter(str.isalnum, input_name)).lower(), input_name)
