"""The interface to SQLite and PostgreSQL. Queries use the SQL common to both, with `?` placeholders."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Concatenate, NamedTuple, Protocol

from firsthop.core.errors import Reason, Unavailable
from firsthop.core.limits import Limits

type Row = tuple[Any, ...]

PREEMPTION_SECONDS = 0.5
"""A transaction that is idle for this long is rolled back if an urgent writer waits for its lock."""
_MAX_ATTEMPTS_IF_PREEMPTED = 5


class WriteLock(NamedTuple):
    """A request for the write lock `name`."""

    name: str
    timeout_seconds: float
    is_urgent: bool = False


class Cursor(Protocol):
    """The subset of a DB-API cursor that queries use."""

    @property
    def rowcount(self) -> int: ...
    def fetchone(self) -> Row | None: ...
    def fetchall(self) -> list[Row]: ...


class Connection(ABC):
    """A database connection. Its methods raise the driver's exceptions."""

    @abstractmethod
    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> Cursor:
        """Execute one statement."""

    @abstractmethod
    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        """Execute one statement for each parameter sequence in `rows`."""

    @abstractmethod
    def stream_rows(self, sql: str, parameters: Sequence[Any] = ()) -> Iterator[Row]:
        """Iterate over a result in bounded memory. The caller must consume it inside the transaction."""

    @abstractmethod
    def load_rows(self, table: str, columns: Sequence[str], rows: Iterable[Row]) -> None:
        """Bulk-load `rows` into `columns` of the empty `table`."""

    @abstractmethod
    def has_table(self, name: str) -> bool:
        """Return whether the table `name` exists."""

    @abstractmethod
    def prepare_bulk_transaction(self) -> None:
        """Configure the connection for a long transaction that reads or writes whole tables."""

    @abstractmethod
    def begin(self, lock: WriteLock | None) -> None:
        """Begin a read snapshot if `lock` is None, and otherwise wait for that write lock."""

    @abstractmethod
    def close(self) -> None:
        """Close the connection, which rolls back any open transaction."""

    def fetch_one(self, sql: str, parameters: Sequence[Any] = ()) -> Row | None:
        """Return the first row, or None if the result is empty."""
        rows = self.fetch_all(sql, parameters)
        return rows[0] if rows else None

    def fetch_all(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        """Return all rows."""
        return self.execute(sql, parameters).fetchall()

    def fetch_scalar(self, sql: str, parameters: Sequence[Any] = ()) -> Any:
        """Return the first column of the first row, or None if the result is empty."""
        row = self.fetch_one(sql, parameters)
        return row[0] if row else None


class Lookup(Protocol):
    """A prepared query by key. Raises Unavailable."""

    async def __call__(self, key: str, /) -> Sequence[Row]: ...


class Database(ABC):
    """Runs transactions on pooled connections, with the timeouts and the pool size in `limits`."""

    operational_errors: tuple[type[Exception], ...]
    """Driver exceptions that mean the database is unreachable, full or busy. They become Unavailable."""

    preemption_errors: tuple[type[Exception], ...]
    """The operational errors that mean an idle transaction was rolled back."""

    text_type = "TEXT"
    """The replacement for TEXT in migrations, so that both engines sort text by its bytes."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits

    @abstractmethod
    def connect(self) -> Connection:
        """Open a connection outside the pool. The caller must close it."""

    @abstractmethod
    def create_lookup(self, sql: str) -> Lookup:
        """Prepare a query that can be awaited on the event loop, and reads the latest committed state.

        `sql` must select the key as its first column, and contain exactly one `= ?`.
        """

    @abstractmethod
    def close(self) -> None:
        """Close the pooled connections. A later transaction opens new ones."""

    @abstractmethod
    def _begin_transaction(self, lock: WriteLock | None) -> Connection:
        """Take a connection from the pool, and begin a transaction on it."""

    @abstractmethod
    def _release_connection(self, connection: Any) -> None:
        """Return a connection from `_begin_transaction` to the pool, which discards it if it is closed."""

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """Run a read-only transaction on one consistent snapshot. Raises Unavailable."""
        yield from self._run_transaction(None)

    @contextmanager
    def write(self, lock_name: str = "registry", *, is_urgent: bool = False) -> Iterator[Connection]:
        """Run a durable transaction that holds `lock_name` exclusively on all nodes. Raises Unavailable.

        `is_urgent` is for withdrawals: they preempt a stalled writer, and may use SQLite's disk reserve.
        """
        yield from self._run_transaction(WriteLock(lock_name, self.limits.write_wait_seconds, is_urgent))

    def check_writable(self) -> None:
        """Raise Unavailable if an ordinary write would fail, or wait longer than `database_seconds`."""
        lock = WriteLock("registry", self.limits.database_seconds)
        with contextmanager(self._run_transaction)(lock) as connection:
            connection.execute("DELETE FROM meta WHERE 0 = 1")

    def retry_if_preempted[T](self, run_transaction: Callable[[], T]) -> T:
        """Return `run_transaction()`, calling it again if it was rolled back because this process stalled."""
        for _ in range(_MAX_ATTEMPTS_IF_PREEMPTED - 1):
            try:
                return run_transaction()
            except Unavailable as problem:
                if not isinstance(problem.__cause__, self.preemption_errors):
                    raise
        return run_transaction()

    def retry_with_disk_reserve[T](self, run_transaction: Callable[[], T]) -> T:
        """Return `run_transaction()`, releasing reserved space, if there is any, while the disk is full."""
        return run_transaction()

    def allocate_disk_reserve(self) -> None:  # noqa: B027
        """Set disk space aside for urgent writes, if the engine supports that."""

    async def run_read_transaction[**P, T](
        self, function: Callable[Concatenate[Connection, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call `function(connection, ...)` inside `read`, in a worker thread. Raises Unavailable."""

        def call_function() -> T:
            with self.read() as connection:
                return function(connection, *args, **kwargs)

        return await asyncio.to_thread(call_function)

    async def run_write_transaction[**P, T](
        self,
        lock_name: str,
        function: Callable[Concatenate[Connection, P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Call `function(connection, ...)` inside `write`, in a worker thread. Raises Unavailable."""

        def call_function() -> T:
            with self.write(lock_name) as connection:
                return function(connection, *args, **kwargs)

        return await asyncio.to_thread(call_function)

    def truncate_wal(self) -> bool:
        """Remove erased rows from the write-ahead log, if supported. Return False if a reader prevents it."""
        return True

    async def aclose(self) -> None:
        """Close the pooled connections and those of the lookups."""
        self.close()

    def _run_transaction(self, lock: WriteLock | None) -> Iterator[Connection]:
        try:
            connection = self._begin_transaction(lock)
            try:
                yield connection
                connection.execute("COMMIT")
            except BaseException as error:
                if isinstance(error, self.operational_errors):
                    connection.close()  # its session may be the cause, for example by being read-only
                else:
                    self._roll_back(connection)
                raise
            finally:
                self._release_connection(connection)
        except self.operational_errors as error:
            raise create_unavailable_error(error) from error

    def _roll_back(self, connection: Connection) -> None:
        # The caller reraises the original error. Closing the connection also ends the transaction.
        with suppress(*self.operational_errors):
            try:
                connection.execute("ROLLBACK")
            except BaseException:
                connection.close()
                raise


def create_unavailable_error(error: Exception) -> Unavailable:
    """Convert a driver exception to Unavailable, with the first line of its message."""
    cause = str(error).partition("\n")[0] or type(error).__name__
    return Unavailable(f"the database is not available: {cause}", reason=Reason.DATABASE)
