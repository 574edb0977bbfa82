"""Private data of the transparency log: each leaf's record and salt, and the keys that may read them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from firsthop.core.receipts import Receipt
from firsthop.store.database import Connection
from firsthop.store.table import Table


class Event(NamedTuple):
    """The preimage of one log leaf."""

    leaf_index: int
    subject: str
    owner: str
    publisher: str
    salt: str
    record: str

    @property
    def receipt(self) -> Receipt:
        return Receipt(self.leaf_index, self.salt, self.record)


_EVENTS = Table("events", "position subject owner publisher salt record")


def insert_events(connection: Connection, events: Iterable[Event]) -> None:
    connection.execute_many(_EVENTS.insert, events)


def _select_events(connection: Connection, where: str, *parameters: Any) -> list[Event]:
    return [Event(*row) for row in connection.fetch_all(f"{_EVENTS.select} WHERE {where}", parameters)]


_PAGE = " AND position > ? ORDER BY position LIMIT ?"


def list_range(connection: Connection, first: int, end: int) -> list[Event]:
    return _select_events(connection, "position >= ? AND position < ? ORDER BY position", first, end)


def list_by_subject(connection: Connection, subject: str, after: int, limit: int) -> list[Event]:
    return _select_events(connection, "subject = ?" + _PAGE, subject, after, limit)


def list_by_key(connection: Connection, key: str, after: int, limit: int) -> list[Event]:
    owned = _select_events(connection, "owner = ? AND owner <> ''" + _PAGE, key, after, limit)
    published = _select_events(connection, "publisher = ? AND publisher <> owner" + _PAGE, key, after, limit)
    return sorted(owned + published)[:limit]


def list_latest_by_owner(connection: Connection, key: str, limit: int) -> list[Event]:
    return _select_events(connection, "owner = ? AND owner <> '' ORDER BY position DESC LIMIT ?", key, limit)


def delete_by_subject(connection: Connection, subject: str) -> None:
    connection.execute("DELETE FROM events WHERE subject = ?", (subject,))
