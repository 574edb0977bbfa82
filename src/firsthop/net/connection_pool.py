"""Keep-alive HTTP connections for one event loop. Every new connection passes the address guard."""

import asyncio
import socket
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, suppress
from functools import lru_cache, partial
from ipaddress import ip_address
from typing import Any

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from firsthop.core.errors import Reason, Unavailable
from firsthop.net.dialer import ADDRESS_FAMILIES, Dialer, convert_connection_error
from firsthop.net.policy import IPAddress, parse_ip_literal
from firsthop.net.proxy import Proxy

TRANSPORT_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)

_DEFAULT_HEADERS = {"User-Agent": "firsthop", "Accept-Encoding": "gzip, deflate"}
_MAX_CONNECTIONS_PER_HOST = 100
# normalize_host_name rejects underscores, so no host in a request URL starts with this prefix.
_IP_ALIAS_PREFIX = "_ip-"
_PROXY_STATUS_HINTS = {
    403: "; if it allows only host names, see --unsafe-proxy-dns",
    407: "; check the user and password in --proxy",
}

type _DestinationLookup = Callable[[str, int], Awaitable[tuple[list[IPAddress], int]]]


class _GuardedResolver(AbstractResolver):
    """Gives aiohttp only the addresses and port that `lookup` returns."""

    def __init__(self, lookup: _DestinationLookup) -> None:
        self._lookup = lookup

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        if host.startswith(_IP_ALIAS_PREFIX):
            host = str(ip_address(bytes.fromhex(host.removeprefix(_IP_ALIAS_PREFIX))))
        addresses, port = await self._lookup(host, port)
        return [
            ResolveResult(
                hostname=host,
                host=str(address),
                port=port,
                family=ADDRESS_FAMILIES[address.version],
                proto=socket.IPPROTO_TCP,
                flags=socket.AI_NUMERICHOST,
            )
            for address in addresses
        ]

    async def close(self) -> None:
        pass


async def _resolve_proxy(dialer: Dialer, host: str, port: int) -> tuple[list[IPAddress], int]:
    try:
        return await dialer.resolve_host(host), port
    except Unavailable as error:
        # With the reason NXDOMAIN, callers would conclude that the destination does not exist.
        raise Unavailable(f"could not reach the proxy: {error.detail}", reason=Reason.CONNECTION) from None


@lru_cache(maxsize=1024)
def _alias_ip_literal(url: URL) -> URL | None:
    """Return `url` with its IP literal encoded as a host name, or None if it has a host name already.

    aiohttp skips the resolver for an IP literal, which would bypass the address guard and --connect-to.
    """
    address = parse_ip_literal(url.raw_host or "")
    return None if address is None else url.with_host(_IP_ALIAS_PREFIX + address.packed.hex())


