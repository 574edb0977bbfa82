"""The result of reading a source: catalogue entries, the source's own records, and notices."""

from typing import Literal

import msgspec

from firsthop.descriptors.json_documents import JsonBacked, JsonObject

RecordKind = Literal["server-json", "mcp-server", "a2a-agent-card", "agentfacts", "ard-entry"]


class Record(JsonBacked, frozen=True, kw_only=True):
    """One version of a source's own document. `document` is complete, except for withheld values.

    The kind `server-json` has the form of the MCP Registry API, `{"server": …, "_meta": …}`, where `_meta`
    is present only if the source had it. `mcp-server` is an early server card, or a live server's
    `initialize` result with its `url`, `transport` and `tools`.
    """

    kind: RecordKind
    key: str
    """Identifies the server or agent across versions. Its entries have this value as `record_key`."""
    name: str
    """The name of the server or agent, or the identifier of an ARD entry."""
    version: str
    is_latest: bool = True
    """True if the entries were derived from this version."""


class Notice(msgspec.Struct, frozen=True):
    """An item that was skipped or unreachable, a value that was withheld, or a defect that was tolerated."""

    kind: Literal["skipped", "unreachable", "withheld", "warning"]
    item: str
    detail: str
    """Never contains a withheld value."""


class ReadResult(msgspec.Struct):
    """The entries, records and notices of one document."""

    entries: list[JsonObject] = []
    records: list[Record] = []
    notices: list[Notice] = []
    incomplete_keys: set[str] = set()
    """The `record_key` of each entry whose linked descriptor was unreadable. A stored entry is preferable."""
    deleted_keys: set[str] = set()
    """The `record_key` of each server whose latest version the source marks as deleted."""
