"""An index whose database is replaced by an older copy stops once a client presents a later checkpoint."""

import shutil

import pytest

from firsthop import Auditor, PrivateKey, Publisher, Reason, Unavailable, Unverifiable
from firsthop.core import transparency_log as log_format
from firsthop.core.checkpoint_header import CHECKPOINT_HEADER, encode_checkpoints
from firsthop.index import backup, rollback_detection, transparency_log
from firsthop.index.checkpoint_signer import CheckpointSigner
from firsthop.store import database_copy
from tests.conftest import get_database_url
from tests.support.workload import CARD_MEDIA_TYPE, resolve_subject, send_request


def replace_database(source, target):
    with source.db.read() as source_connection, target.db.write() as target_connection:
        database_copy.replace_all_tables(source_connection, target_connection, lambda _: None)


def append_and_sign(index, entry=b"entry"):
    with index.db.write() as connection:
        transparency_log.append_entries(connection, [entry])
    with index.db.read() as connection:
        return CheckpointSigner(index).get_checkpoint(connection).decode()


def present_checkpoint(index, note):
    rollback_detection.check_presented_checkpoints(index, [note])
    with index.db.read() as connection:
        if index.read_identity(connection).recovery_pending:
            return "stopped"
        return "alert" if rollback_detection.has_alert(connection) else "serving"


@pytest.fixture
def copy_index(open_index, new_data):
    def create_copy(index):
        copy = open_index(secret_file=index.settings.secret_file or index.settings.data / "index.key")
        replace_database(index, copy)
        return copy

    return create_copy


@pytest.mark.parametrize("client", ["publisher", "auditor"])
def test_client_stops_a_rolled_back_server(serve, cli, tmp_path, client):
    server, key = serve(data=tmp_path / "data"), PrivateKey.generate()
    did = key.public.did
    with Publisher(server.url, key) as publisher:
        publisher.publish(did, "https://cards.example/a", CARD_MEDIA_TYPE)
    server.stop()
    shutil.copytree(server.data, tmp_path / "copy")
    server.start()
    auditor_home = tmp_path / "auditor"
    with Publisher(server.url, key) as publisher, Auditor(server.url, home=auditor_home) as auditor:
        publisher.revoke(did)
        auditor.audit()
    server.stop()
    server = serve(data=tmp_path / "copy", port=server.port)
    assert resolve_subject(server.url, did).status == 200

    with Publisher(server.url, key) as publisher, Auditor(server.url, home=auditor_home) as auditor:
        with pytest.raises((Unavailable, Unverifiable)) as error_info:
            publisher.status() if client == "publisher" else auditor.audit()
        assert error_info.value.reason == (Reason.RESTORED if client == "publisher" else Reason.FORK)
        assert resolve_subject(server.url, did).status == send_request(server.url + "/ready").status == 503
        assert "rolled back" in server.log.read_text()

        cli("restore", "--accept-loss", "--data", server.data)
        with pytest.raises(Unverifiable):
            auditor.audit()
        assert [binding.live for binding in publisher.status().bindings] == [True]
        assert b"firsthop_discarded_checkpoint_seen 1" in send_request(server.url + "/metrics").body
        assert auditor.start_over().is_dir()
        assert auditor.audit().previous_size is None


def test_closed_publisher_has_checkpoint_of_its_last_publish(serve, home):
    server, key = serve(), PrivateKey.generate()
    with Publisher(server.url, key) as publisher:
        for number in range(3):
            publisher.publish(key.public.did, f"https://cards.example/{number}", CARD_MEDIA_TYPE)
    [path] = home.glob("audit/*/publisher-checkpoint")
    assert path.read_bytes() == send_request(server.url + "/log/checkpoint").body
    for value in "", "%%%,,", encode_checkpoints(["text\n\n"]):
        assert send_request(server.url + "/log/checkpoint", headers={CHECKPOINT_HEADER: value}).status == 200


def test_only_checkpoints_after_an_accepted_loss_stop_the_index(open_index, copy_index):
    original = open_index()
    index = copy_index(original)
    first_note, second_note = append_and_sign(original), append_and_sign(original)
    append_and_sign(index, b"fork")
    assert present_checkpoint(index, first_note) == "stopped"
    backup.complete_recovery(index, accept_loss=True)
    assert [present_checkpoint(index, note) for note in (first_note, second_note)] == ["alert", "alert"]
    older_copy, later_note = copy_index(index), append_and_sign(index)
    generation_line = later_note.splitlines(keepends=True)[-1]
    assert present_checkpoint(older_copy, second_note + generation_line) == "alert"
    assert present_checkpoint(older_copy, later_note) == "stopped"
    backup.complete_recovery(older_copy, accept_loss=True)  # The clock has not advanced.
    assert present_checkpoint(older_copy, later_note) == "alert"


def test_loss_accepted_by_release_0_1_0_causes_only_an_alert(open_index, copy_index):
    original = open_index()
    index, note = copy_index(original), append_and_sign(original)
    with index.db.write() as connection:
        index.mark_recovery_complete(connection)  # That release stored nothing else.
    assert present_checkpoint(index, note) == "alert"


def test_checkpoint_of_another_key_or_url_is_ignored(open_index):
    index = open_index()
    origin, [old_key] = log_format.get_log_origin(index.identity.url), index.identity.keys

    def sign_checkpoint(origin, key):
        return log_format.sign_checkpoint(log_format.Checkpoint(origin, 5, bytes(32)), [key])

    assert present_checkpoint(index, append_and_sign(index)) == "serving"
    assert present_checkpoint(index, sign_checkpoint("staging.example/log", old_key)) == "serving"
    index.announce_successor()
    [new_key] = index.end_rotation(keep_successor=True).keys
    assert present_checkpoint(index, sign_checkpoint(origin, old_key)) == "serving"
    assert present_checkpoint(index, sign_checkpoint(origin, new_key)) == "stopped"


def test_recovery_without_loss_must_reach_the_presented_checkpoint(open_index, copy_index, cli, tmp_path):
    original = open_index()
    (tmp_path / "old").write_text(append_and_sign(original))
    index, stale_copy = copy_index(original), copy_index(original)
    assert present_checkpoint(index, note := append_and_sign(original)) == "stopped"
    command = (
        "restore",
        "--data",
        index.settings.data,
        "--secret-file",
        index.settings.secret_file,
        "--json",
    )
    assert "lacks" in cli(*command, "--checkpoint", tmp_path / "old", expect=1).json["detail"]
    for source, is_held in (stale_copy, True), (original, False):
        data = source.settings.data
        assert cli(*command, "--replay", get_database_url(data) or data).json["held"] is is_held
    assert present_checkpoint(index, note) == "serving"
