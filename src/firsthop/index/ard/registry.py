"""Search, explore and list. Candidates come from the snapshot, and visibility is read for every request."""

import asyncio
import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from itertools import batched, count

import msgspec

from firsthop.core.errors import MalformedRequest
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.keys import decode_base64url, encode_base64url
from firsthop.core.search import ANY_ORIGIN, LOCAL_ORIGIN, SearchQuery
from firsthop.descriptors.json_documents import as_string_list
from firsthop.descriptors.media_types import canonicalize_media_type
from firsthop.index.ard import filters, messages
from firsthop.index.ard.entries import TYPES_BY_PROTOCOL, render_entry
from firsthop.index.ard.manifest import list_referrals
from firsthop.index.ard.messages import ArdEntry, ArdQuery
from firsthop.index.ard.snapshot import EMPTY_SNAPSHOT, ArdSnapshot, IndexedServer, update_snapshot
from firsthop.index.context import Index
from firsthop.index.search.service import CatalogueSearch
from firsthop.index.servers import view
from firsthop.index.servers.derivation import ServerViewUpdater
from firsthop.store.database import Connection
from firsthop.store.record_store import MAX_IDS_PER_QUERY
from firsthop.store.server_store import ServerRow

_DEFAULT_SEARCH_PAGE_SIZE, _DEFAULT_LIST_PAGE_SIZE = 10, 20
_ORDER = re.compile(r"\s*(\w*)(?:\s+(asc|desc))?\s*", re.IGNORECASE)
_SORT_MEMBERS = {
    **dict.fromkeys(("", "identifier"), "identifier"),
    **dict.fromkeys(("displayName", "display_name", "name"), "displayName"),
    **dict.fromkeys(("updatedAt", "updated_at"), "updatedAt"),
}

type _SortKey = tuple[str, str, str]


