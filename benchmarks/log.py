"""The audit log, and the operations on a whole index: startup, backup, restore and move."""

import random
import time
from contextlib import closing
from functools import partial

from benchmarks.binding_sets import get_populated_index
from benchmarks.harness import measure_mean_seconds
from firsthop.client.audit import Auditor
from firsthop.client.receipts import ReceiptStore
from firsthop.core import transparency_log as log_format
from firsthop.core.receipts import Receipt
from firsthop.index import transparency_log
from firsthop.index.context import Index
from firsthop.index.settings import Settings
from firsthop.web.metrics import RequestMetrics
from tests.support.postgres import PostgresCluster


def create_receipt(position):
    return Receipt(position, "salt", f"record {position}")


def append_entries(index, size, batch_size):
    """Extend the log to `size` entries, and return the seconds per entry, excluding the commit."""
    with index.db.write() as connection:
        start, total_seconds = transparency_log.get_tree_size(connection), 0
        for batch_start in range(start, size, batch_size):
            entries = [
                create_receipt(position).leaf
                for position in range(batch_start, min(batch_start + batch_size, size))
            ]
            total_seconds += measure_mean_seconds(
                partial(transparency_log.append_entries, connection, entries)
            )
    return total_seconds / (size - start)


def measure_proofs(bench, server, size):
    """Measure an inclusion proof of one receipt, with a consistency proof from the last checkpoint."""
    positions = random.Random(size).choices(range(size), k=100)
    tile_bytes = max(
        sum(tile.width * 32 for tile in log_format.list_proof_tiles(size, [position]))
        for position in positions
    )
    bench.report_figure(f"tiles for one proof, log of {size:,}, at most", tile_bytes / 1024, "KB")
    with Auditor(server.url) as auditor:
        auditor.audit()
        seconds = measure_mean_seconds(
            lambda: auditor.audit([create_receipt(positions.pop())]), len(positions)
        )
    bench.report_figure(f"library: prove one receipt, log of {size:,}", seconds * 1000, "ms")


def measure_audit_log(bench):
    data_directory = bench.create_scratch_directory() / "data"
    index = Index(Settings(data=data_directory))
    with closing(index.db), bench.create_server(data_directory) as server:
        bench.report_figure("append, one entry at a time", append_entries(index, 1000, 1) * 1e6, "µs")
        measure_proofs(bench, server, 1000)
        for size in (30_000, 1_000_000, *[10_000_000] * bench.include_large):
            seconds_per_entry = append_entries(index, size, 5000)
            measure_proofs(bench, server, size)
        bench.report_figure("append, 5,000 at a time, for each entry", seconds_per_entry * 1e6, "µs")
        for path in ("log/checkpoint", "log/tile/0/001", "metrics", "openapi.json", "ready"):
            bench.report_figure(f"HTTP: /{path}", bench.run_wrk(f"{server.url}/{path}", seconds=2).rate, "/s")
        bench.report_command(f"firsthop audit, log of {size:,}", "audit", "--index", server.url)
        ReceiptStore().add_receipts(server.url, map(create_receipt, range(0, size, size // 100_000)))
        bench.report_command("firsthop audit, 100,000 receipts all over it", "audit", "--index", server.url)
    observe = RequestMetrics(index).record_request
    bench.report_figure(
        "count a request", measure_mean_seconds(lambda: observe("/resolve", 200, 1e-4), 10**6) * 1e6, "µs"
    )


def measure_startup(bench):
    start_time = time.perf_counter()
    with bench.create_server(bench.create_scratch_directory() / "data"):
        bench.report_figure(
            "firsthop serve, new index, until it answers", time.perf_counter() - start_time, "s"
        )


def measure_backup_commands(bench, count):
    data_directory, output_directory = get_populated_index(bench, count)[0], bench.create_scratch_directory()
    size_label = f"{count:,} bindings"
    bench.report_command(
        f"firsthop backup, {size_label}", "backup", output_directory / "backup", "--data", data_directory
    )
    restore_options = ("--data", output_directory / "restored")
    bench.report_command(
        f"firsthop restore, {size_label}",
        "restore",
        output_directory / "backup",
        *restore_options,
        "--accept-loss",
    )
    with PostgresCluster() as cluster:
        restore_options += ("--database", cluster.create_database())
        bench.report_command(f"firsthop move, {size_label}", "move", *restore_options)
        bench.report_command(
            f"firsthop backup from PostgreSQL, {size_label}",
            "backup",
            output_directory / "again",
            *restore_options,
        )


def run_benchmarks(bench):
    measure_startup(bench)
    measure_audit_log(bench)
    for count in (1000, 100_000, *[1_000_000] * bench.include_large):
        measure_backup_commands(bench, count)
