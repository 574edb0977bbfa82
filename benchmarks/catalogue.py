"""Catalogue verification, serving and updates. --peer aimarket=BIN_DIRECTORY adds the hub comparison."""

import hashlib
import itertools
import json
import sys
import time
import urllib.request
from functools import partial

from benchmarks.harness import (
    SERVER_CORE_LAUNCHER,
    SHARED_DIRECTORY,
    measure_command,
    measure_mean_seconds,
    measure_process,
    read_private_megabytes,
)
from firsthop.client.catalogue import CatalogueReader
from firsthop.core.catalogue import verify_catalogue
from firsthop.core.keys import PrivateKey
from tests.support.catalogue_simulator import create_signed_catalogue
from tests.support.hub import Hub

DISCOVERY_PATH, CATALOGUE_PATH = "/.well-known/ai-market.json", "/ai-market/v2/manifest"
_BASELINE_VERIFIER = """
import hashlib, json, sys
tools = json.loads(open(sys.argv[1], "rb").read())["tools"]
hashlib.sha256(json.dumps(tools, sort_keys=True, ensure_ascii=False).encode())
"""


def run_benchmarks(bench):
    measure_verification(bench, 100_000)
    compare_with_hub(bench)
    for count in (1000, 100_000, 1_000_000)[: 2 + bench.include_large]:
        measure_operator_commands(bench, count)


