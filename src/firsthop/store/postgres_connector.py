"""Opens connections to a PostgreSQL server, and aborts statements when it stops responding.

psycopg has no read timeout, and TCP keepalives do not detect a stalled server or proxy.
"""

import os
import select
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.errors import ConnectionTimeout

from firsthop.core.errors import ConfigurationError
from firsthop.core.limits import Limits
from firsthop.store.database import Row

_WATCHDOG_INTERVAL_SECONDS = 0.1
_PROBE_INTERVAL_SECONDS = 0.5
_CIRCUIT_OPEN_SECONDS = 1


class _RunningStatement(NamedTuple):
    started_at: float
    has_deadline: bool


class PostgresConnector:
    """A connection factory with a circuit breaker, so that requests do not queue up after a timeout.

    Args:
        url: A postgresql:// URL.
        limits: Provides the timeout `database_seconds`.
        application_name: The name in pg_stat_activity, unless `url` sets one.
        accept_standby: Also connect to a standby. The caller must check that it is current.

    Raises:
        ConfigurationError: `url` cannot be parsed.
    """

    def __init__(
        self, url: str, limits: Limits, application_name: str, *, accept_standby: bool = False
    ) -> None:
        try:
            url_options = conninfo_to_dict(url)
        except psycopg.ProgrammingError:
            # The driver's message would include the password.
            raise ConfigurationError("--database is not a URL like postgresql://user@host/name") from None
        self._timeout_seconds = limits.database_seconds
        self._options: dict[str, Any] = {
            "connect_timeout": max(2, int(limits.database_seconds)),
            "tcp_user_timeout": 10_000,
            "keepalives_idle": 5,
            "keepalives_interval": 2,
            "application_name": application_name,
            **url_options,
            "client_encoding": "UTF8",
            # A lagging standby could serve a revoked binding. A read-only primary cannot.
            "target_session_attrs": "any" if accept_standby else "primary",
        }
        self._circuit_open_until = 0.0
        self._lock = threading.Lock()
        self._statements_by_descriptor: dict[int, _RunningStatement] = {}
        self._is_watchdog_running = False

    def check_circuit(self) -> None:
        """Raise ConnectionTimeout if the server timed out within the last second."""
        if time.monotonic() < self._circuit_open_until:
            raise ConnectionTimeout("timed out waiting for the server (limit database_seconds)")

    def connect(self) -> psycopg.Connection[Row]:
        """Open an autocommit connection. Raises psycopg.Error."""
        with self._guard_connect():
            return psycopg.Connection.connect(**self._options, autocommit=True)

    async def connect_async(self) -> psycopg.AsyncConnection[Row]:
        """Open an asynchronous autocommit connection. Raises psycopg.Error."""
        with self._guard_connect():
            return await psycopg.AsyncConnection.connect(**self._options, autocommit=True)

    @contextmanager
    def watch_statement(
        self,
        connection: psycopg.Connection[Row] | psycopg.AsyncConnection[Row],
        *,
        has_deadline: bool = False,
    ) -> Iterator[None]:
        """Abort the enclosed use of `connection` with ConnectionTimeout if the server stops responding.

        With `has_deadline`, the statement must finish within `database_seconds`. Without it, the
        statement may run for as long as the server answers new connections within that time.
        """
        # A duplicate stays valid if libpq closes its descriptor and another socket reuses the number.
        descriptor = os.dup(connection.fileno())
        try:
            with self._lock:
                self._statements_by_descriptor[descriptor] = _RunningStatement(time.monotonic(), has_deadline)
                if not self._is_watchdog_running:
                    threading.Thread(target=self._run_watchdog, name="postgres-watchdog", daemon=True).start()
                    self._is_watchdog_running = True
            yield
        except psycopg.OperationalError:
            self.check_circuit()
            raise
        finally:
            with self._lock:
                self._statements_by_descriptor.pop(descriptor, None)
                os.close(descriptor)

    @contextmanager
    def _guard_connect(self) -> Iterator[None]:
        self.check_circuit()
        try:
            yield
        except ConnectionTimeout:
            self._open_circuit()
            raise

    def _open_circuit(self) -> None:
        self._circuit_open_until = time.monotonic() + _CIRCUIT_OPEN_SECONDS

    def _run_watchdog(self) -> None:
        """Check the running statements periodically, and exit when there are none."""
        probed_at = 0.0
        while True:
            time.sleep(_WATCHDOG_INTERVAL_SECONDS)
            with self._lock:
                if not self._statements_by_descriptor:
                    self._is_watchdog_running = False
                    return
                self._abort_overdue_statements()
                oldest_start = min(item.started_at for item in self._statements_by_descriptor.values())
            if time.monotonic() - max(oldest_start, probed_at) > _PROBE_INTERVAL_SECONDS:
                self._probe_server()
                probed_at = time.monotonic()

    def _abort_overdue_statements(self) -> None:
        cutoff = time.monotonic() - self._timeout_seconds
        for descriptor, statement in self._statements_by_descriptor.items():
            # Unread data means that the server responded, and this process was slow.
            if statement.has_deadline and statement.started_at < cutoff and not _is_readable(descriptor):
                self._open_circuit()
                _shut_down_socket(descriptor)

    def _probe_server(self) -> None:
        """Distinguish a slow statement from an unresponsive server by opening a new connection."""
        # A rejection, such as "too many clients", also shows that the server responds.
        with suppress(psycopg.Error):
            try:
                psycopg.Connection.connect(**self._options).close()
            except ConnectionTimeout:
                with self._lock:
                    self._open_circuit()
                    for descriptor in self._statements_by_descriptor:
                        _shut_down_socket(descriptor)


def _is_readable(descriptor: int) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(0))


def _shut_down_socket(descriptor: int) -> None:
    """Make blocked reads and writes on `descriptor` fail. The socket may already be disconnected."""
    with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as duplicate:
        duplicate.shutdown(socket.SHUT_RDWR)
