"""Cursors of unfinished changes to many bindings. Writers must hold the registry lock."""

from typing import Literal, NamedTuple

from firsthop.store.database import Connection
from firsthop.store.table import Table

type RestatementKind = Literal["anchor", "key"]


class Restatement(NamedTuple):
    """The bindings of the anchor or barred key `name` are up to date as far as the ID `after_id`."""

    kind: RestatementKind
    name: str
    after_id: str
    updated_at: float


_RESTATEMENTS = Table("restatements", "kind name after_id updated_at")


def list_restatements(connection: Connection) -> list[Restatement]:
    return [Restatement(*row) for row in connection.fetch_all(_RESTATEMENTS.select)]


def get_cursor(connection: Connection, kind: RestatementKind, name: str) -> str | None:
    """Return the `after_id` of a restatement, or None if it is finished."""
    query = "SELECT after_id FROM restatements WHERE kind = ? AND name = ?"
    after_id: str | None = connection.fetch_scalar(query, (kind, name))
    return after_id


def save_cursor(
    connection: Connection, kind: RestatementKind, name: str, after_id: str | None, now: float
) -> None:
    """Store the progress of a restatement. An `after_id` of None means that it is finished."""
    if after_id is None:
        connection.execute("DELETE FROM restatements WHERE kind = ? AND name = ?", (kind, name))
    else:
        connection.execute(_RESTATEMENTS.build_upsert("kind", "name"), (kind, name, after_id, now))
