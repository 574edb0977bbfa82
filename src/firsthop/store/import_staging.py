"""A temporary on-disk table that buffers the rows of an import until all have been validated."""

import sqlite3
from collections.abc import Iterable, Iterator
from itertools import groupby

from firsthop.store.database import create_unavailable_error
from firsthop.store.table import Table

_ROWS = Table("rows", "deferred subject subject_type source_location row")


class StagingTable:
    """Rows of one import. The file is deleted by `close`."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")  # A temporary file, deleted on close.
        self._db.execute("PRAGMA journal_mode = OFF")
        self._db.execute(f"CREATE TABLE rows ({', '.join(_ROWS.columns)})")

    def insert_rows(self, rows: Iterable[tuple[bool, str, str, str, bytes]]) -> None:
        """Insert tuples of (deferred, subject, subject type, source location, encoded row).

        Raises Unavailable if the temporary file cannot be written.
        """
        try:
            self._db.executemany(_ROWS.insert, rows)
        except sqlite3.OperationalError as error:
            raise create_unavailable_error(error) from error

    def count_rows(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM rows").fetchone()[0])

    def group_duplicate_subjects(self) -> Iterator[Iterator[tuple[str, bytes]]]:
        """Yield the (source location, encoded row) pairs of each subject that has several rows."""
        cursor = self._db.execute(
            """SELECT subject, subject_type, source_location, row FROM rows WHERE (subject, subject_type) IN
            (SELECT subject, subject_type FROM rows GROUP BY 1, 2 HAVING count(*) > 1) ORDER BY 1, 2, rowid"""
        )
        for _, group in groupby(cursor, key=lambda row: row[:2]):
            yield (row[2:] for row in group)

    def iterate_batches(self, size: int) -> Iterator[list[bytes]]:
        """Yield lists of `size` rows, sorted by subject so that each batch touches few B-tree pages."""
        cursor = self._db.execute("SELECT row FROM rows ORDER BY deferred, subject")
        while batch := cursor.fetchmany(size):
            yield [row for (row,) in batch]

    def close(self) -> None:
        self._db.close()
