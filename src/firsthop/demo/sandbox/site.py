"""A web server that responds for any host name."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgspec
from aiohttp import web

from firsthop.core.urls import normalize_url


@dataclass(frozen=True)
class SiteResponse:
    """A configured HTTP response."""

    body: object = b""
    """Bytes and text are sent as they are, and anything else as JSON."""
    status: int = 200
    headers: Mapping[str, str] | None = None
    """Content-Type is application/json unless given."""
    delay: float = 0


@dataclass(frozen=True)
class SiteRequest:
    """A recorded HTTP request."""

    method: str
    url: str
    headers: Mapping[str, str]
    body: bytes


Handler = Callable[[SiteRequest], SiteResponse]
_NOT_FOUND = SiteResponse("Not found", 404, {"Content-Type": "text/plain"})


class Site:
    """Serves configured responses. One for a URL without a query also matches any query."""

    def __init__(self) -> None:
        self.requests: list[SiteRequest] = []
        self._responses: dict[str, SiteResponse | Handler] = {}

    def put(
        self,
        url: str,
        body: object,
        status: int = 200,
        headers: Mapping[str, str] | None = None,
        delay: float = 0,
    ) -> None:
        """Respond to `url` with `body`, `status` and `headers`, after `delay` seconds."""
        self._responses[normalize_url(url)] = SiteResponse(_encode_body(body), status, headers, delay)

    def set_handler(self, url: str, handler: Handler) -> None:
        """Respond to `url` by calling `handler`, which runs in a worker thread and may block."""
        self._responses[normalize_url(url)] = handler

    def remove(self, url: str) -> None:
        """Respond to `url` with 404."""
        self._responses.pop(normalize_url(url), None)

    async def handle_request(self, request: web.BaseRequest) -> web.Response:
        """Record `request`, and return the configured response."""
        url = normalize_url(f"https://{request.host}{request.raw_path}")
        site_request = SiteRequest(request.method, url, request.headers, await request.content.read())
        self.requests.append(site_request)
        configured = self._responses.get(url) or self._responses.get(url.partition("?")[0], _NOT_FOUND)
        if not isinstance(configured, SiteResponse):
            configured = await asyncio.to_thread(configured, site_request)
        if configured.delay:
            await asyncio.sleep(configured.delay)
        response = web.Response(
            body=_encode_body(configured.body), status=configured.status, headers=configured.headers
        )
        response.headers.setdefault("Content-Type", "application/json")
        return response


def _encode_body(body: object) -> bytes:
    if isinstance(body, bytes):
        return body
    return body.encode() if isinstance(body, str) else msgspec.json.encode(body)
