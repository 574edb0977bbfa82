"""The source URLs of local catalogue entries. Writers must hold `entry_store.LOCK`."""

from typing import NamedTuple

from firsthop.store.database import Connection
from firsthop.store.entry_store import LOCAL
from firsthop.store.table import Table


class SourceRow(NamedTuple):
    """One row of the `catalogue_sources` table."""

    url: str
    trusted: int
    """1 if the operator entered the URL on the command line, which permits a private address."""
    refresh_seconds: float | None
    read_at: float
    attempted_at: float
    error: str | None
    options: str = "{}"
    """Encrypted JSON, because it may contain credentials."""


_SOURCES = Table("catalogue_sources", "url trusted refresh_seconds read_at tried_at error options")


def list_sources(connection: Connection) -> list[SourceRow]:
    return [SourceRow(*row) for row in connection.fetch_all(f"{_SOURCES.select} ORDER BY url")]


def get_source(connection: Connection, url: str) -> SourceRow | None:
    row = connection.fetch_one(f"{_SOURCES.select} WHERE url = ?", (url,))
    return SourceRow(*row) if row else None


def save_source(connection: Connection, source: SourceRow) -> None:
    delete_source(connection, source.url)
    connection.execute(_SOURCES.insert, source)


def delete_source(connection: Connection, url: str) -> bool:
    return connection.execute("DELETE FROM catalogue_sources WHERE url = ?", (url,)).rowcount == 1


def record_failure(connection: Connection, url: str, now: float, error: str) -> None:
    connection.execute(
        "UPDATE catalogue_sources SET tried_at = ?, error = ? WHERE url = ?", (now, error, url)
    )


def get_entry_ids(connection: Connection, url: str) -> set[str]:
    query = "SELECT entry_id FROM catalogue_entries WHERE origin = ? AND source = ?"
    return {entry_id for (entry_id,) in connection.fetch_all(query, (LOCAL, url))}


def get_entry_counts(connection: Connection) -> dict[str, int]:
    query = "SELECT source, count(*) FROM catalogue_entries WHERE origin = ? GROUP BY source"
    return dict(connection.fetch_all(query, (LOCAL,)))
