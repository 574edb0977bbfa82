"""Backup, restore and move: no copy may undo a revocation or fork the log without --accept-loss."""

import shutil
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from firsthop.core.errors import Unavailable, Unverifiable
from firsthop.index import backup, transparency_log
from firsthop.index.checkpoint_signer import CheckpointSigner
from firsthop.index.context import Index
from firsthop.index.settings import Settings
from firsthop.store import database_copy, meta_store
from firsthop.store.change_capture import ChangeLog, capture_changes, remove_abandoned_capture
from firsthop.store.postgres import PostgresConnection
from firsthop.store.sqlite import SqliteConnection
from tests.conftest import get_database_url
from tests.support.data_directory import create_index
from tests.support.search import make_entry, store_entries
from tests.support.system import wait_until
from tests.support.workload import (
    NO_RATE_LIMIT_ARGUMENTS,
    Workload,
    WorkloadPublisher,
    resolve_subject,
    send_request,
)

ENTRY = '{"capability_id": "translate@v1", "name": "Translate", "description": "Translates text"}'


def read_all_tables(index):
    with index.db.read() as connection:
        rows = {
            table: connection.fetch_all(f"SELECT * FROM {table}") for table in database_copy.list_tables()
        }
    rows["meta"] = [row for row in rows["meta"] if row[0] not in ("identity", "log-generation")]
    return {table: sorted(rows[table], key=repr) for table in rows}


def test_restored_index_returns_503_until_later_changes_are_replayed(serve, new_data, cli, home, tmp_path):
    old_server, data = serve(*NO_RATE_LIMIT_ARGUMENTS), new_data()
    workload = Workload(old_server.url, home)
    publisher = workload.run_publisher(old_server.url, "publish")
    with workload.run_in_background(old_server.url):
        cli("backup", tmp_path / "backup", "--data", old_server.data)
    assert workload.submit_statement(old_server.url, publisher, "revoke", 2)
    workload.verify_durability(old_server.url)
    old_server.kill()
    assert {path.stat().st_mode & 0o077 for path in [tmp_path / "backup", *tmp_path.glob("backup/*")]} == {0}

    assert "--accept-loss" in cli("restore", tmp_path / "backup", "--data", data).out
    new_server = serve(*NO_RATE_LIMIT_ARGUMENTS, data=data, port=old_server.port)
    paths = (
        "/ready",
        "/feed",
        "/log/checkpoint",
        "/revocations/1",
        "/api/v1/resolve?locator=urn:ai:domain:a.example",
    )
    assert {path: send_request(new_server.url + path).status for path in paths} == dict.fromkeys(paths, 503)
    assert resolve_subject(new_server.url, publisher.subject).status == 503
    assert (
        send_request(new_server.url + "/statements", WorkloadPublisher(new_server.url).first_statement).status
        == 503
    )
    assert send_request(new_server.url + "/health").status == 200

    replayed = cli(
        "restore", "--replay", get_database_url(old_server.data) or old_server.data, "--data", data, "--json"
    )
    assert replayed.json["held"] is False
    wait_until(lambda: publisher.fetch_state(new_server.url) == "revoked")
    workload.verify_durability(new_server.url)
    assert send_request(serve(data=old_server.data).url + "/ready").status == 503


def test_audit_reports_accepted_loss_as_fork(serve, new_data, cli, home, tmp_path):
    old_server, data = serve(), new_data()
    workload = Workload(old_server.url, home)
    retained_publisher = workload.run_publisher(old_server.url, "publish")
    cli("backup", tmp_path / "backup", "--data", old_server.data)
    workload.run_publisher(old_server.url, "publish")
    workload.verify_durability(old_server.url)
    position = send_request(old_server.url + "/feed").json["position"]
    old_server.kill()
    cli("restore", tmp_path / "backup", "--data", data, "--accept-loss")
    new_server = serve(data=data, port=old_server.port)
    assert retained_publisher.fetch_state(new_server.url) == retained_publisher.get_target_url(1)
    assert send_request(f"{new_server.url}/feed?since={position}").json["gap"] is True
    assert cli("audit", "--index", new_server.url, "--json", expect=1).json["reason"] == "fork"


