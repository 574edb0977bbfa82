"""DNS lookups that distinguish NXDOMAIN, an empty answer and a failed query."""

import asyncio
import socket
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from io import BytesIO
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any

from firsthop.core.errors import Reason, Unavailable
from firsthop.core.limits import DEFAULT_LIMITS, Limits
from firsthop.net.policy import IPAddress, NetworkPolicy, get_blocked_range_name

if TYPE_CHECKING:
    from dns.asyncresolver import Resolver

_EDNS_PAYLOAD_BYTES = 1232  # avoids IP fragmentation


@dataclass(frozen=True)
class DnsAnswer[Record]:
    """The result of a successful query. A failed query raises Unavailable with Reason.DNS instead."""

    records: tuple[Record, ...] = ()
    exists: bool = True
    """False for NXDOMAIN."""
    authenticated: bool = False
    """True if the response has the AD bit and `NetworkPolicy.dns_validates` is set."""
    ttl: int = 0
    """In seconds; 0 if there are no records."""


@dataclass(frozen=True)
class SvcbRecord:
    """One SVCB record (RFC 9460). Priority 0 is AliasMode."""

    priority: int
    target: str
    """Lower case with no trailing dot; empty for "."."""
    port: int | None
    alpn: tuple[str, ...]
    mandatory: tuple[int, ...]
    params: dict[int, bytes]
    """The wire value of every parameter, by key number."""


class DnsClient:
    """Queries the resolver in `policy`, or else the system's, with the timeout `limits.dns_seconds`."""

    def __init__(self, policy: NetworkPolicy, limits: Limits = DEFAULT_LIMITS) -> None:
        self._policy, self._limits = policy, limits
        self._resolver: Resolver | None = None

    async def query_txt(self, name: str) -> DnsAnswer[str]:
        """Return the sorted TXT records of `name`, with strings joined. Raise Unavailable on failure."""
        answer = await self._query_records(name, "TXT")
        return replace(answer, records=_decode_txt_records(answer.records))

    async def query_current_txt(self, name: str) -> DnsAnswer[str]:
        """Like `query_txt`, but prefer the records of the authoritative name servers to cached ones.

        A resolver caches an absent record too (RFC 2308). A policy with `dns` or `proxy` restricts
        outbound traffic, so only the resolver is queried then.
        """
        answer = await self.query_txt(name)
        if self._policy.dns or self._policy.proxy:
            return answer
        from firsthop.net.authoritative_dns import query_authoritative_txt

        rrset = await query_authoritative_txt(
            name, self._get_resolver(), self._resolve_allowed_addresses, self._limits.dns_seconds / 2
        )
        return DnsAnswer(_decode_txt_records(rrset), ttl=rrset.ttl) if rrset else answer

    async def query_svcb(self, name: str) -> DnsAnswer[SvcbRecord]:
        """Return the SVCB records of `name` in priority order, without following AliasMode records.

        Raise Unavailable on failure.
        """
        answer = await self._query_records(name, "SVCB")
        return replace(
            answer, records=tuple(_convert_svcb_record(record) for record in sorted(answer.records))
        )

    async def resolve_addresses(self, host: str) -> list[IPAddress]:
        """Return at least one address of `host`. Raise Unavailable with NXDOMAIN, NO_ADDRESS or DNS."""
        answer = await (
            self._query_addresses(host)
            if self._policy.dns
            else _query_system_addresses(host, self._limits.dns_seconds)
        )
        if not answer.exists:
            raise Unavailable(f"the name {host} does not exist (NXDOMAIN)", reason=Reason.NXDOMAIN)
        if not answer.records:
            raise Unavailable(f"the name {host} has no address in DNS", reason=Reason.NO_ADDRESS)
        return [ip_address(text) for text in dict.fromkeys(answer.records)]

    async def _resolve_allowed_addresses(self, host: str) -> list[str]:
        """Return the addresses of `host`, or none if the lookup fails or any address is blocked."""
        try:
            addresses = (await self._query_addresses(host)).records
        except Unavailable:
            return []
        allowed_networks = self._policy.parse_allowed_networks()
        is_blocked = any(get_blocked_range_name(ip_address(text), allowed_networks) for text in addresses)
        return [] if is_blocked else list(addresses)

    async def _query_addresses(self, host: str) -> DnsAnswer[str]:
        results = await asyncio.gather(
            self._query_records(host, "A"), self._query_records(host, "AAAA"), return_exceptions=True
        )
        answers = [result for result in results if isinstance(result, DnsAnswer)]
        records = tuple(record.address for answer in answers for record in answer.records)
        for result in results:
            # One address family suffices to connect, but an empty result requires both queries to succeed.
            if isinstance(result, BaseException) and not records:
                raise result
        return DnsAnswer(records, any(answer.exists for answer in answers))

    async def _query_records(self, name: str, record_type: str) -> DnsAnswer[Any]:
        import dns.exception
        import dns.flags
        import dns.name
        import dns.resolver

        resolver = self._get_resolver()
        absolute_name = name.removesuffix(".") + "."
        try:
            answer = await resolver.resolve(absolute_name, record_type, raise_on_no_answer=False)
        except dns.resolver.NXDOMAIN, dns.name.NameTooLong, dns.name.LabelTooLong, dns.name.EmptyLabel:
            return DnsAnswer(exists=False)
        except dns.exception.Timeout:
            cause = f"no answer within {self._limits.dns_seconds:g} s"
        except dns.resolver.NoNameservers as error:
            cause = ", ".join({str(attempt[3]): None for attempt in error.kwargs["errors"]})
        except dns.exception.DNSException as error:
            cause = str(error)
        else:
            authenticated = self._policy.dns_validates and bool(answer.response.flags & dns.flags.AD)
            ttl = answer.chaining_result.minimum_ttl if answer.rrset else 0
            return DnsAnswer(tuple(answer.rrset or ()), authenticated=authenticated, ttl=ttl)
        raise Unavailable(f"the DNS lookup of {record_type} at {name} failed: {cause}", reason=Reason.DNS)

    def _get_resolver(self) -> Resolver:
        self._resolver = self._resolver or self._create_resolver()
        return self._resolver

    def _create_resolver(self) -> Resolver:
        import dns.asyncresolver
        import dns.flags
        import dns.resolver

        server = self._policy.parse_name_server()
        try:
            resolver = dns.asyncresolver.Resolver(configure=server is None)
        except dns.resolver.NoResolverConfiguration:
            raise Unavailable("no system DNS resolver is configured; pass --dns", reason=Reason.DNS) from None
        if server:
            resolver.port, resolver.nameservers = server[1], [server[0]]
        resolver.lifetime = self._limits.dns_seconds
        resolver.use_edns(0, payload=_EDNS_PAYLOAD_BYTES)
        # A resolver sets AD in the response only if the query sets it (RFC 6840, section 5.7).
        resolver.set_flags(dns.flags.RD | dns.flags.AD)
        return resolver