def generate_tools(count):
    """Yield `count` priced tools, from the public data set if it is present and otherwise synthetic."""
    path = SHARED_DIRECTORY / "data/real-tools.jsonl"
    fields = {
        f"field{n}": {"type": "string", "description": "What to look for: a phrase. " * 3} for n in range(4)
    }
    synthetic_tools = [
        {"name": "find", "description": "Finds things.", "input_schema": {"properties": fields}}
    ]
    samples = (
        [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else synthetic_tools
    )
    for number, sample in zip(range(count), itertools.cycle(samples)):
        yield sample | {"name": f"{sample['name']}_{number}", "price_per_call_usd": number % 200 / 100}


def write_tools_file(bench, count):
    path = bench.create_scratch_directory() / "tools.jsonl"
    with path.open("w") as file:
        file.writelines(json.dumps(tool) + "\n" for tool in generate_tools(count))
    return path


def measure_cpu_seconds(function, *arguments):
    start_time = time.process_time()
    function(*arguments)
    return time.process_time() - start_time


def compute_baseline_digest(body):
    text = json.dumps(json.loads(body)["tools"], sort_keys=True, ensure_ascii=False)
    return hashlib.sha256(text.encode()).hexdigest()


def measure_verification(bench, count):
    key, directory = PrivateKey.generate(), bench.create_scratch_directory()
    document = create_signed_catalogue(
        key, list(generate_tools(count)), "tools", by_hub={"local": {"trust_score": 1.0}}
    )
    encodings = {
        "compact": {"separators": (",", ":"), "ensure_ascii": False},
        "escaped": {},
        "indented": {"indent": 2, "ensure_ascii": False},
    }
    for name, options in encodings.items():
        (directory / name).write_bytes(json.dumps(document, **options).encode())
    del document  # The garbage collector would traverse it and slow the baseline.
    for name in encodings:
        body = (directory / name).read_bytes()
        durations = bench.measure_interleaved(
            firsthop=partial(measure_cpu_seconds, verify_catalogue, body, key.public),
            baseline=partial(measure_cpu_seconds, compute_baseline_digest, body),
        )
        title = f"verify {count:,} entries, {name} ({len(body) / 1e6:.0f} MB)"
        bench.report_figure(title, durations["firsthop"], "s")
        bench.report_figure(
            f"{title}: speed over json and SHA-256",
            durations["baseline"] / durations["firsthop"],
            "×",
            at_least=2,
        )
    seconds, megabytes = measure_command("verify", directory / "compact", "--key", key.public.base64)
    _, baseline_megabytes = measure_process(sys.executable, "-c", _BASELINE_VERIFIER, directory / "compact")
    title = f"firsthop verify FILE, {count:,} entries"
    bench.report_figure(title, seconds, "s")
    bench.report_figure(f"{title}, peak memory", megabytes, "MB")
    bench.report_figure(
        f"{title}: memory against json and SHA-256", megabytes / baseline_megabytes, "×", at_most=1
    )


def compare_with_hub(bench):
    if "aimarket" not in bench.peers:
        return
    data_directory = bench.create_scratch_directory() / "data"
    measure_command("catalogue", "add", write_tools_file(bench, 1000), "--data", data_directory)
    hub = Hub(
        bench.create_scratch_directory(),
        generate_tools(1000),
        programs=bench.peers["aimarket"],
        launcher=SERVER_CORE_LAUNCHER,
        AIMARKET_PQC="0",
    )
    with hub, bench.create_server(data_directory) as server:
        for name, path, target in (
            ("discovery document", DISCOVERY_PATH, 25),
            ("catalogue", CATALOGUE_PATH, 200),
        ):
            load = bench.measure_interleaved(
                firsthop=partial(bench.run_wrk, server.url + path, connections=4),
                hub=partial(bench.run_wrk, hub.url + path, connections=4),
            )
            firsthop_rate, hub_rate = load["firsthop"].rate, load["hub"].rate
            bench.report_figure(f"{name}, 1,000 entries, 4 connections", firsthop_rate, "/s")
            bench.report_figure(f"{name}, 1,000 entries, 4 connections: aimarket-hub", hub_rate, "/s")
            bench.report_figure(f"{name} rate over the hub's", firsthop_rate / hub_rate, "×", at_least=target)


def _fetch_first_byte(url, encoding):
    urllib.request.urlopen(urllib.request.Request(url, headers={"Accept-Encoding": encoding})).close()


def measure_operator_commands(bench, count):
    directory = bench.create_scratch_directory()
    data_options, path = ("--data", directory / "data"), write_tools_file(bench, count)
    (directory / "one.json").write_text('{"name": "one more"}')

    def report_command(title, *arguments):
        bench.report_command(f"firsthop {title}, {count:,} entries", *arguments)

    report_command("catalogue add", "catalogue", "add", path, *data_options)
    report_command("catalogue add of one more", "catalogue", "add", directory / "one.json", *data_options)
    report_command("catalogue remove of one", "catalogue", "remove", "one more", *data_options)
    report_command("catalogue list", "catalogue", "list", *data_options)
    report_command(
        "catalogue export",
        "catalogue",
        "export",
        directory / "site",
        "--url",
        "https://site.example",
        *data_options,
    )
    with bench.create_server(data_options[1]) as server, CatalogueReader() as reader:
        for encoding in ("identity", "gzip"):
            first_byte_seconds = measure_mean_seconds(
                partial(_fetch_first_byte, server.url + CATALOGUE_PATH, encoding)
            )
            bench.report_figure(
                f"first byte of a new catalogue, {encoding}, {count:,} entries", first_byte_seconds, "s"
            )
        with urllib.request.urlopen(server.url + CATALOGUE_PATH) as response:
            etag = response.headers["etag"]
        for name, header in {"gzip": ("Accept-Encoding", "gzip"), "304": ("If-None-Match", etag)}.items():
            script = "wrk.headers['{}'] = '{}'".format(*header)
            load = bench.run_wrk(server.url + CATALOGUE_PATH, script=script, connections=4, seconds=2)
            bench.report_figure(f"catalogue as {name}, {count:,} entries", load.rate, "/s")
        report_command("verify URL", "verify", server.url)
        unchanged_seconds = measure_mean_seconds(lambda: reader.read(server.url), 3)
        bench.report_figure(f"CatalogueReader.read when unchanged, {count:,} entries", unchanged_seconds, "s")
        bench.report_figure(
            f"largest server process, {count:,} entries", read_private_megabytes(server), "MB"
        )
