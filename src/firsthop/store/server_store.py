"""Queries on the servers that `index.servers.derivation` derives from entries and records."""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import batched
from typing import NamedTuple

from firsthop.store import entry_store
from firsthop.store.database import Connection, Row
from firsthop.store.entry_store import LOCAL
from firsthop.store.record_store import MAX_IDS_PER_QUERY
from firsthop.store.table import Table, format_placeholders


class Precedence(IntEnum):
    """Where a server comes from. If several have one registry name, the lowest value takes it."""

    OPERATOR = 0
    LISTING = 1
    MIRROR = 2
    PEER = 3


class ServerRow(NamedTuple):
    """One server or agent."""

    origin: str
    server_id: str
    digest: bytes
    """Changes when one of its entries or records changes."""
    precedence: int
    source: str
    record_id: str
    registry_name: str | None
    """Its name in the MCP Registry API; None if it is not an MCP server."""
    entry_id: str | None
    """The entry whose visibility is the server's; None if a mirror has only records of it."""
    changed_ms: int
    entry_ids: str
    """The IDs of all its entries, separated by spaces."""


_COLUMNS = ", ".join(f"server.{column}" for column in ServerRow._fields)
_SELECT = f"SELECT {_COLUMNS} FROM catalogue_servers AS server"
_DERIVED_ORIGINS = Table("catalogue_server_origins", "origin version")


def format_origin_condition(alias: str) -> str:
    """Return SQL that is true if the origin of row `alias` is unexpired. Its parameter is the time."""
    return f"""EXISTS (SELECT 1 FROM catalogue_origins AS stored_origin
WHERE stored_origin.origin = {alias}.origin AND coalesce(stored_origin.expires_at, 1e18) > ?)"""


_IS_STORED = f"""{format_origin_condition("server")} AND EXISTS (SELECT 1 FROM catalogue_entries AS entry
WHERE entry.origin = server.origin AND entry.entry_id = server.entry_id)"""


def list_stored_servers(
    connection: Connection, now: float, after: tuple[str, str], limit: int, origin: str | None = None
) -> list[ServerRow]:
    """Return up to `limit` servers whose origin and ID follow `after`, of `origin` if it is given.

    A server counts as stored while its entry exists and its origin is unexpired at `now`.
    """
    if origin is None:
        condition, parameters = "(server.origin, server.server_id) > (?, ?)", after
    else:
        condition, parameters = "server.origin = ? AND server.server_id > ?", (origin, after[1])
    query = f"{_SELECT} WHERE {condition} AND {_IS_STORED} ORDER BY server.origin, server.server_id LIMIT ?"
    return list(map(ServerRow._make, connection.fetch_all(query, (*parameters, now, limit))))


def get_stored_servers(
    connection: Connection, now: float, origin: str, server_ids: Iterable[str]
) -> list[ServerRow]:
    """Return the stored servers of `origin` among `server_ids`."""
    return _select_stored(connection, "server.origin = ? AND server.server_id", (now, origin), server_ids)


def get_named_servers(connection: Connection, now: float, registry_names: Iterable[str]) -> list[ServerRow]:
    """Return the stored servers of all origins that have one of `registry_names`."""
    return _select_stored(connection, "server.registry_name", (now,), registry_names)


def _select_stored(
    connection: Connection, column: str, parameters: Row, values: Iterable[str]
) -> list[ServerRow]:
    return [
        ServerRow(*row)
        for batch in batched(values, MAX_IDS_PER_QUERY, strict=False)
        for row in connection.fetch_all(
            f"{_SELECT} WHERE {_IS_STORED} AND {column} IN ({format_placeholders(len(batch))})",
            (*parameters, *batch),
        )
    ]


def stream_named_servers(connection: Connection) -> Iterator[ServerRow]:
    """Iterate over the local servers that have a registry name, with or without entries."""
    query = f"{_SELECT} WHERE server.origin = ? AND server.registry_name IS NOT NULL"
    return map(ServerRow._make, connection.stream_rows(query, (LOCAL,)))


def stream_states(connection: Connection, origin: str) -> Iterator[tuple[str, bytes, int, str | None]]:
    """Iterate over the ID, digest, precedence and registry name of all servers of `origin`."""
    query = "SELECT server_id, digest, precedence, registry_name FROM catalogue_servers WHERE origin = ?"
    return connection.stream_rows(query, (origin,))


def stream_entry_sources(connection: Connection, origin: str) -> Iterator[tuple[str, bytes, str, bytes]]:
    """Iterate over the ID, digest, source and body of the entries of `origin`, in insertion order."""
    query = """SELECT entry_id, digest, coalesce(source, ''), body FROM catalogue_entries
WHERE origin = ? ORDER BY position"""
    return connection.stream_rows(query, (origin,))


def stream_source_entries(connection: Connection, source: str) -> Iterator[tuple[str, bytes]]:
    """Iterate over the ID and body of the local entries of `source`."""
    query = "SELECT entry_id, body FROM catalogue_entries WHERE origin = ? AND source = ?"
    return connection.stream_rows(query, (LOCAL, source))


def list_outdated_origins(connection: Connection) -> dict[str, int | None]:
    """Return the version of each origin whose servers are outdated, or None if it has been deleted."""
    derived: dict[str, int] = dict(connection.fetch_all(_DERIVED_ORIGINS.select))
    current = {origin.origin: origin.version for origin in entry_store.list_origins(connection)}
    return {
        origin: current.get(origin)
        for origin in derived | current
        if derived.get(origin) != current.get(origin)
    }


def save_derived_version(connection: Connection, origin: str, version: int | None) -> None:
    """Record that the servers of `origin` match its `version`, which is None if it has been deleted."""
    connection.execute("DELETE FROM catalogue_server_origins WHERE origin = ?", (origin,))
    if version is not None:
        connection.execute(_DERIVED_ORIGINS.insert, (origin, version))


def mark_records_changed(connection: Connection) -> None:
    """Make the local servers outdated, although their entries may be unchanged."""
    save_derived_version(connection, LOCAL, 0)


def get_generation(connection: Connection) -> int:
    """Return a number that increases with each committed change of entries, records or servers."""
    return int(connection.fetch_scalar("SELECT coalesce(max(generation), 0) FROM catalogue_generation"))
