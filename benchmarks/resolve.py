"""POST /resolve compared with the baseline, and with nanda-index-v2 given --peer nanda=URL.

That peer must run on the server's core, with its database, and hold org0.example to org999999.example.
"""

import time
from contextlib import ExitStack, contextmanager

import httpx

from benchmarks import baseline
from benchmarks.binding_sets import (
    PUBLIC_URL,
    build_locator_script,
    build_resolve_script,
    format_identity,
    get_populated_index,
    write_import_file,
)
from benchmarks.harness import SERVER_CORE_LAUNCHER, measure_command, read_private_megabytes
from firsthop.demo.index_process import reserve_port
from firsthop.demo.sandbox import Sandbox
from tests.support.postgres import PostgresCluster

BINDING_COUNT = 1_000_000


def run_benchmarks(bench):
    data_directory, seconds, megabytes = get_populated_index(bench, BINDING_COUNT)
    bench.report_figure("CLI bindings import, 1,000,000 rows", seconds, "s")
    bench.report_figure("CLI bindings import, 1,000,000 rows, peak memory", megabytes, "MB")
    bench.report_figure(
        "disk per imported binding, with its log entry",
        (data_directory / "index.db").stat().st_size / BINDING_COUNT,
        "bytes",
    )
    _measure_resolve_rate(bench, data_directory)
    _measure_other_requests(bench, data_directory)
    _measure_scaling(bench, 10 * BINDING_COUNT if bench.include_large else BINDING_COUNT)


def _create_hit_load(bench, url, count=BINDING_COUNT):
    return lambda: bench.run_wrk(url + "/resolve", script=build_resolve_script(count))


def _load_page_cache(path):
    with path.open("rb") as file:
        while file.read(1 << 24):
            pass


def _measure_resolve_rate(bench, data_directory):
    with ExitStack() as exit_stack:
        server = exit_stack.enter_context(bench.create_server(data_directory))
        size = len(
            httpx.post(server.url + "/resolve", json={"identity": format_identity(BINDING_COUNT - 1)}).content
        )
        baseline_database = bench.work_directory / f"baseline-{size}.db"
        if not baseline_database.exists():
            baseline.build_database(baseline_database, map(format_identity, range(BINDING_COUNT)), size)
        baseline_url = exit_stack.enter_context(
            baseline.run_server(baseline_database, reserve_port(), SERVER_CORE_LAUNCHER)
        )
        measurements = {
            "firsthop": _create_hit_load(bench, server.url),
            "baseline": _create_hit_load(bench, baseline_url),
        }
        if "nanda" in bench.peers:
            measurements["nanda"] = lambda: bench.run_wrk(
                bench.peers["nanda"], script=build_locator_script(BINDING_COUNT)
            )
            measurements["postgresql"] = _create_hit_load(
                bench, exit_stack.enter_context(_run_postgresql_server(bench)).url
            )
        _load_page_cache(baseline_database)
        _load_page_cache(data_directory / "index.db")
        time.sleep(2)
        for warm_up in measurements.values():
            warm_up()
        loads = bench.measure_interleaved(**measurements)
        bench.report_figure(
            "private memory of the largest process", read_private_megabytes(server), "MB", at_most=300
        )
    bench.report_figure("size of an answer", size, "bytes")
    labels = {
        "firsthop": "firsthop",
        "baseline": "the floor",
        "nanda": "nanda-index-v2",
        "postgresql": "firsthop on PostgreSQL",
    }
    for name, load in loads.items():
        bench.report_figure(f"random hits among 1,000,000: {labels[name]}", load.rate, "/s")
        bench.report_figure(f"random hits among 1,000,000: {labels[name]}, p99", load.p99_ms, "ms")
    firsthop_load = loads["firsthop"]
    bench.report_figure(
        "rate against the floor", firsthop_load.rate / loads["baseline"].rate, "×", at_least=0.9
    )
    if peer := loads.get("nanda"):
        bench.report_figure("rate against nanda-index-v2", firsthop_load.rate / peer.rate, "×", at_least=3)
        bench.report_figure("p99 against nanda-index-v2", firsthop_load.p99_ms / peer.p99_ms, "×", at_most=1)
        bench.report_figure(
            "rate on PostgreSQL against nanda-index-v2", loads["postgresql"].rate / peer.rate, "×", at_least=2
        )


