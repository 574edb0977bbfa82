"""Backup, restore, recovery and migration of a whole index.

Two writable copies would fork the log and disagree about revocations. Every copy therefore starts with
`recovery_pending` set ("held" in messages). The flag is cleared only after the source database has been
flagged, or by `complete_recovery`.
"""

import os
import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import msgspec

from firsthop.core import transparency_log as log_format
from firsthop.core.errors import ConfigurationError, MalformedRequest, NotFound, Reason, Stale, Unverifiable
from firsthop.core.limits import DEFAULT_LIMITS
from firsthop.files import create_private_file
from firsthop.index import rollback_detection, transparency_log
from firsthop.index.context import DATABASE_FILE, SECRET_FILE, Index
from firsthop.index.data_directory import record_database_url
from firsthop.index.settings import Settings
from firsthop.index.temporary_directory import create_temporary_directory
from firsthop.store import database_copy, meta_store
from firsthop.store.change_capture import ChangeLog, capture_changes
from firsthop.store.database import Connection, Database
from firsthop.store.database_copy import ProgressCallback
from firsthop.store.engines import open_database, remove_url_secrets
from firsthop.store.schema import migrate_database
from firsthop.store.sqlite import SqliteDatabase

_MAX_CATCH_UP_ROUNDS, _MAX_FINAL_CHANGES = 20, 200
_FLUSH_INTERVAL_SECONDS = 0.02


class CopyResult(msgspec.Struct, rename="camel"):
    """The number of rows copied and the size of the copied transparency log."""

    rows: int
    log_size: int


def create_backup(index: Index, output_directory: Path, progress: ProgressCallback) -> CopyResult:
    """Write a consistent SQLite snapshot of a running `index` to `output_directory`, atomically.

    Raises MalformedRequest if `output_directory` is not empty or the index has a recovery pending.
    """
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise MalformedRequest(f"{output_directory} already exists and is not empty; specify a new directory")
    if index.identity.recovery_pending:
        raise MalformedRequest(
            "this index is held (recovery pending) and may lack later changes. "
            "If it was moved, set --database; if it was restored, finish `firsthop restore` first"
        )
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with create_temporary_directory(output_directory.parent) as temporary_directory:
        backup_settings = Settings(data=temporary_directory)
        with (
            _flush_continuously(temporary_directory),
            _open_empty_database(backup_settings) as target,
            index.db.read() as source,
        ):
            _install_secret(_get_secret_path(index.settings), backup_settings)
            result = _copy_with_recovery_pending(index, source, target, progress)
        backup_settings.data.rename(output_directory)
    return result


@contextmanager
def _flush_continuously(directory: Path) -> Iterator[None]:
    """Keep syncing the database in `directory`: one large fsync would delay the server's own commits.

    No other process may use that database, because closing a file releases this process's locks on it.
    """
    is_finished = threading.Event()

    def flush_files() -> None:
        while not is_finished.wait(_FLUSH_INTERVAL_SECONDS):
            for name in DATABASE_FILE, DATABASE_FILE + "-wal":
                with suppress(FileNotFoundError), (directory / name).open("rb") as file:
                    os.fsync(file.fileno())

    with ThreadPoolExecutor(1) as executor:
        flusher = executor.submit(flush_files)
        try:
            yield
        finally:
            is_finished.set()
        flusher.result()


def restore_backup(backup_directory: Path, settings: Settings, progress: ProgressCallback) -> CopyResult:
    """Copy `backup_directory` into the empty database of `settings`, with `recovery_pending` set.

    If this fails or is killed, the destination serves nothing, and accepts another restore.

    Raises NotFound if `backup_directory` is not a backup, and MalformedRequest if the destination is
    not empty.
    """
    if not all((backup_directory / name).is_file() for name in (DATABASE_FILE, SECRET_FILE)):
        raise NotFound(
            f"{backup_directory} is not a backup: expected a directory with {DATABASE_FILE} and {SECRET_FILE}"
        )
    with _open_empty_database(settings) as target:
        with target.write("schema") as connection:
            _require_empty(connection)
            meta_store.set_value(connection, meta_store.INCOMPLETE_RESTORE, b"1")
        with _open_working_copy(backup_directory, settings.data) as backup:
            _install_secret(backup_directory / SECRET_FILE, settings)
            record_database_url(settings)
            with backup.db.read() as source:
                result = _copy_with_recovery_pending(backup, source, target, progress)
        with target.write("schema") as connection:
            meta_store.delete_value(connection, meta_store.INCOMPLETE_RESTORE)
    return result


