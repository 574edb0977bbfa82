"""The network policy: blocked address ranges, connection routes, proxy, DNS resolver and CA certificates."""

import re
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from pathlib import Path
from typing import NamedTuple

import msgspec

from firsthop.core.errors import ConfigurationError, MalformedRequest
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.urls import normalize_host_name
from firsthop.net.proxy import Proxy, parse_proxy_url

IPAddress = IPv4Address | IPv6Address
IPNetwork = IPv4Network | IPv6Network

_BLOCKED_IPV4_RANGES = {
    IPv4Network("0.0.0.0/8"): "unspecified",
    IPv4Network("10.0.0.0/8"): "private",
    IPv4Network("100.64.0.0/10"): "carrier-grade NAT",
    IPv4Network("127.0.0.0/8"): "loopback",
    IPv4Network("168.63.129.16/32"): "cloud platform",
    IPv4Network("169.254.0.0/16"): "link-local",
    IPv4Network("172.16.0.0/12"): "private",
    IPv4Network("192.0.0.0/24"): "reserved",
    IPv4Network("192.0.2.0/24"): "documentation",
    IPv4Network("192.88.99.0/24"): "6to4 relay",
    IPv4Network("192.168.0.0/16"): "private",
    IPv4Network("198.18.0.0/15"): "benchmarking",
    IPv4Network("198.51.100.0/24"): "documentation",
    IPv4Network("203.0.113.0/24"): "documentation",
    IPv4Network("224.0.0.0/4"): "multicast",
    IPv4Network("240.0.0.0/4"): "reserved",
}
_BLOCKED_IPV6_RANGES = {
    IPv6Network("::/128"): "unspecified",
    IPv6Network("::1/128"): "loopback",
    IPv6Network("::/96"): "IPv4-compatible",
    IPv6Network("2001::/23"): "reserved",  # includes Teredo
    IPv6Network("2001:db8::/32"): "documentation",
    IPv6Network("2002::/16"): "6to4",
    IPv6Network("3fff::/20"): "documentation",
    IPv6Network("fc00::/7"): "private",
    IPv6Network("fe80::/10"): "link-local",
    IPv6Network("ff00::/8"): "multicast",
}
_GLOBAL_UNICAST = IPv6Network("2000::/3")
# IPv4-mapped and NAT64: both reach the IPv4 address in their last 32 bits.
_IPV4_EMBEDDING_RANGES = (IPv6Network("::ffff:0:0/96"), IPv6Network("64:ff9b::/96"))


def get_blocked_range_name(address: IPAddress, allowed: Sequence[IPNetwork] = ()) -> str | None:
    """Return the name of the range that blocks `address`, or None if it is public or in `allowed`."""
    if any(address in network for network in _IPV4_EMBEDDING_RANGES):
        address = IPv4Address(int(address) & 0xFFFFFFFF)
    if any(address in network for network in allowed):
        return None
    for network, range_name in (
        _BLOCKED_IPV4_RANGES if address.version == 4 else _BLOCKED_IPV6_RANGES
    ).items():
        if address in network:
            return range_name
    return None if address.version == 4 or address in _GLOBAL_UNICAST else "reserved"


_HOST_AND_PORT = r"(\[[^\]]+\]|[^:\[\]]*):([0-9]{0,5})"
_ROUTE = re.compile(f"{_HOST_AND_PORT}:{_HOST_AND_PORT}")
_ENDPOINT = re.compile(_HOST_AND_PORT)


class ConnectRoute(NamedTuple):
    """One --connect-to value. An empty `host` or `port` matches any; an empty `to_*` keeps the original."""

    host: str
    port: int
    to_host: str
    to_port: int


