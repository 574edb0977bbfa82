"""The one reader for files, uploads, fetched documents and lists. Its synchronous methods block."""

import asyncio
import codecs
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from io import BytesIO

import msgspec

from firsthop.core.catalogue import SerializedEntry
from firsthop.core.errors import MalformedRequest, Reason
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.limits import Limits
from firsthop.descriptors import agentfacts
from firsthop.descriptors.ai_catalog import AiCatalog
from firsthop.descriptors.ai_catalog_traversal import Fetch
from firsthop.descriptors.card_conversion import convert_card, redact_document
from firsthop.descriptors.conversion import convert_descriptor
from firsthop.descriptors.did import DidDocument
from firsthop.descriptors.json_documents import JsonObject, get_string
from firsthop.descriptors.mcp import McpServer
from firsthop.descriptors.model import Descriptor
from firsthop.descriptors.read import find_parser, read_descriptor
from firsthop.descriptors.read_result import Notice, ReadResult, Record
from firsthop.descriptors.registry_lists import convert_server_versions, read_listed_server
from firsthop.index.catalogue.document_rows import Row, RowList, split_document, split_json_lines
from firsthop.index.catalogue.entry_parser import (
    EntryCollector,
    decode_row,
    has_entry_members,
    is_single_entry,
)
from firsthop.index.catalogue.json_size import is_small_enough_to_decode
from firsthop.index.catalogue.lone_surrogates import remove_unencodable_items
from firsthop.store.listing_fetch_store import SOURCE_PREFIX
from firsthop.store.spool import Spool

_MAY_HAVE_VALUES = re.compile(rb'\?[^"\s]|@|"(?:headers|env|is_?[sS]ecret)|\\u00')
_INDEX_MEMBERS = ("subject", "subject_type")


@dataclass
class ParsedSource:
    """The validated content of one file, upload or URL. See `ReadResult` for the sets of keys."""

    entries: Spool[SerializedEntry]
    notices: list[Notice]
    records: Spool[Record] = field(default_factory=lambda: Spool(Record))
    incomplete_keys: set[str] = field(default_factory=set)
    deleted_keys: set[str] = field(default_factory=set)


