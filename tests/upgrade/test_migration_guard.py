"""A migration, added for this test only, must not run under a server of the previous release."""

import shutil

from firsthop.store import schema


def test_migration_waits_for_the_old_server_to_stop(
    create_deployment, old_release, cli, tmp_path, monkeypatch
):
    directory = shutil.copytree(schema.MIGRATIONS_DIRECTORY, tmp_path / "migrations")
    (directory / "9000_notes.sql").write_text("CREATE TABLE notes (body TEXT)")
    monkeypatch.setattr(schema, "MIGRATIONS_DIRECTORY", directory)
    deployment = create_deployment(old_release)
    command = ("token", "list", "--data", deployment.data_directory)
    with deployment.run_server():
        assert "stop all of its servers" in cli(*command, expect=1).err
        assert deployment.send_request("GET", "/ready").status_code == 200
        deployment.run_operator("token", "list")
    cli(*command)
    assert "newer firsthop" in deployment.run_operator("token", "list", expect=1)["detail"]