class NetworkPolicy(msgspec.Struct, frozen=True, kw_only=True):
    """Settings for outbound connections. Each field is a keyword argument.

    Raises:
        MalformedRequest: A field is invalid, or `unsafe_proxy_dns` is set without `proxy`.
    """

    allow_networks: tuple[str, ...] = ()
    """CIDR ranges that are exempt from the blocked ranges."""
    ca_file: Path | None = None
    """PEM certificates to trust in addition to the system's."""
    dns: str | None = None
    """HOST:PORT of the resolver to use instead of the system's."""
    dns_validates: bool = False
    """Trust the resolver's AD bit. Requires DNSSEC validation and a secure path to the resolver."""
    connect_to: tuple[str, ...] = ()
    """HOST1:PORT1:HOST2:PORT2, as in curl; an empty HOST1 or PORT1 matches any."""
    proxy: str | None = None
    """http://[USER:PASSWORD@]HOST:PORT of a proxy that tunnels https requests to checked addresses."""
    no_proxy: tuple[str, ...] = ()
    """Hosts that are reached without `proxy`, including their subdomains."""
    unsafe_proxy_dns: bool = False
    """Let `proxy` resolve host names. Their addresses are then not checked against the blocked ranges."""

    def __repr__(self) -> str:
        proxy = self.parse_proxy()
        fields = msgspec.structs.asdict(self) | {"proxy": proxy and proxy.url}  # omits the credentials
        return f"NetworkPolicy({', '.join(f'{name}={value!r}' for name, value in fields.items())})"

    def __post_init__(self) -> None:
        if not self.parse_proxy() and self.unsafe_proxy_dns:
            raise ConfigurationError("--unsafe-proxy-dns needs --proxy")
        self.parse_no_proxy_hosts()
        self.parse_allowed_networks()
        self.parse_routes()
        self.parse_name_server()

    def parse_allowed_networks(self) -> list[IPNetwork]:
        """Parse `allow_networks`. Raise ConfigurationError if a range is invalid."""
        try:
            return [ip_network(text.strip(), strict=False) for text in self.allow_networks]
        except ValueError as error:
            raise ConfigurationError(
                f"an allowed network must be a range such as 10.0.0.0/8: {error}"
            ) from None

    def parse_routes(self) -> list[ConnectRoute]:
        """Parse `connect_to`. Raise MalformedRequest if a route is invalid."""
        return [_parse_route(text) for text in self.connect_to]

    def parse_proxy(self) -> Proxy | None:
        """Parse `proxy`, or return None if it is unset. Raise ConfigurationError if it is invalid."""
        return parse_proxy_url(self.proxy) if self.proxy else None

    def parse_no_proxy_hosts(self) -> list[str]:
        """Parse `no_proxy`, whose items may be comma-separated. Raise ConfigurationError for a bad host."""
        hosts = ",".join(self.no_proxy).replace(",", " ").split()
        try:
            return [_normalize_host(host.removeprefix("*.").removeprefix(".")) for host in hosts]
        except MalformedRequest as error:
            raise ConfigurationError(f"--no-proxy takes host names or IP addresses: {error.detail}") from None

    def parse_name_server(self) -> tuple[str, int] | None:
        """Parse `dns` to an address and port, or None if unset. Raise ConfigurationError if it is invalid."""
        if not self.dns:
            return None
        text = self.dns.strip()
        match = _ENDPOINT.fullmatch(text)
        host, port = (match[1], int(match[2] or 0)) if match else (text, 53)
        address = parse_ip_literal("127.0.0.1" if host == "localhost" else host)
        if address is None or not 0 < port < 65536:
            raise ConfigurationError(
                "--dns takes an IP address and a port, such as 127.0.0.1:53 or [::1]:53, "
                f"not {format_truncated_repr(text)}"
            )
        return str(address), port


def parse_ip_literal(host: str) -> IPAddress | None:
    """Return the address in `host`, which may be bracketed, or None if it is not an IP literal."""
    try:
        return ip_address(host.strip("[]"))
    except ValueError:
        return None


def _normalize_host(host: str) -> str:
    return str(parse_ip_literal(host) or normalize_host_name(host))


def _parse_route(text: str) -> ConnectRoute:
    match = _ROUTE.fullmatch(text.strip())
    if not match or any(port and not 0 < int(port) < 65536 for port in match.group(2, 4)):
        raise ConfigurationError(
            "--connect-to takes HOST:PORT:HOST:PORT, such as index.example:443:127.0.0.1:8443, "
            f"not {format_truncated_repr(text)}"
        )
    host, to_host = (host and _normalize_host(host) for host in match.group(1, 3))
    return ConnectRoute(host, int(match[2] or 0), to_host, int(match[4] or 0))
