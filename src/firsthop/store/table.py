"""Generates SQL with explicit column lists, so that no query depends on the column order of a table."""

from collections.abc import Sequence


def format_placeholders(count: int) -> str:
    """Return `count` comma-separated parameter placeholders."""
    return ", ".join("?" * count)


class Table:
    """A table name and the columns that map, in order, to the fields of one Python row type.

    Args:
        name: The SQL table name.
        columns: The SQL column names, separated by whitespace.
    """

    def __init__(self, name: str, columns: str) -> None:
        self.columns = columns.split()
        column_list = ", ".join(self.columns)
        self.select = f"SELECT {column_list} FROM {name}"
        self.insert = f"INSERT INTO {name} ({column_list}) VALUES ({format_placeholders(len(self.columns))})"

    def build_upsert(self, *key_columns: str, update_columns: Sequence[str] | None = None) -> str:
        """Return an INSERT that updates `update_columns` (default: all others) if the key exists."""
        columns = update_columns or [column for column in self.columns if column not in key_columns]
        assignments = ", ".join(f"{column} = excluded.{column}" for column in columns)
        return f"{self.insert} ON CONFLICT ({', '.join(key_columns)}) DO UPDATE SET {assignments}"
