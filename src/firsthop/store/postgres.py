"""The PostgreSQL engine: any number of stateless nodes on one primary."""

import asyncio
import re
import secrets
import threading
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial
from typing import Any

import psycopg
from psycopg import errors

from firsthop.core.limits import Limits
from firsthop.store.database import (
    PREEMPTION_SECONDS,
    Connection,
    Cursor,
    Database,
    Lookup,
    Row,
    WriteLock,
    create_unavailable_error,
)
from firsthop.store.postgres_connector import PostgresConnector
from firsthop.store.postgres_pool import PostgresPool

# An acknowledged write must be on disk, even if the server's default is synchronous_commit = off.
_ENABLE_SYNCHRONOUS_COMMIT = (
    "SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'"
)

# A plan that was cached while a table was small must still use the B-tree index once the table is large.
_LOOKUP_SETTINGS = "SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off; SET jit = off"

# idle_in_transaction_session_timeout applies only between statements, but a writer can be partitioned
# in the middle of one. COPY is exempt, because its whole duration counts as a single client wait.
_TERMINATE_STALLED_WRITER = """SELECT pg_terminate_backend(pid)
FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE locktype = 'advisory' AND granted AND (classid, objid::bigint, objsubid) = (0, ?, 1)
AND datname = current_database() AND wait_event_type = 'Client' AND query NOT LIKE 'COPY %'
AND state_change < clock_timestamp() - ? * interval '1 millisecond'"""
_LOCK_ATTEMPT_COUNT = 3
_URGENT_ATTEMPT_MS = 200
_STREAM_BATCH_SIZE = 1000


@lru_cache(maxsize=1024)
def _translate_placeholders(sql: str) -> bytes:
    """Convert `?` outside quotes to psycopg's `%s`, and escape `%`."""
    pattern = r"""('[^']*'|"[^"]*")|\?"""
    return re.sub(pattern, lambda match: match[1] or "%s", sql.replace("%", "%%")).encode()


def _open_connection(connector: PostgresConnector, lock_timeout_ms: int) -> psycopg.Connection[Row]:
    connection = connector.connect()
    with connector.watch_statement(connection):
        connection.execute(f"SET lock_timeout = {lock_timeout_ms}; {_ENABLE_SYNCHRONOUS_COMMIT}".encode())
    return connection


