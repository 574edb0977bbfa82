"""The resolver's cache: an LRU store, request coalescing, and invalidation by an index's change feed.

A cached resolution is used only if its index responded within the last `Limits.feed_silence` seconds.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec
from cachetools import LRUCache

from firsthop.core.errors import Problem
from firsthop.core.formatting import Clock
from firsthop.core.limits import Limits
from firsthop.core.targets import Feed

type FeedFetcher = Callable[[int | None], Awaitable[Feed | None]]
"""Returns the verified changes after a feed position, or None if there are none."""

_BYTES_PER_ENTRY = 4096
_FEED_RETRY_SECONDS = 10
_CLOCK_STEP_TOLERANCE_SECONDS = 1


class CacheEntry(Protocol):
    """A value that `ExpiringCache` can store."""

    @property
    def expires_at(self) -> float:
        """The expiry time, in Unix seconds."""

    @property
    def size_bytes(self) -> int:
        """The total size of the documents that the value references."""


class ExpiringCache[Entry: CacheEntry]:
    """A thread-safe LRU cache. A large value counts as several of `capacity`, which bounds memory.

    An entry expires by `clock`, and also as soon as that has stepped back relative to `monotonic_clock`.
    """

    def __init__(self, capacity: int, clock: Clock, monotonic_clock: Clock) -> None:
        self._lock, self._clock, self._monotonic_clock = threading.Lock(), clock, monotonic_clock
        self._entries: LRUCache[Hashable, tuple[Entry, float]] = LRUCache(
            capacity, lambda item: _compute_weight(item[0])
        )

    def get_entry(self, key: Hashable, monotonic_now: float) -> Entry | None:
        """Return the entry for `key`, or None if it is missing or has expired."""
        try:
            with self._lock:
                entry, min_clock_offset = self._entries[key]
        except KeyError:
            return None
        return entry if monotonic_now + min_clock_offset < self._clock() < entry.expires_at else None

    def put_entry(self, key: Hashable, entry: Entry) -> None:
        """Replace the entry for `key`. An `entry` larger than the whole cache is not stored."""
        min_clock_offset = self._clock() - self._monotonic_clock() - _CLOCK_STEP_TOLERANCE_SECONDS
        with self._lock:
            self._entries.pop(key, None)
            if _compute_weight(entry) <= self._entries.maxsize:
                self._entries[key] = entry, min_clock_offset

    def remove_entry(self, key: Hashable) -> None:
        """Remove the entry for `key`, if there is one."""
        with self._lock:
            self._entries.pop(key, None)


def _compute_weight(entry: CacheEntry) -> int:
    return 1 + entry.size_bytes // _BYTES_PER_ENTRY


@dataclass(slots=True)
class _SharedTask[T]:
    task: asyncio.Task[T]
    waiter_count: int = 0


class SingleFlight[T]:
    """Coalesces concurrent calls with the same key into one task."""

    def __init__(self) -> None:
        self._tasks: dict[Hashable, _SharedTask[T]] = {}

    async def run(self, key: Hashable, function: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Await the task for `key`, starting `function` if none is running.

        The task is cancelled only when its last waiter is cancelled.
        """
        shared = self._tasks.get(key)
        if shared is None or shared.task.done():
            shared = self._tasks[key] = _SharedTask(asyncio.create_task(function()))
        shared.waiter_count += 1
        try:
            return await wait_for_shared_task(shared.task)
        finally:
            shared.waiter_count -= 1
            if not shared.waiter_count:
                cancel_task(shared.task)
                if self._tasks.get(key) is shared:
                    del self._tasks[key]


async def wait_for_shared_task[T](task: asyncio.Task[T]) -> T:
    """Return the result of `task`, which continues if the caller is cancelled."""
    # asyncio.shield would log a traceback if `task` then failed.
    await asyncio.wait([task])
    return task.result()


def cancel_task(task: asyncio.Future[Any]) -> None:
    """Cancel `task`, and retrieve any exception so that asyncio does not log it."""
    task.cancel()
    task.add_done_callback(lambda done: done.cancelled() or done.exception())


class CacheDependency(msgspec.Struct, frozen=True):
    """The state of one index that a resolution depends on."""

    tracker: FeedTracker
    generation: int
    requested_at: float
    binding_ids: tuple[str, ...] | None = None
    """The bindings in the response. None if it had none: then any withdrawal invalidates the resolution."""


