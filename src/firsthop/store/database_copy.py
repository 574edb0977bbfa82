"""Streams every table from one database to another. Either may use either engine."""

import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from firsthop.core.errors import ConfigurationError, DamagedDatabase, Unverifiable
from firsthop.core.limits import Limits
from firsthop.store.database import Connection, Database, Row
from firsthop.store.engines import open_database
from firsthop.store.schema import get_table_columns, migrate_database

type ProgressCallback = Callable[[float], None]
_ROWS_PER_PROGRESS_UPDATE = 5000


def list_tables() -> list[str]:
    """Return the table names in order of creation, so that each follows the tables it references."""
    return list(get_table_columns())


def is_empty(connection: Connection) -> bool:
    """Return whether no table has a row."""
    return not any(connection.fetch_one(f"SELECT 1 FROM {table} LIMIT 1") for table in list_tables())


@contextmanager
def open_source_database(location: Path | str, limits: Limits) -> Iterator[Database]:
    """Open and migrate the source of a copy. Raises ConfigurationError if it is empty or damaged."""
    try:
        with closing(open_database(location, limits)) as database:
            migrate_database(database)
            with database.read() as connection:
                if is_empty(connection):
                    raise ConfigurationError("the database to copy from holds no index")
            yield database
    except sqlite3.DatabaseError as error:
        raise DamagedDatabase(f"the database to copy from is damaged: {error}") from None


def replace_all_tables(source: Connection, target: Connection, progress: ProgressCallback) -> int:
    """Replace all rows of `target` with those of `source`, and return the row count.

    Raises Unverifiable if a table, when read back from `target`, differs from what was written.
    """
    source.prepare_bulk_transaction()
    target.prepare_bulk_transaction()
    columns_by_table = get_table_columns()
    for table in reversed(columns_by_table):
        target.execute(f"DELETE FROM {table}")
    row_count = 0
    for table, columns in columns_by_table.items():
        query = f"SELECT {', '.join(columns)} FROM {table}"
        expected, actual = _RowChecksum(progress), _RowChecksum(progress)
        target.load_rows(table, columns, expected.track_rows(source.stream_rows(query)))
        for _ in actual.track_rows(target.stream_rows(query)):
            pass
        if (expected.row_count, expected.checksum) != (actual.row_count, actual.checksum):
            raise Unverifiable(f"the copy of table {table} does not match its source; nothing was changed")
        row_count += expected.row_count
    return row_count


class _RowChecksum:
    """An order-independent checksum of rows."""

    def __init__(self, progress: ProgressCallback) -> None:
        self.row_count = self.checksum = 0
        self._progress = progress

    def track_rows(self, rows: Iterable[Row]) -> Iterator[Row]:
        encode = msgspec.msgpack.Encoder().encode
        for row in rows:
            self.row_count += 1
            self.checksum += zlib.crc32(encode(row))
            if self.row_count % _ROWS_PER_PROGRESS_UPDATE == 0:
                self._progress(_ROWS_PER_PROGRESS_UPDATE)
            yield row