def move_to_postgres(settings: Settings, progress: ProgressCallback) -> CopyResult:
    """Copy the SQLite database in `settings.data` to `settings.database` and disable the original.

    Lookups and writes continue meanwhile. Raises NotFound if there is no SQLite database, and
    MalformedRequest if it has a recovery pending or the destination is not empty.
    """
    if not (settings.data / DATABASE_FILE).exists():
        raise NotFound(f"there is no SQLite index in {settings.data}; set --data to its directory")
    source_index = Index(msgspec.structs.replace(settings, database=None))
    with closing(source_index.db), _open_empty_database(settings) as target:
        with source_index.db.read() as source:
            _require_movable(source_index, source)
        assert isinstance(source_index.db, SqliteDatabase)
        with capture_changes(source_index.db) as change_log:
            row_count = _copy_while_writable(source_index, change_log, target, progress)
            log_size = source_index.db.retry_if_preempted(
                partial(_copy_last_changes, source_index, change_log, target)
            )
        record_database_url(settings)
        with target.write() as connection:
            rollback_detection.save_generation(source_index, connection, accept_loss=False)
            source_index.mark_recovery_complete(connection)
    return CopyResult(row_count, log_size)


def _require_movable(index: Index, source: Connection) -> None:
    if index.read_identity(source).recovery_pending:
        raise MalformedRequest(
            f"the index in {index.settings.data} is held: it was already moved or restored"
        )


def _copy_while_writable(
    index: Index, change_log: ChangeLog, target: Database, progress: ProgressCallback
) -> int:
    """Copy a snapshot and then the changes since, until few remain. Return the snapshot's row count."""
    with target.write("schema") as connection:
        _require_empty(connection)
        with index.db.read() as source:
            change_log.position = change_log.get_last_position(source)
            row_count = database_copy.replace_all_tables(source, connection, progress)
        for _ in range(_MAX_CATCH_UP_ROUNDS):
            with index.db.read() as source:
                change_log.copy_changes(source, connection)
                previous_position, change_log.position = (
                    change_log.position,
                    change_log.get_last_position(source),
                )
            if change_log.position - previous_position <= _MAX_FINAL_CHANGES:
                break
        index.mark_recovery_pending(connection)
    return row_count


def _copy_last_changes(index: Index, change_log: ChangeLog, target: Database) -> int:
    """Block writes, complete the copy and disable the original. Return the size of the log."""
    with index.db.write(is_urgent=True) as source:
        _require_movable(index, source)
        with target.write("schema") as connection:
            change_log.copy_changes(source, connection)
            index.mark_recovery_pending(connection)
        index.mark_recovery_pending(source)
        return transparency_log.get_tree_size(source)


def _copy_with_recovery_pending(
    index: Index, source: Connection, target: Database, progress: ProgressCallback
) -> CopyResult:
    with target.write("schema") as connection:
        _require_empty(connection)
        is_restore = meta_store.has_incomplete_restore(connection)
        row_count = database_copy.replace_all_tables(source, connection, progress)
        if is_restore:
            meta_store.set_value(connection, meta_store.INCOMPLETE_RESTORE, b"1")
        index.mark_recovery_pending(connection)
        return CopyResult(row_count, transparency_log.get_tree_size(connection))


@contextmanager
def _open_empty_database(settings: Settings) -> Iterator[Database]:
    settings.data.mkdir(mode=0o700, parents=True, exist_ok=True)
    with closing(open_database(settings.database or settings.data / DATABASE_FILE, settings.limits)) as db:
        migrate_database(db)
        with db.read() as connection:
            _require_empty(connection)
        yield db


def _require_empty(connection: Connection) -> None:
    if not (meta_store.has_incomplete_restore(connection) or database_copy.is_empty(connection)):
        raise MalformedRequest(
            "the destination already contains an index; set --data to a new directory "
            "or --database to an empty database. To finish an earlier restore, omit the backup"
        )


@contextmanager
def _open_working_copy(backup_directory: Path, parent_directory: Path) -> Iterator[Index]:
    """Open a temporary copy of a backup: opening may migrate it, and the original may be read-only."""
    with create_temporary_directory(parent_directory) as temporary_directory:
        for path in [backup_directory / SECRET_FILE, *backup_directory.glob(DATABASE_FILE + "*")]:
            shutil.copyfile(path, temporary_directory / path.name)
        with database_copy.open_source_database(temporary_directory / DATABASE_FILE, DEFAULT_LIMITS):
            index = Index(Settings(data=temporary_directory))
            with closing(index.db):
                yield index


