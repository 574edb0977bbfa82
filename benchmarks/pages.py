"""The latency and download size of the web pages, on a small and a large index."""

import re
import shutil

import httpx

from benchmarks.binding_sets import format_identity, get_populated_index
from benchmarks.catalogue import write_tools_file
from benchmarks.harness import measure_command, measure_mean_seconds, read_private_megabytes
from tests.support.pages import create_token
from tests.support.system import wait_until

NO_RATE_LIMIT_OPTIONS = ("--limit", "misses_per_minute=100000000", "--limit", "searches_per_minute=100000000")


def run_benchmarks(bench):
    for count in (1000, 100_000, 1_000_000)[: 2 + bench.include_large]:
        data_directory = shutil.copytree(
            get_populated_index(bench, count)[0], bench.create_scratch_directory() / "data"
        )
        measure_command("catalogue", "add", write_tools_file(bench, count), "--data", data_directory)
        with (
            bench.create_server(data_directory, *NO_RATE_LIMIT_OPTIONS) as server,
            httpx.Client(base_url=server.url, timeout=60) as http,
        ):
            wait_until(lambda: http.get("/ai-market/v2/search").json()["complete"], timeout_seconds=1800)
            size = f"{count:,} entries and bindings"
            bench.report_figure(
                f"a worker's first page, {size}", measure_mean_seconds(lambda: http.get("/")) * 1000, "ms"
            )
            for name, (path, script) in list_page_requests(server, http, count).items():
                expect_errors = name.endswith("miss")
                load = bench.run_wrk(
                    server.url + path, script=script, connections=1, seconds=1, expect_errors=expect_errors
                )
                bench.report_figure(f"{name}, {size}", 1000 / load.rate, "ms")
            bench.report_figure(
                f"private memory of a worker, {size}", read_private_megabytes(server), "MB", at_most=300
            )
            if count == 1000:
                measure_download_size(bench, http)


def list_page_requests(server, http, count):
    """Return the path and the wrk script of each page, by label."""
    cookie = (
        http.post("/console", data={"token": create_token(server)}).headers["set-cookie"].partition(";")[0]
    )
    session_script = f'wrk.headers["Cookie"] = "{cookie}"\n'
    entry_path = re.search(r'href="(/capabilities/entry[^"]+)', http.get("/capabilities").text)[1]

    def build_lookup_script(name):
        return f'wrk.method = "POST"; wrk.body = "identity={name}"\n'

    return {
        "look up, a hit": ("/", build_lookup_script(format_identity(count // 2))),
        "look up, a miss": ("/", build_lookup_script("absent.example")),
        "publish": ("/publish", ""),
        "catalogue, a search": ("/capabilities?q=get+the+weather+forecast+for+a+city", ""),
        "catalogue, the last page": (f"/capabilities?offset={count - 20}", ""),
        "catalogue, one entry": (entry_path.replace("&amp;", "&"), ""),
        "console, overview": ("/console", session_script),
        "console, a full list of expiries": ("/console/bindings?days=365", session_script),
    }


def measure_download_size(bench, http):
    """Report the total size of the largest page with its styles and scripts."""
    bodies, fetched_paths, pending_paths = [], set(), {"/manage"}
    while pending_paths:
        fetched_paths.add(path := pending_paths.pop())
        bodies.append(http.get(path).text)
        modules = [f"{path.rpartition('/')[0]}/{name}" for name in re.findall(r'from "\./(.+?)"', bodies[-1])]
        pending_paths |= {*re.findall(r'"(/static/[^"]+)', bodies[-1]), *modules} - fetched_paths
    bench.report_figure("a first visit, with styles and scripts", len("".join(bodies).encode()) / 1024, "KB")
