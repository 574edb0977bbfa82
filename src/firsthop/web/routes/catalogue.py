"""Routes of the signed catalogue, under the draft's path and the path that deployed hubs use."""

import asyncio
from functools import partial
from pathlib import Path
from typing import Any

from firsthop.core.discovery import CATALOGUE_PATH, DEPLOYED_CATALOGUE_PATH
from firsthop.web.http import Request, Response, Route, accepts_gzip, build_document_response
from firsthop.web.routes.admin import create_admin_routes
from firsthop.web.routes.admin_mirrors import create_mirror_routes
from firsthop.web.services import WebServices

_DOWNLOAD_INTERVAL_SECONDS = 0.01
"""Between the starts of large downloads. Each first fills megabytes of socket buffer, on the I/O thread
that also serves revocations."""


def create_catalogue_routes(services: WebServices) -> list[Route]:
    """Return the catalogue routes and the operator's routes that modify the catalogue."""
    response_cache, download_lock = services.catalogue_cache, asyncio.Lock()

    async def get_catalogue(array_name: str, request: Request) -> Response:
        compressed = accepts_gzip(request)
        response = await response_cache.get_response(array_name, compressed)
        if (
            isinstance(response.body, Path)
            and request.scope.method == "GET"
            and not request.matches_etag(response.etag)
        ):
            async with download_lock:
                await asyncio.sleep(_DOWNLOAD_INTERVAL_SECONDS)
            # The cache may have evicted its file during the wait.
            response = await response_cache.get_response(array_name, compressed)
        return build_document_response(request, response.etag, response.body, compressed)

    variants = [
        (CATALOGUE_PATH, "capabilities", "The signed catalogue"),
        (DEPLOYED_CATALOGUE_PATH, "tools", "The signed catalogue, as deployed hubs name it"),
    ]
    return [
        *(
            Route("GET", path, partial(get_catalogue, array_name), summary, response=dict[str, Any])
            for path, array_name, summary in variants
        ),
        *create_admin_routes(services),
        *create_mirror_routes(services),
    ]
