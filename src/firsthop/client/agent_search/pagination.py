"""Reads the listed entries that match a query from all configured indexes, one page at a time."""

import asyncio
from collections.abc import Sequence

from msgspec.structs import replace

from firsthop.client.resolver.config import IndexConfig, ResolverContext
from firsthop.client.search import search_index
from firsthop.core.errors import Problem, Reason, Unavailable
from firsthop.core.search import LOCAL_ORIGIN, SearchMatch, SearchQuery


class SearchPaginator:
    """Pages through `query` at `indexes`, up to `limits.search_depth` entries at each.

    Attributes:
        errors: By index URL, the error that ended its search.
        is_complete: False if an index reported that it is still indexing.
    """

    def __init__(self, context: ResolverContext, indexes: Sequence[IndexConfig], query: SearchQuery) -> None:
        self._context, self._indexes, self._query = context, indexes, query
        self._next_offsets = {index.url: 0 for index in indexes}
        self.errors: dict[str, Problem] = {}
        self.is_complete = True

    @property
    def has_more(self) -> bool:
        """Whether an index has another page."""
        return bool(self._next_offsets)

    async def fetch_page(self, timeout_seconds: float) -> list[SearchMatch]:
        """Return the next page of each index, merged by score. A failure is recorded in `errors`.

        An index's own entry has its configured URL as `origin`, and "local" as `source_hub`.
        """
        indexes = [index for index in self._indexes if index.url in self._next_offsets]
        pages = await asyncio.gather(*(self._fetch_index_page(index, timeout_seconds) for index in indexes))
        entries = [entry for page in pages for entry in page]
        return sorted(entries, key=lambda entry: -(entry.score or 0)) if len(pages) > 1 else entries

    async def _fetch_index_page(self, index: IndexConfig, timeout_seconds: float) -> list[SearchMatch]:
        context, query = self._context, replace(self._query, offset=self._next_offsets.pop(index.url))
        try:
            async with asyncio.timeout(timeout_seconds):
                results = await search_index(
                    context.fetcher, index.url, query, context.limits, index.catalogue_token
                )
        except TimeoutError:
            detail = f"the search at {index.url} did not respond within {timeout_seconds:.3g} s"
            self.errors[index.url] = Unavailable(detail, reason=Reason.TIMEOUT)
            return []
        except Problem as error:
            self.errors[index.url] = error
            return []
        self.is_complete &= results.complete
        next_offset = query.offset + (results.limit if 0 < results.limit < query.limit else query.limit)
        if results.has_more and next_offset < context.limits.search_depth:
            self._next_offsets[index.url] = next_offset
        for entry in results.matches:
            # The index's public URL may differ from the one that is configured.
            if entry.source_hub == LOCAL_ORIGIN or entry.origin == index.url:
                entry.origin, entry.source_hub = index.url, LOCAL_ORIGIN
        return results.matches[: query.limit]
