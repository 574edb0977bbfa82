"""The key-value table `meta`."""

from firsthop.store.database import Connection
from firsthop.store.table import Table

_SAVE = Table("meta", "name value").build_upsert("name")

INCOMPLETE_RESTORE = "incomplete-restore"
"""The name of a row that exists from the start of a restore until its end."""


def has_incomplete_restore(connection: Connection) -> bool:
    return get_value(connection, INCOMPLETE_RESTORE) is not None


def get_value(connection: Connection, name: str) -> bytes | None:
    value: bytes | None = connection.fetch_scalar("SELECT value FROM meta WHERE name = ?", (name,))
    return value


def set_value(connection: Connection, name: str, value: bytes) -> None:
    connection.execute(_SAVE, (name, value))


def delete_value(connection: Connection, name: str) -> None:
    connection.execute("DELETE FROM meta WHERE name = ?", (name,))
