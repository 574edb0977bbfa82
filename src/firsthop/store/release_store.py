"""Queries on releases: the versions of MCP servers, in the form that the MCP Registry API returns."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from firsthop.store import server_store
from firsthop.store.database import Connection, Row
from firsthop.store.table import format_placeholders


class ReleaseState(IntEnum):
    """Whether a release is deleted, and why."""

    LIVE = 0
    DELETED = 1
    """Its record has the status `deleted`."""
    TOMBSTONE = 2
    """Its record or its entries were removed."""


class ReleaseRow(NamedTuple):
    """One version of an MCP server."""

    name: str
    version: str
    origin: str
    server_id: str
    state: int
    is_latest: int
    precedence: int
    published_ms: int
    changed_ms: int
    """When the release last changed in this index. It increases with every commit."""
    digest: bytes
    """Of the record. For a tombstone, the fingerprint of a listing's subject, or empty."""
    body: bytes


class ReleaseFilter(NamedTuple):
    """The conditions on a list of releases. The default of each matches all."""

    name: str | None = None
    search: str = ""
    """A lower-case substring of the name."""
    version: str = ""
    """An exact version, or `latest`."""
    changed_after_ms: int | None = None
    include_deleted: bool = False


_SELECT = f"SELECT {', '.join(ReleaseRow._fields)} FROM mcp_releases AS release"
_IS_TOMBSTONE_OR_UNEXPIRED = (
    f"(release.state = {ReleaseState.TOMBSTONE} OR {server_store.format_origin_condition('release')})"
)
# A deletion is not reported if another server with at least its precedence has that name and version.
_IS_NOT_REPLACED = f"""(release.state = {ReleaseState.LIVE} OR NOT EXISTS (SELECT 1 FROM mcp_releases AS other
WHERE other.name = release.name AND other.version = release.version
AND other.state = {ReleaseState.LIVE} AND other.precedence <= release.precedence))"""


def list_releases(
    connection: Connection, now: float, conditions: ReleaseFilter, after: Sequence[str], limit: int
) -> list[ReleaseRow]:
    """Return up to `limit` tombstones and releases of unexpired origins that match `conditions`.

    They are ordered by their first four columns, which are greater than `after`, a prefix of such columns.
    """
    key_columns = ", ".join(f"release.{column}" for column in ReleaseRow._fields[: len(after)])
    clauses: list[tuple[str, Row]] = [(_IS_TOMBSTONE_OR_UNEXPIRED, (now,))]
    if after:
        clauses.append((f"({key_columns}) > ({format_placeholders(len(after))})", tuple(after)))
    if conditions.name is not None:
        clauses.append(("release.name = ?", (conditions.name,)))
    if conditions.search:
        clauses.append(("replace(lower(release.name), ?, '') <> lower(release.name)", (conditions.search,)))
    if conditions.version == "latest":
        clauses.append(("release.is_latest = 1", ()))
    elif conditions.version:
        clauses.append(("release.version = ?", (conditions.version,)))
    if conditions.changed_after_ms is not None:
        if conditions.changed_after_ms >= get_last_change_ms(connection):
            return []
        clauses.append(("release.changed_ms > ?", (conditions.changed_after_ms,)))
    clauses.append(
        (_IS_NOT_REPLACED if conditions.include_deleted else f"release.state = {ReleaseState.LIVE}", ())
    )
    condition = " AND ".join(sql for sql, _ in clauses)
    query = f"{_SELECT} WHERE {condition} ORDER BY name, version, origin, server_id LIMIT ?"
    rows = connection.fetch_all(query, (*(value for _, values in clauses for value in values), limit))
    return list(map(ReleaseRow._make, rows))


def get_last_change_ms(connection: Connection) -> int:
    """Return the greatest committed `changed_ms`, or 0 if there is no release."""
    query = "SELECT changed_ms FROM mcp_releases ORDER BY changed_ms DESC LIMIT 1"
    return connection.fetch_scalar(query) or 0


def get_server_releases(connection: Connection, origin: str, server_ids: Sequence[str]) -> list[ReleaseRow]:
    """Return all releases of the servers in `server_ids`, which must not be empty."""
    query = f"{_SELECT} WHERE origin = ? AND server_id IN ({format_placeholders(len(server_ids))})"
    return list(map(ReleaseRow._make, connection.fetch_all(query, (origin, *server_ids))))


def list_tombstones(connection: Connection) -> list[Row]:
    """Return the four key columns, `changed_ms` and `digest` of each tombstone."""
    query = "SELECT name, version, origin, server_id, changed_ms, digest FROM mcp_releases WHERE state = ?"
    return connection.fetch_all(query, (int(ReleaseState.TOMBSTONE),))
