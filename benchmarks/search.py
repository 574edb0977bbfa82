"""Search: ranking quality, rate compared with aimarket-hub, scaling, and the effect on lookup latency."""

import asyncio
import itertools
import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import mean
from urllib.parse import urlencode

import numpy as np

from benchmarks.harness import (
    SERVER_CORE_LAUNCHER,
    SHARED_DIRECTORY,
    measure_command,
    measure_mean_seconds,
    read_private_megabytes,
)
from firsthop.client.search import Searcher
from firsthop.core.search import SEARCH_PATH
from firsthop.index.context import Index
from firsthop.index.search.builder import SnapshotBuilder
from firsthop.index.search.jobs import SearchIndexer
from firsthop.index.search.model_files import locate_model
from firsthop.index.search.sentence_encoder import SentenceEncoder
from firsthop.index.search.service import get_search_directory
from firsthop.index.search.snapshot import load_snapshot
from firsthop.index.search.vectors import normalize_vectors
from firsthop.index.settings import Settings
from tests.support.hub import Hub
from tests.support.search import (
    compute_ndcg_at_5,
    find_search_process,
    make_entry,
    read_json_lines,
    split_dataset,
    store_entries,
)
from tests.support.system import wait_until

RETRIEVAL_DIRECTORY = SHARED_DIRECTORY / "data" / "retrieval"
DATASETS = ("toole", "bfcl_live")
MODEL_NAME = "Xenova/all-MiniLM-L6-v2"
NDCG_TARGETS = {
    (None, "toole", 0): 0.63,
    (None, "toole", 5): 0.75,
    (None, "bfcl_live", 0): 0.73,
    (MODEL_NAME, "toole", 0): 0.70,
    (MODEL_NAME, "toole", 5): 0.80,
    (MODEL_NAME, "bfcl_live", 0): 0.815,
}
"""By model, dataset and the number of examples for each tool."""
NO_RATE_LIMIT_OPTIONS = ("--limit", "searches_per_minute=100000000")
BINDING_COUNT = 10_000
RESOLVE_SCRIPT = f"""
request = function()
  local body = '{{"identity": "s' .. math.random({BINDING_COUNT}) .. '.example"}}'
  return wrk.format("POST", "/resolve", {{["Content-Type"] = "application/json"}}, body)
end
"""


def run_benchmarks(bench):
    if not RETRIEVAL_DIRECTORY.exists():
        print("  skipped: needs the public test data in ../shared")
        return
    has_model_extra = find_spec("onnxruntime") is not None
    if not has_model_extra:
        print("  skipped: the figures with a model need the search-model extra")
    for model, dataset, example_count in NDCG_TARGETS:
        if has_model_extra or not model:
            measure_ranking_quality(bench, model, dataset, example_count)
    queries = [
        row["query"]
        for dataset in DATASETS
        for row in read_json_lines(RETRIEVAL_DIRECTORY / dataset / "queries.jsonl")
    ]
    random.Random(1).shuffle(queries)
    small_directory, large_directory = (
        create_populated_index(bench, 1000),
        create_populated_index(bench, 100_000),
    )
    import_bindings(large_directory)
    with (
        bench.create_server(small_directory, *NO_RATE_LIMIT_OPTIONS) as small_server,
        bench.create_server(large_directory, *NO_RATE_LIMIT_OPTIONS) as large_server,
    ):
        measure_query_types(bench, small_server, 1000, queries)
        measure_query_types(bench, large_server, 100_000, queries)
        measure_scaling(bench, small_server, large_server, queries)
        compare_with_hub(bench, small_server, queries)
        measure_lookup_contention(bench, large_server, queries)
    if has_model_extra:
        measure_model_latency(bench, large_directory, queries)
    if bench.include_large:
        with bench.create_server(
            create_populated_index(bench, 1_000_000), *NO_RATE_LIMIT_OPTIONS
        ) as largest_server:
            measure_query_types(bench, largest_server, 1_000_000, queries)


