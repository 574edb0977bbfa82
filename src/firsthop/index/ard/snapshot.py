"""An in-memory copy of the filterable members of all ARD entries. It includes hidden ones."""

from itertools import batched
from typing import NamedTuple

from firsthop.index.ard.entries import render_entry
from firsthop.index.ard.messages import ArdEntry
from firsthop.index.context import Index
from firsthop.index.search.matches import is_searchable
from firsthop.index.servers import view
from firsthop.store import entry_store, server_store
from firsthop.store.database import Connection
from firsthop.store.record_store import MAX_IDS_PER_QUERY
from firsthop.store.server_store import ServerRow


class IndexedServer(NamedTuple):
    """A server, and its ARD entry without `data`."""

    row: ServerRow
    summary: ArdEntry


class ArdSnapshot(NamedTuple):
    """The servers at one `version` of the catalogue."""

    version: object
    summaries: dict[ServerRow, ArdEntry]
    servers: list[IndexedServer]
    """Without those whose identifier belongs to an origin or a source with better precedence."""
    servers_by_entry: dict[tuple[str, str], IndexedServer]
    """`servers` by origin and entry ID."""


EMPTY_SNAPSHOT = ArdSnapshot(None, {}, [], {})


def update_snapshot(connection: Connection, index: Index, previous: ArdSnapshot) -> ArdSnapshot:
    """Return the current snapshot. Only servers that have changed since `previous` are rendered."""
    now, url = index.clock(), index.identity.url
    origins = {
        origin.origin: origin.version
        for origin in entry_store.list_origins(connection)
        if is_searchable(origin, now)
    }
    version = server_store.get_generation(connection), origins
    if version == previous.version:
        return previous
    rows = server_store.list_stored_servers(connection, now, ("", ""), entry_store.NO_LIMIT)
    summaries = {row: previous.summaries[row] for row in rows if row in previous.summaries}
    for batch in batched([row for row in rows if row not in summaries], MAX_IDS_PER_QUERY, strict=False):
        for row, server in zip(batch, view.load_views(connection, batch), strict=True):
            if server.entries:
                summaries[row] = render_entry(server, url)
                summaries[row].pop("data", None)
    owners: dict[str, tuple[int, str]] = {}
    for row, summary in summaries.items():
        owner = row.precedence, row.origin
        owners[summary["identifier"]] = min(owner, owners.get(summary["identifier"], owner))
    servers = [
        IndexedServer(row, summary)
        for row, summary in summaries.items()
        if owners[summary["identifier"]] == (row.precedence, row.origin)
    ]
    servers_by_entry = {
        (server.row.origin, entry_id): server
        for server in servers
        for entry_id in server.row.entry_ids.split()
    }
    return ArdSnapshot(version, summaries, servers, servers_by_entry)
