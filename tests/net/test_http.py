"""The fetcher against real TLS and faulty servers. Every address is one of the test's own listeners."""

import asyncio
import gc
import gzip
import socket
import socketserver
import subprocess
import sys
import threading
import tracemalloc
import warnings
from contextlib import aclosing, contextmanager

import pytest
from msgspec.structs import replace

from firsthop.core.errors import MalformedRequest, Unavailable
from firsthop.net.http import Fetcher
from firsthop.net.policy import NetworkPolicy

URL = "https://shop.example/a"
OK_RESPONSE = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


async def get_failure_reason(fetcher, url, **options):
    with pytest.raises(Unavailable) as error_info:
        await fetcher.request(url, **{"max_bytes": 1000} | options)
    return error_info.value.reason


@contextmanager
def run_raw_server(handle_request):
    """Call `handle_request(socket)` for each request. Yield the URL and the list of accepted connections."""
    connections = []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            connections.append(self.request)
            while self.request.recv(65536) and handle_request(self.request) != "close":
                pass

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads, server.handle_error = True, lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}/", connections
        finally:
            server.shutdown()


def create_closing_handler(raw_response):
    return lambda connection: connection.sendall(raw_response) or "close"


@pytest.fixture
async def fetcher(sandbox):
    fetcher = Fetcher(sandbox.network)
    yield fetcher
    await fetcher.aclose()


async def test_routed_host_keeps_its_name_for_tls_and_host_header(sandbox, fetcher):
    sandbox.site.put(URL, "hello", 418, {"ETag": '"1"'})
    response = await fetcher.request(URL + "?q=a%2Fb+c", method="POST", body=b"x", max_bytes=5)
    assert (response.status, response.body, response.headers["etag"]) == (418, b"hello", '"1"')
    [request] = sandbox.site.requests
    assert (request.url, request.body, request.headers["Host"]) == (URL + "?q=a%2Fb+c", b"x", "shop.example")


async def test_redirects_cookies_and_proxy_variables_are_ignored(sandbox, fetcher, monkeypatch):
    sandbox.site.put(URL, "", 302, {"Location": "https://shop.example/b", "Set-Cookie": "a=b"})
    with run_raw_server(create_closing_handler(OK_RESPONSE)) as (proxy, connections):
        monkeypatch.setenv("https_proxy", proxy)
        assert [(await fetcher.request(URL, max_bytes=9)).status for _ in range(2)] == [302, 302]
    assert [(request.url, request.headers.get("Cookie")) for request in sandbox.site.requests] == [
        (URL, None)
    ] * 2
    assert not connections


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "inside.example"])
async def test_private_host_is_blocked_before_connecting(sandbox, fetcher, host):
    sandbox.zone.put("inside.example", "A", "127.0.0.1")
    with run_raw_server(create_closing_handler(OK_RESPONSE)) as (url, connections):
        url = url.replace("http://127.0.0.1", f"https://{host}")
        assert await get_failure_reason(fetcher, url) == "blocked-address"
        assert (
            await get_failure_reason(fetcher, url, trusted_origin=url.replace("https", "http"))
            == "blocked-address"
        )
    assert not connections


async def test_every_resolved_address_is_checked(sandbox):
    fetcher = Fetcher(replace(sandbox.network, allow_networks=("127.0.0.1/32",)))
    url = f"https://inside.example:{sandbox.https_port}/"
    sandbox.zone.put("inside.example", "A", "127.0.0.1")
    assert list(map(str, await fetcher.check_address(url))) == ["127.0.0.1"]
    sandbox.zone.put("inside.example", "AAAA", "::1")
    with pytest.raises(Unavailable, match="loopback"):
        await fetcher.check_address(url)


async def test_connection_uses_checked_address_without_second_lookup(sandbox):
    sandbox.zone.put("inside.example", "A", "127.0.0.1")
    fetcher = Fetcher(replace(sandbox.network, allow_networks=("127.0.0.1",)))
    response = await fetcher.request(f"https://inside.example:{sandbox.https_port}/", max_bytes=99)
    assert response.status == 404
    assert sandbox.zone.queries.count(("inside.example", "A")) == 1