def measure_ranking_quality(bench, model, dataset, example_count):
    """Report nDCG@5 on the held-out queries."""
    data_directory, scores = bench.create_scratch_directory() / "data", []
    index = Index(Settings(data=data_directory))
    options = ("--search-model", model) if model else ()
    with (
        closing(index.db),
        bench.create_server(data_directory, "--limit", "search_wait=60", *options) as server,
        Searcher(server.url) as searcher,
    ):
        for tools, queries in split_dataset(RETRIEVAL_DIRECTORY / dataset, example_count):
            store_entries(index, tools)
            wait_until(lambda: searcher.search().complete, timeout_seconds=300)
            for row in queries:
                names = [match.name for match in searcher.search(row["query"]).matches]
                scores.append(compute_ndcg_at_5(names, row["relevant"]))
    label = f"nDCG@5, {dataset}, {example_count} examples, {'MiniLM' if model else 'default'}"
    bench.report_figure(label, mean(scores), "", at_least=NDCG_TARGETS[model, dataset, example_count])


def fill_random_sentence_vectors(data_directory):
    """Give each entry a random unit vector. Encoding takes many minutes, and does not change query cost."""
    encoder, random_source = SentenceEncoder(locate_model(MODEL_NAME)), np.random.default_rng(1)
    encoder.encode_entry = lambda text: normalize_vectors(random_source.standard_normal(encoder.dimensions))
    index = Index(Settings(data=data_directory))
    with closing(index.db):
        builder = SnapshotBuilder(index.db, get_search_directory(index), encoder)
        builder.update_snapshot()
        while not load_snapshot(get_search_directory(index)).is_encoded:
            builder.update_snapshot()


def measure_model_latency(bench, data_directory, queries):
    fill_random_sentence_vectors(data_directory)
    with (
        bench.create_server(data_directory, "--search-model", MODEL_NAME) as server,
        Searcher(server.url) as searcher,
    ):
        searcher.search(queries[0])
        durations = [measure_mean_seconds(partial(searcher.search, query)) for query in queries[:300]]
    for percentile in (50, 99):
        label = f"a query with MiniLM, 100,000 entries with random vectors, p{percentile}"
        bench.report_figure(label, np.percentile(durations, percentile) * 1000, "ms", at_most=50)


def generate_distinct_tools(count):
    """Yield `count` real tools, each with words from two other descriptions so that all are distinct."""
    real_tools, random_source = (
        read_json_lines(SHARED_DIRECTORY / "data" / "real-tools.jsonl"),
        random.Random(count),
    )
    for number in range(count):
        first, second, third = random_source.sample(real_tools, 3)
        extra_words = f"{second['description']} {third['description']}".split()
        yield make_entry(
            f"{first['name']}_{number}",
            " ".join([first["description"], *random_source.sample(extra_words, min(12, len(extra_words)))]),
            input_schema=first["input_schema"],
            price_per_call_usd=round(random_source.random(), 2),
        )


def create_populated_index(bench, count):
    data_directory, documents = (
        bench.create_scratch_directory() / "data",
        list(generate_distinct_tools(count)),
    )
    index = Index(Settings(data=data_directory))
    with closing(index.db):
        upkeep = SearchIndexer(index)
        for label, stored_documents in (("index all of", documents[1:]), ("index one more than", documents)):
            store_entries(index, stored_documents)
            seconds = measure_mean_seconds(lambda: asyncio.run(upkeep.update_snapshot()))
            bench.report_figure(f"{label} {count:,} entries", seconds, "s")
    size = sum(path.stat().st_size for path in get_search_directory(index).rglob("*"))
    bench.report_figure(f"search index of {count:,} entries, on disk", size / 2**20, "MB")
    return data_directory


def import_bindings(data_directory):
    rows = (f"s{n}.example,application/json,https://s{n}.example/card\n" for n in range(1, BINDING_COUNT + 1))
    file = data_directory.parent / "bindings.csv"
    file.write_text("subject,targetType,targetUrl\n" + "".join(rows))
    measure_command("bindings", "import", file, "--data", data_directory)


def run_search_load(bench, url, queries, connections=4, seconds=None):
    """Run wrk over `queries` in rotation. The server does not cache results."""
    paths = ",".join(json.dumps(f"{SEARCH_PATH}?{urlencode({'intent': query})}") for query in queries)
    script = f"""
    local paths, path_index = {{{paths}}}, 0
    request = function() path_index = path_index % #paths + 1; return wrk.format("GET", paths[path_index]) end
    """
    return bench.run_wrk(url, script=script, connections=connections, seconds=seconds)


