"""The three reads of the MCP Registry API. These functions block."""

import base64
from collections.abc import Sequence
from itertools import groupby
from typing import Annotated

import msgspec

from firsthop.core.errors import MalformedRequest, NotFound
from firsthop.core.formatting import format_truncated_repr, parse_time
from firsthop.index.context import Index
from firsthop.index.servers.releases import format_time_ms
from firsthop.index.servers.view import find_name_owners
from firsthop.store import release_store
from firsthop.store.database import Connection
from firsthop.store.entry_store import NO_LIMIT
from firsthop.store.release_store import ReleaseFilter, ReleaseRow, ReleaseState

MAX_PAGE_SIZE = 100
_MAX_BATCH_SIZE = 1000

_Text = Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*$")]


class VersionQuery(msgspec.Struct):
    """Whether to return deleted versions."""

    include_deleted: bool = False


class ServerListQuery(VersionQuery):
    """A page of servers. `search` is a substring of the name, and `version` is exact or `latest`."""

    cursor: str = ""
    limit: Annotated[int, msgspec.Meta(ge=1)] = 30
    search: str = ""
    version: str = ""
    updated_since: str = ""


class ServerListMetadata(msgspec.Struct, rename="camel", omit_defaults=True):
    """`lastChangedAt` is the `updated_since` that returns every change after this response."""

    count: int
    next_cursor: str | None = None
    last_changed_at: str | None = None


class ServerList(msgspec.Struct):
    """One record, `{server, _meta}`, for each version."""

    servers: list[msgspec.Raw]
    metadata: ServerListMetadata


class _Cursor(msgspec.Struct, array_like=True):
    """Contains the filters, because VS Code omits them after the first page."""

    after: tuple[_Text, _Text] | None = None
    search: _Text = ""
    version: _Text = ""
    updated_since: str = ""
    include_deleted: bool = False


def list_server_page(connection: Connection, index: Index, query: ServerListQuery) -> ServerList:
    """Return the page for `query`. Raises MalformedRequest for an invalid cursor or time."""
    cursor = _decode_cursor(query.cursor)
    for name in _Cursor.__struct_fields__[1:]:
        setattr(cursor, name, getattr(query, name) or getattr(cursor, name))
    # The "+" of an offset arrives as a space if the client did not escape it.
    since = cursor.updated_since.replace(" ", "+")
    conditions = ReleaseFilter(
        search=cursor.search.strip().lower(),
        version=cursor.version,
        changed_after_ms=round(parse_time(since, "updated_since") * 1000) if since else None,
        include_deleted=cursor.include_deleted or bool(since),
    )
    limit = min(query.limit, MAX_PAGE_SIZE)
    rows = list_served_releases(connection, index, conditions, cursor.after or (), limit + 1)
    page = _create_list(rows[:limit])
    page.metadata.last_changed_at = format_time_ms(release_store.get_last_change_ms(connection))
    if len(rows) > limit:
        cursor.after = rows[limit - 1].name, rows[limit - 1].version
        page.metadata.next_cursor = (
            base64.urlsafe_b64encode(msgspec.msgpack.encode(cursor)).decode().rstrip("=")
        )
    return page


def list_versions(connection: Connection, index: Index, name: str, query: VersionQuery) -> ServerList:
    """Return the versions of the server `name`, newest publication first. Raises NotFound."""
    rows = _find_versions(connection, index, ReleaseFilter(name, include_deleted=query.include_deleted))
    return _create_list(sorted(rows, key=lambda row: (row.published_ms, row.is_latest), reverse=True))


def get_version(connection: Connection, index: Index, name: str, version: str, query: VersionQuery) -> bytes:
    """Return the record of `version`, which may be `latest`, of the server `name`. Raises NotFound."""
    conditions = ReleaseFilter(name, version=version, include_deleted=query.include_deleted)
    return min(_find_versions(connection, index, conditions), key=_get_priority).body


def list_served_releases(
    connection: Connection, index: Index, conditions: ReleaseFilter, after: Sequence[str], limit: int
) -> list[ReleaseRow]:
    """Return up to `limit` served releases that match `conditions` and follow the key `after`."""
    candidates: list[ReleaseRow] = []
    # One more than `limit`, because the next batch may have another row for the last name and version.
    while len({row[:2] for row in candidates}) <= limit:
        batch_size = min(limit + 1, _MAX_BATCH_SIZE)
        rows = release_store.list_releases(connection, index.clock(), conditions, after, batch_size)
        owners = find_name_owners(connection, index, {row.name for row in rows})
        candidates += [
            row
            for row in rows
            if row.state != ReleaseState.LIVE or (row.name in owners and owners[row.name][:2] == row[2:4])
        ]
        if len(rows) < batch_size:
            break
        after = rows[-1][:4]
    return [min(rows, key=_get_priority) for _, rows in groupby(candidates, lambda row: row[:2])][:limit]


def _get_priority(row: ReleaseRow) -> tuple[bool, int]:
    return row.state != ReleaseState.LIVE, row.precedence


def _find_versions(connection: Connection, index: Index, conditions: ReleaseFilter) -> list[ReleaseRow]:
    if rows := list_served_releases(connection, index, conditions, (), NO_LIMIT):
        return rows
    version = f"version {format_truncated_repr(conditions.version)} of a " if conditions.version else ""
    detail = f"there is no {version}server {format_truncated_repr(conditions.name)}"
    raise NotFound(detail, error=detail)


def _create_list(rows: list[ReleaseRow]) -> ServerList:
    return ServerList([msgspec.Raw(row.body) for row in rows], ServerListMetadata(len(rows)))


def _decode_cursor(text: str) -> _Cursor:
    if not text:
        return _Cursor()
    try:
        return msgspec.msgpack.decode(base64.urlsafe_b64decode(text + "=="), type=_Cursor)
    except ValueError:
        raise MalformedRequest(
            f"cursor {format_truncated_repr(text)} is not a nextCursor of this index"
        ) from None
