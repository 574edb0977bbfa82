"""Runs every WAL checkpoint, instead of SQLite's automatic ones.

SQLite up to 3.51.2 can lose a transaction if one connection resets the WAL while another starts a checkpoint
("the WAL-reset bug" in sqlite.org/wal.html). Each checkpoint here runs while a second connection holds a read
transaction. If that reader uses the WAL, its lock prevents the reset; if it does not, its lock prevents the
checkpoint from copying frames. Neither blocks a writer. The checkpoint on closing the last connection is
safe, because it holds an exclusive lock on the database.
"""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal

from firsthop.core.limits import MB

WAL_LIMIT_BYTES = 32 * MB
_TRUNCATE_TIMEOUT_SECONDS = 0.02  # TRUNCATE holds the write lock while it waits for readers
_READER_TIMEOUT_SECONDS = 1
_TRUNCATE_ATTEMPT_COUNT = 3


def checkpoint_if_due(database_path: Path) -> None:
    """Run a checkpoint if the WAL exceeds its limit. The next write after a complete one truncates it."""
    with suppress(FileNotFoundError):
        if Path(f"{database_path}-wal").stat().st_size > WAL_LIMIT_BYTES:
            run_checkpoint(database_path, "PASSIVE")


def truncate_wal(database_path: Path) -> bool:
    """Empty the WAL. Return False if a reader or concurrent writers prevent that."""
    return any(
        run_checkpoint(database_path, "PASSIVE") and run_checkpoint(database_path, "TRUNCATE")
        for _ in range(_TRUNCATE_ATTEMPT_COUNT)
    )


def run_checkpoint(database_path: Path, mode: Literal["PASSIVE", "TRUNCATE"]) -> bool:
    """Return whether the checkpoint completed. A failed one loses nothing, since the WAL retains the data."""
    with (
        suppress(sqlite3.OperationalError),
        closing(
            sqlite3.connect(database_path, timeout=_READER_TIMEOUT_SECONDS, isolation_level=None)
        ) as reader,
        closing(sqlite3.connect(database_path, timeout=_TRUNCATE_TIMEOUT_SECONDS)) as checkpointer,
    ):
        reader.execute("BEGIN")
        reader.execute("PRAGMA schema_version").fetchall()
        is_busy, frame_count, copied_count = checkpointer.execute(f"PRAGMA wal_checkpoint({mode})").fetchone()
        return not is_busy and bool(copied_count == frame_count)
    return False
