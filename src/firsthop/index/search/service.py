"""The search API that the HTTP routes and pages call."""

import asyncio
import time
from pathlib import Path

import msgspec

from firsthop.core.errors import NotFound
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.search import SearchMatch, SearchQuery, SearchResults
from firsthop.index.context import DATABASE_FILE, Index
from firsthop.index.listings.visibility import find_hidden_entry_ids
from firsthop.index.registry.transaction import Fingerprinter
from firsthop.index.search.matches import build_match, is_searchable
from firsthop.index.search.query_process import QueryProcess
from firsthop.store import entry_store
from firsthop.store.database import Connection

_RETRY_INTERVAL_SECONDS = 0.05


def get_search_directory(index: Index) -> Path:
    """Return the directory that contains the search snapshots of `index`."""
    return index.settings.data / "search"


class CatalogueSearch:
    """Searches the local and peer entries of `index`."""

    def __init__(self, index: Index) -> None:
        self._index, self._fingerprinter = index, Fingerprinter(index)
        database = index.settings.database or index.settings.data / DATABASE_FILE
        self._process = QueryProcess(database, get_search_directory(index), index.limits, self._fingerprinter)

    async def search_entries(self, query: SearchQuery) -> SearchResults:
        """Return the results of `query`. An empty intent lists all entries.

        Raises MalformedRequest for an invalid query, and Unavailable if search is overloaded or fails.
        """
        return msgspec.json.decode(await self.search_entries_as_json(query), type=SearchResults)

    async def search_entries_as_json(self, query: SearchQuery) -> bytes:
        """Return the result of `search_entries` as JSON, without decoding it."""
        index = self._index
        query = query.to_normalized(index.limits)
        deadline = time.monotonic() + index.limits.search_wait
        while True:
            may_wait = time.monotonic() < deadline
            if body := await self._process.execute_query(query, index.identity.url, index.clock(), may_wait):
                return body
            await asyncio.sleep(_RETRY_INTERVAL_SECONDS)

    async def get_entry(self, source_hub: str, entry_id: str) -> SearchMatch:
        """Return the entry with a match's `source_hub` and `id`. Raises NotFound and Unavailable."""

        def read_match(connection: Connection) -> SearchMatch:
            origin = entry_store.get_origin(connection, source_hub)
            if origin and is_searchable(origin, self._index.clock()):
                for entry in entry_store.get_entries(connection, source_hub, [entry_id]):
                    if source_hub == entry_store.LOCAL and find_hidden_entry_ids(
                        connection, self._fingerprinter, [entry], self._index.clock()
                    ):
                        break
                    match = build_match(entry, origin, self._index.identity.url)
                    return msgspec.json.decode(msgspec.json.encode(match), type=SearchMatch)
            raise NotFound(
                f"no entry {format_truncated_repr(entry_id)} from {format_truncated_repr(source_hub)}"
            )

        return await self._index.db.run_read_transaction(read_match)

    async def aclose(self) -> None:
        """Stop the search process."""
        self._process.close()
