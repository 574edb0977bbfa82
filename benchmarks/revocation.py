"""The time to acknowledge a revocation during each long operation, on SQLite and on PostgreSQL."""

import asyncio
import http.client
import itertools
import json
import shutil
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from functools import partial

from benchmarks.binding_sets import PUBLIC_URL, write_import_file
from benchmarks.catalogue import write_tools_file
from benchmarks.contention import serve_static_export
from benchmarks.harness import measure_command
from firsthop.core.keys import PrivateKey
from firsthop.core.statements import Statement, Submission, sign_statement
from firsthop.demo.index_process import IndexProcess
from firsthop.demo.sandbox import Sandbox
from firsthop.index.context import Index
from firsthop.index.services import Services
from firsthop.index.settings import Settings
from tests.support.postgres import PostgresCluster
from tests.support.publishing import CARD, URL, publish_domain_proof
from tests.support.system import FakeClock, wait_until

ROW_COUNT = 100_000
STALLED_READER_COUNT = 300
TARGET_MS = 250
DOMAIN = "fleet.example"
_INTERVAL_SECONDS = 0.03


def run_benchmarks(bench):
    with ExitStack() as stack:
        sandbox = stack.enter_context(Sandbox(bench.create_scratch_directory()))
        cluster = stack.enter_context(PostgresCluster())
        inputs = get_inputs(bench, sandbox)
        peer_url = stack.enter_context(serve_static_export(bench, inputs / "peer"))
        for engine in "SQLite", "PostgreSQL":
            data = shutil.copytree(inputs / "index", bench.create_scratch_directory() / "data")
            if engine == "PostgreSQL":
                measure_command("move", "--data", data, "--database", cluster.create_database())
            with IndexProcess(data, *sandbox.server_arguments) as server:
                client = _RevocationClient(server, PrivateKey((inputs / "seed").read_bytes()))
                for name, run_load in _list_loads(bench, server, sandbox, inputs, peer_url):
                    _report_latencies(bench, f"{engine}, {name}", client.revoke_during(run_load))
                if engine == "SQLite":
                    move = partial(
                        measure_command, "move", "--data", data, "--database", cluster.create_database()
                    )
                    _report_latencies(bench, "SQLite, move", client.revoke_during(move, until_held=True))


def get_inputs(bench, sandbox):
    """Return a directory with an index whose ROW_COUNT bindings share a domain, a peer and input files."""
    # Cached for one day only, because the domain's proof then falls due for a recheck.
    directory = bench.work_directory / f"revocation-{ROW_COUNT}-{datetime.now(UTC).date()}"
    if not (directory / "seed").exists():
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        write_import_file(directory / "rows.jsonl", ROW_COUNT)
        tools_file = write_tools_file(bench, ROW_COUNT).rename(directory / "tools.jsonl")
        measure_command("catalogue", "add", tools_file, "--data", directory / "peer")
        key = PrivateKey.generate()
        publish_domain_proof(sandbox, DOMAIN, PUBLIC_URL, key.public.did)
        settings = Settings(data=directory / "index", public_url=PUBLIC_URL, network=sandbox.network)
        asyncio.run(_publish_bindings(Services(Index(settings, FakeClock())), key))
        (directory / "seed").write_bytes(key.seed)
    return directory


async def _publish_bindings(services, key):
    for numbers in [[0], *itertools.batched(range(1, ROW_COUNT), 64, strict=False)]:
        statements = (_sign_publish(key, number) for number in numbers)
        await asyncio.gather(*(services.registry.submit_statement(Submission(token)) for token in statements))
    await services.aclose()


def _sign_action(key, action, number, sequence, **members):
    subject = {"subject": f"agent{number}@{DOMAIN}", "subject_type": "agent-name"}
    issued_at = datetime.now(UTC).replace(microsecond=0)
    return sign_statement(
        key,
        Statement(
            action=action, index=PUBLIC_URL, issued_at=issued_at, sequence=sequence, **subject, **members
        ),
    )


def _sign_publish(key, number):
    return _sign_action(key, "publish", number, 1, target_url=URL, target_type=CARD)


def _post_json(server, path, document):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)) as connection:
        connection.request("POST", path, json.dumps(document), {"content-type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read()


class _RevocationClient:
    def __init__(self, server, key):
        self._server, self._key, self._numbers = server, key, itertools.count(1)

    def revoke_during(self, run_load, *, until_held=False):
        """Revoke one live binding after another while `run_load` runs, and return the latencies in ms."""
        latencies = []
        with ThreadPoolExecutor(1) as pool:
            load = pool.submit(run_load)
            while not load.done():
                token = _sign_action(self._key, "revoke", next(self._numbers), 2)
                started_at = time.perf_counter()
                status, body = _post_json(self._server, "/statements", {"statement": token})
                latencies.append((time.perf_counter() - started_at) * 1000)
                if until_held and status == 503 and b"held" in body:
                    break
                if status != 200 or not json.loads(body)["receipts"]:
                    raise RuntimeError(f"a revocation failed with status {status}: {body}")
                time.sleep(_INTERVAL_SECONDS)
            load.result()
        return latencies


def _list_loads(bench, server, sandbox, inputs, peer_url):
    def create_command(*arguments):
        return partial(measure_command, *arguments, "--data", server.data)

    return [
        ("no load", partial(time.sleep, 1)),
        ("import", create_command("bindings", "import", inputs / "rows.jsonl")),
        ("vanished proof", partial(_replace_proof, server, sandbox)),
        ("catalogue add", create_command("catalogue", "add", inputs / "tools.jsonl")),
        ("300 stalled catalogue readers", partial(_stall_readers, server)),
        ("crawl", create_command("peers", "add", "--admit", peer_url)),
        ("backup", create_command("backup", bench.create_scratch_directory() / "backup")),
    ]


def _replace_proof(server, sandbox):
    """Publish with a new key that replaces the old one, and wait until the last binding is restated."""
    key = PrivateKey.generate()
    publish_domain_proof(sandbox, DOMAIN, PUBLIC_URL, key.public.did)
    status, body = _post_json(server, "/statements", {"statement": _sign_publish(key, 0)})
    if status != 200:
        raise RuntimeError(f"the new key was refused: {body}")
    lookup = {"identity": f"agent{ROW_COUNT - 1}@{DOMAIN}"}
    wait_until(lambda: _post_json(server, "/resolve", lookup)[0] == 409, 600)


def _stall_readers(server):
    with ExitStack() as stack:
        readers = [stack.enter_context(socket.socket()) for _ in range(STALLED_READER_COUNT)]
        for reader in readers:
            reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            reader.connect(("127.0.0.1", server.port))
            reader.sendall(b"GET /catalogue HTTP/1.1\r\nHost: index.example\r\n\r\n")
        for reader in readers:
            if not reader.recv(12).endswith(b"200"):
                raise RuntimeError("the catalogue was not served")
        time.sleep(2)


def _report_latencies(bench, label, latencies):
    bench.report_figure(
        f"revocation, {label}, median of {len(latencies)}", statistics.median(latencies), "ms"
    )
    bench.report_figure(f"revocation, {label}, slowest", max(latencies), "ms", at_most=TARGET_MS)
