"""Runs periodic jobs. A database lease assigns each run to one node, and expires if that node fails."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass

from firsthop.core.errors import Reason, Unavailable
from firsthop.index.context import Index
from firsthop.store import lease_store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """A coroutine function to run every `interval_seconds`. `name` is stored and appears in metrics."""

    name: str
    interval_seconds: float
    run: Callable[[], Awaitable[object]]
    """May be cancelled at any await, and must not block the event loop."""
    per_node: bool = False
    """Run on every node without a lease, for maintenance of local files."""


class Scheduler:
    """Runs jobs on this node, with leases in the database of `index`."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._lease_holder = secrets.token_hex(8)
        self._lease_seconds = index.limits.job_lease

    async def run_forever(self, jobs: Iterable[Job]) -> None:
        """Run `jobs` periodically until cancelled. A failed run is logged and retried."""
        await asyncio.gather(*map(self._run_periodically, jobs))

    async def run_if_due(self, job: Job) -> None:
        """Run `job` once if it is due and its lease can be acquired. Propagates the job's exception."""
        db, clock = self._index.db, self._index.clock
        if job.per_node:
            await job.run()
        elif await db.run_read_transaction(
            lease_store.is_due, job.name, clock(), job.interval_seconds, self._lease_seconds
        ) and await db.run_write_transaction(
            "jobs",
            lease_store.acquire_lease,
            job.name,
            self._lease_holder,
            clock(),
            job.interval_seconds,
            self._lease_seconds,
        ):
            await self._run_with_lease(job)

    async def _run_with_lease(self, job: Job) -> None:
        db, clock = self._index.db, self._index.clock
        task = asyncio.ensure_future(job.run())
        try:
            while not (await asyncio.wait([task], timeout=self._lease_seconds / 3))[0]:
                if not await db.run_write_transaction(
                    "jobs", lease_store.renew_lease, job.name, self._lease_holder, clock()
                ):
                    return
        finally:
            task.cancel()
        await db.run_write_transaction(
            "jobs", lease_store.release_lease, job.name, self._lease_holder, clock()
        )
        task.result()

    async def _run_periodically(self, job: Job) -> None:
        while True:
            try:
                await self.run_if_due(job)
            except Unavailable as problem:
                # Log only the reason of other errors, because their detail may contain a subject.
                cause = problem.detail if problem.reason == Reason.DATABASE else problem.reason
                log.warning("job %s is postponed: %s", job.name, cause)
            except Exception:
                log.exception("job %s failed", job.name)
            await asyncio.sleep(
                job.interval_seconds if job.per_node else min(job.interval_seconds, self._lease_seconds)
            )