async def test_route_exempts_only_explicit_destination(sandbox):
    port = sandbox.https_port
    sandbox.zone.put("inside.example", "A", "127.0.0.1")
    routes = (f"inside.example:443::{port}", *sandbox.network.connect_to)
    fetcher = Fetcher(replace(sandbox.network, connect_to=routes))
    for url in ("https://inside.example/", "https://127.0.0.1/", "http://shop.example:443/"):
        with pytest.raises(Unavailable) as error_info:
            await fetcher.check_address(url)
        assert error_info.value.reason == "blocked-address"


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
async def test_route_applies_to_ip_literal_and_keeps_host_header(host):
    requests = []

    async def handle_connection(reader, writer):
        requests.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(OK_RESPONSE)
        writer.close()

    async with await asyncio.start_server(handle_connection, "127.0.0.1") as server:
        with socket.socket() as reserved:
            reserved.bind(("127.0.0.1", 0))
            authority = f"{host}:{reserved.getsockname()[1]}"
            route = f"{authority}:127.0.0.1:{server.sockets[0].getsockname()[1]}"
            async with aclosing(Fetcher(NetworkPolicy(connect_to=(route,)))) as fetcher:
                assert (await fetcher.request(f"http://{authority}/a%2Fb?q=%2F", max_bytes=9)).body == b"ok"
    assert requests[0].startswith(f"GET /a%2Fb?q=%2F HTTP/1.1\r\nHost: {authority}\r\n".encode())


async def test_certificate_is_verified_against_ip_literal_in_url(sandbox):
    # The sandbox certificate is valid for 127.0.0.1 and no other address.
    valid_url, invalid_url = "https://127.0.0.1/", "https://127.0.0.2/"
    policy = replace(sandbox.network, connect_to=(f"::127.0.0.1:{sandbox.https_port}",))
    async with aclosing(Fetcher(policy)) as fetcher:
        assert (await fetcher.request(valid_url, max_bytes=99, trusted_origin=valid_url)).status == 404
        with pytest.raises(Unavailable, match=r"IP address mismatch.*'127\.0\.0\.2'"):
            await fetcher.request(invalid_url, max_bytes=99, trusted_origin=invalid_url)


async def test_ip_alias_is_not_accepted_as_host(fetcher):
    with pytest.raises(MalformedRequest, match="not a domain name"):
        await fetcher.request("https://_ip-7f000001/", max_bytes=9)


async def test_failed_connection_for_post_is_not_retried(sandbox):
    sandbox.zone.put("inside.example", "A", "127.0.0.1")
    async with aclosing(Fetcher(replace(sandbox.network, ca_file=None))) as fetcher:
        url = f"https://inside.example:{sandbox.https_port}/"
        assert await get_failure_reason(fetcher, url, method="POST", trusted_origin=url) == "tls"
    assert sandbox.zone.queries.count(("inside.example", "A")) == 1


async def test_trusted_connection_is_not_reused_for_untrusted_request(fetcher):
    with run_raw_server(lambda connection: connection.sendall(OK_RESPONSE)) as (url, connections):
        for _ in range(3):
            assert (await fetcher.request(url, max_bytes=9, trusted_origin=url + "index")).body == b"ok"
        assert await get_failure_reason(fetcher, url) == "blocked-address"
    assert len(connections) == 1


async def test_allowed_loopback_network_permits_localhost_and_http(sandbox):
    fetcher = Fetcher(replace(sandbox.network, allow_networks=("127.0.0.0/8",)))
    with run_raw_server(create_closing_handler(OK_RESPONSE)) as (url, _):
        assert (await fetcher.request(url.replace("127.0.0.1", "localhost"), max_bytes=9)).body == b"ok"


async def test_connection_refused_error_names_url(fetcher):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}/"
        with pytest.raises(Unavailable, match=f"could not reach {url}: Connection refused"):
            await fetcher.request(url, max_bytes=9, trusted_origin=url)


async def test_plain_http_is_rejected_off_loopback_even_if_trusted(fetcher):
    url = "http://shop.example:443/"
    assert await get_failure_reason(fetcher, url, trusted_origin=url) == "blocked-address"


async def test_dns_failures_have_distinct_reasons(sandbox, fetcher):
    sandbox.zone.put("bare.example", "TXT", "x")
    sandbox.zone.set_failure("broken.example")
    names = ["absent", "bare", "broken"]
    reasons = [
        await get_failure_reason(fetcher, f"https://{name}.example:{sandbox.https_port}/") for name in names
    ]
    assert reasons == ["nxdomain", "no-address", "dns"]


async def test_certificate_from_unknown_authority_is_rejected(sandbox):
    assert await get_failure_reason(Fetcher(replace(sandbox.network, ca_file=None)), URL) == "tls"


async def test_certificate_for_other_host_is_rejected(sandbox):
    tls = sandbox.authority.get_context("other.example")
    async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", ssl=tls) as server:
        sandbox.add_route("shop.example", server.sockets[0].getsockname()[1])
        with pytest.raises(Unavailable, match="Hostname mismatch"):
            await Fetcher(sandbox.network).request(URL, max_bytes=9)