def _get_secret_path(settings: Settings) -> Path:
    return settings.secret_file or settings.data / SECRET_FILE


def _install_secret(source: Path, settings: Settings) -> None:
    secret, path = source.read_bytes(), _get_secret_path(settings)
    if not path.exists():
        create_private_file(path, secret)
    elif path.read_bytes().strip() != secret.strip():
        raise ConfigurationError(f"{path} is the secret of another index; restore into a new directory")


def replay_copy(index: Index, source_location: Path | str, progress: ProgressCallback) -> int:
    """Replace the state of `index` with that of a later copy and return the number of new log entries.

    `source_location` is a directory, a database file or a postgresql:// URL. A source that was in
    service has every change, so recovery completes and the source is disabled. A later backup may also
    lack changes, so recovery stays pending.

    Raises NotFound if the source does not exist, Stale if it is older, Unverifiable if its log is a
    fork, and MalformedRequest if it is `index` itself or no recovery is pending.
    """
    if isinstance(source_location, Path):
        source_location = source_location / DATABASE_FILE if source_location.is_dir() else source_location
        if not source_location.is_file():
            raise NotFound(f"cannot replay {source_location}: no such file")
    with (
        database_copy.open_source_database(source_location, index.limits) as database,
        database.write() as source,
    ):
        if _is_same_location(source_location, index.settings.database or index.settings.data / DATABASE_FILE):
            raise MalformedRequest("an index cannot be replayed from itself")
        with index.db.write() as target:
            _require_recovery_pending(index, target)
            was_in_service = not index.read_identity(source).recovery_pending
            new_entry_count = _count_new_log_entries(source, target)
            evidence = rollback_detection.get_evidence(target)
            database_copy.replace_all_tables(source, target, progress)
            index.mark_recovery_pending(target)
            if evidence:
                rollback_detection.save_evidence(target, evidence)
            is_complete = was_in_service and not rollback_detection.get_evidence(target)
        index.mark_recovery_pending(source)
    if is_complete:
        complete_recovery(index)
    return new_entry_count


def _is_same_location(first: Path | str, second: Path | str) -> bool:
    if isinstance(first, str) and isinstance(second, str):
        return remove_url_secrets(first) == remove_url_secrets(second)
    return isinstance(first, Path) and isinstance(second, Path) and first.samefile(second)


def complete_recovery(
    index: Index, latest_checkpoint: str | None = None, *, accept_loss: bool = False
) -> None:
    """Clear `recovery_pending`. With `accept_loss`, no earlier checkpoint can stop the index again.

    Raises Stale or Unverifiable unless the log ends exactly at `latest_checkpoint`, Stale if it lacks the
    checkpoint that stopped the index and `accept_loss` is false, and MalformedRequest if no recovery is
    pending.
    """
    with index.db.write() as connection:
        _require_recovery_pending(index, connection)
        if latest_checkpoint is not None:
            _verify_log_complete(index, connection, latest_checkpoint)
        if not accept_loss and rollback_detection.get_evidence(connection):
            raise Stale("a client presented a checkpoint that this log lacks; use --replay or --accept-loss")
        rollback_detection.save_generation(index, connection, accept_loss=accept_loss)
        index.mark_recovery_complete(connection)


def _require_recovery_pending(index: Index, connection: Connection) -> None:
    if not index.read_identity(connection).recovery_pending:
        raise MalformedRequest("this index is not held: there is no restore to finish")


def _count_new_log_entries(source: Connection, target: Connection) -> int:
    target_size, source_size = transparency_log.get_tree_size(target), transparency_log.get_tree_size(source)
    if source_size < target_size:
        raise Stale(f"the source is older than this index: log size {source_size} is below {target_size}")
    if transparency_log.compute_tree_root(source, target_size) != transparency_log.compute_tree_root(
        target, target_size
    ):
        raise Unverifiable(
            "the log of the source does not continue the log of this index", reason=Reason.FORK
        )
    return source_size - target_size


def _verify_log_complete(index: Index, connection: Connection, note: str) -> None:
    checkpoint = log_format.verify_checkpoint(note, index.read_identity(connection).keys[0].public)
    size = transparency_log.get_tree_size(connection)
    if checkpoint.size > size:
        raise Stale(f"{checkpoint.size - size} changes up to the checkpoint are missing; use --replay")
    if checkpoint.root != transparency_log.compute_tree_root(connection, checkpoint.size):
        raise Unverifiable("the checkpoint belongs to a different log", reason=Reason.FORK)
    if checkpoint.size < size:
        raise Stale("the checkpoint is older than the backup, so it cannot rule out later changes")
