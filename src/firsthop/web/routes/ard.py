"""The routes of an ARD v0.91 registry."""

from functools import partial
from typing import Any

import msgspec

from firsthop.core.errors import Problem
from firsthop.index.ard import messages
from firsthop.index.ard.manifest import build_manifest
from firsthop.web.http import (
    Request,
    Response,
    Route,
    build_json_response,
    build_problem_document,
    build_problem_response,
)
from firsthop.web.services import WebServices

_MANIFEST_PATHS = ("/.well-known/ard.json", "/.well-known/ai-catalog.json")
_ERROR_CODES = {401: "UNAUTHENTICATED", 403: "UNAUTHENTICATED", 404: "NOT_FOUND", 429: "RATE_LIMIT_EXCEEDED"}


def create_ard_routes(services: WebServices) -> list[Route]:
    """Return the manifest routes, and /search, /explore and /agents."""
    index, consume_token = services.index, services.search_rate_limiter.consume_token

    async def get_manifest(_: Request) -> Response:
        return build_json_response(build_manifest(index.settings.name, index.identity.url))

    async def search_entries(request: Request) -> Response:
        consume_token(request.client)
        body = request.parse_json(messages.ArdSearchRequest)
        return build_json_response(await services.ard_registry.search_entries(body))

    async def explore_entries(request: Request) -> Response:
        consume_token(request.client)
        body = request.parse_json(messages.ArdExploreRequest)
        return build_json_response(await services.ard_registry.explore_entries(body))

    async def list_entries(request: Request) -> Response:
        consume_token(request.client)
        query = request.parse_query(messages.ArdListQuery)
        return build_json_response(await services.ard_registry.list_entries(query))

    create_route = partial(Route, render_error=_build_error_response)
    return [
        *(
            create_route("GET", path, get_manifest, "The ARD manifest", response=dict[str, Any])
            for path in _MANIFEST_PATHS
        ),
        create_route(
            "POST",
            "/search",
            search_entries,
            "Search agents and servers, as an ARD registry",
            body=messages.ArdSearchRequest,
            response=messages.ArdSearchResponse,
        ),
        create_route(
            "POST",
            "/explore",
            explore_entries,
            "Count ARD entries by field",
            body=messages.ArdExploreRequest,
            response=messages.ArdExploreResponse,
        ),
        create_route(
            "GET",
            "/agents",
            list_entries,
            "List ARD entries",
            query=messages.ArdListQuery,
            response=messages.ArdListResponse,
        ),
    ]


def _build_error_response(problem: Problem) -> Response:
    """Return the problem document with ARD's `errorCode` and `message` added."""
    status, headers, _ = build_problem_response(problem)
    document = build_problem_document(problem)
    code = _ERROR_CODES.get(status, "INVALID_ARGUMENT" if status < 500 else "INTERNAL_ERROR")
    return status, headers, msgspec.json.encode({"errorCode": code, "message": document["detail"]} | document)
