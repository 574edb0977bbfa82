"""Records which rows of a SQLite database change during a copy, so that the copy need not block writers.

Temporary triggers would see only one connection's writes, so these are stored in the database. They log the
primary key of each changed row. A file lock shows whether the copying process is still alive.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from firsthop.core.errors import Reason, Unavailable
from firsthop.store.database import Connection, Database
from firsthop.store.schema import get_table_columns
from firsthop.store.sqlite import SqliteDatabase
from firsthop.store.table import Table

_LOG_TABLE = "captured_changes"
_ROW_ALIASES_BY_EVENT = {"INSERT": ["NEW"], "UPDATE": ["OLD", "NEW"], "DELETE": ["OLD"]}


@contextmanager
def capture_changes(database: SqliteDatabase) -> Iterator[ChangeLog]:
    """Record changes to `database` during the block. Raises Unavailable if another process does so."""
    try:
        lock = _create_lock(database).acquire()
    except Timeout:
        raise Unavailable("another move is still running", reason=Reason.BUSY) from None
    with lock:
        change_log = ChangeLog()
        # Urgent writes are not refused on a nearly full disk, which is one reason to move.
        with database.write(is_urgent=True) as connection:
            _drop_triggers(connection)
            change_log.create_triggers(connection)
        try:
            yield change_log
        finally:
            # If this fails, `remove_abandoned_capture` does it later.
            with suppress(Unavailable), database.write(is_urgent=True) as connection:
                _drop_triggers(connection)


def remove_abandoned_capture(database: Database) -> None:
    """Remove the triggers and the log that a killed process left in `database`. Raises Unavailable."""
    if not isinstance(database, SqliteDatabase):
        return
    with database.read() as connection:
        if not connection.has_table(_LOG_TABLE):
            return
    with suppress(Timeout), _create_lock(database), database.write() as connection:
        _drop_triggers(connection)


class ChangeLog:
    """The changed rows that are still to be copied. Create it with `capture_changes`."""

    def __init__(self) -> None:
        self._columns_by_table = get_table_columns()
        self._key_columns_by_table: dict[str, list[str]] = {}
        self.position = 0
        """The last change that the copy contains."""

    def create_triggers(self, connection: Connection) -> None:
        """Create the log table, and the triggers that fill it."""
        query = "SELECT name FROM pragma_table_info(?) WHERE pk > 0 ORDER BY pk"
        for table in self._columns_by_table:
            self._key_columns_by_table[table] = [name for (name,) in connection.fetch_all(query, (table,))]
        log_columns = _format_log_columns(max(map(len, self._key_columns_by_table.values())))
        connection.execute(f"CREATE TABLE {_LOG_TABLE} (position INTEGER PRIMARY KEY, name, {log_columns})")
        for table, key_columns in self._key_columns_by_table.items():
            for event, aliases in _ROW_ALIASES_BY_EVENT.items():
                rows = ", ".join(
                    f"('{table}', {', '.join(f'{alias}.{column}' for column in key_columns)})"
                    for alias in aliases
                )
                connection.execute(
                    f"CREATE TRIGGER {_LOG_TABLE}_{table}_{event} AFTER {event} ON {table} BEGIN INSERT INTO "
                    f"{_LOG_TABLE} (name, {_format_log_columns(len(key_columns))}) VALUES {rows}; END"
                )

    def get_last_position(self, source: Connection) -> int:
        """Return the position of the last change that the transaction on `source` sees."""
        return source.fetch_scalar(f"SELECT max(position) FROM {_LOG_TABLE}") or 0

    def copy_changes(self, source: Connection, target: Connection) -> None:
        """Make the rows that changed after `position` equal in `target` and `source`. This is idempotent."""
        query = f"SELECT DISTINCT name FROM {_LOG_TABLE} WHERE position > ?"
        for (name,) in source.fetch_all(query, (self.position,)):
            key_columns = self._key_columns_by_table[name]
            table, parameters = Table(name, " ".join(self._columns_by_table[name])), (name, self.position)
            select_keys = (
                f"SELECT DISTINCT {_format_log_columns(len(key_columns))} FROM {_LOG_TABLE} "
                "WHERE name = ? AND position > ?"
            )
            target.execute_many(
                f"DELETE FROM {name} WHERE {' AND '.join(f'{column} = ?' for column in key_columns)}",
                source.stream_rows(select_keys, parameters),
            )
            select_rows = f"{table.select} WHERE ({', '.join(key_columns)}) IN ({select_keys})"
            target.execute_many(table.insert, source.stream_rows(select_rows, parameters))


def _create_lock(database: SqliteDatabase) -> FileLock:
    return FileLock(database.path.with_suffix(".capture"), blocking=False)


def _format_log_columns(count: int) -> str:
    return ", ".join(f"key{number}" for number in range(count))


def _drop_triggers(connection: Connection) -> None:
    query = "SELECT name FROM sqlite_master WHERE type = 'trigger' AND name LIKE ?"
    for (name,) in connection.fetch_all(query, (f"{_LOG_TABLE}_%",)):
        connection.execute(f"DROP TRIGGER {name}")
    connection.execute(f"DROP TABLE IF EXISTS {_LOG_TABLE}")
