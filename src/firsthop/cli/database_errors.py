"""Converts database driver errors that an operator can correct to one-line messages."""

import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from firsthop.core.errors import ConfigurationError, DamagedDatabase, Reason, Unavailable
from firsthop.index.context import DATABASE_FILE
from firsthop.index.data_directory import DATABASE_URL_FILE, read_database_url
from firsthop.index.settings import Settings


def translate_database_errors(settings: Settings) -> AbstractContextManager[None]:
    """Return a context that raises ConfigurationError for a damaged database or a missing privilege."""
    if settings.database:
        return _translate_postgres_errors(settings, settings.database)
    return _translate_sqlite_errors(settings)


@contextmanager
def _translate_sqlite_errors(settings: Settings) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        if not getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            raise
        raise DamagedDatabase(
            f"{settings.data / DATABASE_FILE} is damaged ({error}); restore a backup into a new directory"
        ) from None


@contextmanager
def _translate_postgres_errors(settings: Settings, url: str) -> Iterator[None]:
    from psycopg import errors, sql  # Importing psycopg is slow.
    from psycopg.conninfo import conninfo_to_dict

    try:
        yield
    except (errors.InsufficientPrivilege, errors.InvalidSchemaName) as error:
        cause, role = error.diag.message_primary or "", conninfo_to_dict(url).get("user")
        privilege = "USAGE, CREATE ON SCHEMA" if "schema" in cause else "ALL ON ALL TABLES IN SCHEMA"
        schema = cause.partition("for schema ")[2] or "public"
        grantee = sql.Identifier(str(role)).as_string() if role else "ROLE"
        raise ConfigurationError(
            f"PostgreSQL: {cause}. As the database's owner, run: GRANT {privilege} {schema} TO {grantee}"
        ) from None
    except (errors.DataCorrupted, errors.IndexCorrupted) as error:
        raise DamagedDatabase(f"the PostgreSQL database is damaged: {error.diag.message_primary}") from None
    except Unavailable as problem:
        is_password_error = problem.reason == Reason.DATABASE and "password" in problem.detail
        if not (is_password_error and url == read_database_url(settings.data)):
            raise
        raise ConfigurationError(
            f"{settings.data} uses PostgreSQL, and {DATABASE_URL_FILE} stores no password. "
            "Set FIRSTHOP_DATABASE or PGPASSWORD, or use ~/.pgpass"
        ) from None
