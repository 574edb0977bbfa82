"""Shared benchmark code: CPU pinning, wrk, time and memory measurement, and the list of results."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from firsthop.demo.index_process import IndexProcess

_CORES = sorted(os.sched_getaffinity(0))
SERVER_CORE_LAUNCHER = ("taskset", "-c", str(_CORES[0]))
CLIENT_CORE_LAUNCHER = ("taskset", "-c", str(_CORES[-1]))
SHARED_DIRECTORY = Path(__file__).resolve().parents[2] / "shared"

_REPORT_SCRIPT = """
done = function(summary, latency)
  local e = summary.errors
  io.write(string.format("RESULT %f %f %d %d %d\\n", summary.requests / summary.duration * 1e6,
    latency:percentile(99) / 1e3, summary.requests, e.status, e.connect + e.read + e.write + e.timeout))
end
"""


@dataclass
class LoadResult:
    rate: float
    p99_ms: float


@dataclass
class Figure:
    group: str
    name: str
    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None

    @property
    def target_status(self):
        if self.at_least is not None:
            return f"target ≥ {self.at_least:g}: {'met' if self.value >= self.at_least else 'MISSED'}"
        if self.at_most is not None:
            return f"target ≤ {self.at_most:g}: {'met' if self.value <= self.at_most else 'MISSED'}"
        return ""


@dataclass
class BenchmarkContext:
    work_directory: Path
    """Holds the scratch directories, and the data sets that are cached between runs."""
    duration_seconds: int = 5
    round_count: int = 3
    include_large: bool = False
    """Also run with 10 times the default data size."""
    peers: dict[str, str] = field(default_factory=dict)
    """The URL or path of each other implementation, from --peer. A comparison requires its peer."""
    group: str = ""
    figures: list[Figure] = field(default_factory=list)

    def report_figure(self, name, value, unit, *, at_least=None, at_most=None):
        figure = Figure(self.group, name, float(f"{value:.4g}"), unit, at_least, at_most)
        self.figures.append(figure)
        print(f"  {name:<72}{figure.value:>12,.6g} {unit:<8}{figure.target_status}", flush=True)

    def report_command(self, name, *arguments, **options):
        seconds, megabytes = measure_command(*arguments, **options)
        self.report_figure(name, seconds, "s")
        self.report_figure(f"{name}, peak memory", megabytes, "MB")

    def create_scratch_directory(self):
        return Path(tempfile.mkdtemp(dir=self.work_directory, prefix="scratch-"))

    def create_server(self, data_directory, *arguments):
        """Return a context manager that runs `firsthop serve` on the server's core."""
        return IndexProcess(data_directory, *arguments, launcher=SERVER_CORE_LAUNCHER)

    def run_wrk(self, url, *, script="", connections=64, seconds=None, expect_errors=False):
        """Run wrk on the client's core with the Lua `script`, and return a LoadResult.

        Raises RuntimeError on a socket error, or a status that contradicts `expect_errors`.
        """
        with tempfile.NamedTemporaryFile("w", suffix=".lua") as script_file:
            script_file.write(script + _REPORT_SCRIPT)
            script_file.flush()
            options = [
                "-t1",
                f"-c{connections}",
                f"-d{seconds or self.duration_seconds}s",
                "--timeout",
                "30s",
            ]
            output = subprocess.check_output(
                [*CLIENT_CORE_LAUNCHER, "wrk", *options, "-s", script_file.name, url], text=True
            )
        rate, p99, request_count, error_count, socket_error_count = map(
            float, re.search(r"RESULT (.*)", output)[1].split()
        )
        if socket_error_count or not request_count or error_count != (request_count if expect_errors else 0):
            raise RuntimeError(f"unexpected replies from {url}:\n{output}")
        return LoadResult(rate, p99)

    def measure_interleaved(self, **measurements):
        """Call each of `measurements` once per round, and return the median result of each."""
        round_results = [
            {name: measure() for name, measure in measurements.items()} for _ in range(self.round_count)
        ]
        return {name: _compute_median([results[name] for results in round_results]) for name in measurements}

    def save_figures(self, path):
        """Replace the figures of this group in the JSON file `path`, and retain those of other groups."""
        groups = {figure.group for figure in self.figures}
        retained_figures = (
            [figure for figure in json.loads(path.read_text()) if figure["group"] not in groups]
            if path.exists()
            else []
        )
        path.write_text(
            json.dumps(retained_figures + [asdict(figure) for figure in self.figures], indent=1) + "\n"
        )


def _compute_median(results):
    if isinstance(results[0], LoadResult):
        return LoadResult(
            *(statistics.median(getattr(result, name) for result in results) for name in ("rate", "p99_ms"))
        )
    return statistics.median(results)


@contextmanager
def pin_to_server_core():
    os.sched_setaffinity(0, _CORES[:1])
    try:
        yield
    finally:
        os.sched_setaffinity(0, _CORES)


def measure_mean_seconds(function, call_count=1):
    start_time = time.perf_counter()
    for _ in range(call_count):
        function()
    return (time.perf_counter() - start_time) / call_count


def measure_command(*arguments, expect=0, env=None):
    """Run `firsthop ARGUMENTS`, and return its duration in seconds and its peak memory in megabytes."""
    return measure_process(sys.executable, "-m", "firsthop", *arguments, expect=expect, env=env)


def measure_process(*arguments, expect=0, env=None):
    """Measure a program under GNU time. A direct child would inherit this process's peak memory."""
    with tempfile.NamedTemporaryFile("r") as usage_file:
        start_time = time.perf_counter()
        result = subprocess.run(
            ["time", "-q", "-f", "%M", "-o", usage_file.name, *map(str, arguments)],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env=os.environ | (env or {}),
        )
        elapsed = time.perf_counter() - start_time
        if result.returncode != expect:
            raise RuntimeError(f"{arguments} exited with {result.returncode}: {result.stderr.decode()}")
        return elapsed, int(usage_file.read()) / 1024


def read_private_megabytes(server):
    """Return the anonymous memory of the largest server process. Mapped files are shared page cache."""
    pid = server.process.pid
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    statuses = [Path(f"/proc/{child}/status").read_text() for child in children]
    return max(int(re.search(r"RssAnon:\s+(\d+)", status)[1]) for status in statuses) / 1024
