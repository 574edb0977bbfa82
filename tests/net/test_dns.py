"""The DNS client against Knot, and against the sandbox server for fault injection."""

import socket
import threading

import pytest
from msgspec.structs import replace

from firsthop.core.errors import Unavailable
from firsthop.core.limits import Limits
from firsthop.net.dns import DnsAnswer, DnsClient, SvcbRecord
from firsthop.net.policy import NetworkPolicy
from tests.support.knot import Knot

ZONE = r"""
split TXT "one" "two"
binary TXT "\255"
alias CNAME split
host A 127.0.0.1
agent SVCB 2 . port=8443
agent SVCB 1 Host.shop.example. mandatory=alpn alpn=mcp,h2 key65409="card"
""" + "".join(f'big TXT "{number:0200}"\n' for number in range(30))


@pytest.fixture(scope="module")
def dns_client():
    with Knot({"shop.example": ZONE, "broken.example": None}) as knot:
        yield DnsClient(NetworkPolicy(dns=knot.address))


async def test_txt_strings_are_joined_and_cname_is_followed(dns_client):
    assert await dns_client.query_txt("alias.shop.example") == DnsAnswer(("onetwo",), ttl=1)
    assert (await dns_client.query_txt("binary.shop.example")).records == ("\ufffd",)


async def test_nxdomain_empty_answer_and_failure_are_distinct(dns_client):
    assert await dns_client.query_txt("absent.shop.example") == DnsAnswer(exists=False)
    assert await dns_client.query_txt("host.shop.example") == DnsAnswer(exists=True)
    for name, rcode in [("broken.example", "SERVFAIL"), ("elsewhere.example", "REFUSED")]:
        with pytest.raises(Unavailable, match=f"TXT at {name} failed: {rcode}"):
            await dns_client.query_txt(name)


async def test_overlong_name_is_nxdomain(dns_client):
    assert await dns_client.query_txt("a." * 130 + "shop.example") == DnsAnswer(exists=False)


async def test_truncated_answer_is_retried_over_tcp(dns_client):
    assert len((await dns_client.query_txt("big.shop.example")).records) == 30


async def test_svcb_records_are_sorted_and_keep_private_parameters(dns_client):
    first, second = (await dns_client.query_svcb("agent.shop.example")).records
    assert (first.target, first.alpn, first.mandatory) == ("host.shop.example", ("mcp", "h2"), (1,))
    assert first.params[65409] == b"card"
    assert second == SvcbRecord(2, "", 8443, (), (), {3: (8443).to_bytes(2)})


@pytest.mark.parametrize("ad_bit", [False, True])
@pytest.mark.parametrize("dns_validates", [False, True])
async def test_ad_bit_is_trusted_only_with_dns_validates(sandbox, ad_bit, dns_validates):
    sandbox.zone.put("shop.example", "TXT", "x")
    sandbox.zone.authenticated = ad_bit
    answer = await DnsClient(replace(sandbox.network, dns_validates=dns_validates)).query_txt("shop.example")
    assert answer.authenticated == (ad_bit and dns_validates)


async def test_resolver_timeout_raises_unavailable(sandbox):
    sandbox.zone.set_failure("shop.example", None)
    with pytest.raises(Unavailable, match="no answer within"):
        await DnsClient(sandbox.network, Limits(dns_seconds=0.1)).query_txt("shop.example")


async def test_system_lookup_times_out(monkeypatch):
    release_event = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: release_event.wait(30) and [])
    with pytest.raises(Unavailable, match="timed out after"):
        await DnsClient(NetworkPolicy(), Limits(dns_seconds=0.05)).resolve_addresses("stalls.example")
    release_event.set()
