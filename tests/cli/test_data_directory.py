"""A data directory knows its database, and local failures have a code that names their cause."""

import subprocess
import sys

import pytest

from firsthop.index.temporary_directory import create_temporary_directory
from tests.support.data_directory import create_index
from tests.support.postgres import PostgresCluster
from tests.support.system import wait_until
from tests.support.workload import CARD_MEDIA_TYPE, resolve_subject

TARGET_ARGUMENTS = ("--target", "https://cards.example/a", "--target-type", CARD_MEDIA_TYPE)

# Runs a command, and sends SIGKILL to it when it calls the function of firsthop.index.backup in argv[1].
KILL_SCRIPT = """
import os, sys
from firsthop.cli.main import run_command
from firsthop.index import backup
original = getattr(backup, sys.argv[1])
def call_and_kill(*arguments):
    original(*arguments)
    os.kill(os.getpid(), 9)
setattr(backup, sys.argv[1], call_and_kill)
run_command(sys.argv[2:])
"""


def run_and_kill(function_name, *arguments):
    assert subprocess.run([sys.executable, "-c", KILL_SCRIPT, function_name, *arguments]).returncode == -9


@pytest.fixture
def bindings_file(tmp_path):
    path = tmp_path / "bindings.csv"
    path.write_text(f"a.example,{CARD_MEDIA_TYPE},https://cards.example/a\n")
    return path


def test_commands_use_the_database_of_the_server(serve, cluster, cli, tmp_path, bindings_file):
    data, url = tmp_path / "data", cluster.create_database().replace("@", ":hunter2@")
    server = serve("--database", url, data=data)
    wait_until(lambda: "created an index" in server.log.read_text())
    assert "Created" not in cli("bindings", "import", bindings_file, "--data", data).err
    assert resolve_subject(server.url, "a.example").status == 200
    cli("bindings", "revoke", "a.example", "--data", data)
    assert resolve_subject(server.url, "a.example").status == 410
    assert cli("backup", tmp_path / "backup", "--data", data, "--json").json["logSize"] == 2
    assert not (data / "index.db").exists()
    assert "hunter2" not in (data / "database.url").read_text()


def test_postgres_directory_of_release_0_1_0_requires_database_once(cluster, cli, tmp_path, bindings_file):
    data, url = tmp_path / "data", cluster.create_database()
    cli("bindings", "import", bindings_file, "--data", data, "--database", url)
    (data / "database.url").unlink()
    for command in ("bindings", "import", bindings_file), ("token", "new"), ("serve", "--port", 0):
        assert "set --database" in cli(*command, "--data", data, expect=1).err
    assert not (data / "index.db").exists()
    cli("token", "list", "--data", data, "--database", url)
    assert cli("bindings", "revoke", "a.example", "--data", data, "--json").json == {"revoked": 1}


def test_used_directory_gets_no_second_index(new_data, cluster, cli, bindings_file):
    command = ("bindings", "import", bindings_file, "--data", new_data())
    assert "Created an index" in cli(*command).err
    assert "contains no" in cli(*command, "--database", cluster.create_database(), expect=1).err


@pytest.mark.parametrize(
    "command",
    [
        ("token", "new"),
        ("rotate", "show"),
        ("peers", "list"),
        ("bindings", "attest", "a.example", *TARGET_ARGUMENTS),
    ],
    ids=lambda command: command[0],
)
def test_other_commands_create_no_index(new_data, cli, command):
    data = new_data()
    files = list(data.iterdir())
    assert "there is no index" in cli(*command, "--data", data, expect=1).err
    assert list(data.iterdir()) == files


@pytest.mark.parametrize("function_name", ["_install_secret", "_copy_with_recovery_pending"])
def test_killed_restore_serves_nothing_and_can_be_repeated(
    new_data, cli, tmp_path, bindings_file, function_name
):
    source, data = new_data(), new_data()
    cli("bindings", "import", bindings_file, "--data", source)
    cli("backup", tmp_path / "backup", "--data", source)
    run_and_kill(function_name, "restore", tmp_path / "backup", "--data", data)
    assert list(data.glob(".*/*/index.key"))
    assert cli("bindings", "import", bindings_file, "--data", data, expect=None).status in (1, 3)
    if function_name == "_install_secret":
        assert "did not finish" in cli("serve", "--port", 0, "--data", data, expect=1).err
    restored = cli("restore", tmp_path / "backup", "--data", data, "--accept-loss", "--json")
    assert restored.json == {"held": False, "logSize": 1}
    assert list(data.glob(".*")) == []
    assert "already" in cli("restore", tmp_path / "backup", "--data", data, expect=1).err


def test_backup_removes_only_abandoned_temporary_directories(new_data, cli, tmp_path):
    data, backups = create_index(new_data()), tmp_path / "backups"
    backups.mkdir()
    with create_temporary_directory(backups) as directory_in_use:
        run_and_kill("_copy_with_recovery_pending", "backup", backups / "monday", "--data", data)
        assert list(backups.glob(".*/*/index.key"))
        cli("backup", backups / "tuesday", "--data", data)
        assert set(backups.iterdir()) == {backups / "tuesday", directory_in_use.parent}


def test_missing_privilege_and_password_are_reported_in_one_line(cli, tmp_path, bindings_file):
    with PostgresCluster() as cluster:
        cluster.execute_sql("CREATE ROLE guest LOGIN PASSWORD 'hunter2'")
        (cluster.directory / "data/pg_hba.conf").write_text(
            "host all guest 127.0.0.1/32 scram-sha-256\nhost all all 127.0.0.1/32 trust\n"
        )
        cluster.stop()
        cluster.start()
        data, url = tmp_path / "data", cluster.get_url().replace("firsthop@", "guest:hunter2@")
        [line] = cli("serve", "--port", 0, "--data", data, "--database", url, expect=1).err.splitlines()
        cluster.execute_sql(line.partition("run: ")[2])
        cli("bindings", "import", bindings_file, "--data", data, "--database", url)
        assert "PGPASSWORD" in cli("token", "list", "--data", data, expect=1).err


@pytest.mark.parametrize("damage", [lambda data: b"text" * 5000, lambda data: data[: len(data) // 2]])
def test_damaged_database_has_its_own_code(cli, tmp_path, damage):
    path = create_index(tmp_path / "data") / "index.db"
    path.write_bytes(damage(path.read_bytes()))
    problem = cli("token", "list", "--data", path.parent, "--json", expect=1).json
    assert (problem["code"], str(path) in problem["detail"]) == ("damaged-database", True)


@pytest.mark.parametrize(
    "command",
    [("catalogue", "add"), ("bindings", "import"), ("status", "--index", "http://127.0.0.1:1", "--key")],
)
def test_missing_file_has_its_own_code(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    problem = cli(*command, "absent.json", "--json", expect=None).json
    assert (problem["code"], "absent.json" in problem["detail"]) == ("file-error", True)


def test_missing_extra_has_its_own_code(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    assert cli("mcp", expect=1).err.startswith("missing-dependency: ")
