"""Detects running servers. Each holds a shared lock, which is released when its process exits.

The lock is `flock` on index.lock for SQLite, and advisory lock 0 for PostgreSQL. Released versions use
the same locks, so they must not change.
"""

import fcntl
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TextIO

from firsthop.store.database import Connection, Database, create_unavailable_error
from firsthop.store.sqlite import SqliteDatabase

# A server loses its advisory lock when PostgreSQL restarts or fails over, but its workers reconnect.
# Their application name identifies them: "firsthop" in 0.1.0, and `format_application_name` since.
_HAS_OTHER_VERSION_SESSION = """SELECT EXISTS (SELECT 1 FROM pg_stat_activity
WHERE datname = current_database() AND application_name ~ '^firsthop( schema [0-9]+)?$'
AND application_name <> current_setting('application_name'))"""
_SESSION_EXIT_TIMEOUT_SECONDS = 1


def format_application_name(schema_version: int) -> str:
    """Return the PostgreSQL application name of processes whose latest migration is `schema_version`."""
    return f"firsthop schema {schema_version}"


@contextmanager
def acquire_server_lock(database: Database) -> Iterator[bool]:
    """Hold the shared server lock, and yield whether no other server holds it. Raises Unavailable."""
    if isinstance(database, SqliteDatabase):
        with _open_lock_file(database) as file:
            is_only_server = _try_exclusive_lock(file)
            fcntl.flock(file, fcntl.LOCK_SH)
            yield is_only_server
        return
    try:
        with closing(database.connect()) as connection:
            connection.execute("SELECT pg_advisory_lock_shared(0)")
            yield connection.fetch_scalar("SELECT pg_try_advisory_xact_lock(0)")
    except database.operational_errors as error:
        raise create_unavailable_error(error) from error


@contextmanager
def exclude_servers(database: Database, connection: Connection) -> Iterator[bool]:
    """Yield whether no server uses `database`. If so, none can start until the block exits.

    `connection` must be in a write transaction.
    """
    if isinstance(database, SqliteDatabase):
        with _open_lock_file(database) as file:
            yield _try_exclusive_lock(file)
        return
    # A backend exits shortly after its client does, so retry briefly.
    deadline = time.monotonic() + _SESSION_EXIT_TIMEOUT_SECONDS
    while not (is_excluded := _try_exclude_postgres_servers(connection)) and time.monotonic() < deadline:
        time.sleep(0.05)
    yield is_excluded


def _try_exclude_postgres_servers(connection: Connection) -> bool:
    connection.execute("SELECT pg_stat_clear_snapshot()")
    if connection.fetch_scalar(_HAS_OTHER_VERSION_SESSION):
        return False
    return bool(connection.fetch_scalar("SELECT pg_try_advisory_xact_lock(0)"))


def _open_lock_file(database: SqliteDatabase) -> TextIO:
    return database.path.with_suffix(".lock").open("w")


def _try_exclusive_lock(file: TextIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