async def _query_system_addresses(host: str, timeout_seconds: float) -> DnsAnswer[str]:
    future: Future[list[Any]] = Future()
    future.set_running_or_notify_cancel()

    def call_getaddrinfo() -> None:
        try:
            future.set_result(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))
        except OSError as error:
            future.set_exception(error)

    # getaddrinfo cannot be cancelled. In the shared executor, slow lookups would block database calls and
    # interpreter exit, so each lookup gets its own daemon thread.
    threading.Thread(target=call_getaddrinfo, daemon=True).start()
    try:
        address_infos = await asyncio.wait_for(asyncio.wrap_future(future), timeout_seconds)
    except TimeoutError:
        raise Unavailable(
            f"the DNS lookup of {host} timed out after {timeout_seconds:g} s", reason=Reason.DNS
        ) from None
    except socket.gaierror as error:
        if error.errno in (socket.EAI_NONAME, getattr(socket, "EAI_NODATA", socket.EAI_NONAME)):
            return DnsAnswer(exists=error.errno != socket.EAI_NONAME)
        raise Unavailable(f"the DNS lookup of {host} failed: {error.strerror}", reason=Reason.DNS) from None
    return DnsAnswer(tuple(str(address_info[4][0]) for address_info in address_infos))


def _decode_txt_records(records: Iterable[Any]) -> tuple[str, ...]:
    return tuple(sorted(b"".join(record.strings).decode(errors="replace") for record in records))


def _convert_svcb_record(record: Any) -> SvcbRecord:
    from dns.rdtypes.svcbbase import ParamKey

    params = {}
    for key, value in record.params.items():
        buffer = BytesIO()
        if value is not None:
            value.to_wire(buffer)
        params[int(key)] = buffer.getvalue()
    port, alpn, mandatory = map(record.params.get, (ParamKey.PORT, ParamKey.ALPN, ParamKey.MANDATORY))
    return SvcbRecord(
        priority=record.priority,
        target=record.target.to_text().lower().removesuffix("."),
        port=port.port if port else None,
        alpn=tuple(name.decode(errors="replace") for name in alpn.ids) if alpn else (),
        mandatory=tuple(map(int, mandatory.keys)) if mandatory else (),
        params=params,
    )
