"""Checkpoints run only beside a read transaction, which excludes SQLite's WAL-reset race."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from firsthop.core.limits import DEFAULT_LIMITS
from firsthop.store import sqlite_checkpoints
from firsthop.store.sqlite import SqliteDatabase


@pytest.fixture
def database(tmp_path):
    with closing(SqliteDatabase(tmp_path / "index.db", DEFAULT_LIMITS)) as database:
        with database.write() as connection:
            connection.execute("CREATE TABLE blobs (body)")
        yield database


def insert_blob(database, size=1):
    with database.write() as connection:
        connection.execute("INSERT INTO blobs VALUES (zeroblob(?))", (size,))


def get_wal_size(database):
    return Path(f"{database.path}-wal").stat().st_size


def test_wal_is_bounded_without_automatic_checkpoints(database):
    with database.read() as connection:
        assert connection.fetch_scalar("PRAGMA wal_autocheckpoint") == 0
    insert_blob(database, sqlite_checkpoints.WAL_LIMIT_BYTES + 1)
    insert_blob(database)
    assert get_wal_size(database) <= sqlite_checkpoints.WAL_LIMIT_BYTES


@pytest.mark.parametrize("is_wal_complete", [False, True])
def test_commit_during_a_checkpoint_cannot_both_reset_and_backfill(database, monkeypatch, is_wal_complete):
    def read_salt():
        return Path(f"{database.path}-wal").read_bytes()[16:24]

    class InterruptedConnection(sqlite3.Connection):
        def execute(self, sql):
            if "wal_checkpoint" in sql:
                super().execute(sql).fetchall()
                insert_blob(database)
            return super().execute(sql)

    if is_wal_complete:
        assert sqlite_checkpoints.run_checkpoint(database.path, "PASSIVE")
    salt, connect = read_salt(), sqlite3.connect
    monkeypatch.setattr(
        sqlite3, "connect", lambda *args, **kwargs: connect(*args, **kwargs, factory=InterruptedConnection)
    )
    assert not sqlite_checkpoints.run_checkpoint(database.path, "PASSIVE")
    assert (read_salt() != salt) == is_wal_complete


def test_truncation_fails_beside_a_reader_and_succeeds_after_it(database):
    with database.read() as connection:
        connection.fetch_all("SELECT body FROM blobs")
        insert_blob(database)
        assert not database.truncate_wal()
    assert database.truncate_wal()
    assert get_wal_size(database) == 0
