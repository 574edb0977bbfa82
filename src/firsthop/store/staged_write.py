"""Large catalogue writes that are atomic to readers, but hold the database's write lock only briefly.

A staged write takes a lease, and writes row versions of the next generation in short transactions. The views
hide those versions until a final transaction increments the committed generation. If the writer is killed or
stopped, the next one takes over the lease and removes the uncommitted versions.
"""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from operator import itemgetter, methodcaller

from firsthop.core.errors import Reason, Unavailable
from firsthop.core.limits import MB
from firsthop.store.database import Connection, Database, Row
from firsthop.store.versioned_tables import VERSIONED_TABLES, VersionedTable

log = logging.getLogger(__name__)

LOCK = "catalogue"
STEP_ROW_COUNT = 1000
_STEP_BYTES = 2 * MB
_POLL_SECONDS = 0.01
_TIMEOUTS_PER_JOB_LEASE = 3
_HEARTBEATS_PER_TIMEOUT = 5

_SELECT_LEASE = "SELECT holder, heartbeat_count FROM catalogue_generation"
_ACQUIRE_LEASE = """INSERT INTO catalogue_generation (id, generation, holder, heartbeat_count)
VALUES (1, 0, ?, 0) ON CONFLICT (id) DO UPDATE SET holder = excluded.holder"""
_RENEW_LEASE = "UPDATE catalogue_generation SET heartbeat_count = heartbeat_count + 1 WHERE holder = ?"


@contextmanager
def open_staged_write(database: Database) -> Iterator[StagedWrite]:
    """Wait for the catalogue's lease and yield a write, which is discarded unless it is committed.

    While the lease is held, no other writer changes a versioned table. Do not call this inside a transaction
    or another staged write. Raises Unavailable if the lease is busy for `write_wait_seconds`.
    """
    write = StagedWrite(database)
    with write.hold_lease():
        yield write


