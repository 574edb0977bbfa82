"""The operator's mirror API: the HTTP equivalent of `firsthop mirrors`."""

import asyncio
from functools import partial

import msgspec

from firsthop.index.catalogue.local_entries import CatalogueUpdateResult
from firsthop.index.mirrors.manager import MirrorOptions, MirrorStatus
from firsthop.web.http import Request, Response, Route, build_json_response
from firsthop.web.services import WebServices


class MirrorQuery(msgspec.Struct):
    """The URL of an existing mirror."""

    url: str


class MirrorList(msgspec.Struct):
    """The status of every mirror."""

    mirrors: list[MirrorStatus]


def create_mirror_routes(services: WebServices) -> list[Route]:
    """Return the routes of /admin/catalogue/mirrors."""

    async def authorize_operator(request: Request) -> None:
        await services.operator_tokens.authorize_token(request.bearer_token)

    async def list_mirrors(_: Request) -> Response:
        return build_json_response(MirrorList(await services.mirrors.list_statuses()))

    async def save_mirror(request: Request) -> Response:
        status = await services.mirrors.save_mirror(request.parse_json(MirrorOptions), trusted=False)
        return build_json_response(status, 202)

    async def remove_mirror(request: Request) -> Response:
        url = request.parse_query(MirrorQuery).url
        return build_json_response(await asyncio.to_thread(services.mirrors.remove_mirror, url))

    create_route = partial(Route, path="/admin/catalogue/mirrors", authorize=authorize_operator)
    return [
        create_route("GET", handler=list_mirrors, summary="List mirrors", response=MirrorList),
        create_route(
            "POST",
            handler=save_mirror,
            summary="Add or change a mirror, and schedule a run",
            body=MirrorOptions,
            response=MirrorStatus,
        ),
        create_route(
            "DELETE",
            handler=remove_mirror,
            summary="Remove a mirror and its servers",
            query=MirrorQuery,
            response=CatalogueUpdateResult,
        ),
    ]