class ConnectionPool:
    """The HTTP sessions of the running event loop, which connect through `dialer`."""

    def __init__(self, dialer: Dialer) -> None:
        self.loop = asyncio.get_running_loop()
        self._dialer = dialer
        # Separate connectors, so that an untrusted request never reuses a connection that skipped the guard.
        lookups: dict[str, _DestinationLookup] = {
            "untrusted": partial(dialer.resolve_destination, trusted=False),
            "trusted": partial(dialer.resolve_destination, trusted=True),
        }
        if dialer.proxy:
            lookups["proxy"] = partial(_resolve_proxy, dialer)
        self._connectors = {
            name: aiohttp.TCPConnector(
                resolver=_GuardedResolver(lookup),
                use_dns_cache=False,
                limit=0,  # with a global limit, a few unresponsive hosts would block all others
                limit_per_host=_MAX_CONNECTIONS_PER_HOST,
            )
            for name, lookup in lookups.items()
        }
        self._sessions = {
            name: aiohttp.ClientSession(
                connector=connector,
                headers=_DEFAULT_HEADERS,
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(),
                trust_env=False,
            )
            for name, connector in self._connectors.items()
        }
        self._shutdown_hook = self._close_on_shutdown()

    async def open(self) -> None:
        """Register the pool to be closed when the event loop shuts down."""
        await anext(self._shutdown_hook)

    async def send_request(
        self, method: str, url: URL, headers: Mapping[str, str] | None, body: bytes | None, *, trusted: bool
    ) -> aiohttp.ClientResponse:
        """Send a request to the normalized `url`, and return the response with its body unread.

        `trusted` skips the address check. Raise Unavailable if no connection can be opened, and one of
        TRANSPORT_ERRORS for a later failure.
        """
        is_https = url.scheme == "https"
        options: dict[str, Any] = {
            "data": body,
            "allow_redirects": False,
            "ssl": self._dialer.tls_context if is_https else True,
            "server_hostname": url.raw_host if is_https else None,
        }
        proxy = self._dialer.proxy if self._dialer.is_proxied(url.raw_host or "") else None
        alias_url = _alias_ip_literal(url)
        options["headers"] = {"Host": url.raw_authority, **(headers or {})} if proxy or alias_url else headers

        async def send_once() -> aiohttp.ClientResponse:
            try:
                if proxy:
                    return await self._send_through_proxy(proxy, method, url, options, trusted)
                session = self._sessions["trusted" if trusted else "untrusted"]
                return await session.request(method, alias_url or url, **options)
            except aiohttp.ClientConnectorError as error:
                raise convert_connection_error(str(url.with_query(None)), error.os_error) from None

        try:
            return await send_once()
        except aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, aiohttp.ClientConnectionResetError:
            # The server may have closed an idle connection. aiohttp retries that itself, except for POST.
            if method != "POST":
                raise
        return await send_once()

    async def _send_through_proxy(
        self, proxy: Proxy, method: str, url: URL, options: dict[str, Any], trusted: bool
    ) -> aiohttp.ClientResponse:
        """Tunnel to each checked address in turn. The guard runs for every request, not every connection."""
        hosts, port = await self._dialer.resolve_tunnel_hosts(
            url.raw_host or "", url.port or 443, trusted=trusted
        )
        for host in hosts:
            try:
                return await self._sessions["proxy"].request(
                    method,
                    url.with_host(host).with_port(port),
                    proxy=proxy.url,
                    proxy_headers=proxy.headers,
                    **options,
                )
            except aiohttp.ClientProxyConnectionError as error:
                # Untrusted clients can read these messages, so they omit all addresses.
                raise convert_connection_error("the proxy", error.os_error) from None
            except aiohttp.ClientHttpProxyError as error:
                status = error.status
                if status < 500:
                    break
        raise Unavailable(
            f"the proxy returned HTTP {status} for a tunnel to {url.raw_authority}"
            + _PROXY_STATUS_HINTS.get(status, ""),
            reason=Reason.CONNECTION,
        )

    async def aclose(self) -> None:
        """Close all connections. Must be called in the pool's event loop."""
        await self._shutdown_hook.aclose()

    def finalize(self) -> None:
        """Close all connections from synchronous code, when the owner did not call `aclose`."""
        if self.loop.is_closed():
            for connector in self._connectors.values():
                # With a closed loop, close() only marks the connector closed and does not suspend.
                with suppress(StopIteration):
                    connector.close().send(None)
        elif self.loop.is_running() or _is_any_loop_running():
            self.loop.call_soon_threadsafe(lambda: self.loop.create_task(self.aclose()))
        else:
            self.loop.run_until_complete(self.aclose())

    async def _close_on_shutdown(self) -> AsyncGenerator[None]:
        # asyncio.run finalizes asynchronous generators before it closes the loop.
        # The exit stack closes every connector even if the task is cancelled while closing the first.
        async with AsyncExitStack() as exit_stack:
            for connector in self._connectors.values():
                exit_stack.push_async_callback(connector.close, abort_ssl=True)
            yield


def _is_any_loop_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
