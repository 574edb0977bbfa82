"""Queries a zone's authoritative name servers, to read records that a resolver's cache hides."""

import asyncio
from collections.abc import Awaitable, Callable

import dns.asyncquery
import dns.asyncresolver
import dns.exception
import dns.flags
import dns.message
import dns.name
import dns.rcode
import dns.rdataclass
from dns.rdatatype import CNAME, DNSKEY, NONE, NS, RRSIG, TXT, RdataType
from dns.rrset import RRset

from firsthop.core.errors import Unavailable

NAME_SERVER_PORT = 53
_MAX_CNAME_CHAIN_LENGTH = 4
_MAX_NAME_SERVERS = 4
_MAX_ADDRESSES_PER_SERVER = 2
_QUERY_ERRORS = (dns.exception.DNSException, OSError, EOFError, Unavailable)

type AddressLookup = Callable[[str], Awaitable[list[str]]]


async def query_authoritative_txt(
    name: str, resolver: dns.asyncresolver.Resolver, resolve_addresses: AddressLookup, timeout_seconds: float
) -> RRset | None:
    """Return the TXT records of `name`, or None if there are none or no name server gives a valid answer.

    Args:
        resolver: Finds each zone, its name servers and its DNSSEC keys.
        resolve_addresses: Returns the addresses of a name server that may be queried.
        timeout_seconds: Covers all queries.
    """
    try:
        async with asyncio.timeout(timeout_seconds):
            owner = dns.name.from_text(name)
            for _ in range(_MAX_CNAME_CHAIN_LENGTH):
                rrset = await _query_zone(owner, resolver, resolve_addresses)
                if rrset is None or rrset.rdtype == TXT:
                    return rrset
                owner = rrset[0].target
    except _QUERY_ERRORS:
        pass  # The caller has the resolver's answer. Many networks block outbound DNS.
    return None


async def _query_zone(
    owner: dns.name.Name, resolver: dns.asyncresolver.Resolver, resolve_addresses: AddressLookup
) -> RRset | None:
    """Return the TXT or CNAME records at `owner`. Other records in the response are not trusted."""
    zone = await dns.asyncresolver.zone_for_name(owner, resolver=resolver)
    name_servers = await resolver.resolve(zone, NS)
    is_signed = bool(name_servers.response.flags & dns.flags.AD)
    query = dns.message.make_query(owner, TXT, want_dnssec=is_signed, flags=0)
    hosts = [record.target.to_text() for record in name_servers][:_MAX_NAME_SERVERS]
    address_lists = await asyncio.gather(*map(resolve_addresses, hosts))
    response = await _get_first_response(
        query, {address for addresses in address_lists for address in addresses[:_MAX_ADDRESSES_PER_SERVER]}
    )
    if response is None:
        return None

    def get_rrset(record_type: RdataType, covers: RdataType = NONE) -> RRset | None:
        return response.get_rrset(response.answer, owner, dns.rdataclass.IN, record_type, covers)

    rrset = get_rrset(CNAME) or get_rrset(TXT)
    if rrset and is_signed:
        from dns.dnssec import validate

        # The resolver validates this zone, so an unsigned answer must not override the resolver's.
        signatures, keys = get_rrset(RRSIG, rrset.rdtype), (await resolver.resolve(zone, DNSKEY)).rrset
        if not (signatures and keys):
            return None
        validate(rrset, signatures, {zone: keys})
    return rrset


async def _get_first_response(query: dns.message.Message, addresses: set[str]) -> dns.message.Message | None:
    """Send `query` to all `addresses`, and return the first authoritative response, or None."""

    async def send_query(address: str) -> dns.message.Message | None:
        try:
            response, _ = await dns.asyncquery.udp_with_fallback(query, address, port=NAME_SERVER_PORT)
        except _QUERY_ERRORS:
            return None
        is_conclusive = response.rcode() in (dns.rcode.NOERROR, dns.rcode.NXDOMAIN)
        return response if is_conclusive and response.flags & dns.flags.AA else None

    tasks = [asyncio.create_task(send_query(address)) for address in addresses]
    try:
        for next_result in asyncio.as_completed(tasks):
            if response := await next_result:
                return response
        return None
    finally:
        for task in tasks:
            task.cancel()
