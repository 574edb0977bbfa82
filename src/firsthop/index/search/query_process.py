"""Runs a worker's queries in a low-priority subprocess. In a thread, ranking would hold the GIL."""

import asyncio
import logging
import multiprocessing
import os
import signal
import traceback
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from firsthop.core.errors import Reason, Unavailable
from firsthop.core.limits import Limits
from firsthop.core.search import SearchQuery
from firsthop.index.child_process import start_parent_watchdog
from firsthop.index.registry.transaction import Fingerprinter
from firsthop.store.engines import open_database

if TYPE_CHECKING:
    from firsthop.index.search.query_executor import QueryExecutor

log = logging.getLogger(__name__)

_NICENESS = 10
_QUERY_TIMEOUT_SECONDS = 120

type _QueryArguments = tuple[SearchQuery, str, float, bool]

_executor_arguments: tuple[str | Path, Path, Limits, Fingerprinter]
"""Set only in the subprocess."""


class _QueryError(Exception):
    """An unexpected error in the subprocess. The message has its type and stack, but no values."""


class QueryProcess:
    """A subprocess that runs a `QueryExecutor` on `database` and `search_directory`.

    It starts with the first query, is replaced after it exits, and exits with its parent.
    """

    def __init__(
        self, database: str | Path, search_directory: Path, limits: Limits, fingerprinter: Fingerprinter
    ) -> None:
        self._executor_arguments = database, search_directory, limits, fingerprinter
        self._max_pending_count = limits.searches_waiting
        self._pending_count = 0
        self._pool: ProcessPoolExecutor | None = None

    async def execute_query(self, *arguments: *_QueryArguments) -> bytes | None:
        """Return the result of `QueryExecutor.execute_query(*arguments)`.

        Raises Unavailable at the `searches_waiting` limit, and if the subprocess fails or times out.
        """
        if self._pending_count >= self._max_pending_count:
            raise Unavailable("search is busy; try again", reason=Reason.BUSY, retryAfter=1)
        future = asyncio.wrap_future(self._submit_query(arguments))
        pool = self._pool
        self._pending_count += 1
        try:
            await asyncio.wait([future], timeout=_QUERY_TIMEOUT_SECONDS)
            if future.done() and not future.cancelled():
                return future.result()
            self._discard_pool(pool, f"did not respond within {_QUERY_TIMEOUT_SECONDS} s")
        except BrokenProcessPool:
            self._discard_pool(pool, "exited")
        except _QueryError as error:
            log.error("a query failed in the search process: %s", error)
        finally:
            self._pending_count -= 1
            future.cancel()
        raise Unavailable("the search process failed; try again", reason=Reason.SEARCH, retryAfter=1)

    def close(self) -> None:
        """Kill the subprocess. Pending queries raise Unavailable."""
        if self._pool:
            self._pool.kill_workers()
            self._pool = None

    def _submit_query(self, arguments: _QueryArguments) -> Future[bytes | None]:
        if self._pool:
            try:
                return self._pool.submit(_execute_query, arguments)
            except BrokenProcessPool:
                self._discard_pool(self._pool, "exited")
        self._pool = ProcessPoolExecutor(
            max_workers=1,
            mp_context=multiprocessing.get_context("spawn"),
            initializer=_initialize_process,
            initargs=self._executor_arguments,
        )
        return self._pool.submit(_execute_query, arguments)

    def _discard_pool(self, pool: ProcessPoolExecutor | None, cause: str) -> None:
        # All pending queries see the same failure, possibly after the pool was replaced.
        if pool is self._pool:
            log.error("the search process %s; the next query starts a new one", cause)
            self.close()


def _initialize_process(
    database: str | Path, search_directory: Path, limits: Limits, fingerprinter: Fingerprinter
) -> None:
    global _executor_arguments
    _executor_arguments = database, search_directory, limits, fingerprinter
    start_parent_watchdog()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.nice(_NICENESS)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # read when NumPy is imported


@cache
def _get_executor() -> QueryExecutor:
    """Not part of the initializer, so that a database outage fails one query and not the process."""
    from firsthop.index.search.query_executor import QueryExecutor

    database, search_directory, limits, fingerprinter = _executor_arguments
    return QueryExecutor(open_database(database, limits), search_directory, limits, fingerprinter)


def _execute_query(arguments: _QueryArguments) -> bytes | None:
    try:
        return _get_executor().execute_query(*arguments)
    except Unavailable:
        raise
    except Exception as error:  # noqa: BLE001
        # The error message is omitted because it may contain the query text.
        frames = (f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__))
        raise _QueryError(f"{type(error).__name__} at {', '.join(frames)}") from None
