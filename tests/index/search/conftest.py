from statistics import mean

import msgspec
import pytest

from firsthop.core.search import SearchQuery, SearchResults
from firsthop.index.registry.transaction import Fingerprinter
from firsthop.index.search.builder import SnapshotBuilder
from firsthop.index.search.query_executor import QueryExecutor
from firsthop.index.search.service import get_search_directory
from tests.support.search import compute_ndcg_at_5, split_dataset, store_entries
from tests.support.system import require_shared_file


class SearchHarness:
    """Runs the snapshot builder and the query executor in the test process."""

    def __init__(self, index):
        self.index, self.directory = index, get_search_directory(index)
        self.builder = SnapshotBuilder(index.db, self.directory)
        self.executor = QueryExecutor(index.db, self.directory, index.limits, Fingerprinter(index))

    def index_entries(self, documents, origin="local", lifetime=None):
        store_entries(self.index, documents, origin, lifetime)
        return self.builder.update_snapshot()

    def run_query(self, intent="", **fields):
        query = SearchQuery(intent, **fields).to_normalized(self.index.limits)
        body = self.executor.execute_query(query, self.index.identity.url, self.index.clock(), False)
        return msgspec.json.decode(body, type=SearchResults)

    def search_names(self, intent="", **fields):
        return [match.name for match in self.run_query(intent, **fields).matches]

    def finish_encoding(self):
        while not self.run_query().complete:
            self.builder.update_snapshot()

    def measure_ndcg(self, dataset, example_count):
        """Return the mean nDCG@5 of the held-out queries of `dataset`."""
        scores = []
        for tools, queries in split_dataset(require_shared_file(f"data/retrieval/{dataset}"), example_count):
            self.index_entries(tools)
            self.finish_encoding()
            scores += [
                compute_ndcg_at_5(self.search_names(query["query"], limit=5), query["relevant"])
                for query in queries
            ]
        return mean(scores)


@pytest.fixture
def create_harness(open_index):
    return lambda **settings: SearchHarness(open_index(**settings))


@pytest.fixture
def harness(create_harness):
    return create_harness()
