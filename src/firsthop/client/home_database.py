"""The SQLite file revisions.db in the home directory, which holds revisions and withdrawals."""

import errno
import os
import sqlite3
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from firsthop.core.errors import DamagedDatabase, FileError, Reason

_LOCK_TIMEOUT_SECONDS = 5.0
# ENOTDIR and EEXIST: the home directory, or one of its parents, is a file such as /dev/null.
READ_ONLY_ERRNOS = (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST)
_SCHEMA = """
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS marks (
    subject BLOB, subject_type TEXT, target_type TEXT, revision INTEGER, live_id TEXT,
    PRIMARY KEY (subject, subject_type, target_type)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS withdrawals (
    target BLOB, index_url TEXT, position INTEGER, status TEXT, successor TEXT,
    PRIMARY KEY (target, index_url)
) WITHOUT ROWID;
"""


class HomeDatabase:
    """The database in the directory `home`, shared by all processes that use that directory.

    If `home` is read-only when the database is opened, it works on an in-memory copy.
    """

    def __init__(self, home: Path) -> None:
        self.path = home / "revisions.db"
        self.is_persistent = True
        self._connection: sqlite3.Connection | None = None

    def close(self) -> None:
        """Close the database. The next read or write opens it again."""
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    __del__ = close

    def exists(self) -> bool:
        """Return whether the database may hold any rows, without creating it."""
        return self._connection is not None or self.path.exists()

    def execute_sql(self, sql: str, parameters: Sequence[object]) -> list[Any]:
        """Run `sql` and return its rows.

        Raises FileError if the file is locked or the disk is full, and DamagedDatabase if it is corrupt.
        """
        try:
            self._connection = self._connection or self._open_database()
            return self._connection.execute(sql, parameters).fetchall()
        except (OSError, sqlite3.OperationalError) as error:
            raise FileError(f"cannot access {self.path} ({error})", reason=Reason.FILE) from None
        except sqlite3.DatabaseError as error:
            raise DamagedDatabase(
                f"{self.path} is damaged ({error}); delete it to reset the stored revisions and withdrawals"
            ) from None

    def _open_database(self) -> sqlite3.Connection:
        self.is_persistent = _is_writable(self.path)
        # One thread at a time runs the event loop and uses the connection, but not always the same thread.
        connection = sqlite3.connect(
            self.path if self.is_persistent else ":memory:",
            timeout=_LOCK_TIMEOUT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        try:
            if self.is_persistent:
                # SQLite does not wait for the lock if another process is also enabling WAL.
                with suppress(sqlite3.OperationalError):
                    connection.execute("PRAGMA journal_mode = WAL")
            elif self.path.is_file() and os.access(self.path, os.R_OK):
                _copy_database(self.path, connection)
            connection.executescript(_SCHEMA)
        except sqlite3.Error:
            connection.close()
            raise
        return connection


def _is_writable(path: Path) -> bool:
    """Return whether the file `path` can be written, creating its directory if necessary."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        if error.errno in READ_ONLY_ERRNOS:
            return False
        raise
    return os.access(path.parent, os.W_OK | os.X_OK) and (
        not path.exists() or (path.is_file() and os.access(path, os.W_OK))
    )


def _copy_database(path: Path, destination: sqlite3.Connection) -> None:
    # mode=ro needs an existing WAL file in a read-only directory. immutable=1 would ignore its content.
    option = "mode=ro" if path.with_name(f"{path.name}-wal").exists() else "immutable=1"
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?{option}", uri=True)) as source:
        source.backup(destination)
