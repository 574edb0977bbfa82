"""The SQLite engine: one file in WAL mode, synced on every commit."""

import fcntl
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from firsthop.core.errors import Unavailable
from firsthop.core.limits import Limits
from firsthop.store import sqlite_checkpoints
from firsthop.store.database import (
    Connection,
    Cursor,
    Database,
    Lookup,
    Row,
    WriteLock,
    create_unavailable_error,
)
from firsthop.store.disk_reserve import DiskReserve
from firsthop.store.sqlite_priority import announce_urgent_writer, is_urgent_writer_waiting
from firsthop.store.sqlite_proxy import PreemptedError, ProxyConnection
from firsthop.store.table import Table

_POLL_SECONDS = 0.001
_MAX_YIELD_SECONDS = 1  # a stream of withdrawals must not starve other writers
_IDLE_TIMEOUTS_PER_LOCK_TIMEOUT = 3
_PRAGMAS = (
    "page_size = 8192",  # A signed entry is about 2 KB, and would leave half of a 4 KB page unused.
    "journal_mode = WAL",
    "synchronous = FULL",
    "wal_autocheckpoint = 0",  # See sqlite_checkpoints.
    f"journal_size_limit = {sqlite_checkpoints.WAL_LIMIT_BYTES}",
    "mmap_size = 1099511627776",  # SQLite caps this value. All workers share the mapped pages.
    "foreign_keys = ON",
    "temp_store = MEMORY",
    "secure_delete = ON",  # Erased personal data must not remain in free pages.
)


