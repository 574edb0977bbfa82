"""The fetcher, the commands and the server behind Tinyproxy. Every destination is on loopback."""

from contextlib import aclosing

import pytest
from msgspec.structs import replace

from firsthop.core.errors import ConfigurationError, Unavailable
from firsthop.demo.index_process import reserve_port
from firsthop.net.http import Fetcher
from firsthop.net.policy import NetworkPolicy
from tests.support.proxy import Tinyproxy
from tests.support.publishing import CARD, URL, publish_domain_proof


@pytest.fixture
def proxy(tmp_path):
    with Tinyproxy(tmp_path) as instance:
        yield instance


@pytest.fixture
def policy(sandbox, proxy):
    return replace(sandbox.network, connect_to=(), proxy=proxy.url, allow_networks=("127.0.0.0/8",))


@pytest.fixture
def url(sandbox):
    url = f"https://shop.example:{sandbox.https_port}/a"
    sandbox.zone.put("shop.example", "A", "127.0.0.1")
    sandbox.site.put(url, "hello")
    return url


async def fetch_body(policy, url, **options):
    async with aclosing(Fetcher(policy)) as fetcher:
        return (await fetcher.request(url, max_bytes=100, **options)).body


async def test_tunnel_goes_to_checked_address_and_is_reused(sandbox, proxy, policy, url):
    async with aclosing(Fetcher(policy)) as fetcher:
        for method in "GET", "POST":
            assert (await fetcher.request(url, method=method, max_bytes=100)).body == b"hello"
    assert proxy.list_tunnels() == [f"127.0.0.1:{sandbox.https_port}"]
    assert [request.url for request in sandbox.site.requests] == [url, url]
    assert not any("Proxy-Authorization" in request.headers for request in sandbox.site.requests)


async def test_blocked_address_is_refused_even_with_an_open_trusted_tunnel(sandbox, policy, url):
    async with aclosing(Fetcher(replace(policy, allow_networks=()))) as fetcher:
        await fetcher.request(url, max_bytes=100, trusted_origin=url)
        with pytest.raises(Unavailable, match="not on the public internet"):
            await fetcher.request(url, max_bytes=100)
    assert len(sandbox.site.requests) == 1


async def test_certificate_is_verified_inside_tunnel(policy, url):
    with pytest.raises(Unavailable) as error_info:
        await fetch_body(replace(policy, ca_file=None), url)
    assert error_info.value.reason == "tls"


async def test_next_address_is_tried_if_proxy_cannot_connect(sandbox, proxy, policy, url, monkeypatch):
    monkeypatch.setattr("random.shuffle", lambda _: None)  # dnspython shuffles the records of an answer
    sandbox.zone.put("shop.example", "A", "127.0.0.2", "127.0.0.1")
    assert await fetch_body(policy, url) == b"hello"
    assert proxy.list_tunnels() == [f"127.0.0.{n}:{sandbox.https_port}" for n in (2, 1)]


async def test_unsafe_proxy_dns_sends_name_and_makes_no_lookup(sandbox, proxy, policy, url):
    with pytest.raises(Unavailable, match="the proxy returned HTTP 403") as error_info:
        await fetch_body(replace(policy, unsafe_proxy_dns=True), url)
    assert error_info.value.reason == "connection"
    assert (proxy.list_tunnels(), sandbox.zone.queries) == ([f"shop.example:{sandbox.https_port}"], [])


@pytest.mark.parametrize(
    ("no_proxy", "tunnel_count"),
    [("shop.example", 0), ("a.test, .Example", 0), ("*.example", 0), ("hop.example", 1)],
)
async def test_no_proxy_matches_host_and_parent_domains(proxy, policy, url, no_proxy, tunnel_count):
    assert await fetch_body(replace(policy, no_proxy=(no_proxy,)), url) == b"hello"
    assert len(proxy.list_tunnels()) == tunnel_count


async def test_proxy_failures_name_the_cause_and_omit_credentials(proxy, policy, url):
    for authority, expected_message in [
        (f"127.0.0.1:{proxy.port}", "the proxy returned HTTP 40[17]"),
        (f"127.0.0.1:{reserve_port()}", "could not reach the proxy: Connection refused"),
        ("absent.example:3128", "could not reach the proxy: the name absent.example does not exist"),
    ]:
        with pytest.raises(Unavailable, match=expected_message) as error_info:
            await fetch_body(replace(policy, proxy=f"http://agent:hunter2@{authority}"), url)
        assert error_info.value.reason == "connection"
        assert "hunter2" not in str(error_info.value.document())
    assert proxy.password not in repr(policy)


@pytest.mark.parametrize(
    "text",
    [
        "socks5://a:hunter2@p.example",
        "http://a:hunter2/x@p.example",
        "a:hunter2@p.example:99999",
        "a:hunter2@",
    ],
)
def test_invalid_proxy_url_is_refused_without_echo(text):
    with pytest.raises(ConfigurationError, match="--proxy takes") as error_info:
        NetworkPolicy(proxy=text)
    assert "hunter2" not in str(error_info.value)


def test_proxy_url_credentials_are_percent_decoded():
    proxy = NetworkPolicy(proxy=" a%40b:c%2Fd@Proxy.example:3128/ ").parse_proxy()
    assert (proxy.url, proxy.headers) == (
        "http://proxy.example:3128",
        {"Proxy-Authorization": "Basic YUBiOmMvZA=="},
    )


def test_commands_and_server_use_proxy(cli, serve, sandbox, proxy):
    server = serve(
        *sandbox.server_arguments,
        *sandbox.get_tls_arguments("index.example"),
        *("--public-url", "https://index.example", "--proxy", proxy.url),
    )
    sandbox.add_route("index.example", server.port)
    arguments = ("--index", "https://index.example", "--proxy", proxy.url, *sandbox.client_arguments)
    did = cli("key", "new").out.strip()
    publish_domain_proof(sandbox, "shop.example", "https://index.example", did, by="file")
    cli("publish", "shop.example", "--target", URL, "--target-type", CARD, *arguments)
    assert set(proxy.list_tunnels()) == {f"127.0.0.1:{port}" for port in (server.port, sandbox.https_port)}
    tunnel_count = len(proxy.list_tunnels())
    assert URL in cli("resolve", "shop.example", "--no-fetch", *arguments).out
    assert len(proxy.list_tunnels()) > tunnel_count
    assert proxy.password not in server.log.read_text()
