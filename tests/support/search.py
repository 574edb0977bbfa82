"""Search test helpers: direct writes to the entry store, and scoring of labelled queries."""

import json
import math
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from firsthop.core.catalogue import serialize_entries
from firsthop.store import entry_store
from firsthop.store.entry_writer import EntryWriter
from firsthop.store.staged_write import open_staged_write

_FOLD_COUNT = 6
EVALUATION_FOLDS = (1, 3, 5)
"""The queries with an odd index. The ranking constants are tuned only on folds 0, 2 and 4."""


def make_entry(name, description="", **members):
    return {"name": name, "description": description, "input_schema": {"type": "object"}} | members


def store_entries(index, documents, origin=entry_store.LOCAL, lifetime=None):
    """Replace all entries of `origin` with `documents`, and return the change counts."""
    serialized, now = serialize_entries(documents), index.clock()
    with open_staged_write(index.db) as write:
        entry_writer = EntryWriter(write, origin)
        entry_writer.replace_entries(serialized)
        with write.commit() as connection:
            entry_writer.save_origin(connection, now, lifetime and now + lifetime)
    return entry_writer.changes


def _list_child_pids(pid):
    paths = Path(f"/proc/{pid}/task").glob("*/children")
    child_pids = []
    for path in paths:
        with suppress(OSError):  # the thread has exited
            child_pids += path.read_text().split()
    return child_pids


def find_search_process(server_pid):
    """Return the PID of a server's only search process, which is a child of one of its workers."""
    [pid] = [
        pid
        for worker_pid in _list_child_pids(server_pid)
        for pid in _list_child_pids(worker_pid)
        if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()
    ]
    return int(pid)


def read_json_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def split_dataset(directory, example_count, folds=EVALUATION_FOLDS):
    """Yield the tools and the queries of each of `folds`, for cross-validation.

    Each tool gets up to `example_count` examples from the queries outside the fold. Taking the examples first
    would leave only the queries of frequent tools.
    """
    tools, queries = read_json_lines(directory / "tools.jsonl"), read_json_lines(directory / "queries.jsonl")
    for fold in folds:
        fold_queries, examples_by_tool = queries[fold::_FOLD_COUNT], defaultdict(list)
        fold_texts = {query["query"] for query in fold_queries}
        for query in queries:
            if query["query"] not in fold_texts and len(query["relevant"]) == 1:
                examples_by_tool[query["relevant"][0]].append(query["query"])
        yield (
            [tool | {"examples": examples_by_tool[tool["name"]][:example_count]} for tool in tools],
            fold_queries,
        )


def compute_ndcg_at_5(names, relevant):
    gains = [1 / math.log2(rank + 2) for rank in range(5)]
    dcg = sum(gain for gain, name in zip(gains, names, strict=False) if name in relevant)
    return dcg / sum(gains[: len(relevant)])
