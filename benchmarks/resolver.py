"""The resolver: overhead over a plain httpx request, each path, the revocation delay, and the CLI."""

import asyncio
import os
import random
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx

from benchmarks.harness import CLIENT_CORE_LAUNCHER, measure_command, measure_process
from firsthop import AsyncResolver, NotFound, Policy, PrivateKey, Publisher, Resolver
from firsthop.demo.sandbox import Sandbox
from tests.support.publishing import publish_domain_proof
from tests.support.registry_simulator import CARD, create_card, create_catalog, create_entry

DOMAIN, CARD_URL = "bench.example", "https://cards.example/card.json"
NO_RATE_LIMIT_OPTIONS = ("--limit", "statements_per_hour=1000000", "--limit", "misses_per_minute=1000000")
BATCH_SIZE = 50

REVOCATION_WATCHER_SCRIPT = """
import sys, time
from firsthop import Resolver, Revoked
resolver = Resolver(sys.argv[1])
for name in sys.argv[2:]:
    resolver.resolve(name, fetch=False)
    assert resolver.resolve(name, fetch=False).cached
    print(flush=True)
    try:
        while resolver.resolve(name, fetch=False):
            time.sleep(0.001)
    except Revoked:
        print(time.time(), flush=True)
"""
CACHE_FILLER_SCRIPT = """
import sys
from firsthop import Resolver
resolver = Resolver(sys.argv[1])
for number in range(int(sys.argv[2])):
    resolver.resolve(f"a{number}@bench.example", fetch=False)
"""


def run_benchmarks(bench):
    count = 20_000 if bench.include_large else 2000
    with Sandbox(bench.create_scratch_directory()) as sandbox:
        arguments = (*sandbox.server_arguments, *NO_RATE_LIMIT_OPTIONS)
        with (
            bench.create_server(bench.create_scratch_directory() / "data", *arguments) as server,
            pin_to_client_core(),
        ):
            sandbox.site.put(CARD_URL, create_card())
            with Publisher(server.url, PrivateKey.generate()) as publisher:
                publish_domain_proof(sandbox, DOMAIN, server.url, publisher.did)
                names = [publisher.publish(f"a{n}@{DOMAIN}", CARD_URL, CARD).subject for n in range(count)]
                compare_with_httpx(bench, server.url, names)
                measure_resolution_paths(bench, server.url, sandbox, names[:100])
                measure_commands(bench, server.url, sandbox, names)
                measure_revocation_delay(bench, server.url, publisher, names[:10])


@contextmanager
def pin_to_client_core():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {int(CLIENT_CORE_LAUNCHER[-1])})
    yield
    os.sched_setaffinity(0, cores)


def measure_seconds_per_name(function, names):
    start_time = time.perf_counter()
    for name in names:
        function(name)
    return (time.perf_counter() - start_time) / len(names)


def compare_with_httpx(bench, url, names):
    """Use default settings except fetch=False. Each name is absent from the cache and the client home."""
    loop, batches = (
        asyncio.new_event_loop(),
        [names[offset : offset + BATCH_SIZE] for offset in range(0, len(names), BATCH_SIZE)],
    )
    async_resolver = AsyncResolver(url, home=bench.create_scratch_directory())

    async def resolve_batch(batch):
        for name in batch:
            await async_resolver.resolve(name, fetch=False)

    with (
        httpx.Client(trust_env=False) as client,
        Resolver(url, home=bench.create_scratch_directory()) as resolver,
    ):

        def resolve_name(name):
            return resolver.resolve(name, fetch=False)

        def post_with_httpx(name):
            return client.post(f"{url}/resolve", json={"identity": name}).raise_for_status()

        rounds = [
            (
                measure_seconds_per_name(post_with_httpx, batch),
                measure_seconds_per_name(resolve_name, batch),
                measure_seconds_per_name(loop.run_until_complete, [resolve_batch(batch)]) / BATCH_SIZE,
            )
            for batch in batches
        ]
        httpx_seconds, uncached_seconds, async_seconds = map(statistics.median, zip(*rounds, strict=True))
        # Run for several seconds, to include cache revalidation through the feed.
        cached_names, durations, start_time = names[-1000:], [], time.perf_counter()
        while time.perf_counter() - start_time < bench.duration_seconds:
            durations.append(measure_seconds_per_name(resolve_name, cached_names))
    loop.run_until_complete(async_resolver.aclose())
    loop.close()
    cached_seconds = statistics.mean(durations)
    bench.report_figure("bare keep-alive httpx request", httpx_seconds * 1e6, "µs")
    bench.report_figure("resolve, uncached and verified", uncached_seconds * 1e6, "µs")
    bench.report_figure(
        "resolve, uncached and verified, against httpx", uncached_seconds / httpx_seconds, "×", at_most=1.5
    )
    bench.report_figure(
        "resolve, uncached and verified, async, against httpx",
        async_seconds / httpx_seconds,
        "×",
        at_most=1.5,
    )
    bench.report_figure("resolve, cached", cached_seconds * 1e6, "µs")
    bench.report_figure(
        "resolve, cached, faster than httpx by", httpx_seconds / cached_seconds, "×", at_least=50
    )