class ArdRegistry:
    """Answers ARD requests from the servers of `index`, as `search` ranks their entries.

    Every method raises MalformedRequest for an invalid request, and Unavailable.
    """

    def __init__(self, index: Index, search: CatalogueSearch, server_view: ServerViewUpdater) -> None:
        self._index, self._search, self._server_view = index, search, server_view
        self._run_transaction = index.db.run_read_transaction
        self._snapshot, self._snapshot_lock = EMPTY_SNAPSHOT, asyncio.Lock()
        self._scan_lock = asyncio.Lock()
        """Limits scans of the whole snapshot to one thread, so that they cannot occupy the pool."""

    async def search_entries(self, request: messages.ArdSearchRequest) -> messages.ArdSearchResponse:
        """Return one page of the entries that match `request`. A server ranks as its best skill or tool."""
        if not (request.query.text or "").strip():
            raise MalformedRequest("query.text is required; GET /agents lists entries without a text")
        page_size = min(request.page_size or _DEFAULT_SEARCH_PAGE_SIZE, self._index.limits.search_page)
        offset = _decode_page_token(request.page_token, int) if request.page_token else 0
        if offset < 0:
            raise _create_page_token_error()
        referrals = await self._run_transaction(list_referrals) if request.federation == "referrals" else {}
        hub = LOCAL_ORIGIN if request.federation == "none" else ANY_ORIGIN
        scores: dict[ServerRow, float] = {}
        async with aclosing(self._iterate_matches(request.query, hub)) as batches:
            async for batch in batches:
                scores |= {server.row: score for server, score in batch if server.row.origin not in referrals}
                if len(scores) > offset + page_size:
                    break
        entries = await self._run_transaction(self._render_entries, list(scores)[offset : offset + page_size])
        return messages.ArdSearchResponse(
            [
                entry | {"score": round(100 * scores[row]), "source": entry["metadata"]["firsthopOrigin"]}
                for row, entry in entries.items()
            ],
            list(referrals.values()) if request.federation == "referrals" else None,
            _encode_page_token(offset + page_size) if len(scores) > offset + page_size else None,
        )

    async def explore_entries(self, request: messages.ArdExploreRequest) -> messages.ArdExploreResponse:
        """Return the facets of all entries that match `request`."""
        query = request.query or ArdQuery()
        is_match = filters.compile_filter(query)
        paths = [
            (facet, filters.FieldPath(facet.field, query.context)) for facet in request.result_type.facets
        ]
        if (query.text or "").strip():
            servers = [
                server async for batch in self._iterate_matches(query, ANY_ORIGIN) for server, _ in batch
            ]
        else:
            servers = (await self._get_snapshot()).servers

        def compute_facets(connection: Connection) -> dict[str, messages.Facet]:
            matches = self._filter_served(connection, [item for item in servers if is_match(item.summary)])
            entries = [server.summary for server in matches]
            return {facet.field: filters.compute_facet(facet, path, entries) for facet, path in paths}

        async with self._scan_lock:
            return messages.ArdExploreResponse(await self._run_transaction(compute_facets))

    async def list_entries(self, query: messages.ArdListQuery) -> messages.ArdListResponse:
        """Return one page of the entries that match `query`. Changes between pages shift no other entry."""
        is_match, (member, is_descending) = (
            filters.compile_list_filter(query.filter),
            _parse_order(query.order_by),
        )
        page_size = min(query.page_size or _DEFAULT_LIST_PAGE_SIZE, self._index.limits.search_page)
        last_key = _decode_page_token(query.page_token, tuple[str, str, str]) if query.page_token else None
        servers = (await self._get_snapshot()).servers

        def get_sort_key(server: IndexedServer) -> _SortKey:
            return server.summary[member][:200].casefold(), server.row.origin, server.row.server_id

        def is_remaining(server: IndexedServer) -> bool:
            key = get_sort_key(server)
            return last_key is None or (key < last_key if is_descending else key > last_key)

        def read_page(connection: Connection) -> messages.ArdListResponse:
            candidates = [server for server in servers if is_remaining(server) and is_match(server.summary)]
            candidates.sort(key=get_sort_key, reverse=is_descending)
            page = self._filter_served(connection, candidates, page_size + 1)
            entries = self._render_entries(connection, [server.row for server in page[:page_size]])
            token = _encode_page_token(get_sort_key(page[page_size - 1])) if len(page) > page_size else None
            return messages.ArdListResponse(list(entries.values()), token)

        async with self._scan_lock:
            return await self._run_transaction(read_page)

    async def _get_snapshot(self) -> ArdSnapshot:
        await self._server_view.wait_until_current()
        async with self._snapshot_lock:
            self._snapshot = await self._run_transaction(update_snapshot, self._index, self._snapshot)
            return self._snapshot

    async def _iterate_matches(
        self, query: ArdQuery, hub: str
    ) -> AsyncGenerator[list[tuple[IndexedServer, float]]]:
        """Yield batches of the served servers that match `query`, best first, with their scores."""
        is_match, snapshot = filters.compile_filter(query), await self._get_snapshot()
        seen_rows: set[ServerRow] = set()
        for offset in count(0, self._index.limits.search_page):
            results = await self._search.search_entries(
                SearchQuery(query.text or "", hub, limit=0, offset=offset, protocol=_get_protocol(query))
            )
            servers, scores = [], {}
            for match in results.matches:
                server = snapshot.servers_by_entry.get((match.source_hub or "", match.id or ""))
                if server and server.row not in seen_rows and is_match(server.summary):
                    seen_rows.add(server.row)
                    servers.append(server)
                    scores[server.row] = match.score or 0
            servers = await self._run_transaction(self._filter_served, servers)
            yield [(server, scores[server.row]) for server in servers]
            if not results.has_more:
                return

    def _filter_served(
        self, connection: Connection, servers: Sequence[IndexedServer], limit: int | None = None
    ) -> list[IndexedServer]:
        served: list[IndexedServer] = []
        for batch in batched(servers, limit or MAX_IDS_PER_QUERY, strict=False):
            rows = set(view.filter_served(connection, self._index, [server.row for server in batch]))
            served += [server for server in batch if server.row in rows]
            if limit and len(served) >= limit:
                break
        return served

    def _render_entries(self, connection: Connection, rows: list[ServerRow]) -> dict[ServerRow, ArdEntry]:
        servers = zip(rows, view.load_views(connection, rows, self._index), strict=True)
        return {
            row: render_entry(server, self._index.identity.url) for row, server in servers if server.entries
        }


def _get_protocol(query: ArdQuery) -> str:
    """Return the only protocol that the `type` filter permits, which then applies before ranking, or ""."""
    types = set(map(canonicalize_media_type, as_string_list((query.filter or {}).get("type"))))
    return next((protocol for protocol, type_ in TYPES_BY_PROTOCOL.items() if types == {type_}), "")


def _parse_order(order_by: str) -> tuple[str, bool]:
    if not (match := _ORDER.fullmatch(order_by.strip())) or match[1] not in _SORT_MEMBERS:
        raise MalformedRequest(
            f"orderBy {format_truncated_repr(order_by)} is not identifier, displayName or updatedAt, "
            "optionally followed by DESC"
        )
    return _SORT_MEMBERS[match[1]], (match[2] or "").lower() == "desc"


def _encode_page_token(position: object) -> str:
    return encode_base64url(msgspec.json.encode(position))


def _decode_page_token[T](token: str, position_type: type[T]) -> T:
    try:
        return msgspec.json.decode(decode_base64url(token), type=position_type)
    except ValueError:
        raise _create_page_token_error() from None


def _create_page_token_error() -> MalformedRequest:
    return MalformedRequest("pageToken is not a token from a previous response of this endpoint")
