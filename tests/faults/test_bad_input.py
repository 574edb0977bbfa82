"""Slow, huge and deeply nested input, and compressed bombs, against a server with a memory limit."""

import json
import re
import select
import socket
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from firsthop.core import jws, statements
from firsthop.core.keys import PrivateKey
from firsthop.demo.index_process import IndexProcess
from firsthop.demo.sandbox import Sandbox
from tests.support.fault_injection import get_child_pids, wait_for_jobs_process
from tests.support.system import require_program, wait_until
from tests.support.workload import (
    NO_RATE_LIMIT_ARGUMENTS,
    Workload,
    WorkloadPublisher,
    resolve_subject,
    send_request,
)

MEMORY_LIMIT_BYTES = 1 << 30
POST_PATHS = ["/resolve", "/statements", "/ai-market/v2/federation/announce"]
REQUEST_HEADERS = b"POST /resolve HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"


def create_gzip_bomb():
    """Return a gzip stream that decompresses to four times the memory limit."""
    compressor = zlib.compressobj(wbits=31)
    first, block = (
        compressor.compress(b" " * (1 << 20)) + compressor.flush(zlib.Z_FULL_FLUSH) for _ in range(2)
    )
    return first + block * (4 * MEMORY_LIMIT_BYTES >> 20)


@pytest.fixture(scope="module")
def bomb_sandbox(tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("sandbox")) as sandbox:
        compressed, gzip = (
            create_gzip_bomb(),
            {"content-encoding": "gzip", "content-type": "application/json"},
        )
        discovery = {
            "name": "mock",
            "protocol_versions": ["v2"],
            "manifest_url": "https://catalogue-bomb.example/catalogue",
            "signer_public_key": PrivateKey.generate().public.base64,
        }
        sandbox.site.put(
            "https://catalogue-bomb.example/.well-known/agent-marketplace", json.dumps(discovery)
        )
        sandbox.site.put(discovery["manifest_url"], compressed, headers=gzip)
        sandbox.site.put("https://bomb.example/.well-known/agent-marketplace", compressed, headers=gzip)
        sandbox.site.put("https://bomb.example/.well-known/proof.json", compressed, headers=gzip)
        yield sandbox


@pytest.fixture(scope="module")
def memory_limited_server(new_data, bomb_sandbox):
    peers = ("--peer", "https://bomb.example", "--peer", "https://catalogue-bomb.example", "--open-admission")
    arguments = (
        *bomb_sandbox.server_arguments,
        *peers,
        *NO_RATE_LIMIT_ARGUMENTS,
        "--limit",
        "request_body_seconds=1",
    )
    with IndexProcess(
        new_data(),
        *arguments,
        launcher=[require_program("prlimit"), f"--data={MEMORY_LIMIT_BYTES}", "--nofile=256:"],
    ) as server:
        yield server


@pytest.fixture
def server(memory_limited_server, home):
    """The server. Teardown asserts that no process restarted, no error was logged, and no write was lost."""
    workload, processes = (
        Workload(memory_limited_server.url, home),
        (get_child_pids(memory_limited_server)[0], [wait_for_jobs_process(memory_limited_server)]),
    )
    workload.run_publisher(memory_limited_server.url, "publish")
    workload.run_publisher(memory_limited_server.url, "publish", "revoke")
    yield memory_limited_server
    workload.verify_durability(memory_limited_server.url)
    assert get_child_pids(memory_limited_server) == processes
    assert '"level": "error"' not in memory_limited_server.log.read_text()


def open_socket(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=30)


def send_raw_request(server, *chunks):
    with open_socket(server) as connection:
        with suppress(ConnectionError):
            for chunk in chunks:
                connection.sendall(chunk)
        return int(connection.recv(100).split()[1])


def test_slow_requests_time_out_without_blocking_others(server):
    with ExitStack() as stack:
        partial_header_sockets, partial_body_sockets = (
            [stack.enter_context(open_socket(server)) for _ in range(200)] for _ in range(2)
        )
        for connection in partial_header_sockets:
            connection.sendall(REQUEST_HEADERS)
        for connection in partial_body_sockets:
            connection.sendall(REQUEST_HEADERS + b"Content-Length: 100\r\n\r\n{")
        assert resolve_subject(server.url, "absent.example").status == 404
        assert select.select(partial_header_sockets, [], [], 0)[0] == [], (
            "the lookup waited for the slow requests"
        )
        assert {connection.recv(12) for connection in partial_body_sockets} == {b"HTTP/1.1 408"}


def test_oversized_requests_are_rejected(server):
    chunk = b"10000\r\n" + b" " * 0x10000 + b"\r\n"
    assert send_raw_request(server, REQUEST_HEADERS + b"Content-Length: 99999999999\r\n\r\n") == 413
    assert (
        send_raw_request(server, REQUEST_HEADERS + b"Transfer-Encoding: chunked\r\n\r\n", *[chunk] * 40_000)
        == 413
    )
    assert send_raw_request(server, REQUEST_HEADERS + b"X-Long: " + b"a" * 1_000_000) == 431
    assert send_raw_request(server, b"GET /" + b"a" * 100_000 + b" HTTP/1.1\r\n\r\n") == 414
    assert resolve_subject(server.url, "a" * 60_000).status == 400


@pytest.mark.parametrize("prefix", ["[", '{"a":'])
def test_deeply_nested_json_is_rejected(server, prefix):
    nested = (prefix * 9000).encode()
    for path in POST_PATHS:
        for body in (nested, b'{"unknown":' + nested):
            assert send_request(server.url + path, body).status == 400
    signed = jws.sign_payload(PrivateKey.generate(), statements.STATEMENT_TYP, b'{"subject":' + nested)
    assert send_request(server.url + "/statements", {"statement": signed}).status == 400


@pytest.mark.parametrize(
    "text", ["\0", "a\0.example", "\ud800", "urn:x:\0", "mailto:\0@a.example", "%00", "%ff"]
)
def test_unstorable_text_is_a_client_error(server, text):
    assert resolve_subject(server.url, text).status == 400
    assert send_request(server.url + "/resolve", {"identity": "a.example", "checkTarget": text}).status in (
        400,
        404,
    )
    escaped = (
        text if text[0] == "%" else "".join(f"%{byte:02x}" for byte in text.encode(errors="surrogatepass"))
    )
    for path in ("/revocations/", "/log/tile/", "/feed?since=", "/api/v1/resolve?locator=", "/"):
        assert send_request(server.url + path + escaped).status in (400, 404), path


def test_compressed_request_is_not_decompressed(server):
    assert send_request(
        server.url + "/resolve", create_gzip_bomb()[:60_000], {"content-encoding": "gzip"}
    ).status in (
        400,
        415,
    )


def test_gzip_bombs_from_peers_and_proofs_are_rejected(server, cli):
    def get_peer_failures():
        return [
            peer["failure"] for peer in cli("peers", "list", "--data", server.data, "--json").json["peers"]
        ]

    wait_until(lambda: len(list(filter(None, get_peer_failures()))) == 2, 60)
    assert [problem["reason"] for problem in get_peer_failures()] == ["too-large"] * 2
    response = send_request(
        server.url + "/statements", WorkloadPublisher(server.url, "bomb.example").first_statement
    )
    assert response.status in (403, 503)
    assert "bytes" in response.json["detail"]
    for pid in (*get_child_pids(server)[0], wait_for_jobs_process(server)):
        peak = re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
        assert int(peak[1]) * 1024 < MEMORY_LIMIT_BYTES / 2
