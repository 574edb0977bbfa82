"""Splits JSON Lines, or a JSON document that contains a list, into undecoded rows."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, Literal, NamedTuple

import msgspec

from firsthop.core import strict_json
from firsthop.core.errors import MalformedRequest
from firsthop.core.formatting import format_truncated_repr
from firsthop.descriptors.json_documents import as_dict
from firsthop.index.catalogue import json_size
from firsthop.index.catalogue.page_markers import find_page_marker

ListKind = Literal["entries", "tools", "servers"]
"""`tools` is an MCP server's JSON-RPC response, and `servers` is a registry's list."""

_LIST_KINDS: dict[str, ListKind] = {
    "capabilities": "entries",
    "tools": "entries",
    "agents": "entries",
    "servers": "servers",
}
_SCHEMA_NAMES = frozenset(("input_schema", "inputschema", "input schema", "input-schema", "parameters"))
SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
_ARRAY_OF_OBJECTS = re.compile(rb"\[\s*[{\]]")


class Row(NamedTuple):
    """An unvalidated entry, as JSON text or a decoded value, and its position in the input."""

    unit: Literal["line", "row"]
    number: int
    value: Any


class RowList(NamedTuple):
    """The rows of one document, and the cursor of the next page if the document is only one page."""

    kind: ListKind
    rows: Iterable[Row]
    next_cursor: str | None = None
    page_marker: str | None = None
    """The name of a member that shows that the list has other pages."""


def split_json_lines(lines: Iterable[bytes]) -> Iterator[Row] | bytes:
    """Return the rows if `lines` is JSON Lines, and otherwise the text of the single JSON document."""
    leading_lines: list[bytes] = []
    remaining_lines, nonblank_lines = iter(lines), []
    for line in remaining_lines:
        leading_lines.append(line)
        if line.strip():
            nonblank_lines.append(line)
            if len(nonblank_lines) == 2:
                break
    if len(nonblank_lines) == 2 and _is_json(nonblank_lines[0]):
        numbered_lines = enumerate(chain(leading_lines, remaining_lines), 1)
        return (Row("line", number, line) for number, line in numbered_lines if line.strip())
    text = bytearray()
    for line in chain(leading_lines, remaining_lines):
        text += line
    return bytes(text)


def split_document(text: bytes) -> RowList | None:
    """Return the rows of an array, a catalogue, a `tools/list` response or a list of servers.

    Returns None for any other JSON object. Raises MalformedRequest if `text` is not valid JSON.
    """
    try:
        return _extract_rows(text if text.strip() else b"[]")
    except (ValueError, RecursionError) as error:
        raise MalformedRequest(
            f"it is neither JSON nor JSON Lines: {_describe_syntax_error(text, error)}"
        ) from None


def _extract_rows(text: bytes) -> RowList | None:
    if not text.lstrip().startswith(b"{"):
        return RowList("entries", _split_array(text)[0])
    json_size.check_member_count(text)
    raw_members = strict_json.split_members(text)
    members = {name.strip().lower(): value for name, value in raw_members.items()}
    if members.keys() & _SCHEMA_NAMES:
        return None
    if "result" in members and (row_list := _extract_rows(bytes(members["result"]))):
        return row_list._replace(kind="tools") if "jsonrpc" in members else row_list
    for name, kind in _LIST_KINDS.items():
        if name in members and _ARRAY_OF_OBJECTS.match(members[name]):
            rows, row_count = _split_array(members[name])
            cursor = _get_next_cursor(members, kind)
            marker = find_page_marker(raw_members, row_count) if cursor is None else "nextCursor"
            return RowList(kind, rows, cursor, marker)
    return None


def _split_array(text: bytes | msgspec.Raw) -> tuple[Iterator[Row], int]:
    """Return the elements of the array `text`, and their count."""
    json_size.check_array_length(bytes(text))
    elements = msgspec.json.decode(text, type=list[msgspec.Raw])
    return (Row("row", number, bytes(element)) for number, element in enumerate(elements, 1)), len(elements)


def _get_next_cursor(members: dict[str, msgspec.Raw], kind: ListKind) -> str | None:
    if kind == "servers":  # in the MCP Registry API, unlike in MCP, an empty cursor ends the list
        metadata = as_dict(msgspec.json.decode(members.get("metadata", b"{}")))
        cursor = metadata.get("nextCursor") or metadata.get("next_cursor") or None
    else:
        cursor = msgspec.json.decode(members.get("nextcursor", b"null"))
    return cursor if isinstance(cursor, str) else None


def _is_json(line: bytes) -> bool:
    try:
        # A lone surrogate is an error of one row, and must not affect the detection of the format.
        msgspec.json.decode(SURROGATE_ESCAPE.sub(rb"\\u00", line), type=msgspec.Raw)
    except ValueError, RecursionError:
        return False
    return True


def _describe_syntax_error(text: bytes, error: Exception) -> str:
    """Locate the error with the `json` module, because msgspec errors have no position attribute."""
    if not json_size.is_small_enough_to_decode(text):
        return str(error)
    source = text.decode(errors="replace")
    try:
        # Lowercasing makes `json` reject these constants, as msgspec does. `len` discards the objects.
        json.loads(source.replace("NaN", "nan").replace("Infinity", "infinity"), object_pairs_hook=len)
    except json.JSONDecodeError as syntax_error:
        excerpt = format_truncated_repr(source[syntax_error.pos : syntax_error.pos + 30])
        return f"line {syntax_error.lineno}, at {excerpt}: {syntax_error.msg}"
    except ValueError, RecursionError:
        pass
    return str(error)