def measure_query_types(bench, server, count, queries):
    size, query_cycle = f"{count:,} entries", itertools.cycle(queries)
    with Searcher(server.url) as searcher:
        bench.report_figure(f"a worker's first search, {size}", measure_mean_seconds(searcher.search), "s")
        calls = {
            "sentence": lambda: searcher.search(next(query_cycle)),
            "sentence under a budget": lambda: searcher.search(next(query_cycle), budget=0.1),
            "miss": lambda: searcher.search("qwrtzp"),
            "last page of browsing": lambda: searcher.search(offset=count - 20),
        }
        for label, call in calls.items():
            bench.report_figure(f"library, {label}, {size}", measure_mean_seconds(call, 300) * 1000, "ms")
    seconds, megabytes = measure_command("search", queries[0], "--index", server.url)
    bench.report_figure(f"firsthop search, {size}", seconds, "s")
    bench.report_figure(f"firsthop search, {size}, peak memory", megabytes, "MB")
    status = Path(f"/proc/{find_search_process(server.process.pid)}/status").read_text()
    total_megabytes = read_private_megabytes(server) + int(re.search(r"RssAnon:\s+(\d+)", status)[1]) / 1024
    bench.report_figure(
        f"private memory of a worker and its search process, {size}", total_megabytes, "MB", at_most=300
    )


def measure_scaling(bench, small_server, large_server, queries):
    run_serial_load = partial(run_search_load, bench, queries=queries, connections=1)
    loads = bench.measure_interleaved(
        small=partial(run_serial_load, small_server.url), large=partial(run_serial_load, large_server.url)
    )
    bench.report_figure("HTTP, one query, 1,000 entries", 1000 / loads["small"].rate, "ms")
    bench.report_figure("HTTP, one query, 100,000 entries", 1000 / loads["large"].rate, "ms")
    bench.report_figure(
        "a query at 100,000 entries, against 1,000",
        loads["small"].rate / loads["large"].rate,
        "×",
        at_most=10,
    )


def compare_with_hub(bench, server, queries):
    if "aimarket" not in bench.peers:
        print("  skipped: the comparison with the hub needs --peer aimarket=BIN_DIRECTORY")
        return
    programs = bench.peers["aimarket"]
    with Hub(
        bench.create_scratch_directory(),
        generate_distinct_tools(1000),
        programs=programs,
        launcher=SERVER_CORE_LAUNCHER,
        AIMARKET_PQC="0",
    ) as hub:

        def run_hub_load():
            # At the hub's low rate, the unfinished request at the end of a short run would bias the result.
            load = run_search_load(bench, hub.url, queries, connections=1, seconds=4 * bench.duration_seconds)
            time.sleep(2)  # The hub finishes its last request on the shared core.
            return load

        loads = bench.measure_interleaved(
            firsthop=partial(run_search_load, bench, server.url, queries), hub=run_hub_load
        )
    bench.report_figure("HTTP, 1,000 entries", loads["firsthop"].rate, "/s")
    bench.report_figure("aimarket-hub, 1,000 entries", loads["hub"].rate, "/s")
    bench.report_figure(
        "search rate against the hub's", loads["firsthop"].rate / loads["hub"].rate, "×", at_least=200
    )


def measure_lookup_contention(bench, server, queries):
    """Measure lookup p99 while a closed-loop search load runs on the same core."""

    def run_during_searches(run_lookup_load):
        with ThreadPoolExecutor(1) as pool:
            search_future = pool.submit(
                run_search_load, bench, server.url, queries, seconds=bench.duration_seconds + 1
            )
            time.sleep(0.5)
            load = run_lookup_load()
            rates.append(search_future.result().rate)
        return load

    for connections in (64, 4):
        rates, run_lookup_load = (
            [],
            partial(bench.run_wrk, server.url, script=RESOLVE_SCRIPT, connections=connections),
        )
        loads = bench.measure_interleaved(
            idle=run_lookup_load, busy=partial(run_during_searches, run_lookup_load)
        )
        ratio, label = loads["busy"].p99_ms / loads["idle"].p99_ms, f"{connections} connections"
        bench.report_figure(f"resolve p99, quiet, {label}", loads["idle"].p99_ms, "ms")
        bench.report_figure(f"resolve p99 during searches, against quiet, {label}", ratio, "×", at_most=5)
        bench.report_figure(f"searches meanwhile, 100,000 entries, {label}", mean(rates), "/s")
