"""TXT lookups through a caching resolver, with Knot as the authoritative name server."""

import socketserver
import threading

import dns.flags
import dns.message
import dns.query
import dns.resolver
import pytest
from msgspec.structs import replace

from firsthop.core.keys import PrivateKey
from firsthop.core.limits import DEFAULT_LIMITS
from firsthop.core.subjects import parse_subject
from firsthop.demo.index_process import reserve_port
from firsthop.evidence.domain import DomainEvidence, format_txt_record
from firsthop.evidence.model import Claim, Grant
from firsthop.net import authoritative_dns
from firsthop.net.dns import DnsClient
from firsthop.net.http import Fetcher
from firsthop.net.policy import NetworkPolicy
from tests.support.knot import Knot

NAME = "_firsthop.shop.example"
LOOPBACK_POLICY = NetworkPolicy(allow_networks=("127.0.0.0/8",))


class CachingResolver(socketserver.UDPServer):
    """Forwards each question to `knot` once, and repeats that answer for ever, a negative one included."""

    def __init__(self, knot):
        super().__init__(("127.0.0.1", 0), None)
        self.knot, self.responses, self.sets_ad_bit = knot, {}, False

    def finish_request(self, request, client_address):
        query = dns.message.from_wire(request[0])
        key = query.question[0].to_text()
        if key not in self.responses:
            self.responses[key] = dns.query.udp(query, "127.0.0.1", 10, self.knot.port)
        response = self.responses[key]
        response.id, response.flags = query.id, response.flags & ~dns.flags.AA
        if self.sets_ad_bit:
            response.flags |= dns.flags.AD
        self.socket.sendto(response.to_wire(), client_address)


@pytest.fixture
def knot(request, monkeypatch):
    zones = {"invalid": "ns A 127.0.0.1", "shop.example": "", "dns.example": ""}
    with Knot(zones, is_signed=getattr(request, "param", False)) as instance:
        monkeypatch.setattr(authoritative_dns, "NAME_SERVER_PORT", instance.port)
        yield instance


@pytest.fixture(autouse=True)
def resolver(knot, monkeypatch):
    """Replaces the system's resolver."""
    with CachingResolver(knot) as server:

        def configure_resolver(system_resolver, _):
            system_resolver.port, system_resolver.nameservers = server.server_address[1], ["127.0.0.1"]

        monkeypatch.setattr(dns.resolver.BaseResolver, "read_resolv_conf", configure_resolver)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


async def query_after_negative_caching(knot, policy):
    client = DnsClient(policy)
    assert not (await client.query_current_txt(NAME)).exists
    knot.replace_zone("shop.example", '_firsthop TXT "new"')
    assert not (await client.query_txt(NAME)).exists
    return (await client.query_current_txt(NAME)).records


async def test_proof_changes_are_seen_despite_cached_answers(knot):
    # The route keeps a fallback to the proof file on loopback.
    fetcher = Fetcher(replace(LOOPBACK_POLICY, connect_to=(f"::127.0.0.1:{reserve_port()}",)))
    evidence, index_url = DomainEvidence(fetcher, DEFAULT_LIMITS), "https://index.example"
    assert not (await fetcher.dns.query_txt(NAME)).exists
    for key in PrivateKey.generate(), PrivateKey.generate():
        grant = Grant(key.public.did, index_url)
        knot.replace_zone("shop.example", f'_firsthop TXT "{format_txt_record(grant)}"')
        claim = Claim(parse_subject("shop.example"), grant.key, index_url)
        assert (await evidence.check_claim(claim, 0)).grants == (grant,)


async def test_cname_into_another_zone_is_followed(knot):
    client = DnsClient(LOOPBACK_POLICY)
    assert not (await client.query_current_txt(NAME)).exists
    knot.replace_zone("shop.example", "_firsthop CNAME shop.dns.example.")
    knot.replace_zone("dns.example", 'shop TXT "delegated"')
    assert (await client.query_current_txt(NAME)).records == ("delegated",)


async def test_name_server_at_blocked_address_is_not_queried(knot):
    assert await query_after_negative_caching(knot, NetworkPolicy()) == ()


async def test_explicit_resolver_is_not_bypassed(knot, resolver):
    policy = NetworkPolicy(allow_networks=("127.0.0.0/8",), dns=f"127.0.0.1:{resolver.server_address[1]}")
    assert await query_after_negative_caching(knot, policy) == ()


async def test_resolver_answer_is_used_if_name_servers_are_unreachable(knot, monkeypatch):
    knot.replace_zone("shop.example", '_firsthop TXT "cached"')
    monkeypatch.setattr(authoritative_dns, "NAME_SERVER_PORT", reserve_port())
    assert (await DnsClient(LOOPBACK_POLICY).query_current_txt(NAME)).records == ("cached",)


@pytest.mark.parametrize(("knot", "expected_records"), [(True, ("new",)), (False, ())], indirect=["knot"])
async def test_answer_needs_signature_if_resolver_validates_zone(knot, resolver, expected_records):
    resolver.sets_ad_bit = True
    assert await query_after_negative_caching(knot, LOOPBACK_POLICY) == expected_records