class DocumentReader:
    """Reads one source. An invalid row of the operator's fails the source; a third party's item is skipped.

    Args:
        limits: The size and count limits.
        server: The default for entries without one.
        url: The URL of the source, or "" for a file.
        publish_values: Keep header, environment and query values.
    """

    def __init__(
        self, limits: Limits, *, server: str | None = None, url: str = "", publish_values: bool = False
    ) -> None:
        self._limits, self._url, self._publish_values = limits, url, publish_values
        self._collector = EntryCollector(limits, server)
        self._source = ParsedSource(self._collector.entries, self._collector.notices)
        self._pending_descriptors: list[Descriptor] = []
        self._server_versions: list[McpServer] = []
        self._is_following_cursors = False

    def add_body(self, body: bytes) -> str | None:
        """Read an HTTP `body`. See `add_lines`. An empty one is an error, as it would remove all entries."""
        if not (body := body.removeprefix(codecs.BOM_UTF8)).strip():
            raise MalformedRequest("it is empty", reason=Reason.NOT_JSON)
        return self.add_lines(BytesIO(body))

    def add_lines(self, lines: Iterable[bytes]) -> str | None:
        """Read JSON Lines or one document, and return the cursor if a URL's list of servers continues.

        Raises MalformedRequest if the input is invalid, or is JSON of an unrelated kind.
        """
        text = split_json_lines(lines)
        row_list = self._split_text(text) if isinstance(text, bytes) else RowList("entries", text)
        for row in row_list.rows:
            try:
                self._add_row(row, row_list.kind)
            except (ValueError, RecursionError, MalformedRequest) as error:
                cause = error.detail if isinstance(error, MalformedRequest) else error
                if row_list.kind == "entries":
                    raise MalformedRequest(f"{row.unit} {row.number}: {cause}", row=row.number) from None
                self._source.notices.append(Notice("skipped", _describe_row(row), str(cause)))
            self._collector.check_entry_count()
        if self._url and row_list.kind == "servers" and row_list.next_cursor:
            self._is_following_cursors = True
            return row_list.next_cursor
        if row_list.page_marker and not self._is_following_cursors:
            detail = (
                f"it is one page of a longer list (see its {row_list.page_marker}); no other page was read"
            )
            if row_list.next_cursor is not None and not self._url:
                detail += ". Add the server's URL to read all pages"
            # First, so that a summary of the notices includes it.
            self._source.notices.insert(0, Notice("warning", "the document", detail))
        return None

    def add_result(self, result: ReadResult) -> None:
        """Add a converted descriptor. Raises MalformedRequest if the source has too many entries."""
        self._source.notices += result.notices
        self._source.incomplete_keys |= result.incomplete_keys
        self._source.deleted_keys |= result.deleted_keys
        for record in result.records:
            self._source.records.append(record)
        for entry in result.entries:
            try:
                self._collector.add_document(entry)
            except ValueError as error:
                self._source.notices.append(
                    Notice("skipped", format_truncated_repr(entry["name"]), str(error))
                )
        self._collector.check_entry_count()

    async def finish_source(self, fetch: Fetch | None = None) -> ParsedSource:
        """Return the source. `fetch` loads a catalog's links. Raises as `convert_descriptor` does."""
        for descriptor in self._pending_descriptors:
            result = await convert_descriptor(
                descriptor, self._limits, url=self._url, fetch=fetch, publish_values=self._publish_values
            )
            await asyncio.to_thread(self.add_result, result)
        await asyncio.to_thread(self._add_server_versions)
        self._source.notices = list(dict.fromkeys(self._source.notices))
        return self._source

    def _add_server_versions(self) -> None:
        for result in convert_server_versions(self._server_versions, self._publish_values):
            self.add_result(result)

    def _split_text(self, text: bytes) -> RowList:
        first_byte = text.lstrip()[:1]
        if len(text) <= self._limits.admin_request_bytes:
            text = self._remove_unencodable_items(text)
        if first_byte == b"<" or agentfacts.JWT.fullmatch(text.strip()):
            self._pending_descriptors.append(read_descriptor(text, self._limits))
            return RowList("entries", ())
        descriptor_error = None
        if (
            first_byte == b"{"
            and len(text) <= self._limits.admin_request_bytes
            and is_small_enough_to_decode(text)
        ):
            try:
                descriptor = read_descriptor(
                    text, msgspec.structs.replace(self._limits, descriptor_bytes=len(text))
                )
            except MalformedRequest as error:
                descriptor_error = error
            else:
                if "input_schema" not in descriptor.document:
                    self._add_descriptor(descriptor, is_whole_source=True)
                    return RowList("entries", ())
        if row_list := split_document(text):
            return row_list
        if descriptor_error and (
            descriptor_error.reason != Reason.NOT_JSON and not is_single_entry(msgspec.json.decode(text))
        ):
            raise descriptor_error
        return RowList("entries", [Row("row", 1, text)])

    def _remove_unencodable_items(self, text: bytes) -> bytes:
        text, notices = remove_unencodable_items(text)
        self._source.notices += notices
        return text

    def _add_descriptor(self, descriptor: Descriptor, *, is_whole_source: bool = False) -> None:
        if (
            isinstance(descriptor, McpServer)
            and descriptor.is_versioned
            and not (is_whole_source and self._url)
        ):
            self._server_versions.append(descriptor)
        elif is_whole_source or isinstance(descriptor, AiCatalog | DidDocument):
            self._pending_descriptors.append(descriptor)
        else:
            self.add_result(convert_card(descriptor, self._publish_values))

    def _add_row(self, row: Row, list_kind: str) -> None:
        document = decode_row(self._remove_unencodable_items(row.value), self._limits)
        if list_kind == "servers":
            self._server_versions.append(read_listed_server(document))
        elif not has_entry_members(document) and (parse_format := find_parser(document)):
            self._add_descriptor(parse_format(document))
        else:
            self._collector.add_entry(self._redact_entry(document, row))

    def _redact_entry(self, document: JsonObject, row: Row) -> JsonObject:
        document = self._collector.normalize_entry(document)
        if document.get("product_id", "").startswith(SOURCE_PREFIX):
            # A copy of a listed entry must not replace the original, which follows its binding.
            document = self._collector.normalize_entry(document | {"product_id": ""})
        for name in _INDEX_MEMBERS:
            if name in document:
                del document[name]
                detail = f"its member {name}, which only a publisher's listing can set"
                self._source.notices.append(
                    Notice("withheld", format_truncated_repr(document["name"]), detail)
                )
        if not self._publish_values and _MAY_HAVE_VALUES.search(row.value):
            document, notices = redact_document(document, document["name"])
            self._source.notices += notices
        return document


def _describe_row(row: Row) -> str:
    try:
        name = get_string(dict(json.loads(row.value)), "name")
    except ValueError, TypeError, RecursionError:
        name = ""
    return f"{row.unit} {row.number}" + (f", {format_truncated_repr(name)}" if name else "")
