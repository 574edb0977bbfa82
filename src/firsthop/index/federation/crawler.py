"""Schedules concurrent peer crawls, with bounded memory and without one peer blocking the others."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Literal

from firsthop.core.errors import Reason
from firsthop.index.context import Index
from firsthop.index.federation.admission import PeerAdmission
from firsthop.index.federation.peer_crawl import PeerCrawl
from firsthop.store import peer_store
from firsthop.store.database import Connection
from firsthop.store.peer_store import AdmissionStatus, PeerRow

log = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 5
_MAX_ATTEMPTS = 3


class _ConcurrencyGroup:
    """Concurrency limits. Small catalogues share one byte budget; large ones use a second, one at a time."""

    def __init__(self, concurrency: int) -> None:
        self.small_semaphore, self.large_lock = asyncio.Semaphore(concurrency), asyncio.Lock()


class Crawler:
    """Crawls the peers of `index`, on demand or on a schedule."""

    def __init__(self, index: Index, admission: PeerAdmission) -> None:
        self._index, self._admission = index, admission
        self._groups: dict[str, _ConcurrencyGroup] = defaultdict(
            lambda: _ConcurrencyGroup(index.limits.crawl_concurrency)
        )
        self._write_lock = asyncio.Lock()
        self.poll_interval = min(_POLL_INTERVAL_SECONDS, index.limits.crawl_interval)

    async def crawl_peer(self, url: str, *, any_size: bool) -> None:
        """Crawl `url` immediately. Unless `any_size` is set, a large catalogue is deferred to the jobs."""
        for _ in range(_MAX_ATTEMPTS):  # a concurrent scheduled crawl may save its result first
            row = await self._index.db.run_read_transaction(peer_store.get_peer, url)
            if row is None or row.admission_status == "removed":
                return
            if await self._run_crawl(
                PeerCrawl(self._index, self._admission, row), "manual", "read" if any_size else "defer"
            ):
                return

    async def crawl_due_peers(self, status: AdmissionStatus) -> None:
        """Run one crawl cycle over the due peers with the admission status `status`.

        Peers that become due while a slow crawl is running are added to the cycle, up to `peers_per_cycle`.
        """
        remaining_capacity, running = self._index.limits.peers_per_cycle, dict[str, asyncio.Task[None]]()
        try:
            while True:
                for row in await self._index.db.run_read_transaction(
                    self._list_due_peers, status, set(running), remaining_capacity
                ):
                    running[row.url] = asyncio.create_task(self._run_scheduled_crawl(row))
                    remaining_capacity -= 1
                if running:
                    await asyncio.wait(running.values(), timeout=self.poll_interval)
                for url in [url for url, task in running.items() if task.done()]:
                    running.pop(url).result()
                if not running:
                    return
        finally:
            for task in running.values():
                task.cancel()
            await asyncio.gather(*running.values(), return_exceptions=True)

    def _list_due_peers(
        self, connection: Connection, status: AdmissionStatus, running: set[str], remaining_capacity: int
    ) -> list[PeerRow]:
        index = self._index
        index.read_identity(connection)
        due_urls = peer_store.list_due_urls(connection, status, index.clock(), index.limits.crawl_interval)
        selected_urls = [url for url in due_urls if url not in running][:remaining_capacity]
        return [row for url in selected_urls if (row := peer_store.get_peer(connection, url))]

    async def _run_scheduled_crawl(self, row: PeerRow) -> None:
        crawl = PeerCrawl(self._index, self._admission, row)
        if row.admission_status == "pending":
            await self._run_crawl(crawl, "pending", "read" if row.source == "operator" else "refuse")
        elif (
            await self._run_crawl(crawl, "failing" if row.retry_after else "healthy", "read")
            and crawl.problem
        ):
            log.warning("peer %s: %s", row.url, crawl.problem)

    async def _run_crawl(
        self, crawl: PeerCrawl, group_name: str, if_large: Literal["read", "defer", "refuse"]
    ) -> bool:
        """Run `crawl` in the concurrency group `group_name`, and return whether its result was saved."""
        limits = self._index.limits
        async with self._groups[group_name].small_semaphore:
            await crawl.fetch_catalogue(limits.peer_catalogue_bytes // limits.crawl_concurrency)
            if if_large == "refuse" or not (crawl.problem and crawl.problem.reason == Reason.TOO_LARGE):
                return await self._run_write(crawl.save_result)
        if if_large == "defer":
            return await self._run_write(crawl.defer_crawl)
        async with self._groups[group_name].large_lock:
            await crawl.fetch_catalogue(limits.peer_catalogue_bytes)
            return await self._run_write(crawl.save_result)

    async def _run_write(self, operation: Callable[[], bool]) -> bool:
        # Waiting for this lock occupies no thread, and lets other writers run between peers.
        async with self._write_lock:
            return await asyncio.to_thread(operation)