class SqliteConnection(Connection):
    """A connection to the file at `path` that waits up to `lock_timeout_seconds` for locks.

    If `is_proxied`, it runs in a child process; see sqlite_proxy.
    """

    def __init__(self, path: Path | str, lock_timeout_seconds: float, *, is_proxied: bool = False) -> None:
        self._path = Path(path)
        self._set_busy_timeout = f"PRAGMA busy_timeout = {int(lock_timeout_seconds * 1000)}"
        self.is_closed = False
        self.raw: sqlite3.Connection | ProxyConnection
        if is_proxied:
            self.raw = ProxyConnection(self._path)
            self.raw.call_method("set_idle_timeout", lock_timeout_seconds / _IDLE_TIMEOUTS_PER_LOCK_TIMEOUT)
        else:
            self.raw = sqlite3.connect(
                path, isolation_level=None, check_same_thread=False, cached_statements=512
            )
        self.raw.execute(self._set_busy_timeout)
        for pragma in _PRAGMAS:
            self.raw.execute("PRAGMA " + pragma)

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> Cursor:
        return self.raw.execute(sql, parameters)

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        self.raw.executemany(sql, rows)

    def stream_rows(self, sql: str, parameters: Sequence[Any] = ()) -> Iterator[Row]:
        return iter(self.raw.execute(sql, parameters))

    def load_rows(self, table: str, columns: Sequence[str], rows: Iterable[Row]) -> None:
        self.raw.executemany(Table(table, " ".join(columns)).insert, rows)

    def has_table(self, name: str) -> bool:
        return self.fetch_one("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)) is not None

    def prepare_bulk_transaction(self) -> None:
        # With memory mapping, a full scan would add the whole file to the resident set.
        self.raw.execute("PRAGMA mmap_size = 0")
        if isinstance(self.raw, ProxyConnection):
            self.raw.call_method("set_idle_timeout", None)

    def begin(self, lock: WriteLock | None) -> None:
        if lock is None:
            self.raw.execute("BEGIN")
            return
        # Poll every millisecond. SQLite's busy handler backs off to 100 ms, and would miss the short
        # intervals in which a bulk import releases the lock.
        self.raw.execute("PRAGMA busy_timeout = 0")
        started_at = time.monotonic()
        deadline = started_at + lock.timeout_seconds
        if lock.is_urgent:
            with announce_urgent_writer(self._path) as announce:
                while not self._try_write_lock(deadline):
                    announce()
                    time.sleep(_POLL_SECONDS)
        else:
            while (
                time.monotonic() < started_at + _MAX_YIELD_SECONDS and is_urgent_writer_waiting(self._path)
            ) or not self._try_write_lock(deadline):
                time.sleep(_POLL_SECONDS)
        self.raw.execute(self._set_busy_timeout)

    def close(self) -> None:
        self.is_closed = True
        self.raw.close()

    def _try_write_lock(self, deadline: float) -> bool:
        try:
            self.raw.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            if _get_error_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            return False
        return True


class SqliteDatabase(Database):
    """The SQLite file at `path`, which is created if it does not exist. All lock names share one lock."""

    operational_errors = (sqlite3.OperationalError,)
    preemption_errors = (PreemptedError,)

    is_server_process: ClassVar[bool] = False
    """Set by a server's own processes. Any other process writes through a proxy while a server runs."""

    def __init__(self, path: Path, limits: Limits) -> None:
        super().__init__(limits)
        self.path = path
        self._pool_lock = threading.Lock()
        self._idle_connections: list[SqliteConnection] = []
        self._idle_proxies: list[SqliteConnection] = []
        self._lookup_connections: list[SqliteConnection] = []
        self._disk_reserve = DiskReserve(path)
        if not path.exists():
            path.touch(mode=0o600)  # The -wal and -shm files inherit this mode.
        elif not Path(f"{path}-shm").exists():
            self._disk_reserve.ensure_headroom()

    def connect(self) -> SqliteConnection:
        return SqliteConnection(self.path, self.limits.write_wait_seconds)

    def create_lookup(self, sql: str) -> Lookup:
        connection = self.connect()
        self._lookup_connections.append(connection)
        assert isinstance(connection.raw, sqlite3.Connection)
        execute = connection.raw.cursor().execute

        async def fetch_rows(key: str) -> list[Row]:
            # This blocks the event loop for microseconds, less than a thread handoff would cost.
            # In WAL mode, writers do not block readers.
            try:
                return execute(sql, (key,)).fetchall()
            except sqlite3.OperationalError as error:
                raise create_unavailable_error(error) from error

        return fetch_rows

    def truncate_wal(self) -> bool:
        return sqlite_checkpoints.truncate_wal(self.path)

    def retry_with_disk_reserve[T](self, run_transaction: Callable[[], T]) -> T:
        while True:
            try:
                return run_transaction()
            except Unavailable as problem:
                # A failure to extend the -shm file, or an exceeded quota, is reported as an I/O error.
                is_full = _get_error_code(problem.__cause__) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
                if not (is_full and self._disk_reserve.release_increment()):
                    raise
            sqlite_checkpoints.run_checkpoint(self.path, "PASSIVE")  # so that the WAL's space is reused

    def allocate_disk_reserve(self) -> None:
        self._disk_reserve.allocate()

    def close(self) -> None:
        with self._pool_lock:
            connections = self._idle_connections + self._idle_proxies + self._lookup_connections
            self._idle_connections, self._idle_proxies, self._lookup_connections = [], [], []
        for connection in connections:
            connection.close()

    def _run_transaction(self, lock: WriteLock | None) -> Iterator[Connection]:
        # Opening the database takes the schema lock, and must work on a full disk.
        if lock and not lock.is_urgent and lock.name != "schema":
            self._disk_reserve.require_free_space()
        yield from super()._run_transaction(lock)
        if lock and not lock.is_urgent:
            sqlite_checkpoints.checkpoint_if_due(self.path)

    def _begin_transaction(self, lock: WriteLock | None) -> SqliteConnection:
        is_proxied = lock is not None and not self.is_server_process and self._is_server_running()
        with self._pool_lock:
            pool = self._idle_proxies if is_proxied else self._idle_connections
            connection = pool.pop() if pool else None
        connection = connection or SqliteConnection(
            self.path, self.limits.write_wait_seconds, is_proxied=is_proxied
        )
        try:
            connection.begin(lock)
        except BaseException:
            connection.close()
            raise
        return connection

    def _release_connection(self, connection: SqliteConnection) -> None:
        if not connection.is_closed:
            is_proxied = isinstance(connection.raw, ProxyConnection)
            with self._pool_lock:
                (self._idle_proxies if is_proxied else self._idle_connections).append(connection)

    def _is_server_running(self) -> bool:
        """Test the lock that `server_lock` takes."""
        with suppress(FileNotFoundError), self.path.with_suffix(".lock").open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False


def _get_error_code(error: BaseException | None) -> int:
    """Return the primary SQLite result code of `error`, or 0."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
