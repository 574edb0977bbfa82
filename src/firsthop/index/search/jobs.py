"""The job that keeps this node's search index consistent with the database."""

import asyncio
from functools import cached_property
from typing import TYPE_CHECKING

from firsthop.core.errors import Reason, Unavailable
from firsthop.index.context import Index
from firsthop.index.scheduler import Job
from firsthop.index.search.service import get_search_directory
from firsthop.store import entry_store

if TYPE_CHECKING:
    from firsthop.index.search.builder import SnapshotBuilder

_POLL_INTERVAL_SECONDS = 0.2


class SearchIndexer:
    """Updates the search snapshot of `index` in a thread."""

    def __init__(self, index: Index) -> None:
        self._index = index

    async def update_snapshot(self) -> int:
        """Return the number of entries analysed. Raises Unavailable if the snapshot cannot be written."""
        try:
            return await asyncio.to_thread(self._update_snapshot_sync)
        except (OSError, ValueError) as error:  # tantivy raises ValueError for a full disk too
            await asyncio.sleep(self._index.limits.search_wait)  # back off: each attempt may be a full build
            raise Unavailable(f"the search index cannot be written: {error}", reason=Reason.SEARCH) from error

    def _update_snapshot_sync(self) -> int:
        if not get_search_directory(self._index).exists():
            with self._index.db.read() as connection:
                if not entry_store.list_origins(connection):
                    return 0
        return self._builder.update_snapshot()

    @cached_property
    def _builder(self) -> SnapshotBuilder:
        """Created lazily, so that an index without entries does not load the embedding model."""
        from firsthop.index.search.builder import SnapshotBuilder
        from firsthop.index.search.model_files import locate_model
        from firsthop.index.search.sentence_encoder import SentenceEncoder

        model_name = self._index.settings.search_model
        encoder = SentenceEncoder(locate_model(model_name)) if model_name else None
        return SnapshotBuilder(self._index.db, get_search_directory(self._index), encoder)


def create_search_jobs(indexer: SearchIndexer) -> list[Job]:
    """Return the job that updates the snapshot on each node."""
    return [Job("search index", _POLL_INTERVAL_SECONDS, indexer.update_snapshot, per_node=True)]
