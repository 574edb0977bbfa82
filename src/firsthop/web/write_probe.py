"""Tests whether the database accepts writes, for /ready and /metrics."""

import asyncio
import logging
import math
import time

from firsthop.core.errors import Unavailable
from firsthop.store.database import Database

log = logging.getLogger(__name__)

_REUSE_SECONDS = 0.25


class WriteProbe:
    """Probes `database`, and briefly reuses the result so that requests cannot flood the write lock."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = asyncio.Lock()
        self._checked_at = -math.inf
        self._is_writable = True

    async def is_writable(self) -> bool:
        """Return whether an ordinary write would succeed. The cause of a failure is logged."""
        async with self._lock:
            if time.monotonic() - self._checked_at > _REUSE_SECONDS:
                try:
                    await asyncio.to_thread(self._database.check_writable)
                    self._is_writable = True
                except Unavailable as problem:
                    if self._is_writable:
                        log.warning("writes are failing: %s", problem.detail)
                    self._is_writable = False
                self._checked_at = time.monotonic()
            return self._is_writable
