"""Schema migrations.

A migration is `migrations/NNNN_name.sql`, `migrations/NNNN_name.py`, or both; the SQL runs first. A Python
file defines `migrate_data(connection)`. It must contain its own queries, because the store modules assume
the latest schema. Pending migrations run in name order, all in one transaction. A released migration must
not change.
"""

import importlib.util
import re
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from firsthop.core.errors import ConfigurationError
from firsthop.store.database import Connection, Database
from firsthop.store.server_lock import exclude_servers
from firsthop.store.sqlite import SqliteConnection

MIGRATIONS_DIRECTORY = Path(__file__).with_name("migrations")

_SQL_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|--[^\n]*|/\*.*?\*/|\w+|.""", re.DOTALL)


def list_migration_names() -> list[str]:
    """Return the names of all migrations, in the order in which they run."""
    return sorted(
        {path.stem for path in MIGRATIONS_DIRECTORY.glob("[0-9]*") if path.suffix in (".sql", ".py")}
    )


def split_statements(script: str, text_type: str = "TEXT") -> list[str]:
    """Split a SQL script at semicolons, remove comments, and replace the keyword TEXT with `text_type`.

    String literals and quoted identifiers are left unchanged.
    """
    statements: list[list[str]] = [[]]
    for token in _SQL_TOKEN.findall(script):
        if token == ";":
            statements.append([])
        elif token.startswith(("--", "/*")):
            statements[-1].append(" ")
        else:
            statements[-1].append(text_type if token == "TEXT" else token)
    return [statement for tokens in statements if (statement := "".join(tokens).strip())]


def migrate_database(database: Database) -> None:
    """Apply all pending migrations atomically. Several nodes may call this concurrently.

    Raises:
        ConfigurationError: The schema is newer than this version, or a migration is pending while a
            server uses the database.
        Unavailable: The database cannot be reached.
    """
    known_names = list_migration_names()
    # Without a write, an up-to-date database also opens while it is read-only or locked.
    with database.read() as connection:
        if connection.has_table("migrations") and _get_applied_names(connection) == set(known_names):
            return
    with database.write("schema") as connection:
        connection.execute("CREATE TABLE IF NOT EXISTS migrations (name TEXT PRIMARY KEY)")
        applied_names = _get_applied_names(connection)
        if unknown_names := applied_names.difference(known_names):
            raise ConfigurationError(
                f"this database was written by a newer firsthop (migration {min(unknown_names)}); "
                "upgrade firsthop to open it"
            )
        pending_names = [name for name in known_names if name not in applied_names]
        if not applied_names:
            _apply_migrations(connection, pending_names, database.text_type)
        elif pending_names:
            with exclude_servers(database, connection) as is_excluded:
                if not is_excluded:
                    raise ConfigurationError(
                        f"the database needs migration {pending_names[0]}, but an older firsthop is "
                        "using it; stop all of its servers, then run this command again"
                    )
                connection.prepare_bulk_transaction()
                _apply_migrations(connection, pending_names, database.text_type)
    if applied_names and pending_names:
        database.close()  # Discard the connection that has the bulk settings.


def get_table_columns() -> dict[str, list[str]]:
    """Return the column names of each table in the latest schema, in order of table creation.

    The result comes from a new in-memory database, so it excludes unrelated tables of a shared database.
    """
    with closing(SqliteConnection(":memory:", lock_timeout_seconds=0)) as connection:
        for name in list_migration_names():
            _run_migration(connection, name, "TEXT")
        tables = connection.fetch_all("SELECT name FROM sqlite_master WHERE type = 'table' ORDER BY rowid")
        query = "SELECT name FROM pragma_table_info(?)"
        return {table: [column for (column,) in connection.fetch_all(query, (table,))] for (table,) in tables}


def _get_applied_names(connection: Connection) -> set[str]:
    return {name for (name,) in connection.fetch_all("SELECT name FROM migrations")}


def _apply_migrations(connection: Connection, names: Iterable[str], text_type: str) -> None:
    for name in names:
        _run_migration(connection, name, text_type)
        connection.execute("INSERT INTO migrations (name) VALUES (?)", (name,))


def _run_migration(connection: Connection, name: str, text_type: str) -> None:
    sql_path, python_path = MIGRATIONS_DIRECTORY / f"{name}.sql", MIGRATIONS_DIRECTORY / f"{name}.py"
    if sql_path.exists():
        for statement in split_statements(sql_path.read_text(encoding="utf-8"), text_type):
            connection.execute(statement)
    if python_path.exists():
        spec = importlib.util.spec_from_file_location(f"firsthop.store.migrations.{name}", python_path)
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        module.migrate_data(connection)