class PostgresConnection(Connection):
    """Wraps the psycopg connection `raw`, so that `connector` watches each of its statements."""

    def __init__(
        self,
        raw: psycopg.Connection[Row],
        connector: PostgresConnector,
        lock_timeout_ms: int,
        pool: PostgresPool | None = None,
    ) -> None:
        self.raw, self.pool = raw, pool
        self._watch_statement = partial(connector.watch_statement, raw)
        self._lock_timeout_ms = lock_timeout_ms

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> Cursor:
        # If the connection is lost during COMMIT, the outcome is unknown.
        with nullcontext() if sql == "COMMIT" else self._detect_preemption(), self._watch_statement():
            return self.raw.execute(_translate_placeholders(sql), parameters)

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        with self._detect_preemption(), self._watch_statement():
            self.raw.cursor().executemany(_translate_placeholders(sql), rows)

    def stream_rows(self, sql: str, parameters: Sequence[Any] = ()) -> Iterator[Row]:
        # COMMIT or ROLLBACK closes the cursor if the caller stops iterating early.
        cursor_name = "stream_" + secrets.token_hex(8)
        declare = f"DECLARE {cursor_name} NO SCROLL CURSOR FOR ".encode() + _translate_placeholders(sql)
        with self._watch_statement():
            self.raw.execute(declare, parameters, prepare=False)
        fetch = f"FETCH {_STREAM_BATCH_SIZE} FROM {cursor_name}".encode()
        while True:
            with self._watch_statement():
                rows = self.raw.execute(fetch, binary=True, prepare=False).fetchall()
            yield from rows
            if len(rows) < _STREAM_BATCH_SIZE:
                break
        self._execute_script(f"CLOSE {cursor_name}")

    def load_rows(self, table: str, columns: Sequence[str], rows: Iterable[Row]) -> None:
        column_list = ", ".join(columns)
        with self._watch_statement():
            description = self.raw.execute(f"SELECT {column_list} FROM {table} LIMIT 0".encode()).description
            statement = f"COPY {table} ({column_list}) FROM STDIN (FORMAT BINARY)"
            with self.raw.cursor().copy(statement.encode()) as copy:
                copy.set_types([column.type_code for column in description or []])
                for row in rows:
                    copy.write_row(row)
        self._execute_script(f"ANALYZE {table}")

    def has_table(self, name: str) -> bool:
        return bool(self.fetch_scalar("SELECT to_regclass(?) IS NOT NULL", (name,)))

    def prepare_bulk_transaction(self) -> None:
        self._execute_script("SET LOCAL idle_in_transaction_session_timeout = 0")

    def begin(self, lock: WriteLock | None) -> None:
        if lock is None:
            self._execute_script("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            return
        # The wait is split into attempts, so that a stalled lock holder is terminated before it times out.
        lock_key, deadline = zlib.crc32(lock.name.encode()), time.monotonic() + lock.timeout_seconds
        max_stall_ms = int(PREEMPTION_SECONDS * 1000) if lock.is_urgent else self._lock_timeout_ms
        attempt_ms = (
            _URGENT_ATTEMPT_MS if lock.is_urgent else min(max_stall_ms, int(lock.timeout_seconds * 1000))
        )
        while True:
            try:
                self._begin_with_lock(lock_key, attempt_ms)
                return
            except errors.LockNotAvailable:
                if time.monotonic() >= deadline:
                    raise
                self._execute_script("ROLLBACK")
                self.execute(_TERMINATE_STALLED_WRITER, (lock_key, max_stall_ms))

    def close(self) -> None:
        self.raw.close()

    @contextmanager
    def _detect_preemption(self) -> Iterator[None]:
        """Report a closed connection as AdminShutdown: the server's own message is often lost with it."""
        try:
            yield
        except psycopg.OperationalError as error:
            if type(error) is psycopg.OperationalError and self.raw.closed:
                raise errors.AdminShutdown(str(error)) from error
            raise

    def _begin_with_lock(self, lock_key: int, timeout_ms: int) -> None:
        self._execute_script(
            "BEGIN ISOLATION LEVEL READ COMMITTED; "
            f"SET LOCAL idle_in_transaction_session_timeout = {self._lock_timeout_ms}; "
            f"SET LOCAL lock_timeout = {timeout_ms}; SELECT pg_advisory_xact_lock({lock_key}); "
            f"SET LOCAL lock_timeout = {self._lock_timeout_ms}"
        )

    def _execute_script(self, sql: str) -> None:
        with self._watch_statement():
            self.raw.execute(sql.encode())


class PostgresDatabase(Database):
    """The PostgreSQL database at `url`. The arguments and exceptions are those of `PostgresConnector`."""

    operational_errors = (
        psycopg.OperationalError,
        errors.ReadOnlySqlTransaction,
        errors.IdleInTransactionSessionTimeout,
    )
    preemption_errors = (errors.AdminShutdown, errors.IdleInTransactionSessionTimeout)
    text_type = 'TEXT COLLATE "C"'

    def __init__(
        self, url: str, limits: Limits, application_name: str, *, accept_standby: bool = False
    ) -> None:
        super().__init__(limits)
        self._connector = PostgresConnector(url, limits, application_name, accept_standby=accept_standby)
        self._lock_timeout_ms = int(limits.write_wait_seconds * 1000 / _LOCK_ATTEMPT_COUNT)
        self._open_connection = partial(_open_connection, self._connector, self._lock_timeout_ms)
        self._pool_lock = threading.Lock()
        self._pool: PostgresPool | None = None
        self._lookups: list[_BatchedLookup] = []

    def connect(self) -> PostgresConnection:
        return PostgresConnection(self._open_connection(), self._connector, self._lock_timeout_ms)

    def create_lookup(self, sql: str) -> Lookup:
        lookup = _BatchedLookup(self._connector, sql)
        self._lookups.append(lookup)
        return lookup

    def close(self) -> None:
        with self._pool_lock:
            pool, self._pool = self._pool, None
        if pool:
            pool.close()

    async def aclose(self) -> None:
        for lookup in self._lookups:
            await lookup.disconnect()
        self.close()

    def _begin_transaction(self, lock: WriteLock | None, *, can_retry: bool = True) -> PostgresConnection:
        self._connector.check_circuit()
        with self._pool_lock:
            pool = self._pool = self._pool or PostgresPool(
                self._open_connection, self.limits.database_connections
            )
        raw = pool.acquire_connection(self.limits.write_wait_seconds)
        connection = PostgresConnection(raw, self._connector, self._lock_timeout_ms, pool)
        try:
            connection.begin(lock)
        except BaseException as error:
            was_disconnected = raw.closed and isinstance(error, psycopg.OperationalError)
            connection.close()
            pool.release_connection(raw)
            if not (was_disconnected and can_retry):
                raise
            # After a restart or a failover, all idle connections are broken.
            pool.replace_connections()
            return self._begin_transaction(lock, can_retry=False)
        return connection

    def _release_connection(self, connection: PostgresConnection) -> None:
        assert connection.pool is not None
        connection.pool.release_connection(connection.raw)


class _BatchedLookup:
    """Combines the lookups that arrive during one round trip into a single query."""

    def __init__(self, connector: PostgresConnector, sql: str) -> None:
        self._connector = connector
        # Joining keys is faster than psycopg's per-item array adapter. No stored key contains a newline.
        self._sql = _translate_placeholders(sql.replace("= ?", "= ANY(string_to_array(?, chr(10)))"))
        self._cursor: psycopg.AsyncCursor[Row] | None = None
        self._pending: list[tuple[str, asyncio.Future[Sequence[Row]]]] = []
        self._task: asyncio.Task[None] | None = None

    async def __call__(self, key: str, /) -> Sequence[Row]:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Sequence[Row]] = loop.create_future()
        self._pending.append((key, future))
        if self._task is None or self._task.done():
            self._task = loop.create_task(self._process_batches())
        return await future

    async def disconnect(self) -> None:
        cursor, self._cursor = self._cursor, None
        if cursor is not None:
            await cursor.connection.close()

    async def _process_batches(self) -> None:
        while self._pending:
            batch, self._pending = self._pending, []
            rows_by_key: dict[str, list[Row]] = {}
            try:
                for row in await self._fetch_rows([key for key, _ in batch]):
                    rows_by_key.setdefault(row[0], []).append(row)
            except (psycopg.Error, UnicodeError, OSError) as error:
                for _, future in batch:
                    if not future.done():
                        future.set_exception(create_unavailable_error(error))
            for key, future in batch:
                if not future.done():
                    future.set_result(rows_by_key.get(key, ()))

    async def _fetch_rows(self, keys: list[str]) -> list[Row]:
        self._connector.check_circuit()
        is_reused = self._cursor is not None
        try:
            if self._cursor is None:
                self._cursor = (await self._connector.connect_async()).cursor(binary=True)
            with self._connector.watch_statement(self._cursor.connection, has_deadline=True):
                if not is_reused:
                    await self._cursor.connection.execute(_LOOKUP_SETTINGS)
                await self._cursor.execute(self._sql, ("\n".join(keys),), prepare=True)
                return await self._cursor.fetchall()
        except psycopg.OperationalError:
            await self.disconnect()
            if not is_reused:
                raise
            # The connection may have been broken by a restart or a failover.
            return await self._fetch_rows(keys)
