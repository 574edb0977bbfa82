"""Derives the stored servers and releases from entries and records, and writes only the differences."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import batched

from firsthop.index.context import Index
from firsthop.index.servers import view
from firsthop.index.servers.registry_names import choose_registry_name
from firsthop.index.servers.releases import create_releases, get_index_id
from firsthop.index.servers.tombstones import create_tombstones
from firsthop.index.servers.view import ServerIdentity, ServerView
from firsthop.store import record_store, release_store, server_store
from firsthop.store.database import Connection
from firsthop.store.entry_store import LOCAL
from firsthop.store.record_store import MAX_IDS_PER_QUERY, RecordKey, compute_digest
from firsthop.store.release_store import ReleaseRow, ReleaseState
from firsthop.store.server_store import Precedence, ServerRow
from firsthop.store.staged_write import StagedWrite, open_staged_write
from firsthop.store.versioned_tables import RECORDS, RELEASES, SERVERS


class ServerViewUpdater:
    """Keeps the servers of `index` current, with at most one update at a time in this process."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._task: asyncio.Task[None] | None = None

    async def wait_until_current(self) -> None:
        """Update the servers if they are outdated. After `search_wait`, return and let the update continue.

        Raises Unavailable if the database fails.
        """
        if not await self._index.db.run_read_transaction(server_store.list_outdated_origins):
            return
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(asyncio.to_thread(update_servers, self._index))
        for task in (await asyncio.wait([self._task], timeout=self._index.limits.search_wait))[0]:
            task.result()


def update_servers(index: Index) -> None:
    """Derive the servers of each origin that has changed. Blocks, and raises Unavailable."""
    with index.db.read() as connection:
        outdated_origins = server_store.list_outdated_origins(connection)
    for origin in outdated_origins:
        with open_staged_write(index.db) as write:
            # Another process may have updated the origin before the lease was acquired.
            with index.db.read() as connection:
                versions = server_store.list_outdated_origins(connection)
            if origin in versions:
                _OriginUpdate(index, write, origin).stage_changes()
                with write.commit() as connection:
                    server_store.save_derived_version(connection, origin, versions[origin])


@dataclass(slots=True)
class _Group:
    """The entries of one server, and the digests of these and of its records."""

    identity: ServerIdentity
    source: str
    entry_ids: list[str] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)

    def compute_digest(self) -> bytes:
        return compute_digest(b"".join([self.source.encode(), *sorted(self.digests)]))


def _group_entries(connection: Connection, origin: str) -> dict[str, _Group]:
    groups: dict[str, _Group] = {}
    for entry_id, digest, source, body in server_store.stream_entry_sources(connection, origin):
        identity = view.identify_server(origin, source, entry_id, body)
        group = groups.setdefault(identity.server_id, _Group(identity, source))
        group.source = source
        group.entry_ids.append(entry_id)
        group.digests.append(digest)
    return groups


def _assign_records(connection: Connection, groups: dict[str, _Group]) -> list[RecordKey]:
    """Add each record's digest to its server in `groups`. Return the records that belong to no server."""
    groups_by_record_id = defaultdict[str, list[_Group]](list)
    for group in groups.values():
        groups_by_record_id[group.identity.record_id].append(group)
    orphan_keys = []
    for record_id, source, version_id, digest in record_store.stream_digests(connection):
        if source.startswith(view.MIRROR_PREFIX):
            identity = view.identify_mirrored_server(source, record_id)
            owners = [groups.setdefault(identity.server_id, _Group(identity, source))]
        else:
            owners = [
                group
                for group in groups_by_record_id[record_id]
                if view.is_record_source(group.identity.precedence, group.source, source)
            ]
        for group in owners:
            group.digests.append(digest)
        if not owners:
            orphan_keys.append(RecordKey(record_id, source, version_id))
    return orphan_keys


