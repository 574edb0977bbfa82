"""The address guard: applies --connect-to, resolves a host, and checks each address against the policy."""

import os
import socket
import ssl
from functools import cached_property
from ipaddress import ip_address

import aiohappyeyeballs

from firsthop.core.errors import ConfigurationError, Reason, Unavailable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.limits import Limits
from firsthop.core.urls import is_loopback
from firsthop.net.dns import DnsClient
from firsthop.net.policy import (
    ConnectRoute,
    IPAddress,
    NetworkPolicy,
    get_blocked_range_name,
    parse_ip_literal,
)

ADDRESS_FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}

_LOCALHOST_ADDRESSES = [ip_address("127.0.0.1"), ip_address("::1")]
_DEFAULT_ROUTE = ConnectRoute("", 0, "", 0)
_HAPPY_EYEBALLS_DELAY_SECONDS = 0.25  # RFC 8305


class Dialer:
    """Resolves and connects to hosts under `policy`, with the timeouts in `limits`."""

    def __init__(self, policy: NetworkPolicy, limits: Limits) -> None:
        self.dns = DnsClient(policy, limits)
        self._allowed_networks = policy.parse_allowed_networks()
        self._routes = policy.parse_routes()
        self._ca_file = policy.ca_file
        self.proxy = policy.parse_proxy()
        self._no_proxy_suffixes = tuple(f".{host}" for host in policy.parse_no_proxy_hosts())
        self._proxy_resolves_names = policy.unsafe_proxy_dns

    @cached_property
    def tls_context(self) -> ssl.SSLContext:
        """The client TLS context. Raises ConfigurationError if `ca_file` cannot be loaded."""
        # Created lazily, because loading the system's certificates is slow.
        context = ssl.create_default_context()
        if self._ca_file:
            # Strict mode rejects a CA certificate without keyUsage, as `openssl req -x509` creates it.
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            try:
                context.load_verify_locations(self._ca_file)
            except OSError as error:
                raise ConfigurationError(
                    f"--ca-file {self._ca_file} is not a file of PEM certificates: {error.strerror}"
                ) from None
        return context

    async def resolve_destination(
        self, host: str, port: int, *, trusted: bool
    ) -> tuple[list[IPAddress], int]:
        """Return the addresses and the port to connect to for `host` and `port`.

        `trusted` means that the user configured `host`, so its addresses are not checked. Raise
        Unavailable if the lookup fails or an address is blocked.
        """
        route = self._select_route(host, port, trusted)
        addresses = await self.resolve_host(route.to_host or host)
        if not trusted and not route.to_host:
            addresses = self._require_allowed_addresses(host, addresses)
        return addresses, route.to_port or port

    async def resolve_host(self, host: str) -> list[IPAddress]:
        """Return the addresses of `host`, with no route or check. Raise Unavailable if the lookup fails."""
        return _get_static_addresses(host) or await self.dns.resolve_addresses(host)

    def is_proxied(self, host: str) -> bool:
        """Return whether requests to `host` use the proxy. Loopback would mean the proxy's own host."""
        return bool(self.proxy) and not (is_loopback(host) or f".{host}".endswith(self._no_proxy_suffixes))

    async def resolve_tunnel_hosts(self, host: str, port: int, *, trusted: bool) -> tuple[list[str], int]:
        """Return the hosts to try in a CONNECT request, and the port. Raise as `resolve_destination`."""
        route = self._select_route(host, port, trusted)
        if self._proxy_resolves_names and not _get_static_addresses(route.to_host or host):
            return [route.to_host or host], route.to_port or port
        addresses, port = await self.resolve_destination(host, port, trusted=trusted)
        # IPv4 first, because many proxies have no IPv6 route.
        return [str(address) for address in sorted(addresses, key=lambda address: address.version)], port

    async def connect(self, host: str, port: int, *, trusted: bool) -> socket.socket:
        """Return a TCP socket connected to an address from `resolve_destination`.

        Raise Unavailable as that method does, and OSError if the connection fails.
        """
        addresses, port = await self.resolve_destination(host, port, trusted=trusted)
        return await aiohappyeyeballs.start_connection(
            [
                (ADDRESS_FAMILIES[ip.version], socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (str(ip), port))
                for ip in addresses
            ],
            happy_eyeballs_delay=_HAPPY_EYEBALLS_DELAY_SECONDS,
        )

    def _select_route(self, host: str, port: int, trusted: bool) -> ConnectRoute:
        route = next(
            (route for route in self._routes if route.host in ("", host) and route.port in (0, port)),
            _DEFAULT_ROUTE,
        )
        if not trusted and route.to_host and not route.host:
            # A route's destination is trusted, but a wildcard route does not permit a blocked IP literal.
            self._require_allowed_addresses(host, _get_static_addresses(host))
        return route

    def _require_allowed_addresses(self, host: str, addresses: list[IPAddress]) -> list[IPAddress]:
        if host == "localhost":
            # Allowing 127.0.0.0/8 must permit localhost without also allowing ::1.
            allowed = [ip for ip in addresses if not get_blocked_range_name(ip, self._allowed_networks)]
            addresses = allowed or addresses
        for address in addresses:
            if range_name := get_blocked_range_name(address, self._allowed_networks):
                # Untrusted clients can read this message, so it omits the resolved address.
                raise Unavailable(
                    f"{host} is not on the public internet ({range_name} address), "
                    "and its network is not allowed",
                    reason=Reason.BLOCKED_ADDRESS,
                )
        return addresses


def convert_connection_error(destination: str, error: BaseException) -> Unavailable:
    """Convert the socket, TLS or protocol `error` to Unavailable, naming `destination` and the root cause."""
    while error.__cause__ and not isinstance(error, ssl.SSLError):
        error = error.__cause__
    if isinstance(error, ssl.SSLCertVerificationError):
        return Unavailable(
            f"the certificate of {destination} was refused: {error.verify_message}", reason=Reason.TLS
        )
    if isinstance(error, ssl.SSLError):
        return Unavailable(f"TLS with {destination} failed: {error.reason or error}", reason=Reason.TLS)
    if isinstance(error, OSError) and error.errno:
        return Unavailable(
            f"could not reach {destination}: {os.strerror(error.errno)}", reason=Reason.CONNECTION
        )
    cause = format_truncated_repr(" ".join(str(error).split()) or type(error).__name__)
    return Unavailable(f"the connection to {destination} failed: {cause}", reason=Reason.CONNECTION)


def _get_static_addresses(host: str) -> list[IPAddress]:
    """Return the addresses of localhost or an IP literal, or an empty list if `host` needs a DNS lookup."""
    if host == "localhost":
        return _LOCALHOST_ADDRESSES
    address = parse_ip_literal(host)
    return [] if address is None else [address]
