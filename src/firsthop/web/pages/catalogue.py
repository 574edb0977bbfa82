"""The catalogue pages: search results grouped by server, and the details of one entry."""

from decimal import Decimal
from typing import Annotated, Literal, NamedTuple

import msgspec

from firsthop.core.errors import MalformedRequest, NotFound
from firsthop.core.search import ANY_ORIGIN, LOCAL_ORIGIN, SearchMatch, SearchQuery, SearchResults
from firsthop.core.subjects import Subject
from firsthop.core.targets import Target
from firsthop.descriptors.json_documents import get_string
from firsthop.index.listings.queue import find_entry_target
from firsthop.index.search.matches import is_searchable
from firsthop.index.servers.view import find_entry_servers
from firsthop.store import entry_store
from firsthop.store.database import Connection
from firsthop.web.http import Request, Response, Route
from firsthop.web.pages import input_table
from firsthop.web.pages.parameters import Offset, parse_page_query
from firsthop.web.pages.snippets import create_snippets
from firsthop.web.services import WebServices

_SUMMARY_INPUT_COUNT = 8
_MAX_SUMMARY_INPUTS = 40

type _Protocol = Annotated[str, msgspec.Meta(max_length=64)]


class _SearchPageQuery(msgspec.Struct):
    q: str = ""
    origin: str = ""
    protocol: _Protocol = ""
    offset: Offset = 0


class _EntryPageQuery(msgspec.Struct):
    """An entry, and the search to return to, whose `origin` is `search_origin` here."""

    id: str
    origin: str = LOCAL_ORIGIN
    q: str = ""
    search_origin: str = ""
    protocol: _Protocol = ""
    offset: Offset = 0


class _ResultRow(NamedTuple):
    match: SearchMatch
    inputs: list[input_table.InputRow]
    """The required inputs, and the first optional ones."""
    omitted_count: int


class _CataloguePages:
    def __init__(self, services: WebServices) -> None:
        self._services, self._index = services, services.index

    async def show_results(self, request: Request) -> Response:
        self._services.search_rate_limiter.consume_token(request.client)
        query, now = parse_page_query(request, _SearchPageQuery), self._index.clock()
        origins = await self._index.db.run_read_transaction(entry_store.list_origins)
        searchable_origins = [origin.origin for origin in origins if is_searchable(origin, now)]
        origin_error: Literal["invalid", "unknown", "expired"] | None = None
        try:
            hub = SearchQuery(hub=query.origin).to_normalized(self._index.limits).hub
        except MalformedRequest:
            origin_error = "invalid"
        else:
            query.origin = {ANY_ORIGIN: "", self._index.identity.url: LOCAL_ORIGIN}.get(hub, hub)
            if query.origin not in ("", LOCAL_ORIGIN, *searchable_origins):
                has_entries = any(origin.origin == hub and origin.entry_count for origin in origins)
                origin_error = "expired" if has_entries else "unknown"
        if origin_error:
            results = SearchResults(matches=[], total=0, limit=0, has_more=False)
        else:
            results = await self._services.search.search_entries(
                SearchQuery(query.q, query.origin, offset=query.offset, protocol=query.protocol)
            )
        return self._services.renderer.render_page(
            "catalogue",
            query=query,
            results=results,
            groups=_group_by_server(results.matches),
            origins=searchable_origins,
            origin_error=origin_error,
        )

    async def show_entry(self, request: Request) -> Response:
        self._services.search_rate_limiter.consume_token(request.client)
        query = parse_page_query(request, _EntryPageQuery)
        try:
            match = await self._services.search.get_entry(query.origin, query.id)
        except NotFound:
            raise NotFound(
                "this entry is not in the catalogue. It may have been withdrawn or renamed"
            ) from None
        await self._services.server_view.wait_until_current()
        target, siblings = await self._index.db.run_read_transaction(self._read_related, query)
        inputs, price = input_table.list_inputs(match.input_schema), match.price_per_call_usd
        return self._services.renderer.render_page(
            "entry",
            query=query,
            match=match,
            target=target,
            identity=target and str(Subject(target.subject_type, target.subject)),
            siblings=siblings,
            inputs=inputs,
            max_inputs=input_table.MAX_ROWS,
            snippets=create_snippets(match, inputs),
            price=None if price is None else f"{Decimal(repr(price)).normalize():f}",
        )

    def _read_related(
        self, connection: Connection, query: _EntryPageQuery
    ) -> tuple[Target | None, dict[str, str]]:
        """Return the binding that listed the entry, and the names of its server's other entries by ID."""
        key, is_local = (query.origin, query.id), query.origin == LOCAL_ORIGIN
        server = find_entry_servers(connection, self._index, [key]).get(key)
        entries = server.entries if server else {}
        return (
            find_entry_target(connection, query.id, self._index.clock()) if is_local else None,
            {
                entry_id: get_string(entry, "name")
                for entry_id, entry in entries.items()
                if entry_id != query.id
            },
        )


def _group_by_server(matches: list[SearchMatch]) -> list[list[_ResultRow]]:
    """Group `matches` by their server or agent, in the order of each group's best match."""
    groups: dict[object, list[_ResultRow]] = {}
    for match in matches:
        inputs = input_table.list_inputs(match.input_schema, max_depth=0)
        count = min(max(sum(row.is_required for row in inputs), _SUMMARY_INPUT_COUNT), _MAX_SUMMARY_INPUTS)
        server_key = (match.subject, match.server, match.product_id) if match.server else match.id
        row = _ResultRow(match, inputs[:count], len(inputs[count:]))
        groups.setdefault((match.source_hub, server_key), []).append(row)
    return list(groups.values())


def create_routes(services: WebServices) -> list[Route]:
    """Return the routes under /capabilities."""
    renderer, pages = services.renderer, _CataloguePages(services)
    return [
        renderer.create_route("GET", "/capabilities", pages.show_results),
        renderer.create_route("GET", "/capabilities/entry", pages.show_entry),
    ]
