"""Signed, durable writes compared with a baseline loop, and publisher tasks by library and CLI."""

import os
import sqlite3
import time
from contextlib import closing

from nacl.signing import SigningKey

from benchmarks.binding_sets import CARD_TYPE, write_import_file
from benchmarks.harness import SERVER_CORE_LAUNCHER, LoadResult, measure_mean_seconds, pin_to_server_core
from firsthop import PrivateKey, Publisher
from firsthop.client.audit import Auditor
from firsthop.client.state import create_key_file
from firsthop.core.formatting import to_utc_datetime
from firsthop.core.statements import Statement, sign_statement
from firsthop.demo.sandbox import Sandbox
from tests.support.postgres import PostgresCluster
from tests.support.publishing import publish_domain_proof

CARD_URL = "https://cards.agenthost.example/moon-bakery/orders.json"
_MAX_STATEMENTS_PER_SECOND = 5000
_NO_LIMIT_OPTIONS = ("--limit", "statements_per_hour=10000000", "--limit", "subjects_per_domain=10000000")
_POST_LINES_SCRIPT = """
local lines = io.lines("%s")
local headers = {["Content-Type"] = "application/json"}
request = function() return wrk.format("POST", nil, headers, '{"statement":"' .. lines() .. '"}') end
"""


def measure_baseline_loop(directory, seconds):
    """Return the rate of a loop that verifies a signature, signs, and commits a row of 2,000 bytes."""
    key, row = SigningKey.generate(), os.urandom(2000)
    message, verifier = key.sign(row[:600]), key.verify_key
    with closing(sqlite3.connect(directory / "bare.db", isolation_level=None)) as db, pin_to_server_core():
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE rows (body)")
        start_time, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start_time) < seconds:
            verifier.verify(message)
            db.execute("INSERT INTO rows VALUES (?)", (key.sign(row),))
            count += 1
    return LoadResult(count / elapsed, 0)


def run_publish_load(bench, server, key, connections):
    """Publish a new subject per request: an agent name signed by `key`, or a did:key if `key` is None."""

    def create_statement():
        signer = key or PrivateKey.generate()
        subject, subject_type = (
            (f"{os.urandom(6).hex()}@shop.example", "agent-name") if key else (signer.public.did, "did")
        )
        members = {
            "subject": subject,
            "subject_type": subject_type,
            "target_type": CARD_TYPE,
            "target_url": CARD_URL,
        }
        return sign_statement(
            signer,
            Statement(action="publish", index=server.url, issued_at=to_utc_datetime(time.time()), **members),
        )

    file = bench.create_scratch_directory() / "statements"
    file.write_text(
        "\n".join(create_statement() for _ in range(bench.duration_seconds * _MAX_STATEMENTS_PER_SECOND))
    )
    return bench.run_wrk(
        server.url + "/statements", script=_POST_LINES_SCRIPT % file, connections=connections
    )


def run_benchmarks(bench):
    directory = bench.create_scratch_directory()
    key = create_key_file(directory / "publisher.key")
    with (
        Sandbox(directory) as sandbox,
        bench.create_server(directory / "data", *sandbox.server_arguments, *_NO_LIMIT_OPTIONS) as server,
    ):
        publish_domain_proof(sandbox, "shop.example", server.url, key.public.did)
        rates = bench.measure_interleaved(
            bare=lambda: measure_baseline_loop(bench.create_scratch_directory(), bench.duration_seconds),
            names=lambda: run_publish_load(bench, server, key, 64),
            keys=lambda: run_publish_load(bench, server, None, 64),
            serial=lambda: run_publish_load(bench, server, key, 1),
        )
        bench.report_figure("bare loop: verify, sign, commit", rates["bare"].rate, "/s")
        for name, label, target in [
            ("names", "agent names, 64 connections", 0.5),
            ("keys", "new did:keys, 64 connections", 0.5),
            ("serial", "agent names, 1 connection", None),
        ]:
            bench.report_figure(f"HTTP publish, {label}", rates[name].rate, "/s")
            bench.report_figure(
                f"HTTP publish, {label}, against the bare loop",
                rates[name].rate / rates["bare"].rate,
                "×",
                at_least=target,
            )
        _measure_publisher_tasks(bench, server, sandbox)
    _measure_postgresql(bench, key)
    for count in (1000, 100_000):
        import_file, data_directory = (
            write_import_file(bench.create_scratch_directory() / "rows.csv", count),
            bench.create_scratch_directory() / "data",
        )
        for label in ("import", "repeated import"):
            bench.report_command(
                f"CLI bindings {label}, {count:,} CSV rows",
                "bindings",
                "import",
                import_file,
                "--data",
                data_directory,
            )


def _measure_postgresql(bench, key):
    with (
        Sandbox(bench.create_scratch_directory()) as sandbox,
        PostgresCluster(launcher=SERVER_CORE_LAUNCHER) as cluster,
    ):
        options = ("--database", cluster.create_database(), *sandbox.server_arguments, *_NO_LIMIT_OPTIONS)
        with bench.create_server(bench.create_scratch_directory() / "data", *options) as server:
            publish_domain_proof(sandbox, "shop.example", server.url, key.public.did)
            empty_database_bytes = cluster.get_max_database_bytes()
            load = bench.measure_interleaved(names=lambda: run_publish_load(bench, server, key, 64))["names"]
            with Auditor(server.url) as auditor:
                bytes_per_binding = (
                    cluster.get_max_database_bytes() - empty_database_bytes
                ) / auditor.audit().size
    bench.report_figure("HTTP publish, agent names, 64 connections, PostgreSQL", load.rate, "/s")
    bench.report_figure(
        "disk per published binding, with its log entry, PostgreSQL", bytes_per_binding, "bytes"
    )


def _measure_publisher_tasks(bench, server, sandbox):
    file = bench.create_scratch_directory() / "publisher.key"
    publisher_options, names = (
        ("--index", server.url, "--key", file),
        [f"a{n}@small.example" for n in range(1000)],
    )
    with Publisher(server.url, create_key_file(file)) as publisher:
        publish_domain_proof(sandbox, "small.example", server.url, publisher.did)
        remaining_names = iter(names * 2)
        for label, call, call_count in [
            (
                "publish",
                lambda: publisher.publish(
                    next(remaining_names), CARD_URL, CARD_TYPE, subject_type="agent-name"
                ),
                1000,
            ),
            ("status of 1,000 bindings", publisher.status, 3),
            ("history of 1,000 events", publisher.history, 3),
            ("revoke", lambda: publisher.revoke(next(remaining_names), subject_type="agent-name"), 500),
        ]:
            bench.report_figure(f"library {label}", measure_mean_seconds(call, call_count) * 1000, "ms")
    bench.report_command(
        "CLI publish",
        "publish",
        "small.example",
        "--target",
        CARD_URL,
        "--target-type",
        CARD_TYPE,
        *publisher_options,
        "--no-fetch",
    )
    bench.report_command("CLI revoke", "revoke", "small.example", *publisher_options)
    bench.report_command("CLI status of 1,000 bindings", "status", *publisher_options)
    bench.report_command("CLI history of 1,500 events, with proofs", "history", *publisher_options)
    bench.report_command("CLI key bar, 500 live bindings", "key", "bar", *publisher_options)
    bench.report_command("CLI --help", "--help")
