"""The working tree compared with release 0.1.0: lookups, resolves, publishes and command start-up."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

from benchmarks.binding_sets import build_locator_script, build_resolve_script, write_import_file
from benchmarks.harness import CLIENT_CORE_LAUNCHER, SERVER_CORE_LAUNCHER, measure_process
from firsthop.demo.index_process import IndexProcess, reserve_port
from tests.support.releases import extract_release
from tests.support.system import ROOT

BINDING_COUNT = 100_000

# Uses only the documented API, so that it runs on both releases. Prints the median seconds of each call.
_CLIENT_SCRIPT = """
import itertools, json, statistics, sys, time
from firsthop import PrivateKey, Publisher, Resolver

def measure_median(function, sample_count, call_count=1):
    samples = []
    for _ in range(sample_count):
        start_time = time.perf_counter()
        for _ in range(call_count):
            function()
        samples.append((time.perf_counter() - start_time) / call_count)
    return statistics.median(samples)

numbers = itertools.count(0, 2)
with Resolver(sys.argv[1]) as resolver, Publisher(sys.argv[1], PrivateKey.generate()) as publisher:
    uncached = measure_median(lambda: resolver.resolve(f"org{next(numbers)}.example", fetch=False), 400)
    cached = measure_median(lambda: resolver.resolve("org0.example", fetch=False), 50, 1000)
    publish = measure_median(
        lambda: publisher.publish(publisher.did, f"https://cards.example/{next(numbers)}", "text/plain"), 150
    )
print(json.dumps({"uncached resolve": uncached, "cached resolve": cached, "publish": publish}))
"""


def run_benchmarks(bench):
    directory = bench.create_scratch_directory()
    import_file = write_import_file(directory / "rows.jsonl", BINDING_COUNT)
    sources = {"current": ROOT / "src", "released": extract_release(directory / "release") / "src"}
    with ExitStack() as stack:
        launchers, urls, import_seconds = {}, {}, {}
        for name, source in sources.items():
            launcher = launchers[name] = ("env", "-u", "PYTHONDONTWRITEBYTECODE", f"PYTHONPATH={source}")
            server = IndexProcess(
                directory / name, port=reserve_port(), launcher=(*SERVER_CORE_LAUNCHER, *launcher)
            )
            options = ("--data", server.data, "--public-url", server.url)
            import_seconds[name] = _run_command(launcher, "bindings", "import", import_file, *options)
            urls[name] = stack.enter_context(server).url
        _report_durations(bench, "import of 100,000 rows", import_seconds, "s")
        _measure_lookup_rates(bench, urls)
        _measure_library_calls(bench, launchers, urls)
        commands = {
            "firsthop --help": lambda name: ["--help"],
            "firsthop resolve": lambda name: ["resolve", "org0.example", "--no-fetch", "--index", urls[name]],
        }
        for label, get_arguments in commands.items():
            seconds = bench.measure_interleaved(
                **{name: partial(_run_command, launchers[name], *get_arguments(name)) for name in sources}
            )
            _report_durations(bench, label, seconds, "ms", at_most=1.1)


def _run_command(launcher, *arguments):
    return measure_process(*launcher, sys.executable, "-m", "firsthop", *arguments)[0]


def _measure_lookup_rates(bench, urls):
    for label, path, script in [
        ("POST /resolve", "/resolve", build_resolve_script(BINDING_COUNT)),
        ("GET /api/v1/resolve", "", build_locator_script(BINDING_COUNT)),
    ]:
        loads = bench.measure_interleaved(
            **{name: partial(bench.run_wrk, url + path, script=script) for name, url in urls.items()}
        )
        ratio = loads["current"].rate / loads["released"].rate
        bench.report_figure(f"{label}, 100,000 bindings", loads["current"].rate, "/s")
        bench.report_figure(f"{label}: rate against 0.1.0", ratio, "×", at_least=0.9)


def _measure_library_calls(bench, launchers, urls):
    def run_client(name):
        output = subprocess.check_output(
            [*CLIENT_CORE_LAUNCHER, *launchers[name], sys.executable, "-c", _CLIENT_SCRIPT, urls[name]],
            env=os.environ | {"FIRSTHOP_HOME": str(bench.create_scratch_directory())},
        )
        return json.loads(output)

    rounds = [{name: run_client(name) for name in urls} for _ in range(bench.round_count)]
    for label in rounds[0]["current"]:
        seconds = {name: sorted(run[name][label] for run in rounds)[len(rounds) // 2] for name in urls}
        _report_durations(bench, f"library, {label}", seconds, "µs", at_most=1.1)


def _report_durations(bench, label, seconds, unit, at_most=None):
    bench.report_figure(label, seconds["current"] * {"s": 1, "ms": 1e3, "µs": 1e6}[unit], unit)
    ratio = seconds["current"] / seconds["released"]
    bench.report_figure(f"{label}: time against 0.1.0", ratio, "×", at_most=at_most)