async def test_invalid_ca_file_error_names_file(sandbox, tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(MalformedRequest, match=r"notes\.txt is not a file of PEM"):
        await Fetcher(replace(sandbox.network, ca_file=tmp_path / "notes.txt")).request(URL, max_bytes=9)


async def test_size_limit_applies_after_decompression_in_bounded_memory(sandbox, fetcher):
    sandbox.site.put(URL, gzip.compress(b"x" * 1000), headers={"Content-Encoding": "gzip"})
    assert (await fetcher.request(URL, max_bytes=1000)).body == b"x" * 1000
    assert await get_failure_reason(fetcher, URL, max_bytes=999) == "too-large"
    sandbox.site.put(URL, gzip.compress(bytes(100_000_000)), headers={"Content-Encoding": "gzip"})
    tracemalloc.start()
    reason_code, peak_bytes = (
        await get_failure_reason(fetcher, URL, max_bytes=1_000_000),
        tracemalloc.get_traced_memory()[1],
    )
    tracemalloc.stop()
    assert reason_code == "too-large"
    assert peak_bytes < 10_000_000


async def test_head_response_may_declare_length_over_limit(sandbox, fetcher):
    sandbox.site.put(URL, "x" * 100)
    response = await fetcher.request(URL, method="HEAD", max_bytes=0)
    assert (response.headers["Content-Length"], response.body) == ("100", b"")


async def test_timeout_covers_slow_body(fetcher):
    def send_slow_body(connection):
        connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        for _ in range(200):
            threading.Event().wait(0.02)
            connection.sendall(b"x")
        return "close"

    with run_raw_server(send_slow_body) as (url, _):
        assert await get_failure_reason(fetcher, url, timeout_seconds=0.2, trusted_origin=url) == "timeout"


@pytest.mark.parametrize(
    ("raw_response", "expected"),
    [
        (b"", "connection"),
        (b"SSH-2.0-OpenSSH\r\n\r\n", "connection"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\ncut", "connection"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\ncut\r\n", "connection"),
        (b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: 3\r\n\r\nbad", "connection"),
        (b"HTTP/1.1 200 OK\r\nX: " + b"x" * 100_000, "connection"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 999999999999\r\n\r\n" + b"x" * 2000, "too-large"),
        (b"HTTP/1.1 200 OK\r\n\r\n" + b"x" * 2000, "too-large"),
    ],
    ids=[
        "empty",
        "not-http",
        "truncated",
        "truncated-chunks",
        "bad-gzip",
        "long-header",
        "declared",
        "undeclared",
    ],
)
async def test_malformed_response_raises_unavailable(fetcher, raw_response, expected):
    with run_raw_server(create_closing_handler(raw_response)) as (url, _):
        assert await get_failure_reason(fetcher, url, trusted_origin=url) == expected


async def test_header_injection_is_rejected(sandbox, fetcher):
    with pytest.raises(MalformedRequest, match="Authorization"):
        await fetcher.request(URL, headers={"Authorization": "a\r\nX: b"}, max_bytes=9)
    assert not sandbox.site.requests


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_connection_closed_while_loop_is_stopped_is_replaced(sandbox, method):
    runner, fetcher = asyncio.Runner(), Fetcher(sandbox.network)
    with run_raw_server(lambda connection: connection.sendall(OK_RESPONSE)) as (url, connections):
        for _ in range(3):
            request = fetcher.request(url, method=method, max_bytes=9, trusted_origin=url)
            assert runner.run(request).body == b"ok"
            connections[-1].shutdown(socket.SHUT_RDWR)
    runner.run(fetcher.aclose())
    runner.close()
    assert len(connections) == 3


@pytest.mark.parametrize(
    "script_body",
    [
        "asyncio.run(send_request()); asyncio.run(send_request())",
        "loop.run_until_complete(send_request())",
        "loop.run_until_complete(send_request()); del fetcher; gc.collect()",
    ],
)
def test_unclosed_fetcher_exits_without_warnings(sandbox, script_body):
    program = f"""
import asyncio, atexit, gc
from firsthop.net.http import Fetcher
from firsthop.net.policy import NetworkPolicy
loop = asyncio.new_event_loop()
atexit.register(loop.close)
ca_file, routes = {str(sandbox.authority.file)!r}, {sandbox.network.connect_to}
fetcher = Fetcher(NetworkPolicy(ca_file=ca_file, connect_to=routes))
async def send_request():
    print((await fetcher.request({URL!r}, max_bytes=99)).status)
{script_body}
"""
    result = subprocess.run([sys.executable, "-X", "dev", "-c", program], capture_output=True, text=True)
    assert (result.stdout[:3], result.returncode) == ("404", 0)
    assert [line for line in result.stderr.splitlines() if not line.startswith("Executing")] == []


def test_pool_of_closed_loop_is_finalized_without_error_log(sandbox, caplog):
    fetcher, loop = Fetcher(sandbox.network), asyncio.new_event_loop()
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):  # for the orphaned socket
        assert loop.run_until_complete(fetcher.request(URL, max_bytes=99)).status == 404
        loop.close()
        assert asyncio.run(fetcher.request(URL, max_bytes=99)).status == 404
        gc.collect()
    assert "Unclosed" not in caplog.text