@contextmanager
def _run_postgresql_server(bench):
    """Serve BINDING_COUNT bindings from PostgreSQL, which also runs on the server's core."""
    directory = bench.create_scratch_directory()
    with PostgresCluster(launcher=SERVER_CORE_LAUNCHER) as cluster:
        storage_options = ("--data", directory / "data", "--database", cluster.create_database())
        seconds, _ = measure_command(
            "bindings",
            "import",
            write_import_file(directory / "rows.jsonl", BINDING_COUNT),
            *storage_options,
            "--public-url",
            PUBLIC_URL,
        )
        bench.report_figure("CLI bindings import, 1,000,000 rows, PostgreSQL", seconds, "s")
        cluster.run_program(
            "vacuumdb",
            "--analyze",
            "--all",
            "-q",
            "-h",
            "127.0.0.1",
            "-p",
            str(cluster.port),
            "-U",
            "firsthop",
        )
        size = cluster.get_max_database_bytes()
        bench.report_figure(
            "disk per imported binding, with its log entry, PostgreSQL", size / BINDING_COUNT, "bytes"
        )
        with bench.create_server(directory / "data", *storage_options[2:]) as server:
            yield server


def _measure_other_requests(bench, data_directory):
    malformed_script = """wrk.method, wrk.body = "POST", '{"identity": "two words"}'
    wrk.headers["Content-Type"] = "application/json"
    """
    with bench.create_server(data_directory, "--limit", "misses_per_minute=100000000") as server:
        conditional_script = (
            f"wrk.headers['If-None-Match'] = '{httpx.get(server.url + '/feed').headers['etag']}'"
        )
        for label, path, script, expect_errors in [
            ("misses", "/resolve", build_resolve_script(BINDING_COUNT, start=BINDING_COUNT), True),
            ("malformed requests", "/resolve", malformed_script, True),
            ("GET /api/v1/resolve", "", build_locator_script(BINDING_COUNT), False),
            ("GET /feed, unchanged", "/feed", conditional_script, False),
        ]:
            bench.report_figure(
                label, bench.run_wrk(server.url + path, script=script, expect_errors=expect_errors).rate, "/s"
            )
    with Sandbox(bench.create_scratch_directory()) as sandbox:
        start_time = time.perf_counter()
        with bench.create_server(data_directory, *sandbox.get_tls_arguments("index.example")) as server:
            bench.report_figure("server start, to the first answer", time.perf_counter() - start_time, "s")
            _create_hit_load(bench, server.url)()
            bench.report_figure("random hits over TLS", _create_hit_load(bench, server.url)().rate, "/s")


def _measure_scaling(bench, count):
    small_directory, large_directory = (get_populated_index(bench, size)[0] for size in (100_000, count))
    sparse_script = build_resolve_script(100_000, step=count // 100_000 - 1)
    _load_page_cache(large_directory / "index.db")
    with (
        bench.create_server(small_directory) as small_server,
        bench.create_server(large_directory) as large_server,
    ):
        measurements = {
            "small": _create_hit_load(bench, small_server.url, 100_000),
            "large": _create_hit_load(bench, large_server.url, count),
        }
        for warm_up in measurements.values():
            warm_up()
        loads = bench.measure_interleaved(**measurements)
        bench.report_figure(
            f"private memory with {count:,} bindings", read_private_megabytes(large_server), "MB", at_most=300
        )
        # This working set fits in memory, which separates the cost of index size from that of disk reads.
        bench.run_wrk(large_server.url + "/resolve", script=sparse_script, seconds=60)
        cached_loads = bench.measure_interleaved(
            small=measurements["small"],
            large=lambda: bench.run_wrk(large_server.url + "/resolve", script=sparse_script),
        )
    bench.report_figure(
        f"rate with {count:,} bindings against 100,000",
        loads["large"].rate / loads["small"].rate,
        "×",
        at_least=0.7,
    )
    bench.report_figure(
        f"rate for 100,000 spread among {count:,} bindings, against 100,000",
        cached_loads["large"].rate / cached_loads["small"].rate,
        "×",
    )
