"""The transparency log, stored as runs of items. An append inserts one small row and updates none."""

from collections.abc import Iterable

from firsthop.store.database import Connection

_FROM_RANGE = "FROM log_runs WHERE level = ? AND stop > ? AND stop <= ?"


def get_log_size(connection: Connection) -> int:
    return int(
        connection.fetch_scalar("SELECT stop FROM log_runs WHERE level = 0 ORDER BY stop DESC LIMIT 1") or 0
    )


def insert_runs(connection: Connection, runs: Iterable[tuple[int, int, bytes]]) -> None:
    """Insert `runs`, each a tuple of level, exclusive end index and concatenated items."""
    connection.execute_many("INSERT INTO log_runs (level, stop, items) VALUES (?, ?, ?)", runs)


def read_items(connection: Connection, level: int, start: int, stop: int) -> bytes:
    """Return the concatenated items of the runs at `level` that end in the range (`start`, `stop`]."""
    rows = connection.fetch_all(f"SELECT items {_FROM_RANGE} ORDER BY stop", (level, start, stop))
    return b"".join([items for (items,) in rows])


def delete_runs(connection: Connection, level: int, start: int, stop: int) -> None:
    connection.execute(f"DELETE {_FROM_RANGE}", (level, start, stop))