class StagedWrite:
    """Changes to versioned tables of `database`. Create it with `open_staged_write`.

    Reads do not see the changes before the commit. Each key may be inserted once; to replace a row, delete it
    first. All methods raise Unavailable if the database fails or another writer has taken over the lease.
    """

    def __init__(self, database: Database) -> None:
        self.database = database
        self._holder = secrets.token_hex(8)
        self._lease_timeout_seconds = database.limits.job_lease / _TIMEOUTS_PER_JOB_LEASE
        self._committed_generation = 0
        self._statements: list[tuple[str, Row]] = []
        self._buffered_bytes = 0

    def insert_rows(self, table: VersionedTable, rows: Iterable[Row]) -> None:
        """Stage the insertion of `rows`, each a key followed by the value columns of `table`."""
        for row in rows:
            self._buffer_statement(table.insert, row)

    def delete_rows(self, table: VersionedTable, keys: Iterable[Row]) -> None:
        """Stage the deletion of the rows of `table` with `keys`. Unknown keys are ignored."""
        for key in keys:
            self._buffer_statement(table.mark_deleted, key)

    @contextmanager
    def commit(self) -> Iterator[Connection]:
        """Run the final transaction, for small writes to other tables. An exception discards everything."""
        with self.open_step() as connection:
            yield connection
            self._execute_buffered_statements(connection)
            connection.execute("UPDATE catalogue_generation SET generation = generation + 1")
        self._committed_generation += 1
        self._clear_buffer()

    def purge_versions(self, table: VersionedTable, condition: str, *parameters: object) -> None:
        """Delete the row versions of `table` that match the SQL `condition`. They must be invisible."""
        self._update_versions(table, table.delete_version, condition, parameters)

    @contextmanager
    def hold_lease(self) -> Iterator[None]:
        """Hold the lease during the block. Obsolete row versions are removed before and after it."""
        self._acquire_lease()
        is_finished = threading.Event()
        threading.Thread(target=self._send_heartbeats, args=[is_finished], daemon=True).start()
        try:
            self._remove_obsolete_versions()
            yield
        finally:
            try:
                self._remove_obsolete_versions()
                with self.open_step() as connection:
                    connection.execute("UPDATE catalogue_generation SET holder = NULL")
            except Unavailable as problem:
                # The outcome of the write is already decided.
                log.info("the next catalogue write will clean up after this one: %s", problem.detail)
            finally:
                is_finished.set()

    def _acquire_lease(self) -> None:
        # Expiry is measured on this process's monotonic clock, so clock skew between nodes has no effect.
        started_at = changed_at = time.monotonic()
        lease: Row | None = None
        while time.monotonic() - started_at < self.database.limits.write_wait_seconds:
            with self.database.read() as connection:
                previous_lease, lease = lease, connection.fetch_one(_SELECT_LEASE)
            if lease != previous_lease:
                changed_at = time.monotonic()
            if not lease or not lease[0] or time.monotonic() - changed_at > self._lease_timeout_seconds:
                with self.database.write(LOCK) as connection:
                    if connection.fetch_one(_SELECT_LEASE) == lease:
                        connection.execute(_ACQUIRE_LEASE, (self._holder,))
                        return
            time.sleep(_POLL_SECONDS)
        raise Unavailable(
            "another catalogue change is still running; try again", reason=Reason.BUSY, retryAfter=5
        )

    def _send_heartbeats(self, is_finished: threading.Event) -> None:
        while not is_finished.wait(self._lease_timeout_seconds / _HEARTBEATS_PER_TIMEOUT):
            # The writer's own next transaction reports a failure.
            with suppress(Unavailable), self.open_step():
                pass

    @contextmanager
    def open_step(self) -> Iterator[Connection]:
        """Run a short transaction that commits immediately, and only if the lease is still held."""
        with self.database.write(LOCK) as connection:
            if not connection.execute(_RENEW_LEASE, (self._holder,)).rowcount:
                raise Unavailable(
                    "this process stalled, and another catalogue change took over; nothing was changed",
                    reason=Reason.BUSY,
                )
            yield connection

    def _buffer_statement(self, sql: str, row: Row) -> None:
        self._statements.append((sql, (self._committed_generation + 1, *row)))
        self._buffered_bytes += sum(len(value) for value in row if isinstance(value, (bytes, str)))
        if len(self._statements) >= STEP_ROW_COUNT or self._buffered_bytes >= _STEP_BYTES:
            self._run_step(self._execute_buffered_statements)
            self._clear_buffer()

    def _execute_buffered_statements(self, connection: Connection) -> None:
        for sql, statements in groupby(self._statements, itemgetter(0)):
            connection.execute_many(sql, [parameters for _, parameters in statements])

    def _clear_buffer(self) -> None:
        self._statements, self._buffered_bytes = [], 0

    def _run_step(self, execute_statements: Callable[[Connection], object]) -> None:
        def run_transaction() -> None:
            with self.open_step() as connection:
                execute_statements(connection)

        self.database.retry_if_preempted(run_transaction)

    def _remove_obsolete_versions(self) -> None:
        """Undo uncommitted changes, and delete the versions that committed changes replaced."""
        # Read the generation: a commit that was reported as failed may have succeeded.
        with self.database.read() as connection:
            generation = connection.fetch_scalar("SELECT generation FROM catalogue_generation")
        self._committed_generation = generation
        for table in VERSIONED_TABLES:
            self.purge_versions(table, "created_in > ?", generation)
            self._update_versions(table, table.restore_version, "deleted_in > ?", (generation,))
            self.purge_versions(table, "deleted_in <= ?", generation)

    def _update_versions(self, table: VersionedTable, sql: str, condition: str, parameters: Row) -> None:
        """Execute `sql` on row versions that match `condition`, until none does."""
        query = f"{table.select_version_keys} WHERE {condition} LIMIT {table.purge_row_count}"
        while True:
            with self.database.read() as connection:
                keys = connection.fetch_all(query, parameters)
            if not keys:
                return
            self._run_step(methodcaller("execute_many", sql, keys))
