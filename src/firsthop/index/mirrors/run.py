"""One run of a mirror: it walks the registry's list, and stores each batch together with its cursor."""

import asyncio
import math
from collections.abc import Callable

from msgspec.structs import replace

from firsthop.core.errors import Problem, Reason, Unavailable
from firsthop.core.limits import MB, MINUTE
from firsthop.index.catalogue.update import open_update
from firsthop.index.context import Index
from firsthop.index.mirrors.registry_client import Page, RegistryClient
from firsthop.index.mirrors.selection import RecordBatch, RecordSelector
from firsthop.index.mirrors.storage import MirrorStorage
from firsthop.index.servers.releases import format_time_ms
from firsthop.index.servers.view import MIRROR_PREFIX
from firsthop.store import entry_store, mirror_store, record_store
from firsthop.store.database import Connection
from firsthop.store.mirror_store import Mirror, MirrorResult, Walk

RUN_LEASE_SECONDS = 1 * MINUTE
"""A run that stores nothing for this long is presumed dead, and the scheduled job resumes its walk."""

_BATCH_RECORD_COUNT = 10_000
_BATCH_BYTES = 16 * MB
_FIRST_RETRY_SECONDS = 1 * MINUTE
_INVALID_CURSOR_STATUSES = (400, 404, 410, 422)


class MirrorRun:
    """Updates `mirror`, whose `run_id` the caller has stored, from the pages of `client`."""

    def __init__(self, index: Index, mirror: Mirror, client: RegistryClient) -> None:
        self.changed_count = 0
        self._index, self._mirror, self._client = index, mirror, client
        self._selector = RecordSelector(index, mirror)
        self._storage = MirrorStorage(index, mirror.url, self._selector.add_notice)
        is_full_walk_due = abs(index.clock() - mirror.full_walk_at) >= index.limits.mirror_full_walk
        self._walk = mirror.walk or Walk("" if is_full_walk_due else mirror.updated_since)
        self._stored_at = index.clock()

    async def execute(self, report_progress: Callable[[float], None]) -> None:
        """Walk to the end of the list. `report_progress` receives the record count of each page.

        Raises a Problem after recording it. The pages that were read are kept, and the next run resumes.
        """
        try:
            await self._walk_list(report_progress)
        except Problem as problem:
            await self._index.db.run_write_transaction(entry_store.LOCK, self._record_failure, problem)
            raise

    async def _walk_list(self, report_progress: Callable[[float], None]) -> None:
        selector, cursors = self._selector, {self._walk.cursor}
        is_whole_list = not (self._walk.cursor or self._walk.updated_since)
        while (page := await self._fetch_page()).next_cursor:
            self._check_progress(page, cursors)
            await self._add_page(page)
            report_progress(len(page.items))
            if (
                len(selector.batch.records) >= _BATCH_RECORD_COUNT
                or selector.batch.size >= _BATCH_BYTES
                or self._index.clock() - self._stored_at > RUN_LEASE_SECONDS / 2
            ):
                await self._store_progress()
        await self._add_page(page)
        # An empty list is more likely a registry's fault than the deletion of every server.
        if is_whole_list and selector.seen_keys:
            source = MIRROR_PREFIX + self._mirror.url
            stored_keys = await self._index.db.run_read_transaction(record_store.list_source_keys, source)
            selector.batch.records |= dict.fromkeys(stored_keys - selector.seen_keys)
        await asyncio.to_thread(self._store_batch, self._get_finished_state())

    async def _fetch_page(self) -> Page:
        try:
            return await self._client.fetch_page(self._walk)
        except Problem as problem:
            if self._walk.cursor and problem.members.get("httpStatus") in _INVALID_CURSOR_STATUSES:
                self._walk = Walk(self._walk.updated_since)
            await self._store_progress()
            raise

    def _check_progress(self, page: Page, cursors: set[str]) -> None:
        limit = self._index.limits.mirror_versions
        if page.next_cursor in cursors:
            raise Unavailable(f"{self._mirror.url} repeats a nextCursor", reason=Reason.MALFORMED)
        if max(self._selector.read_count, len(cursors) * 10) > limit:
            raise Unavailable(
                f"the list of {self._mirror.url} exceeds the limit mirror_versions, {limit:,}",
                reason=Reason.TOO_MANY,
            )
        cursors.add(page.next_cursor)

    async def _add_page(self, page: Page) -> None:
        await asyncio.to_thread(self._selector.add_items, page.items)
        walk = self._walk
        watermark_limit = walk.watermark_limit if walk.cursor else page.complete_until
        watermark = max(walk.watermark, watermark_limit if page.is_exact else self._selector.last_updated_at)
        self._walk = Walk(walk.updated_since, page.next_cursor, watermark_limit, watermark)

    async def _store_progress(self) -> None:
        self._stored_at = self._index.clock()
        state = replace(self._mirror, walk=self._walk, due_at=self._stored_at + RUN_LEASE_SECONDS)
        await asyncio.to_thread(self._store_batch, state)

    def _get_finished_state(self) -> Mirror:
        mirror, walk, now = self._mirror, self._walk, self._index.clock()
        # Rounding to microseconds first keeps an exact millisecond from being truncated to the previous one.
        watermark_ms = math.floor(round(min(walk.watermark, walk.watermark_limit) * 1000, 3))
        return replace(
            mirror,
            walk=None,
            updated_since=format_time_ms(watermark_ms) if watermark_ms > 0 else walk.updated_since,
            full_walk_at=mirror.full_walk_at if walk.updated_since else now,
            due_at=now + mirror.refresh_seconds if mirror.refresh_seconds else None,
            read_at=now,
            failure_count=0,
            error=None,
        )

    def _store_batch(self, state: Mirror) -> None:
        selector = self._selector
        with open_update(self._index) as update:
            changed_count = self.changed_count + self._storage.stage_records(update, selector.batch.records)
            result = MirrorResult(
                selector.read_count, changed_count, selector.skipped_count, tuple(selector.notices)
            )
            with update.commit() as connection:
                if not self._is_current_run(connection):
                    raise Unavailable(
                        f"the mirror {state.url} was changed, removed or refreshed by another process",
                        reason=Reason.BUSY,
                    )
                mirror_store.save_mirror(connection, replace(state, result=result))
        self._mirror, self.changed_count, selector.batch = (
            replace(state, result=result),
            changed_count,
            RecordBatch(),
        )

    def _is_current_run(self, connection: Connection) -> bool:
        stored = mirror_store.get_mirror(connection, self._mirror.url)
        return stored is not None and stored.run_id == self._mirror.run_id

    def _record_failure(self, connection: Connection, problem: Problem) -> None:
        if not self._is_current_run(connection):
            return
        mirror, now = self._mirror, self._index.clock()
        retry_at = now + problem.members.get("retryAfter", 0)
        due_at = None
        if mirror.refresh_seconds:
            backoff_seconds = min(
                _FIRST_RETRY_SECONDS * 2 ** min(mirror.failure_count, 20), mirror.refresh_seconds
            )
            due_at = retry_at if retry_at > now else now + backoff_seconds
        error = problem.document()["detail"]
        mirror_store.save_mirror(
            connection,
            replace(
                mirror, due_at=due_at, retry_at=retry_at, failure_count=mirror.failure_count + 1, error=error
            ),
        )
