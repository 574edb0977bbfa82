"""Server startup, metrics, logging and shutdown."""

import json
import logging
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from firsthop.demo.index_process import reserve_port
from firsthop.web.logging_config import DuplicateLogFilter, JsonLineFormatter
from tests.support.fault_injection import get_child_pids, is_running, wait_for_jobs_process
from tests.support.system import wait_until
from tests.support.workload import (
    NO_RATE_LIMIT_ARGUMENTS,
    Workload,
    resolve_subject,
    send_request,
    wait_until_ready,
)


def get_metric_value(server, name, **labels):
    families = text_string_to_metric_families(send_request(server.url + "/metrics").body.decode())
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def read_log_records(server):
    wait_until(lambda: "firsthop is at" in server.log.read_text())
    lines = server.log.read_text().splitlines()
    return [json.loads(line) for line in lines if not line.startswith(("firsthop is at", "Key: "))]


@pytest.fixture(scope="module")
def server(serve_module):
    return serve_module("--workers", 2, "--resolve-token", "open-sesame", *NO_RATE_LIMIT_ARGUMENTS)


TOKEN = {"authorization": "Bearer open-sesame"}


def test_metrics_sum_across_workers_and_restarts(server):
    def send_misses_and_get_count(request_count):
        with ThreadPoolExecutor(8) as pool:
            responses = pool.map(
                lambda n: resolve_subject(server.url, f"secret{n}.example", TOKEN), range(request_count)
            )
            assert {response.status for response in responses} == {404}
        return get_metric_value(server, "firsthop_requests_total", route="/resolve", status="404")

    wait_until(lambda: len(list(server.data.glob("metrics-*/*"))) == 2)
    before = send_misses_and_get_count(1)
    assert send_misses_and_get_count(100) == before + 100
    for _ in range(2):
        for worker in (worker_pids := get_child_pids(server)[0]):
            os.kill(worker, signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, worker_pids)))
        wait_until_ready(server.url)
    assert send_misses_and_get_count(50) == before + 150
    labels = {"route": "/resolve", "status": "404"}
    assert get_metric_value(server, "firsthop_request_seconds_bucket", le="+Inf", **labels) == before + 150
    assert get_metric_value(server, "firsthop_request_seconds_sum", **labels) > 0
    assert get_metric_value(server, "firsthop_ready") == 1
    assert len(list(server.data.glob("metrics-*/*"))) == 2


def test_metrics_and_logs_contain_no_subject_or_secret(server, home):
    publisher = Workload(server.url, home).run_publisher(server.url, "publish")
    assert resolve_subject(server.url, publisher.subject, TOKEN).status == 200
    for path in ("/secret", "/revocations/secret", "/api/v1/resolve?locator=secret.example"):
        assert 400 <= send_request(server.url + path, headers=TOKEN).status < 500
    text = send_request(server.url + "/metrics").body.decode() + json.dumps(read_log_records(server))
    assert not any(private in text for private in (publisher.subject, "secret", "open-sesame"))


def test_traceback_has_source_locations_and_no_values():
    try:
        raise KeyError("john@example.net")
    except KeyError:
        own_record = logging.LogRecord(
            "firsthop.web", 40, "", 0, "error at %s", ("/resolve",), sys.exc_info()
        )
    library_record = logging.LogRecord(
        "asyncio", 40, "", 0, "Exception in f('john@example.net')\n%s", ("john",), None
    )
    lines = [JsonLineFormatter().format(record) for record in (own_record, library_record)]
    assert "john" not in "".join(lines)
    line = json.loads(lines[0])
    assert (line["message"], line["error"]) == ("error at /resolve", "KeyError")
    assert line["traceback"][0].endswith("in test_traceback_has_source_locations_and_no_values")


def test_duplicate_log_record_is_filtered():
    duplicate_filter = DuplicateLogFilter()
    records = [logging.LogRecord("firsthop.web", 30, "", 0, "%s", (cause,), None) for cause in "aaba"]
    assert [duplicate_filter.filter(record) for record in records] == [True, False, True, False]


def test_jobs_process_is_restarted(server):
    first = wait_for_jobs_process(server)
    os.kill(first, signal.SIGKILL)
    assert is_running(wait_for_jobs_process(server, excluded_pid=first))
    assert any("jobs process ended" in line["message"] for line in read_log_records(server))


def test_second_server_does_not_change_the_url(server, serve, cli):
    assert "in use" in cli("serve", "--data", server.data, "--port", server.port, expect=1).err
    other = ("--port", reserve_port(), "--public-url", "https://other.example")
    assert f"is running as {server.url}" in cli("serve", "--data", server.data, *other, expect=1).err
    second = serve(data=server.data)
    for url in (server.url, second.url):
        assert send_request(url + "/.well-known/agent-marketplace").json["index_url"] == server.url


def test_shutdown_completes_requests_and_url_follows_the_port(serve):
    server = serve()
    assert [record["message"] for record in read_log_records(server)] == [
        f"created an index in {server.data}"
    ]
    processes, supervisor = [*get_child_pids(server)[0], wait_for_jobs_process(server)], server.process
    body = b'{"identity": "absent.example"}'
    with socket.create_connection(("127.0.0.1", server.port)) as slow_socket:
        slow_socket.sendall(
            b"POST /resolve HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
            b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(body)
        )
        assert slow_socket.recv(100).startswith(b"HTTP/1.1 100")
        supervisor.terminate()
        wait_until(lambda: send_request(server.url + "/health").status == 0)
        slow_socket.sendall(body)
        assert slow_socket.recv(100).startswith(b"HTTP/1.1 404")
    assert supervisor.wait(30) == 0
    assert not any(map(is_running, processes))
    assert [line["message"] for line in read_log_records(server)[1:]] == ["stopped"]
    moved = serve(data=server.data)
    assert send_request(moved.url + "/.well-known/agent-marketplace").json["index_url"] == moved.url


def test_children_exit_when_supervisor_is_killed(serve):
    server = serve()
    processes = [*get_child_pids(server)[0], wait_for_jobs_process(server)]
    server.process.kill()
    wait_until(lambda: not any(map(is_running, processes)))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--trusted-proxy", "10.0.0.0/33"], "--trusted-proxy '10.0.0.0/33' is not a range"),
        (["--allow-proof-network", "lan"], "--allow-proof-network 'lan' is not a range"),
        (["--host", "index.example"], "is not an address"),
        (["--public-url", "ftp://index.example"], "not an absolute URL"),
        (["--peer", "https://a b"], "is not a URL"),
        (["--tls-cert", __file__, "--tls-key", __file__], "must be a PEM certificate"),
        (["--smtp", "smtp://user:hunter2@127.0.0.1"], "--smtp needs --mail-from"),
        (["--smtp", "http://user:hunter2@127.0.0.1", "--mail-from", "a@index.example"], "smtp://"),
        (["--spiffe-bundle", f"prod.example={__file__}"], "bundle"),
        (["--database", "postgresql://user:hunter2@[bad/name"], "--database is not a URL"),
    ],
)
def test_invalid_setting_prints_one_line(cli, tmp_path, arguments, cause):
    error = cli("serve", "--data", tmp_path / "data", "--port", 0, *arguments, expect=1).err
    assert cause in error
    assert error.count("\n") == 1
    assert "hunter2" not in error


def test_unreachable_database_prints_one_line(cli, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        database = f"postgresql://user:hunter2@127.0.0.1:{closed.getsockname()[1]}/name"
        error = cli("serve", "--data", tmp_path, "--port", 0, "--database", database, expect=3).err
    assert "database is not available" in error
    assert "hunter2" not in error
