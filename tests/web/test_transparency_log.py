"""Tests of the transparency log routes, with Go's verifier and with Auditor."""

import os
import subprocess
from pathlib import Path

import pytest

from firsthop.client.audit import Auditor
from firsthop.core import transparency_log as log_format
from firsthop.core.keys import PrivateKey
from firsthop.core.receipts import compute_commitment
from firsthop.index import transparency_log
from tests.support.system import require_program, skip_or_fail
from tests.support.workload import Workload, send_request

GO_PATH = Path("/usr/share/gocode")


@pytest.fixture(scope="module")
def go_verifier(tmp_path_factory):
    if not (GO_PATH / "src/golang.org/x/mod").exists():
        skip_or_fail("needs Debian's golang-golang-x-mod-dev")
    executable = tmp_path_factory.mktemp("go") / "verify"
    environment = os.environ | {"GO111MODULE": "off", "GOPATH": str(GO_PATH), "GOFLAGS": ""}
    command = [require_program("go"), "build", "-o", executable, Path(__file__).with_name("verify.go")]
    subprocess.run(command, env=environment, check=True)
    return lambda *arguments: subprocess.run([executable, *arguments], capture_output=True, text=True)


def extend_log(index, size):
    with index.db.write() as connection:
        transparency_log.append_entries(
            connection,
            [
                compute_commitment("salt", str(n))
                for n in range(transparency_log.get_tree_size(connection), size)
            ],
        )


def test_go_verifier_accepts_every_tree_size(go_verifier, serve, open_index):
    server = serve()
    index, previous_checkpoints = open_index(server.data), []
    with Auditor(server.url) as auditor:
        assert auditor.audit().size == 0
        for size in (1, 255, 256, 257, 70_000):
            extend_log(index, size)
            audit = auditor.audit()
            process = go_verifier(server.url + "/log", audit.verifier_key, *previous_checkpoints)
            assert (process.stdout, process.stderr) == (f"{size}\n", "")
            previous_checkpoints.append(audit.checkpoint)

    origin = log_format.get_log_origin(server.url)
    forked_checkpoint = log_format.sign_checkpoint(
        log_format.Checkpoint(origin, 256, bytes(32)), index.identity.keys
    )
    assert go_verifier(server.url + "/log", audit.verifier_key, forked_checkpoint).returncode == 1
    unrelated_key = log_format.format_verifier_key(origin, PrivateKey.generate().public)
    assert go_verifier(server.url + "/log", unrelated_key).returncode == 1
    successor_key = log_format.format_verifier_key(origin, index.announce_successor().keys[1].public)
    for key in (audit.verifier_key, successor_key):
        assert go_verifier(server.url + "/log", key).returncode == 0


def test_tiles_conform_to_tlog_tiles(serve, open_index):
    server = serve()
    extend_log(open_index(server.data), 300)
    checkpoint = send_request(server.url + "/log/checkpoint")
    assert checkpoint.headers["content-type"] == "text/plain; charset=utf-8"
    assert checkpoint.headers["cache-control"] == "no-cache"
    sizes = {"0/000": 8192, "0/000.p/7": 224, "0/001.p/44": 1408, "1/000.p/1": 32, "entries/001.p/2": 90}
    for path, size in sizes.items():
        tile = send_request(f"{server.url}/log/tile/{path}")
        assert (tile.status, len(tile.body)) == (200, size)
        assert "immutable" in tile.headers["cache-control"]
    for path in ("0/001", "0/001.p/45", "1/000.p/2", "2/000.p/1", "7/x999/x999/x999/x999/x999/999", "../x"):
        response = send_request(f"{server.url}/log/tile/{path}")
        assert (response.status, response.headers["cache-control"]) == (404, "no-store")


def test_log_contains_no_subject_and_stays_consistent_after_erasure(serve, home):
    server = serve()
    workload = Workload(server.url, home)
    publisher = workload.run_publisher(server.url, "publish", "revoke")
    size = workload.verify_durability(server.url).size
    entries = send_request(f"{server.url}/log/tile/entries/000.p/{size}").body
    assert len(entries) == 45 * size
    assert publisher.subject.encode() not in entries
    assert send_request(server.url + "/statements", publisher.build_submission("erase", 3)).status == 200
    with Auditor(server.url) as auditor:
        audit = auditor.audit(workload.receipts)
    assert audit.size > audit.previous_size == size
