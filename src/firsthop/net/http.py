"""The HTTP client for all outbound requests, with an address guard, a size limit and a total timeout."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import lru_cache
from io import BytesIO
from typing import TYPE_CHECKING

from firsthop.core.errors import MalformedRequest, Reason, Unavailable
from firsthop.core.limits import DEFAULT_LIMITS, Limits
from firsthop.core.urls import is_loopback, normalize_url, parse_origin
from firsthop.net.dialer import Dialer, convert_connection_error
from firsthop.net.event_stream import is_event_stream
from firsthop.net.policy import IPAddress, NetworkPolicy

if TYPE_CHECKING:
    from aiohttp import ClientResponse
    from yarl import URL

    from firsthop.net.connection_pool import ConnectionPool

_DEFAULT_POLICY = NetworkPolicy()


@dataclass(frozen=True, slots=True)
class HttpResponse:
    """A response with its decompressed body, and the URL that was requested."""

    status: int
    headers: Mapping[str, str]
    """Case-insensitive."""
    body: bytes
    url: str


@dataclass(frozen=True, slots=True)
class StreamedResponse:
    """A response whose decompressed body has not been read. The reader of `chunks` must limit their size."""

    status: int
    headers: Mapping[str, str]
    cookies: dict[str, str]
    chunks: AsyncIterator[bytes]


class Fetcher:
    """Sends HTTP requests under `policy` and `limits`. `dns` is a DNS client under the same policy."""

    def __init__(self, policy: NetworkPolicy = _DEFAULT_POLICY, limits: Limits = DEFAULT_LIMITS) -> None:
        self._dialer, self._limits = Dialer(policy, limits), limits
        self._pool: ConnectionPool | None = None
        self.dns = self._dialer.dns

    async def request(
        self,
        url: str,
        *,
        method: str = "GET",
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
        max_bytes: int,
        timeout_seconds: float | None = None,
        trusted_origin: str | None = None,
        skip_event_stream: bool = False,
    ) -> HttpResponse:
        """Send a request and return the response, whatever its status. Redirects are not followed.

        The request must be idempotent, because it is retried once if the server drops the connection.

        Args:
            max_bytes: The maximum size of the response body after decompression.
            timeout_seconds: Covers DNS, connecting, TLS and the body. Defaults to `limits.fetch_seconds`.
            trusted_origin: A URL that the user configured. If `url` has the same origin, its address
                may be private.
            skip_event_stream: Return an empty body for server-sent events, which may never end.

        Raises:
            MalformedRequest: `url` or a header value is invalid.
            Unavailable: With the reason BLOCKED_ADDRESS, NXDOMAIN, NO_ADDRESS, DNS, TLS, TIMEOUT,
                TOO_LARGE or CONNECTION.
        """
        async with self._send_request(
            url, method, headers, body, timeout_seconds, trusted_origin
        ) as response:
            is_skipped = skip_event_stream and is_event_stream(response.headers)
            response_body = b"" if is_skipped else await _read_body(response, url, max_bytes)
            return HttpResponse(response.status, response.headers, response_body, url)

    @asynccontextmanager
    async def open_stream(
        self,
        url: str,
        *,
        method: str,
        headers: Mapping[str, str],
        body: bytes | None,
        timeout_seconds: float | None,
        trusted_origin: str | None,
    ) -> AsyncIterator[StreamedResponse]:
        """Send a request as `request` does, and yield the response. `timeout_seconds` covers the block."""
        async with self._send_request(
            url, method, headers, body, timeout_seconds, trusted_origin
        ) as response:
            cookies = {name: cookie.coded_value for name, cookie in response.cookies.items()}
            yield StreamedResponse(response.status, response.headers, cookies, response.content.iter_any())

    @asynccontextmanager
    async def _send_request(
        self,
        url: str,
        method: str,
        headers: Mapping[str, str] | None,
        body: bytes | None,
        timeout_seconds: float | None,
        trusted_origin: str | None,
    ) -> AsyncIterator[ClientResponse]:
        request_url, trusted = _prepare_url(url, trusted_origin)
        for name, value in (headers or {}).items():
            if not value.isprintable():
                raise MalformedRequest(f"the value of the {name} header contains a control character")
        pool = self._pool
        if pool is None or pool.loop is not asyncio.get_running_loop():
            pool = await self._open_pool()
        if timeout_seconds is None:
            timeout_seconds = self._limits.fetch_seconds
        try:
            async with (
                asyncio.timeout(timeout_seconds),
                await pool.send_request(method, request_url, headers, body, trusted=trusted) as response,
            ):
                yield response
        except TimeoutError:
            raise Unavailable(
                f"{url} did not answer within {timeout_seconds:.3g} s", reason=Reason.TIMEOUT
            ) from None
        except _get_transport_errors() as error:
            raise convert_connection_error(url, error) from None

    async def check_address(self, url: str) -> list[IPAddress]:
        """Return the addresses for an untrusted request to `url`, without connecting. Raise as `request`."""
        _prepare_url(url, None)
        _, host, port = parse_origin(url)
        addresses, _ = await self._dialer.resolve_destination(host, port, trusted=False)
        return addresses

    async def aclose(self) -> None:
        """Close all pooled connections. A later request opens new ones."""
        pool, self._pool = self._pool, None
        if pool and pool.loop is asyncio.get_running_loop():
            self._pool_finalizer.detach()
            await pool.aclose()

    async def _open_pool(self) -> ConnectionPool:
        from firsthop.net.connection_pool import ConnectionPool  # aiohttp is slow to import

        if self._pool:
            self._pool_finalizer()
        pool = self._pool = ConnectionPool(self._dialer)
        self._pool_finalizer: weakref.finalize[[], Fetcher] = weakref.finalize(self, pool.finalize)
        await pool.open()
        return pool


@lru_cache(maxsize=1024)
def _prepare_url(url: str, trusted_origin: str | None) -> tuple[URL, bool]:
    """Return the normalized `url`, and whether it has the origin of `trusted_origin`."""
    from yarl import URL

    scheme, host, _ = origin = parse_origin(url)
    if scheme == "http" and not is_loopback(host):
        raise Unavailable(
            f"{url} is plain http, which is allowed on loopback only", reason=Reason.BLOCKED_ADDRESS
        )
    trusted = trusted_origin is not None and parse_origin(trusted_origin) == origin
    # Normalize first, so that yarl cannot parse a different host than parse_origin did.
    return URL(normalize_url(url), encoded=True), trusted


def _get_transport_errors() -> tuple[type[Exception], ...]:
    from firsthop.net.connection_pool import TRANSPORT_ERRORS

    return TRANSPORT_ERRORS


async def _read_body(response: ClientResponse, url: str, max_bytes: int) -> bytes:
    # aiohttp decompresses incrementally, so memory use is bounded by max_bytes plus one chunk.
    has_uncompressed_body = "Content-Encoding" not in response.headers and not response.content.at_eof()
    is_too_large = has_uncompressed_body and (response.content_length or 0) > max_bytes
    body = BytesIO()
    while not is_too_large and (chunk := await response.content.readany()):
        body.write(chunk)
        is_too_large = body.tell() > max_bytes
    if is_too_large:
        raise Unavailable(f"{url} is larger than the limit of {max_bytes:,} bytes", reason=Reason.TOO_LARGE)
    return body.getvalue()
