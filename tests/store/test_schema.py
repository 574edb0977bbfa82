"""Schema migrations, tested by adding migrations to a copy of the migrations directory."""

import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from firsthop.core.errors import ConfigurationError
from firsthop.core.limits import Limits
from firsthop.store import meta_store, schema
from firsthop.store.engines import open_database
from tests.conftest import get_database_url
from tests.support.data_directory import create_index
from tests.support.system import wait_until
from tests.support.workload import send_request

SQL_STEP = """
-- It's a comment; it contains a quote.
CREATE TABLE notes (body TEXT NOT NULL);
INSERT INTO notes (body) SELECT 'a; b -- it''s TEXT? 100%' FROM operator_tokens;
"""
PYTHON_STEP = """
import os

def migrate_data(connection):
    connection.execute("INSERT INTO notes (body) SELECT ? FROM operator_tokens", ("from Python",))
    if signal_number := os.environ.get("KILL_MIGRATION"):
        os.kill(os.getpid(), int(signal_number))
"""
EXPECTED_NOTES = [("a; b -- it's TEXT? 100%",), ("from Python",)]


@pytest.fixture
def data_directory(new_data, cli):
    """An index at the current schema."""
    directory = create_index(new_data())
    cli("token", "new", "--data", directory)
    return directory


@pytest.fixture
def add_migration(tmp_path, monkeypatch):
    """A function that adds a migration file for this process only, and returns the directory."""
    directory = shutil.copytree(schema.MIGRATIONS_DIRECTORY, tmp_path / "migrations")
    monkeypatch.setattr(schema, "MIGRATIONS_DIRECTORY", directory)

    def write_files(**contents_by_suffix):
        for suffix, content in contents_by_suffix.items():
            (directory / f"9000_notes.{suffix}").write_text(content)
        return directory

    return write_files


def open_data_directory(directory):
    return closing(open_database(get_database_url(directory) or directory / "index.db", Limits()))


def fetch_rows(directory, query):
    with open_data_directory(directory) as database, database.read() as connection:
        return connection.fetch_all(query)


def is_migrated(directory):
    return ("9000_notes",) in fetch_rows(directory, "SELECT name FROM migrations")


def fetch_notes(directory):
    return fetch_rows(directory, "SELECT body FROM notes ORDER BY body")


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("SELECT 1;\n;SELECT 2", ["SELECT 1", "SELECT 2"]),
        ("SELECT ';', '--', 'it''s; /*'; -- it's; a comment", ["SELECT ';', '--', 'it''s; /*'"]),
        ('SELECT "a;b"/* it\'s;\n */FROM t', ['SELECT "a;b" FROM t']),
        (
            "CREATE TABLE t (a\tTEXT DEFAULT ' TEXT', CONTEXT INT)",
            ["CREATE TABLE t (a\tX DEFAULT ' TEXT', CONTEXT INT)"],
        ),
    ],
)
def test_split_statements_preserves_literals(script, expected):
    assert schema.split_statements(script, text_type="X") == expected


def test_concurrent_nodes_apply_a_migration_once(data_directory, add_migration):
    def migrate_index(_):
        with open_data_directory(data_directory) as database:
            schema.migrate_database(database)

    add_migration(sql=SQL_STEP, py=PYTHON_STEP)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(migrate_index, range(4)))
    assert fetch_notes(data_directory) == EXPECTED_NOTES


def test_killed_migration_can_run_again(data_directory, add_migration, cli, monkeypatch):
    directory = add_migration(sql=SQL_STEP, py=PYTHON_STEP)
    script = (
        "import pathlib; from firsthop.store import schema; from firsthop.cli.main import main; "
        f"schema.MIGRATIONS_DIRECTORY = pathlib.Path({str(directory)!r}); main()"
    )
    with monkeypatch.context() as patch:
        patch.setenv("KILL_MIGRATION", str(signal.SIGKILL))
        process = subprocess.run([sys.executable, "-c", script, "token", "list", "--data", data_directory])
    assert process.returncode == -signal.SIGKILL
    assert not is_migrated(data_directory)
    assert "operator" in cli("token", "list", "--data", data_directory).out
    assert fetch_notes(data_directory) == EXPECTED_NOTES


def test_failed_data_step_rolls_back_the_sql_step(data_directory, add_migration):
    add_migration(
        sql="INSERT INTO meta (name, value) VALUES ('partial', 'x')", py="def migrate_data(_): 1 / 0"
    )
    with open_data_directory(data_directory) as database:
        with pytest.raises(ZeroDivisionError):
            schema.migrate_database(database)
        with database.read() as connection:
            assert meta_store.get_value(connection, "partial") is None


def test_migration_is_refused_while_a_server_runs(data_directory, add_migration, serve, cli):
    server = serve(data=data_directory)
    add_migration(sql=SQL_STEP, py=PYTHON_STEP)
    error = cli("token", "list", "--data", data_directory, expect=1).err
    assert "9000_notes" in error
    assert "stop all of its servers" in error
    assert not is_migrated(data_directory)
    assert send_request(server.url + "/ready").status == 200
    server.stop()
    cli("token", "list", "--data", data_directory)
    assert fetch_notes(data_directory) == EXPECTED_NOTES


def test_migration_is_refused_after_a_server_reconnects(cluster, tmp_path, add_migration, serve, cli):
    url = cluster.create_database()
    server = serve("--database", url, data=tmp_path / "data")
    name = url.rpartition("/")[2]
    cluster.execute_sql(
        f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = '{name}'"
    )
    wait_until(lambda: send_request(server.url + "/ready").status == 200)
    add_migration(sql=SQL_STEP)
    assert "stop all" in cli("token", "list", "--data", server.data, "--database", url, expect=1).err


@pytest.mark.parametrize(
    ("application_name", "statement"),
    [("custom", "SELECT pg_advisory_lock_shared(0)"), ("firsthop", "SELECT 1")],
)
def test_migration_detects_sessions_of_version_0_1_0(cluster, add_migration, application_name, statement):
    url = cluster.create_database()
    with closing(open_database(url, Limits())) as database:
        schema.migrate_database(database)
        add_migration(sql=SQL_STEP)
        with psycopg.connect(url, application_name=application_name, autocommit=True) as session:
            session.execute(statement)
            with pytest.raises(ConfigurationError, match="stop all of its servers"):
                schema.migrate_database(database)
        schema.migrate_database(database)


def test_server_refuses_a_newer_schema(data_directory, add_migration, cli):
    directory = add_migration(sql=SQL_STEP)
    cli("token", "list", "--data", data_directory)
    (directory / "9000_notes.sql").unlink()
    error = cli("serve", "--data", data_directory, "--port", 0, expect=1).err
    assert "newer firsthop (migration 9000_notes)" in error


def test_backup_follows_added_and_dropped_tables(data_directory, add_migration, cli, tmp_path):
    add_migration(
        sql=SQL_STEP + "DROP TABLE crawlers; ALTER TABLE meta ADD COLUMN extra TEXT", py=PYTHON_STEP
    )
    cli("backup", tmp_path / "backup", "--data", data_directory)
    assert fetch_notes(tmp_path / "backup") == EXPECTED_NOTES
