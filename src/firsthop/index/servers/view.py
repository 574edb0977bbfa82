"""Reads servers and agents, each with its origin, entries and records. These functions block.

Await `ServerViewUpdater.wait_until_current` first. A withdrawal needs no update: it applies on every read.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from firsthop.descriptors.json_documents import JsonObject, get_string
from firsthop.descriptors.read_result import Record
from firsthop.index.context import Index
from firsthop.index.listings.visibility import find_hidden_entry_ids
from firsthop.index.registry.transaction import Fingerprinter
from firsthop.store import entry_store, record_store, server_store
from firsthop.store.database import Connection
from firsthop.store.entry_store import LOCAL
from firsthop.store.listing_fetch_store import SOURCE_PREFIX as LISTING_PREFIX
from firsthop.store.record_store import RecordKey, compute_id
from firsthop.store.server_store import Precedence, ServerRow

MIRROR_PREFIX = "mirror:"
"""The stored source of a mirror is this prefix and its URL."""
# These sources cannot add entries or versions to the servers of another source.
_ISOLATED_PREFIXES = (MIRROR_PREFIX, LISTING_PREFIX, "token:")

encode_record = msgspec.msgpack.Encoder().encode
decode_record = msgspec.msgpack.Decoder(Record).decode


class ServerView(msgspec.Struct):
    """One server or agent. A peer's entries are unvalidated: any optional member may have any type."""

    origin: str
    """`LOCAL`, or the URL of a peer."""
    server_id: str
    """Stable, URL-safe and unique within the origin."""
    precedence: Precedence
    mirror_url: str | None
    """The registry that a mirrored server comes from."""
    registry_name: str | None
    changed_at: float
    entries: dict[str, JsonObject]
    """Its skills or tools by entry ID, in insertion order."""
    records: list[Record]
    """The versions of its source's document. Empty for a peer's server, and for plain entries."""

    @property
    def newest_entry(self) -> JsonObject:
        """The entry that was added last, from which to take the members that describe the whole server."""
        return next(reversed(self.entries.values()))

    @property
    def latest_record(self) -> Record | None:
        """The record from which `newest_entry` was derived."""
        version = get_string(self.newest_entry, "version") if self.entries else ""
        return max(
            self.records, key=lambda record: (record.version == version, record.is_latest), default=None
        )


class ServerIdentity(msgspec.Struct, frozen=True):
    """What the entries of one server have in common."""

    server_id: str
    precedence: Precedence
    record_id: str
    """The ID of its records, or ""."""


class _GroupingMembers(msgspec.Struct):
    record_key: Any = None
    product_id: Any = None
    subject: Any = None
    subject_type: Any = None


_decode_grouping_members = msgspec.json.Decoder(_GroupingMembers).decode


def identify_server(origin: str, source: str, entry_id: str, body: bytes) -> ServerIdentity:
    """Return the server of the entry `body`. `source` is the entry's stored source, or ""."""
    members = _decode_grouping_members(body)
    record_id = compute_id(str(members.record_key)) if members.record_key else ""
    group = record_id or str(members.product_id or entry_id)
    subject = f"{members.subject_type} {members.subject}" if members.subject and members.subject_type else ""
    if origin != LOCAL:
        return ServerIdentity(compute_id(subject, group), Precedence.PEER, "")
    if source.startswith(MIRROR_PREFIX):
        return identify_mirrored_server(source, record_id)
    precedence = Precedence.LISTING if subject else Precedence.OPERATOR
    return ServerIdentity(
        compute_id(source if subject or source.startswith(_ISOLATED_PREFIXES) else "", group),
        precedence,
        record_id,
    )


def identify_mirrored_server(source: str, record_id: str) -> ServerIdentity:
    """Return the server of a mirror's record, which may have no entry."""
    return ServerIdentity(compute_id(source, record_id), Precedence.MIRROR, record_id)


def get_record_key(record: Record, source: str) -> RecordKey:
    """Return the key under which `record` of `source` is stored."""
    return RecordKey(compute_id(record.key), source, compute_id(record.version))


def is_record_source(precedence: int, server_source: str, record_source: str) -> bool:
    """Return whether a server uses the records of `record_source`. The operator's sources share theirs."""
    return record_source == server_source or (
        precedence == Precedence.OPERATOR
        and not any(source.startswith(_ISOLATED_PREFIXES) for source in (server_source, record_source))
    )


def list_servers(
    connection: Connection,
    index: Index,
    limit: int,
    after: tuple[str, str] = ("", ""),
    origin: str | None = None,
) -> list[ServerView]:
    """Return up to `limit` served servers whose `(origin, server_id)` follows `after`, in that order.

    `origin` restricts the result to `LOCAL` or to one peer.
    """
    served_rows: list[ServerRow] = []
    while len(served_rows) < limit and (
        rows := server_store.list_stored_servers(connection, index.clock(), after, limit, origin)
    ):
        served_rows += filter_served(connection, index, rows)
        after = rows[-1].origin, rows[-1].server_id
    return load_views(connection, served_rows[:limit], index)


