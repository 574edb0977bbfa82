"""`firsthop audit` against a faulty transparency log."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import msgspec
import pytest

from firsthop.client.receipts import ReceiptStore, get_audit_directory
from firsthop.core import transparency_log
from firsthop.core.errors import Unverifiable
from firsthop.core.keys import PrivateKey
from firsthop.core.receipts import Receipt


def create_receipts(count, prefix="true"):
    return [Receipt(position, "salt", f"{prefix} {position}") for position in range(count)]


class MockLog(BaseHTTPRequestHandler):
    def do_GET(self):
        log, path = self.server, self.path.removeprefix("/log/")
        log.requests.append(path)
        hashes = [transparency_log.hash_leaf(receipt.leaf) for receipt in log.receipts]
        if path == "checkpoint":
            checkpoint = transparency_log.Checkpoint(
                "mock.example/log", len(hashes), transparency_log.compute_merkle_root(hashes)
            )
            body = transparency_log.sign_checkpoint(checkpoint, log.keys).encode()
        else:
            tile, _ = transparency_log.parse_tile_path(path)
            span = 256**tile.level
            starts = [(tile.number * 256 + n) * span for n in range(tile.width)]
            body = b"".join(
                transparency_log.compute_merkle_root(hashes[start : start + span]) for start in starts
            )
        status, body = log.override_response(path, body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def log():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockLog) as server:
        server.url, server.keys = f"http://127.0.0.1:{server.server_port}", [PrivateKey.generate()]
        server.receipts, server.requests = create_receipts(600), []
        server.override_response = lambda path, body: (200, body)
        server.pin = server.keys[0].public.base64
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def run_audit(cli, log):
    return lambda *arguments, expect=0: (
        cli(
            "audit", "--index", log.url + "/", "--index-key", log.pin, "--json", *arguments, expect=expect
        ).json
    )


def test_appended_log_passes(log, run_audit, cli):
    assert run_audit()["previousSize"] is None
    log.receipts = create_receipts(1000)
    ReceiptStore().add_receipts(log.url, [log.receipts[5], log.receipts[999], log.receipts[5]])
    text = cli("audit", "--index", log.url, "--index-key", log.pin).out
    assert "1,000 entries" in text and "extends the 600" in text and "2 of 2 receipts" in text
    assert run_audit()["previousSize"] == 1000


@pytest.mark.parametrize(
    "new_receipts", [create_receipts(600, "other"), create_receipts(900, "other"), create_receipts(599), []]
)
def test_a_fork_or_rollback_is_reported_with_both_checkpoints(log, run_audit, new_receipts):
    first = run_audit()["checkpoint"]
    log.receipts = new_receipts
    for _ in range(2):
        problem = run_audit(expect=1)
        assert (problem["code"], problem["reason"]) == ("unverifiable", "fork")
    evidence = json.loads(Path(problem["evidence"]).read_text())
    assert evidence["earlier"] == first
    assert transparency_log.verify_checkpoint(evidence["later"], log.keys[0].public).size == len(new_receipts)
    assert run_audit("--start-over")["previousSize"] is None
    assert len(list(Path(problem["evidence"]).parents[1].glob("*/fork-*.json"))) == 1


def test_split_view_is_detected_with_another_auditors_checkpoint(log, run_audit, tmp_path):
    (tmp_path / "other-checkpoint").write_text(run_audit()["checkpoint"])
    run_audit("--checkpoint", tmp_path / "other-checkpoint")
    log.receipts = create_receipts(700, "other")
    assert (
        run_audit("--start-over", "--checkpoint", tmp_path / "other-checkpoint", expect=1)["reason"] == "fork"
    )


@pytest.mark.parametrize(
    "receipt",
    [Receipt(3, "salt", "other"), Receipt(600, "salt", "true 600"), Receipt(-1, "salt", "true 599")],
)
def test_a_receipt_that_is_not_in_the_log_fails(log, run_audit, receipt):
    ReceiptStore().add_receipts(log.url, [log.receipts[0], receipt])
    problem = run_audit(expect=1)
    assert (problem["reason"], problem["positions"]) == ("not-included", [receipt.position])


def test_tile_matching_forged_receipt_is_rejected(log, run_audit):
    forged_receipt = Receipt(0, "salt", "other")
    ReceiptStore().add_receipts(log.url, [forged_receipt])
    log.override_response = lambda path, body: (
        200,
        transparency_log.hash_leaf(forged_receipt.leaf) + body[32:] if path == "tile/0/000" else body,
    )
    assert run_audit(expect=1)["reason"] == "bad-tile"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda note: note.replace(b"\n600\n", b"\n601\n"), "bad-signature"),
        (lambda note: note.replace(b"\n600\n", b"\n0600\n"), "bad-checkpoint"),
        (lambda note: note.replace(b"\n", b"\r\n"), "bad-checkpoint"),
        (lambda note: note.partition(b"\n\n")[0] + b"\n\n", "bad-checkpoint"),
        (lambda note: b"\xff" + note, "bad-checkpoint"),
        (lambda note: b"<html>", "bad-checkpoint"),
    ],
)
def test_an_altered_checkpoint_is_refused_and_not_saved(log, run_audit, change, reason):
    log.override_response = lambda path, body: (200, change(body))
    assert run_audit(expect=1)["reason"] == reason
    assert not get_audit_directory(None, log.url).exists()


def test_audit_requires_pinned_key_and_keeps_checkpoint_after_rotation(log, run_audit):
    run_audit()
    successor = PrivateKey.generate()
    log.keys = [successor, *log.keys]
    run_audit()
    log.keys = [successor]
    assert run_audit(expect=1)["reason"] == "key-changed"
    log.pin = successor.public.base64
    assert run_audit()["previousSize"] == 600


def test_missing_tile_is_unavailable(log, run_audit):
    log.override_response = lambda path, body: (200 if path == "checkpoint" else 404, body)
    assert run_audit(expect=3)["code"] == "unavailable"


def test_index_without_log_is_reported(log, run_audit):
    log.override_response = lambda path, body: (404, b"")
    assert "serves no log" in run_audit(expect=1)["detail"]


def test_one_receipt_fetches_only_its_proof_tiles(log, run_audit):
    log.receipts = create_receipts(10_000)
    ReceiptStore().add_receipts(log.url, [log.receipts[1234]])
    run_audit()
    assert sorted(log.requests) == ["checkpoint", "tile/0/004", "tile/0/039.p/16", "tile/1/000.p/39"]


@pytest.mark.parametrize("wrap", [lambda r: r, lambda r: [r], lambda r: {"events": [], "receipts": [r]}])
def test_receipts_are_read_from_files(log, run_audit, tmp_path, wrap):
    (tmp_path / "r.json").write_bytes(b"\xef\xbb\xbf" + msgspec.json.encode(wrap(log.receipts[7])) + b"\r\n")
    assert run_audit("--receipt", tmp_path / "r.json")["receipts"] == 1


@pytest.mark.parametrize("text", ["", "{}", '{"receipts": 1}', "[" * 5000, '{"position": "1"}'])
def test_invalid_receipt_file_is_rejected(run_audit, tmp_path, text):
    (tmp_path / "r.json").write_text(text)
    assert "holds no receipts" in run_audit("--receipt", tmp_path / "r.json", expect=1)["detail"]


def test_receipt_file_is_private_and_readable_after_torn_write():
    store, url, (first, second) = ReceiptStore(), "https://index.example", create_receipts(2)
    store.add_receipts(url, [first])
    (path,) = get_audit_directory(None, url).iterdir()
    path.write_bytes(path.read_bytes() + b'\n{"position":')
    store.add_receipts(url, [second])
    assert (store.list_receipts(url), store.list_receipts("https://other.example")) == ([first, second], [])
    assert path.stat().st_mode & 0o077 == 0


def test_invalid_signature_by_known_key_invalidates_note():
    key, checkpoint = PrivateKey.generate(), transparency_log.Checkpoint("a.example/log", 1, bytes(32))
    other_keys = [PrivateKey.generate() for _ in range(20)]
    note = transparency_log.sign_checkpoint(checkpoint, [*other_keys, key])
    assert transparency_log.verify_checkpoint(note, key.public) == checkpoint
    other = transparency_log.sign_checkpoint(
        transparency_log.Checkpoint("a.example/log", 2, bytes(32)), [key]
    )
    with pytest.raises(Unverifiable):
        transparency_log.verify_checkpoint(note + other.partition("\n\n")[2], key.public)
