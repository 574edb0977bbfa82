"""Selects the database engine for a location."""

from pathlib import Path
from urllib.parse import quote, urlencode

from firsthop.core.limits import Limits
from firsthop.store.database import Database
from firsthop.store.schema import list_migration_names
from firsthop.store.server_lock import format_application_name
from firsthop.store.sqlite import SqliteDatabase

_SECRET_PARAMETERS = {
    "password", "sslpassword", "scram_client_key", "scram_server_key", "oauth_client_secret",
}  # fmt: skip


def remove_url_secrets(url: str) -> str:
    """Return the valid postgresql:// `url` in a canonical form, without passwords or keys."""
    from psycopg.conninfo import conninfo_to_dict  # Importing psycopg is slow.

    parameters = sorted(item for item in conninfo_to_dict(url).items() if item[0] not in _SECRET_PARAMETERS)
    return "postgresql://?" + urlencode(parameters, safe="/,", quote_via=quote)


def open_database(location: Path | str, limits: Limits) -> Database:
    """Return the database at a SQLite path or a postgresql:// URL. Raises ConfigurationError."""
    if isinstance(location, Path):
        return SqliteDatabase(location, limits)
    from firsthop.store.postgres import PostgresDatabase  # Importing psycopg is slow.

    return PostgresDatabase(location, limits, format_application_name(len(list_migration_names())))