def find_entry_servers(
    connection: Connection, index: Index, entry_keys: Iterable[tuple[str, str]]
) -> dict[tuple[str, str], ServerView]:
    """Return the server of each served entry in `entry_keys`, which are pairs of origin and entry ID."""
    entry_ids_by_origin = defaultdict[str, list[str]](list)
    for origin, entry_id in entry_keys:
        entry_ids_by_origin[origin].append(entry_id)
    views_by_key: dict[tuple[str, str], ServerView] = {}
    for origin, entry_ids in entry_ids_by_origin.items():
        states = entry_store.get_entry_states(connection, origin, entry_ids)
        server_ids = {
            identify_server(origin, states[entry_id].source or "", entry_id, body).server_id
            for entry_id, _, body in entry_store.get_entries(connection, origin, entry_ids)
        }
        rows = server_store.get_stored_servers(connection, index.clock(), origin, server_ids)
        for view in load_views(connection, filter_served(connection, index, rows), index):
            views_by_key |= {(origin, entry_id): view for entry_id in view.entries.keys() & states.keys()}
    return views_by_key


def find_name_owners(
    connection: Connection, index: Index, registry_names: Iterable[str]
) -> dict[str, ServerRow]:
    """Return, for each of `registry_names` that a visible server has, the one with the best precedence."""
    rows = _filter_visible(
        connection, index, server_store.get_named_servers(connection, index.clock(), registry_names)
    )
    rows.sort(key=lambda row: (row.precedence, row.origin, row.server_id), reverse=True)
    return {row.registry_name or "": row for row in rows}


def filter_served(connection: Connection, index: Index, rows: list[ServerRow]) -> list[ServerRow]:
    """Return those of `rows` that are visible, and whose name no other server takes."""
    owners = find_name_owners(connection, index, {row.registry_name for row in rows if row.registry_name})
    unnamed_rows = _filter_visible(connection, index, [row for row in rows if not row.registry_name])
    served_rows = {*owners.values(), *unnamed_rows}
    return [row for row in rows if row in served_rows]


def _filter_visible(connection: Connection, index: Index, rows: list[ServerRow]) -> list[ServerRow]:
    local_ids = [row.entry_id for row in rows if row.entry_id and row.origin == LOCAL]
    entries = entry_store.get_entries(connection, LOCAL, local_ids)
    hidden_ids = find_hidden_entry_ids(connection, Fingerprinter(index), entries, index.clock())
    return [row for row in rows if row.origin != LOCAL or row.entry_id not in hidden_ids]


def _load_entries(
    connection: Connection, rows: Sequence[ServerRow], index: Index | None
) -> dict[tuple[str, str], JsonObject]:
    documents = {}
    for origin in {row.origin for row in rows}:
        entry_ids = [entry_id for row in rows if row.origin == origin for entry_id in row.entry_ids.split()]
        entries = entry_store.get_entries(connection, origin, entry_ids)
        hidden_ids = set()
        if index and origin == LOCAL:
            hidden_ids = find_hidden_entry_ids(connection, Fingerprinter(index), entries, index.clock())
        for entry_id, _, body in entries:
            if entry_id not in hidden_ids:
                documents[origin, entry_id] = msgspec.json.decode(body)
    return documents


def load_views(
    connection: Connection, rows: Sequence[ServerRow], index: Index | None = None
) -> list[ServerView]:
    """Return a view for each of `rows`, without the entries that are hidden in `index` if it is given."""
    documents = _load_entries(connection, rows, index)
    bodies_by_id = defaultdict[str, list[tuple[str, bytes]]](list)
    for key, body in record_store.get_bodies(connection, {row.record_id for row in rows} - {""}).items():
        bodies_by_id[key.record_id].append((key.source, body))
    return [
        ServerView(
            row.origin,
            row.server_id,
            Precedence(row.precedence),
            row.source.removeprefix(MIRROR_PREFIX) if row.precedence == Precedence.MIRROR else None,
            row.registry_name,
            row.changed_ms / 1000,
            {
                id_: documents[row.origin, id_]
                for id_ in row.entry_ids.split()
                if (row.origin, id_) in documents
            },
            _select_records(row, bodies_by_id[row.record_id]),
        )
        for row in rows
    ]


def _select_records(row: ServerRow, sources_and_bodies: list[tuple[str, bytes]]) -> list[Record]:
    """Return one record for each version, preferably from the source of the server's entries."""
    records = (
        decode_record(body)
        for source, body in sorted(sources_and_bodies, key=lambda pair: (pair[0] == row.source, pair[0]))
        if is_record_source(row.precedence, row.source, source)
    )
    return list({record.version: record for record in records}.values())
