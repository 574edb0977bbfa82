"""Crawling 100 peers over TLS, the `peers` and `check` commands, and announcements."""

import asyncio
import json
import multiprocessing
import time
from contextlib import contextmanager
from itertools import islice

from benchmarks.catalogue import generate_tools, write_tools_file
from benchmarks.harness import measure_command, measure_mean_seconds
from firsthop.client.conformance import check_index
from firsthop.core import discovery
from firsthop.core.limits import HOUR
from firsthop.demo.sandbox import Sandbox
from firsthop.index.context import Index
from firsthop.index.federation.jobs import create_federation_jobs
from firsthop.index.services import Services
from firsthop.index.settings import Settings
from tests.support.catalogue_simulator import CatalogueSimulator
from tests.support.system import FakeClock

PEER_URLS = [f"https://peer{number}.example" for number in range(100)]


def run_benchmarks(bench):
    with _run_peers(bench) as (network, arguments, resign_catalogues):
        data_directory = bench.create_scratch_directory()
        asyncio.run(
            _measure_crawl_cycles(
                bench,
                Settings(data=data_directory, network=network, peers=tuple(PEER_URLS)),
                resign_catalogues,
            )
        )
        bench.report_command(
            "CLI peers crawl, 100 unchanged peers", "peers", "crawl", "--data", data_directory, *arguments
        )
        bench.report_command("CLI peers list, 100 peers", "peers", "list", "--data", data_directory)
    for count in (1000, 100_000):
        _measure_peer_commands(bench, count)
    _measure_announcements(bench)


def _serve_peers(directory, pipe):
    with Sandbox(directory) as sandbox:
        entries = generate_tools(1000 * len(PEER_URLS))
        hubs = [CatalogueSimulator(sandbox, url, list(islice(entries, 1000))) for url in PEER_URLS]
        while True:
            for hub in hubs:
                hub.sign_documents()
                hub.catalogue = json.dumps(hub.catalogue).encode()
            pipe.send((sandbox.network, sandbox.client_arguments))
            pipe.recv()


@contextmanager
def _run_peers(bench):
    """Run the peers in a child process, so that only the crawler's CPU time is measured."""
    parent_pipe, child_pipe = multiprocessing.Pipe()
    peer_process = multiprocessing.get_context("spawn").Process(
        target=_serve_peers, args=(bench.create_scratch_directory(), child_pipe)
    )
    peer_process.start()
    child_pipe.close()
    try:
        yield *parent_pipe.recv(), lambda: (parent_pipe.send(None), parent_pipe.recv())
    finally:
        peer_process.kill()
        peer_process.join()


async def _measure_crawl_cycles(bench, settings, resign_catalogues):
    clock = FakeClock()
    index = Index(settings, clock)
    services = Services(index)
    await create_federation_jobs(index, services.admission, services.crawler)[0].run()

    async def measure_cycle(reconnect=True):
        """Return the CPU seconds of one crawl, and of the search index update after it."""
        clock.advance(HOUR)
        if reconnect:  # Idle connections close during the hour between two cycles.
            await services.admission.fetcher.aclose()
        start_time = time.process_time()
        await services.crawler.crawl_due_peers("admitted")
        crawl_end_time = time.process_time()
        await services.search_indexer.update_snapshot()
        seconds = crawl_end_time - start_time, time.process_time() - crawl_end_time
        peer_records = (await services.create_peer_manager().get_overview()).peers
        if [peer.entry_count for peer in peer_records if peer.condition == "ok"] != [1000] * len(PEER_URLS):
            raise RuntimeError(f"a crawl failed: {[peer.failure for peer in peer_records if peer.failure]}")
        return seconds

    first = await measure_cycle()
    unchanged = sorted([await measure_cycle() for _ in range(3)])[1]
    connected = await measure_cycle(reconnect=False)
    resign_catalogues()
    resigned = await measure_cycle()
    await services.aclose()
    bench.report_figure("first crawl of 100 peers of 1,000 entries, CPU time", first[0], "s")
    bench.report_figure("indexing them for search, CPU time", first[1], "s")
    bench.report_figure("crawl when nothing changed, CPU time", sum(unchanged), "s")
    bench.report_figure("unchanged over first, with indexing", sum(unchanged) / sum(first), "×", at_most=0.1)
    bench.report_figure("only signed again over first, with indexing", sum(resigned) / sum(first), "×")
    bench.report_figure("unchanged over first, crawl alone, new TLS handshakes", unchanged[0] / first[0], "×")
    bench.report_figure("unchanged over first, crawl alone, connections kept", connected[0] / first[0], "×")


def _measure_peer_commands(bench, count):
    peer_directory, local_directory, size = (
        bench.create_scratch_directory() / "data",
        bench.create_scratch_directory(),
        f"{count:,} entries",
    )
    measure_command("catalogue", "add", write_tools_file(bench, count), "--data", peer_directory)
    with bench.create_server(peer_directory) as peer:
        bench.report_command(f"CLI check, {size}", "check", peer.url)
        library_seconds = measure_mean_seconds(lambda: asyncio.run(check_index(peer.url)))
        bench.report_figure(f"library check_index, {size}", library_seconds, "s")
        for subcommand in ("add", "preview", "admit", "crawl", "remove"):
            bench.report_command(
                f"CLI peers {subcommand}, {size}", "peers", subcommand, peer.url, "--data", local_directory
            )
        max_write_seconds = asyncio.run(
            _measure_max_write_latency(Index(Settings(data=local_directory)), peer.url)
        )
        bench.report_figure(
            f"longest wait of another write during a first crawl, {size}", max_write_seconds, "s"
        )


async def _measure_max_write_latency(index, url):
    """Return the longest write latency during a crawl. On SQLite, a revocation would wait that long."""
    services = Services(index)
    crawl, max_seconds = (
        asyncio.create_task(
            services.create_peer_manager(any_size=True).add_peer(url, trusted=True, admit=True)
        ),
        0,
    )
    while not crawl.done():
        start_time = time.perf_counter()
        await index.db.run_write_transaction("registry", lambda _: None)
        max_seconds = max(max_seconds, time.perf_counter() - start_time)
        await asyncio.sleep(0.01)
    await services.aclose()
    if crawl.result().problem:
        raise crawl.result().problem
    return max_seconds


def _measure_announcements(bench):
    body = json.dumps({"hub_url": "https://peer.example"})
    script = f'wrk.method = "POST"\nwrk.body = [[{body}]]\nwrk.headers["Content-Type"] = "application/json"\n'
    with Sandbox(bench.create_scratch_directory()) as sandbox:
        options = [
            "--open-admission",
            "--limit",
            "announcements_per_minute=100000000",
            *sandbox.client_arguments,
        ]
        with bench.create_server(bench.create_scratch_directory() / "data", *options) as server:
            load = bench.run_wrk(server.url + discovery.ANNOUNCE_PATH, script=script, connections=8)
    bench.report_figure("HTTP announcements of a known peer", load.rate, "/s")