class _OriginUpdate:
    """Stages the changed servers and releases of `origin` in `write`."""

    def __init__(self, index: Index, write: StagedWrite, origin: str) -> None:
        self._index, self._write, self._origin = index, write, origin
        self._stored_digests: dict[str, bytes] = {}
        self._server_ids_by_name: dict[tuple[int, str], str] = {}
        with index.db.read() as connection:
            self._now_ms = max(int(index.clock() * 1000), release_store.get_last_change_ms(connection) + 1)

    def stage_changes(self) -> None:
        with self._index.db.read() as connection:
            groups = _group_entries(connection, self._origin)
            orphan_keys = _assign_records(connection, groups) if self._origin == LOCAL else []
            for server_id, digest, precedence, name in server_store.stream_states(connection, self._origin):
                self._stored_digests[server_id] = digest
                if name and server_id in groups:
                    self._server_ids_by_name[precedence, name] = server_id
        self._write.delete_rows(RECORDS, orphan_keys)
        changed_ids = [
            *(self._stored_digests.keys() - groups.keys()),
            *(
                id_
                for id_, group in groups.items()
                if group.compute_digest() != self._stored_digests.get(id_)
            ),
        ]
        for server_ids in batched(changed_ids, MAX_IDS_PER_QUERY, strict=False):
            self._stage_servers(server_ids, [groups[id_] for id_ in server_ids if id_ in groups])

    def _stage_servers(self, server_ids: tuple[str, ...], groups: list[_Group]) -> None:
        rows = list(map(self._create_row, groups))
        with self._index.db.read() as connection:
            views = view.load_views(connection, rows)
            stored_releases = release_store.get_server_releases(connection, self._origin, server_ids)
        for server in views:
            server.registry_name = self._assign_name(server)
        self._write.delete_rows(
            SERVERS, ((self._origin, id_) for id_ in server_ids if id_ in self._stored_digests)
        )
        self._write.insert_rows(
            SERVERS,
            (
                row._replace(registry_name=server.registry_name)
                for row, server in zip(rows, views, strict=True)
            ),
        )
        self._stage_releases(views, {release[:4]: release for release in stored_releases})

    def _create_row(self, group: _Group) -> ServerRow:
        return ServerRow(
            self._origin,
            group.identity.server_id,
            group.compute_digest(),
            int(group.identity.precedence),
            group.source,
            group.identity.record_id,
            None,
            group.entry_ids[-1] if group.entry_ids else None,
            self._now_ms,
            " ".join(group.entry_ids),
        )

    def _assign_name(self, server: ServerView) -> str | None:
        """Return the registry name of `server`, with a suffix if a different server of its kind has it."""
        name = choose_registry_name(server)
        if name is None or server.precedence == Precedence.MIRROR:
            return name
        owner_id = self._server_ids_by_name.setdefault((server.precedence, name), server.server_id)
        return name if owner_id == server.server_id else f"{name[:191]}-{server.server_id[:8]}"

    def _stage_releases(self, views: list[ServerView], stored: dict[tuple[object, ...], ReleaseRow]) -> None:
        new_rows, obsolete_keys, index_id = [], [], get_index_id(self._index)
        for server in views:
            for row in create_releases(server, index_id, self._now_ms, stored):
                previous = stored.pop(row[:4], None)
                if previous is None or previous.digest != row.digest:
                    new_rows.append(row)
                    obsolete_keys += [row[:4]] if previous else []
        replaced_ids = {row.server_id for row in new_rows if row.is_latest}
        removed_rows = [
            row._replace(is_latest=int(row.is_latest and row.server_id not in replaced_ids))
            for row in stored.values()
            if row.state != ReleaseState.TOMBSTONE
        ]
        self._write.delete_rows(RELEASES, [*obsolete_keys, *(row[:4] for row in removed_rows)])
        self._write.insert_rows(
            RELEASES, [*new_rows, *create_tombstones(self._index, removed_rows, self._now_ms)]
        )
