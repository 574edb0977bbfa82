"""The operator's catalogue API: the HTTP equivalent of `firsthop catalogue`."""

import asyncio
from functools import partial
from typing import Annotated, Any

import msgspec

from firsthop.index.catalogue import local_entries
from firsthop.index.catalogue.sources import SourceManager, SourceStatus, list_source_statuses
from firsthop.index.context import Index
from firsthop.index.operator_tokens import OperatorTokens
from firsthop.web.http import Request, Response, Route, build_json_response
from firsthop.web.services import WebServices

_ENTRIES_PATH, _SOURCES_PATH = "/admin/catalogue/entries", "/admin/catalogue/sources"


class EntryPageQuery(msgspec.Struct):
    """Pagination of the entry list."""

    offset: Annotated[int, msgspec.Meta(ge=0, le=2**53)] = 0
    limit: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 100


class ServerQuery(msgspec.Struct):
    """The server that the entries belong to, if any."""

    server: str | None = None


class SourceQuery(msgspec.Struct):
    """The URL of an existing source."""

    url: str


class NewSource(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    """A source to add, and the interval at which to refetch it."""

    url: str
    refresh_seconds: Annotated[float, msgspec.Meta(ge=0)] | None = None


class SourceList(msgspec.Struct):
    """The status of every source."""

    sources: list[SourceStatus]


class _AdminHandlers:
    def __init__(self, index: Index, sources: SourceManager, tokens: OperatorTokens) -> None:
        self._index, self._sources, self._tokens = index, sources, tokens

    async def authorize_operator(self, request: Request) -> None:
        await self._tokens.authorize_token(request.bearer_token)

    async def authorize_source(self, request: Request) -> None:
        await self._get_token_source(request)

    async def _get_token_source(self, request: Request) -> str | None:
        return (await self._tokens.authorize_token(request.bearer_token, "source")).source

    async def list_entries(self, request: Request) -> Response:
        if self._index.settings.catalogue_token:  # a source's token must not read a private catalogue
            await self.authorize_operator(request)
        page = request.parse_query(EntryPageQuery)
        return build_json_response(
            await self._index.db.run_read_transaction(local_entries.list_entries, page.offset, page.limit)
        )

    async def add_entries(self, request: Request) -> Response:
        server, token_source = request.parse_query(ServerQuery).server, await self._get_token_source(request)
        return build_json_response(await self._sources.add_upload(request.body, server, token_source))

    async def remove_entry(self, request: Request) -> Response:
        names, server = [request.path_parameters["entry"]], request.parse_query(ServerQuery).server
        source = await self._get_token_source(request)
        return build_json_response(
            await asyncio.to_thread(local_entries.remove_entries, self._index, names, server, source)
        )

    async def list_sources(self, request: Request) -> Response:
        return build_json_response(
            SourceList(await self._index.db.run_read_transaction(list_source_statuses))
        )

    async def add_source(self, request: Request) -> Response:
        source = request.parse_json(NewSource)
        return build_json_response(
            await self._sources.add_source(source.url, source.refresh_seconds, trusted=False)
        )

    async def remove_source(self, request: Request) -> Response:
        return build_json_response(
            await asyncio.to_thread(self._sources.remove_source, request.parse_query(SourceQuery).url)
        )


def create_admin_routes(services: WebServices) -> list[Route]:
    """Return the routes under /admin/catalogue. Those for entries also accept the scope "source"."""
    index = services.index
    handlers = _AdminHandlers(index, services.sources, services.operator_tokens)
    create_route = partial(
        Route, authorize=handlers.authorize_operator, response=local_entries.CatalogueUpdateResult
    )
    create_entry_route = partial(create_route, authorize=handlers.authorize_source)
    return [
        create_entry_route(
            "GET",
            _ENTRIES_PATH,
            handlers.list_entries,
            "List local entries",
            query=EntryPageQuery,
            response=local_entries.EntryList,
        ),
        create_entry_route(
            "POST",
            _ENTRIES_PATH,
            handlers.add_entries,
            "Add or update entries, from JSON, JSON Lines or a descriptor",
            query=ServerQuery,
            body=list[dict[str, Any]],
            max_body_bytes=index.limits.admin_request_bytes,
        ),
        create_entry_route(
            "DELETE",
            _ENTRIES_PATH + "/{entry}",
            handlers.remove_entry,
            "Remove by id or name",
            query=ServerQuery,
        ),
        create_route("GET", _SOURCES_PATH, handlers.list_sources, "List sources", response=SourceList),
        create_route(
            "POST", _SOURCES_PATH, handlers.add_source, "Add a source, or refetch it", body=NewSource
        ),
        create_route(
            "DELETE",
            _SOURCES_PATH,
            handlers.remove_source,
            "Remove a source and its entries",
            query=SourceQuery,
        ),
    ]