def test_move_copies_all_rows_and_disables_the_old_server(serve, cluster, cli, home, tmp_path, open_index):
    data, database = tmp_path / "data", cluster.create_database()
    (tmp_path / "entry.json").write_text(ENTRY)
    cli("catalogue", "add", tmp_path / "entry.json", "--data", data)
    cli("token", "new", "--data", data)
    old_server = serve(*NO_RATE_LIMIT_ARGUMENTS, data=data)
    workload = Workload(old_server.url, home)
    entries = send_request(old_server.url + "/catalogue").json["capabilities"]
    with workload.run_in_background(old_server.url):
        cli("move", "--data", data, "--database", database)
    wait_until(lambda: resolve_subject(old_server.url, workload.publishers[0].subject).status == 503)
    assert send_request(old_server.url + "/log/checkpoint").status == 503
    old_server.kill()
    before, after = read_all_tables(open_index(data)), read_all_tables(open_index(data, database=database))
    assert before | {"jobs": []} == after | {"jobs": []}
    assert "is held" in cli("move", "--data", data, "--database", cluster.create_database(), expect=1).err
    new_server = serve("--database", database, *NO_RATE_LIMIT_ARGUMENTS, data=data, port=old_server.port)
    workload.run_publisher(new_server.url, "publish", "revoke")
    workload.verify_durability(new_server.url)
    assert send_request(new_server.url + "/catalogue").json["capabilities"] == entries != []


@pytest.fixture
def history(open_index, new_data, cli, tmp_path):
    """An index with backups and checkpoints at three log sizes, and its middle backup restored."""
    index, restored = open_index(), new_data()
    for size in (1, 2, 3):
        with index.db.write() as connection:
            transparency_log.append_entries(connection, [b"entry"])
        with index.db.read() as connection:
            (tmp_path / f"checkpoint{size}").write_bytes(CheckpointSigner(index).get_checkpoint(connection))
        cli("backup", tmp_path / f"backup{size}", "--data", index.settings.data)
    cli("restore", tmp_path / "backup2", "--data", restored)

    def finish_restore(*arguments, expect=0):
        return cli("restore", "--data", restored, "--json", *arguments, expect=expect).json

    return SimpleNamespace(index=index, restored=restored, finish_restore=finish_restore)


def test_recovery_requires_checkpoint_at_exact_log_size(history, tmp_path):
    assert "1 changes" in history.finish_restore("--checkpoint", tmp_path / "checkpoint3", expect=1)["detail"]
    assert "older" in history.finish_restore("--checkpoint", tmp_path / "checkpoint1", expect=1)["detail"]
    forged = tmp_path / "forged"
    forged.write_text((tmp_path / "checkpoint3").read_text().replace("\n3\n", "\n2\n"))
    assert history.finish_restore("--checkpoint", forged, expect=1)["reason"] == "bad-signature"
    assert history.finish_restore("--checkpoint", tmp_path / "checkpoint2") == {"held": False, "logSize": 2}
    assert "not held" in history.finish_restore("--replay", tmp_path / "backup3", expect=1)["detail"]


def test_replaying_a_later_backup_leaves_recovery_pending(history, tmp_path):
    assert "older" in history.finish_restore("--replay", tmp_path / "backup1", expect=1)["detail"]
    assert history.finish_restore("--replay", tmp_path / "backup3") == {"held": True, "logSize": 3}
    assert history.finish_restore("--checkpoint", tmp_path / "checkpoint3")["held"] is False


def test_replay_rejects_source_that_does_not_extend_the_log(history, open_index, new_data, cli, tmp_path):
    fork, other_index = new_data(), open_index().settings.data
    cli("restore", tmp_path / "backup1", "--data", fork, "--accept-loss")
    with open_index(fork).db.write() as connection:
        transparency_log.append_entries(connection, [b"another", b"entry"])
    for data, cause in [
        (fork, "does not continue"),
        (other_index, "another index"),
        (history.restored, "itself"),
    ]:
        assert cause in history.finish_restore("--replay", get_database_url(data) or data, expect=1)["detail"]
    assert open_index(history.restored).identity.recovery_pending
    assert not open_index(fork).identity.recovery_pending


def test_backup_and_restore_overwrite_nothing(history, cli, tmp_path):
    data, before = history.index.settings.data, read_all_tables(history.index)
    assert "already" in cli("restore", tmp_path / "backup1", "--data", data, expect=1).err
    assert "already" in cli("backup", tmp_path / "backup1", "--data", data, expect=1).err
    assert read_all_tables(history.index) == before


def test_moved_sqlite_index_rejects_writes_and_backups(cluster, cli, tmp_path):
    data, entry = tmp_path / "data", tmp_path / "entry.json"
    entry.write_text(ENTRY)
    cli("catalogue", "add", entry, "--data", data)
    database = cluster.create_database()
    cli("move", "--data", data, "--database", database)
    cli("backup", tmp_path / "postgres-backup", "--data", data)
    (data / "database.url").unlink()
    for command in (
        ("catalogue", "add", entry),
        ("catalogue", "remove", "Translate"),
        ("peers", "remove", "https://peer.example"),
    ):
        assert "held" in cli(*command, "--data", data, expect=3).err
    assert "--database" in cli("backup", tmp_path / "backup", "--data", data, expect=1).err
    cli("backup", tmp_path / "backup", "--data", data, "--database", database)


