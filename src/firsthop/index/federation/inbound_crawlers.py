"""Records the crawler header of inbound requests. The header is unauthenticated and grants nothing."""

import asyncio
from contextlib import suppress

from cachetools import TTLCache

from firsthop.core.errors import MalformedRequest, Unavailable
from firsthop.core.limits import MINUTE
from firsthop.index.context import Index
from firsthop.index.federation.admission import PeerAdmission
from firsthop.store import peer_store
from firsthop.store.entry_store import LOCK

# These two values bound the writes and DNS lookups that anonymous requests can cause.
_BATCH_SIZE, _BATCH_INTERVAL_SECONDS = 64, 1


class InboundCrawlerRecorder:
    """Validates crawler header values and stores them in batches, in a background task."""

    def __init__(self, index: Index, admission: PeerAdmission) -> None:
        self._index, self._admission = index, admission
        self._queued_values: list[str] = []
        self._recent_values: TTLCache[str, bool, float] = TTLCache(_BATCH_SIZE * 4, MINUTE, index.clock)
        self._flush_task: asyncio.Task[None] | None = None

    def enqueue_header(self, header_value: str) -> None:
        """Queue `header_value` without blocking. Recent duplicates and overflow are dropped."""
        if header_value not in self._recent_values and len(self._queued_values) < _BATCH_SIZE:
            self._recent_values[header_value] = True
            self._queued_values.append(header_value)
            if self._flush_task is None or self._flush_task.done():
                self._flush_task = asyncio.create_task(self._flush_queue())

    async def aclose(self) -> None:
        """Cancel the background task."""
        if self._flush_task:
            self._flush_task.cancel()

    async def _flush_queue(self) -> None:
        while self._queued_values:
            values, self._queued_values = self._queued_values, []
            with suppress(Unavailable):
                await self._record_batch(values)
            await asyncio.sleep(_BATCH_INTERVAL_SECONDS)

    async def _record_batch(self, values: list[str]) -> None:
        index, admission, urls = self._index, self._admission, set()
        for value in values:
            if value.strip().lower().startswith("https://"):
                with suppress(MalformedRequest):
                    urls.add(admission.normalize_peer_url(value))
        if urls:
            now = index.clock()
            await index.db.run_write_transaction(
                LOCK, peer_store.record_crawlers, urls, now, index.limits.crawlers_recorded
            )
            if index.settings.open_admission:
                await admission.propose_peers(
                    peer_store.PeerRow(url, "pending", "crawler", now) for url in urls
                )
