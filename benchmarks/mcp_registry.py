"""Mirroring a registry of the official one's size over TLS, and the pages of `/v0.1/servers`."""

import asyncio
import http.client
import json
import multiprocessing
import os
import statistics
import time
from contextlib import closing, contextmanager

from benchmarks.harness import measure_mean_seconds
from firsthop.demo.sandbox import Sandbox
from firsthop.index.context import Index
from firsthop.index.mirrors.manager import MirrorOptions
from firsthop.index.services import Services
from firsthop.index.settings import Settings
from tests.support.mcp_registry import REGISTRY_URL, RegistrySimulator, generate_records

# FIRSTHOP_BENCHMARK_SCALE=0.1 gives a quick run, whose figures do not count.
_SCALE = float(os.environ.get("FIRSTHOP_BENCHMARK_SCALE", "1"))
SERVER_COUNT, VERSION_COUNT = int(28_000 * _SCALE), int(80_000 * _SCALE)
_SAMPLE_COUNT = 20


def run_benchmarks(bench):
    data_directory = bench.create_scratch_directory() / "data"
    with _run_registry(bench) as network:
        first, unchanged = asyncio.run(_measure_mirror(Settings(data=data_directory, network=network)))
    bench.report_figure(f"first mirror of {VERSION_COUNT:,} versions of {SERVER_COUNT:,} servers", first, "s")
    bench.report_figure("unchanged mirror", unchanged, "s")
    bench.report_figure("unchanged mirror / first mirror", unchanged / first, "×", at_most=0.05)
    started_at = time.perf_counter()
    with (
        bench.create_server(data_directory) as server,
        closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection,
    ):
        _wait_until_searchable(connection)
        indexing = time.perf_counter() - started_at
        bench.report_figure("server start and search indexing of the mirror", indexing, "s")
        bench.report_figure("first mirror until searchable", first + indexing, "s", at_most=60)
        _measure_pages(bench, connection, "all versions", "limit=100")
        _measure_pages(bench, connection, "latest versions", "limit=100&version=latest")
        seconds = measure_mean_seconds(lambda: _get_body(connection, "/v0.1/servers?search=missing"), 5)
        bench.report_figure("search for a name that no server has", seconds * 1000, "ms")


async def _measure_mirror(settings):
    services = Services(Index(settings))
    try:
        started_at = time.perf_counter()
        status = await services.mirrors.add_mirror(MirrorOptions(REGISTRY_URL, 0))
        mirrored_at = time.perf_counter()
        assert (status.entries, status.last_run.changed) == (SERVER_COUNT, VERSION_COUNT)
        assert (await services.mirrors.refresh_mirror(REGISTRY_URL)).last_run.changed == 0
        return mirrored_at - started_at, time.perf_counter() - mirrored_at
    finally:
        await services.aclose()


def _get_body(connection, path):
    connection.request("GET", path)
    return connection.getresponse().read()


def _wait_until_searchable(connection):
    word = f"project{SERVER_COUNT - 1}"
    while not any(
        word in match["description"]
        for match in json.loads(_get_body(connection, f"/ai-market/v2/search?intent={word}")).get(
            "matches", ()
        )
    ):
        time.sleep(0.2)


def _measure_pages(bench, connection, label, query):
    """Walk all pages, then compare the first with the slowest ones and with an even sample."""
    path, seconds_by_path = f"/v0.1/servers?{query}", {}
    while path:
        started_at = time.perf_counter()
        body = _get_body(connection, path)
        seconds_by_path[path] = time.perf_counter() - started_at
        cursor = json.loads(body)["metadata"].get("nextCursor")
        path = cursor and f"/v0.1/servers?{query}&cursor={cursor}"
    paths = list(seconds_by_path)
    slowest_paths = sorted(paths, key=seconds_by_path.get)[-_SAMPLE_COUNT:]
    samples = {path: [] for path in paths[:: max(1, len(paths) // _SAMPLE_COUNT)] + slowest_paths}
    for _ in range(7):
        for path, durations in samples.items():
            durations.append(measure_mean_seconds(lambda path=path: _get_body(connection, path)))
    medians = [statistics.median(durations) for durations in samples.values()]
    bench.report_figure(f"first page of 100, {label}", medians[0] * 1000, "ms")
    bench.report_figure(f"slowest page / first page, {label}", max(medians) / medians[0], "×", at_most=2)


def _serve_registry(directory, pipe):
    with Sandbox(directory) as sandbox:
        RegistrySimulator(sandbox, generate_records(SERVER_COUNT, VERSION_COUNT))
        pipe.send(sandbox.network)
        pipe.recv()


@contextmanager
def _run_registry(bench):
    parent_pipe, child_pipe = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=_serve_registry, args=(bench.create_scratch_directory(), child_pipe)
    )
    process.start()
    child_pipe.close()
    try:
        yield parent_pipe.recv()
    finally:
        process.kill()
        process.join()