def test_move_accepts_writes_during_the_copy_and_carries_them(open_index, cluster, tmp_path, monkeypatch):
    source, database = open_index(tmp_path / "data"), cluster.create_database()
    store_entries(source, [make_entry("kept"), make_entry("removed"), make_entry("edited")])
    replace_all_tables, copy_changes = database_copy.replace_all_tables, ChangeLog.copy_changes

    def write_during_snapshot(*arguments):
        store_entries(source, [make_entry("kept"), make_entry("edited", "new"), make_entry("added")])
        return replace_all_tables(*arguments)

    def write_during_catch_up(*arguments):
        monkeypatch.setattr(ChangeLog, "copy_changes", copy_changes)
        copy_changes(*arguments)
        with source.db.write() as connection:
            transparency_log.append_entries(connection, [b"entry"])

    monkeypatch.setattr(database_copy, "replace_all_tables", write_during_snapshot)
    monkeypatch.setattr(ChangeLog, "copy_changes", write_during_catch_up)
    result = backup.move_to_postgres(Settings(data=source.settings.data, database=database), lambda _: None)
    assert result.log_size == 1
    assert read_all_tables(source) == read_all_tables(open_index(source.settings.data, database=database))
    assert count_triggers(source) == 0


def count_triggers(index):
    with index.db.read() as connection:
        return connection.fetch_scalar("SELECT count(*) FROM sqlite_master WHERE type = 'trigger'")


def test_change_capture_is_removed_only_once_abandoned(open_index, tmp_path):
    index = open_index(tmp_path / "data")
    with capture_changes(index.db):
        remove_abandoned_capture(index.db)
        assert count_triggers(index) > 0
    with index.db.write() as connection:
        ChangeLog().create_triggers(connection)
    remove_abandoned_capture(index.db)
    assert count_triggers(index) == 0


def test_move_interrupted_between_commits_can_be_finished(cluster, cli, tmp_path, monkeypatch):
    data, database = tmp_path / "data", cluster.create_database()
    create_index(data)
    mark_recovery_pending = Index.mark_recovery_pending

    def interrupt_sqlite_update(index, connection):
        if isinstance(connection, SqliteConnection):
            raise KeyboardInterrupt
        mark_recovery_pending(index, connection)

    with monkeypatch.context() as patch:
        patch.setattr(Index, "mark_recovery_pending", interrupt_sqlite_update)
        cli("move", "--data", data, "--database", database, expect=130)
    assert not cli("restore", "--replay", data, "--data", data, "--database", database, "--json").json["held"]


def test_backup_directory_cannot_be_served(history, open_index, tmp_path):
    index = open_index(tmp_path / "backup1")
    with pytest.raises(Unavailable), index.db.read() as connection:
        CheckpointSigner(index).get_checkpoint(connection)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("index.db", lambda data: b"", "holds no index"),
        ("index.db", lambda data: data[: len(data) // 2], "damaged"),
        ("index.db", lambda data: b"text" * 1000, "damaged"),
        ("index.key", lambda data: b"0" * 64, "another index"),
    ],
)
def test_damaged_backup_is_rejected_and_destination_stays_empty(
    history, cli, new_data, tmp_path, name, damage, cause
):
    damaged_backup, data = shutil.copytree(tmp_path / "backup1", tmp_path / "broken"), new_data()
    (damaged_backup / name).write_bytes(damage((damaged_backup / name).read_bytes()))
    assert cause in cli("restore", damaged_backup, "--data", data, expect=1).err
    cli("restore", tmp_path / "backup1", "--data", data)


def test_copy_with_checksum_mismatch_changes_nothing(open_index, cluster, tmp_path, monkeypatch):
    index = open_index(tmp_path / "data", database=None)
    with index.db.write() as connection:
        meta_store.set_value(connection, "example", b"value")
    target = replace(index.settings, database=cluster.create_database())
    load_rows = PostgresConnection.load_rows
    with monkeypatch.context() as patch, pytest.raises(Unverifiable):
        patch.setattr(
            PostgresConnection,
            "load_rows",
            lambda self, table, columns, rows: load_rows(self, table, columns, list(rows)[1:]),
        )
        backup.move_to_postgres(target, lambda _: None)
    assert not open_index(tmp_path / "data").identity.recovery_pending
    assert backup.move_to_postgres(target, lambda _: None).rows == 2


def test_every_table_is_copied(open_index, tmp_path):
    with open_index(tmp_path / "data").db.read() as connection:
        present = {
            name for (name,) in connection.fetch_all("SELECT name FROM sqlite_master WHERE type = 'table'")
        }
    assert present == {"migrations", *database_copy.list_tables()}
