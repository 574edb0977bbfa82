"""Lookup latency while an import, a crawl and searches run on the server's core."""

import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle

from benchmarks.binding_sets import build_resolve_script, get_populated_index, write_import_file
from benchmarks.catalogue import generate_tools, write_tools_file
from benchmarks.harness import SERVER_CORE_LAUNCHER, measure_command, measure_mean_seconds
from benchmarks.search import NO_RATE_LIMIT_OPTIONS, run_search_load
from firsthop import PrivateKey, Publisher, Searcher
from firsthop.demo.index_process import reserve_port
from tests.support.publishing import CARD, URL

BINDING_COUNT = 100_000


def run_benchmarks(bench):
    data_directory, peer_directory = (
        bench.create_scratch_directory() / "data",
        bench.create_scratch_directory() / "data",
    )
    shutil.copytree(get_populated_index(bench, BINDING_COUNT)[0], data_directory)
    measure_command("catalogue", "add", write_tools_file(bench, 1000), "--data", data_directory)
    measure_command("catalogue", "add", write_tools_file(bench, BINDING_COUNT), "--data", peer_directory)
    import_file = write_import_file(
        bench.create_scratch_directory() / "rows.jsonl", 3 * BINDING_COUNT, start=BINDING_COUNT
    )
    queries = [tool["description"][:200] for tool in generate_tools(1000)]
    with (
        bench.create_server(data_directory, *NO_RATE_LIMIT_OPTIONS) as server,
        serve_static_export(bench, peer_directory) as peer,
    ):

        def create_lookup_load(connections):
            return lambda: bench.run_wrk(
                server.url + "/resolve", script=build_resolve_script(BINDING_COUNT), connections=connections
            )

        measurements = {"64": create_lookup_load(64), "4": create_lookup_load(4)}
        with Searcher(server.url) as searcher:
            while not searcher.search("warm up").complete:
                pass
        idle_loads = bench.measure_interleaved(**measurements)
        with _run_in_background(
            "bindings", "import", import_file, "--data", data_directory
        ) as import_process:
            _wait_for_writes(data_directory)
            with ThreadPoolExecutor() as pool:
                seconds = 2 * bench.round_count * bench.duration_seconds + 1
                crawl_future = pool.submit(
                    _crawl_repeatedly, peer, data_directory, time.monotonic() + seconds
                )
                search_future = pool.submit(run_search_load, bench, server.url, queries, seconds=seconds)
                busy_loads = bench.measure_interleaved(**measurements)
                if import_process.poll() is not None:
                    raise RuntimeError("the import ended before the lookups did")
                crawl_future.result()
                bench.report_figure("searches meanwhile", search_future.result().rate, "/s")
            bench.report_figure(
                "slowest of 50 publishes during an import",
                _measure_max_publish_seconds(server.url) * 1000,
                "ms",
            )
    for connections in measurements:
        label = f"resolve p99, {connections} connections"
        bench.report_figure(f"{label}, quiet", idle_loads[connections].p99_ms, "ms")
        ratio = busy_loads[connections].p99_ms / idle_loads[connections].p99_ms
        bench.report_figure(
            f"{label}, during an import, a crawl and searches, against quiet", ratio, "×", at_most=5
        )


@contextmanager
def serve_static_export(bench, data_directory):
    """Serve the peer as static files, so that its own indexing adds no load."""
    site_directory, port = bench.create_scratch_directory(), reserve_port()
    url = f"http://127.0.0.1:{port}"
    measure_command("catalogue", "export", site_directory, "--url", url, "--data", data_directory)
    server_command = [
        sys.executable,
        "-m",
        "http.server",
        "--bind",
        "127.0.0.1",
        "--directory",
        site_directory,
        str(port),
    ]
    with subprocess.Popen(
        server_command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as http_server:
        try:
            yield url
        finally:
            http_server.kill()


def _crawl_repeatedly(peer, data_directory, deadline):
    for subcommand in cycle([("add", "--admit"), ("remove",)]):
        if time.monotonic() > deadline:
            return
        with _run_in_background("peers", *subcommand, peer, "--data", data_directory) as process:
            if process.wait():
                raise RuntimeError(f"peers {subcommand[0]} failed")


@contextmanager
def _run_in_background(*arguments):
    program = [*SERVER_CORE_LAUNCHER, sys.executable, "-m", "firsthop", *map(str, arguments)]
    with subprocess.Popen(program, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def _wait_for_writes(data_directory):
    """Wait until the database has grown by 10 MB: an import validates its whole file before it writes."""
    size = (data_directory / "index.db").stat().st_size
    while (data_directory / "index.db").stat().st_size < size + 10_000_000:
        time.sleep(0.1)


def _measure_max_publish_seconds(url):
    with Publisher(url, PrivateKey.generate()) as publisher:
        return max(
            measure_mean_seconds(lambda: publisher.publish(publisher.did, URL, CARD)) for _ in range(50)
        )