class FeedTracker:
    """Tracks one index's change feed. Each poll that returns changes increments the generation.

    A dependency has the generation at which its request was sent, not the one at which the response arrived,
    so a change polled while the request was in flight invalidates it. All times are those of the monotonic
    `clock`.
    """

    def __init__(self, fetch_feed: FeedFetcher, limits: Limits, clock: Clock) -> None:
        self._fetch_feed, self._limits, self._clock = fetch_feed, limits, clock
        self._single_flight: SingleFlight[bool] = SingleFlight()
        self._position: int | None = None
        self._last_failure_at = self._last_response_at = float("-inf")
        self._generation = self._last_withdrawal_generation = 0
        self._oldest_generation = 1
        """The tracker lacks the changes needed to validate a dependency from an earlier generation."""
        self._generation_by_id: dict[str, int] = {}
        self._revision_by_id: dict[str, int] = {}

    async def initialize_position(self) -> None:
        """Fetch the feed position if it is unknown. A lookup sent before that cannot be cached."""
        if self._position is None and self._clock() - self._last_failure_at >= _FEED_RETRY_SECONDS:
            await self._single_flight.run(None, self._poll_feed)

    def create_dependency(self) -> CacheDependency:
        """Return the dependency for a request that is about to be sent."""
        return CacheDependency(self, self._generation, self._clock())

    async def revalidate_dependency(self, dependency: CacheDependency) -> bool:
        """Return whether `dependency` is valid, polling the feed if the last response is too old."""
        if self._is_recent(dependency, self._clock()):
            return not self.has_invalidating_change(dependency)
        return (
            self._is_tracked(dependency)
            and await self._single_flight.run(None, self._poll_feed)
            and self._is_unchanged(dependency)
        )

    def is_cache_valid(self, dependency: CacheDependency, now: float) -> bool:
        """Return whether `dependency` is valid at `now`, without polling. Callable from any thread."""
        # No lock: this reads _last_response_at before the changes, and _poll_feed writes it after them.
        if now - self._last_response_at < self._limits.feed_silence and (
            dependency.generation == self._generation >= self._oldest_generation
        ):
            return True  # The common case, without further calls.
        return self._is_recent(dependency, now) and self._is_unchanged(dependency)

    def has_invalidating_change(self, dependency: CacheDependency) -> bool:
        """Return whether the feed reported a change to `dependency` after its request was sent."""
        generation = dependency.generation
        if dependency.binding_ids is None:
            return self._last_withdrawal_generation > generation
        return any(self._generation_by_id.get(id, 0) > generation for id in dependency.binding_ids)

    def requires_retry(self, dependency: CacheDependency) -> bool:
        """Return whether a reported change makes the response of `dependency` unusable even once."""
        # On a busy index some withdrawal always follows, so a recent response without bindings is accepted.
        is_recent = self._clock() - dependency.requested_at < 2 * self._limits.feed_silence
        return self.has_invalidating_change(dependency) and not (is_recent and dependency.binding_ids is None)

    def get_known_revision(self, dependency: CacheDependency, binding_id: str) -> int:
        """Return the revision of `binding_id` polled before the request of `dependency` was sent, or 0."""
        if self._generation_by_id.get(binding_id, 0) > dependency.generation:
            return 0
        return self._revision_by_id.get(binding_id, 0)

    def _is_recent(self, dependency: CacheDependency, now: float) -> bool:
        max_age = self._limits.feed_silence
        return now - dependency.requested_at < max_age or (
            now - self._last_response_at < max_age and self._is_tracked(dependency)
        )

    def _is_unchanged(self, dependency: CacheDependency) -> bool:
        return (
            dependency.generation == self._generation or not self.has_invalidating_change(dependency)
        ) and self._is_tracked(dependency)

    def _is_tracked(self, dependency: CacheDependency) -> bool:
        return dependency.generation >= self._oldest_generation

    async def _poll_feed(self) -> bool:
        sent_at = self._clock()
        try:
            feed = await self._fetch_feed(self._position)
        except Problem:
            # No entry is revalidated, so each subject is looked up again and that request raises the error.
            self._last_failure_at = self._clock()
            return False
        if feed is not None:
            self._apply_feed(feed)
        self._last_response_at = sent_at
        return True

    def _apply_feed(self, feed: Feed) -> None:
        generation = self._generation + 1
        max_tracked_ids = self._limits.cache_entries + self._limits.feed_changes * 10
        if feed.gap or len(self._generation_by_id) > max_tracked_ids:
            self._oldest_generation = generation
            self._generation_by_id, self._revision_by_id = {}, {}
        self._generation_by_id.update(dict.fromkeys(feed.related, generation))
        for change in feed.changes:
            self._generation_by_id[change.id], self._revision_by_id[change.id] = generation, change.revision
            if change.status != "active":
                self._last_withdrawal_generation = generation
        self._position, self._generation = feed.position, generation