def measure_resolution_paths(bench, url, sandbox, names):
    """The durations include the sandbox's DNS and HTTPS servers, which run in this process."""

    def measure_path(label, names, index=url, **policy):
        with Resolver(index, network=sandbox.network, policy=Policy(**policy)) as resolver:
            resolver.resolve(names[0])
            bench.report_figure(
                label,
                statistics.median(measure_seconds_per_name(resolver.resolve, [n]) for n in names[1:]) * 1e3,
                "ms",
            )

    measure_path("to the card, registry only", names, paths="registry-only")
    measure_path("to the card, registry only, with a recheck", names, paths="registry-only", recheck=True)
    measure_path("to the card, by default: every direct path is absent", names)
    for number in range(50):
        sandbox.zone.put(f"a{number}.dns.example", "SVCB", "1 mcp.dns.example. alpn=mcp")
    measure_path("direct, by DNS-AID", [f"a{number}@dns.example" for number in range(50)], [])
    for size in (50, 20_000 if bench.include_large else 2000):
        entries = (create_entry(f"urn:air:list.example:agent:a{number}", CARD_URL) for number in range(size))
        sandbox.site.put("https://list.example/.well-known/ai-catalog.json", create_catalog(*entries))
        measure_path(f"direct, in a catalog of {size:,}", [f"a{number}@list.example" for number in range(20)])
    with Resolver(url, policy=Policy(paths="registry-only")) as resolver:

        def resolve_missing_name(name):
            try:
                resolver.resolve(name)
            except NotFound:
                return
            raise RuntimeError(f"{name} was found")

        bench.report_figure(
            "a miss, registry only",
            measure_seconds_per_name(resolve_missing_name, [f"n{n}.example" for n in range(200)]) * 1e3,
            "ms",
        )


def measure_commands(bench, url, sandbox, names):
    resolve_arguments = ("resolve", names[0], "--index", url, *sandbox.client_arguments)
    measurements = {
        "python, importing nothing": lambda: measure_process(sys.executable, "-c", ""),
        "import firsthop": lambda: measure_process(sys.executable, "-c", "import firsthop"),
        "firsthop resolve --no-fetch": lambda: measure_command(*resolve_arguments, "--no-fetch"),
        "firsthop resolve": lambda: measure_command(*resolve_arguments),
    }
    for label, measure in measurements.items():
        seconds, megabytes = sorted(measure() for _ in range(bench.round_count))[bench.round_count // 2]
        bench.report_figure(label, seconds * 1e3, "ms")
    bench.report_figure("firsthop resolve, peak memory", megabytes, "MB")
    _, megabytes = measure_process(sys.executable, "-c", CACHE_FILLER_SCRIPT, url, len(names))
    bench.report_figure(f"a process that has resolved {len(names):,} names, peak memory", megabytes, "MB")


def measure_revocation_delay(bench, url, publisher, names):
    """Measure from the acknowledgement to the first Revoked error in a process that cached the binding."""
    delays, random_source = [], random.Random(0)
    with subprocess.Popen(
        [sys.executable, "-c", REVOCATION_WATCHER_SCRIPT, url, *names], stdout=subprocess.PIPE
    ) as watcher:
        for name in names:
            watcher.stdout.readline()
            time.sleep(random_source.random())
            publisher.revoke(name)
            acknowledged = time.time()
            delays.append(float(watcher.stdout.readline()) - acknowledged)
    bench.report_figure(
        "revocation reaches another process's warm cache, median", statistics.median(delays), "s"
    )
    bench.report_figure("revocation reaches another process's warm cache, worst", max(delays), "s", at_most=2)
