"""Associates a data directory with its database, so that no command opens or creates another by mistake.

A directory that uses PostgreSQL records the URL, without secrets, in `database.url`.
"""

from contextlib import closing
from pathlib import Path

from firsthop.core.errors import ConfigurationError, NotFound
from firsthop.files import open_utf8_file, write_atomically
from firsthop.index.context import DATABASE_FILE, SECRET_FILE, Index
from firsthop.index.identity import has_identity
from firsthop.index.settings import Settings
from firsthop.index.temporary_directory import remove_abandoned_directories
from firsthop.store import meta_store
from firsthop.store.engines import open_database, remove_url_secrets

DATABASE_URL_FILE = "database.url"
_FILES_OF_USED_DIRECTORY = (SECRET_FILE, "search")


def read_database_url(data_directory: Path) -> str | None:
    """Return the PostgreSQL URL that `data_directory` records, or None."""
    path = data_directory / DATABASE_URL_FILE
    if not path.exists():
        return None
    with open_utf8_file(path) as file:
        return file.read().strip() or None


def record_database_url(settings: Settings) -> None:
    """Record `settings.database`, if it is set, in the data directory. Raises OSError."""
    if settings.database and (url := remove_url_secrets(settings.database)) != read_database_url(
        settings.data
    ):
        with write_atomically(settings.data / DATABASE_URL_FILE) as file:
            file.write(url.encode() + b"\n")


def open_data_directory(settings: Settings, *, create: bool) -> Index:
    """Open the index of `settings`. If there is none and `create` is true, create it.

    Raises:
        NotFound: There is no index, and `create` is false.
        ConfigurationError: A new index would hide the directory's own, or a restore is incomplete.
    """
    sqlite_path = settings.data / DATABASE_FILE
    if not _contains_index(settings.database or sqlite_path, settings):
        _require_unused_directory(settings)
        if not create:
            raise NotFound(
                f"there is no index in {'that PostgreSQL database' if settings.database else settings.data}; "
                "set --data to its data directory, or create one with `firsthop serve`"
            )
    index = Index(settings)
    remove_abandoned_directories(settings.data)
    # Only `serve`, `restore` and `move` replace a known database: other commands may override it once.
    if index.was_created or not (read_database_url(settings.data) or sqlite_path.exists()):
        record_database_url(settings)
    return index


def _contains_index(location: Path | str, settings: Settings) -> bool:
    """Return whether `location` has an index or part of one, without creating or migrating it."""
    if isinstance(location, Path) and not location.exists():
        return False
    with closing(open_database(location, settings.limits)) as database, database.read() as connection:
        return connection.has_table("meta") and (
            has_identity(connection) or meta_store.has_incomplete_restore(connection)
        )


def _require_unused_directory(settings: Settings) -> None:
    data, sqlite_path = settings.data, settings.data / DATABASE_FILE
    if not settings.database:
        if not sqlite_path.exists() and any((data / name).exists() for name in _FILES_OF_USED_DIRECTORY):
            raise ConfigurationError(
                f"{data} belongs to an index, but has no {DATABASE_FILE}. If that index uses PostgreSQL, "
                "set --database once; otherwise run `firsthop restore`, or use a new directory"
            )
    elif read_database_url(data):
        raise ConfigurationError(
            f"{data} belongs to the index at the URL in {DATABASE_URL_FILE}, but the database contains no "
            "index. Correct --database, run `firsthop restore`, or use a new directory"
        )
    elif _contains_index(sqlite_path, settings):
        raise ConfigurationError(
            f"{data} contains a SQLite index, and the database in --database contains none. "
            "Omit --database, or run `firsthop move`"
        )
