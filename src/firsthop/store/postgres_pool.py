"""A psycopg_pool connection pool that reports a failure to connect immediately, with its cause."""

import logging
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import psycopg
from psycopg_pool import ConnectionPool, PoolTimeout

from firsthop.store.database import Row

_POLL_SECONDS = 0.1

# The pool logs every connection failure as a warning. `acquire_connection` raises the same failure.
logging.getLogger("psycopg.pool").setLevel(logging.ERROR)


class PostgresPool:
    """At most `max_size` connections, which background threads open on demand by calling `connect`."""

    def __init__(self, connect: Callable[[], psycopg.Connection[Row]], max_size: int) -> None:
        self._connect_failure = failure = _ConnectFailure()

        class ConnectionFactory(psycopg.Connection[Row]):
            @classmethod
            def connect(cls, *args: Any, **kwargs: Any) -> Any:
                try:
                    return connect()
                except psycopg.Error as error:
                    failure.record_error(error)
                    raise

        # With reconnect_timeout=0 there is no backoff, so the first request after an outage reconnects.
        self._pool: ConnectionPool[psycopg.Connection[Row]] = ConnectionPool(
            connection_class=ConnectionFactory,
            min_size=0,
            max_size=max_size,
            reconnect_timeout=0,
            num_workers=1,
            open=True,
        )
        # The pool's threads must stop before interpreter shutdown, even if `close` is never called.
        self._finalizer = weakref.finalize(self, self._pool.close)

    def acquire_connection(self, timeout_seconds: float) -> psycopg.Connection[Row]:
        """Return an idle or new connection, waiting up to `timeout_seconds`. Raises OperationalError."""
        started_at = time.monotonic()
        while True:
            try:
                return self._pool.getconn(timeout=_POLL_SECONDS)
            except PoolTimeout:
                self._connect_failure.raise_if_since(started_at)
                if time.monotonic() - started_at > timeout_seconds:
                    raise PoolTimeout("all connections are in use (limit database_connections)") from None

    def release_connection(self, connection: psycopg.Connection[Row]) -> None:
        """Return `connection` to the pool, which replaces it if it is closed."""
        self._pool.putconn(connection)

    def replace_connections(self) -> None:
        """Replace all connections with new ones."""
        self._pool.drain()

    def close(self) -> None:
        """Close the idle connections. Those in use are closed when they are released."""
        self._finalizer()


class _ConnectFailure:
    """The last connection error, passed from the pool's thread to the threads that wait."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._failed_at, self._message = 0.0, ""

    def record_error(self, error: psycopg.Error) -> None:
        with self._lock:
            self._failed_at, self._message = time.monotonic(), str(error)

    def raise_if_since(self, timestamp: float) -> None:
        with self._lock:
            if self._failed_at >= timestamp:
                raise psycopg.OperationalError(self._message)
