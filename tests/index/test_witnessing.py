"""A served index, aics-witness, and `firsthop audit` with a policy."""

import socket
import time

import httpx
import pytest

from firsthop import PrivateKey, Publisher
from firsthop.demo.index_process import reserve_port
from firsthop.demo.sandbox import SiteResponse
from firsthop.index.services import Services
from firsthop.store import witness_store
from tests.support.system import wait_until
from tests.support.witnesses import Cosigner, WitnessProcess

SHORT_INTERVAL = ("--limit", "witness_interval=0.2")


def publish_bindings(url, count, home=None):
    for _ in range(count):
        with Publisher(url, PrivateKey.generate(), home=home) as publisher:
            publisher.publish(publisher.did, "https://cards.example/a", "application/a2a-agent-card+json")


def read_metrics(server):
    return httpx.get(f"{server.url}/metrics").text


def wait_until_cosigned(server, size):
    def is_cosigned():
        note = httpx.get(f"{server.url}/log/checkpoint").text
        return f"\n{size}\n" in note and "— witness.example" in note

    wait_until(is_cosigned)


@pytest.fixture
def witness(tmp_path):
    process = WitnessProcess(tmp_path / "witness", "witness.example")
    yield process
    process.stop()


@pytest.fixture
def start_witnessed_index(serve, cli, witness, tmp_path):
    def start_index(*arguments):
        server = serve("--witness", witness.setting, *SHORT_INTERVAL, *arguments, port=reserve_port())
        log_key = cli("audit", "--index", server.url, "--json").json["verifierKey"]
        witness.add_log(log_key)
        witness.start()
        (tmp_path / "policy").write_text(
            f"log {log_key}\nwitness w {witness.verifier_key} {witness.url}\nquorum w\n"
        )
        return server

    return start_index


def test_audit_enforces_quorum_and_age_and_proof_verifies_offline(
    start_witnessed_index, witness, cli, tmp_path
):
    server, policy = start_witnessed_index(), ("--policy", tmp_path / "policy")
    audit_command = ("audit", "--index", server.url, *policy, "--json")
    for size in (2, 5):
        publish_bindings(server.url, 2 if size == 2 else 3)
        wait_until_cosigned(server, size)
        result = cli(*audit_command).json
        assert (result["witnessedSize"], list(result["witnesses"])) == (size, ["w"])
    assert cli(*audit_command, "--max-age", "0s", expect=1).json["reason"] == "no-quorum"
    export_command = ("tlog-proof", "export", tmp_path / "proofs", "--index", server.url, *policy, "--json")
    assert len(cli(*export_command).json["files"]) == 5

    witness.stop()
    publish_bindings(server.url, 1)
    result = cli(*audit_command).json
    assert (result["size"], result["witnessedSize"]) == (6, 5)
    assert "position 5" in cli(*export_command, expect=3).json["detail"]

    server.stop()
    proof_path = tmp_path / "proofs" / "3.tlog-proof"
    verify_command = ("tlog-proof", "verify", proof_path, *policy, "--json")
    proof_text = proof_path.read_text()
    for text in (proof_text, proof_text.replace("\n", "\r\n")):
        proof_path.write_bytes(text.encode())
        assert '"event":"published"' in cli(*verify_command).json["receipt"]["record"]
    proof_path.write_text(proof_text.replace("index 3", "index 2"))
    assert cli(*verify_command, expect=1).json["reason"] == "not-included"
    proof_path.write_text(proof_text.partition("— witness.example")[0])
    assert cli(*verify_command, expect=1).json["reason"] == "no-quorum"


def test_split_view_is_reported_to_operator_and_new_auditor(
    start_witnessed_index, serve, new_data, witness, cli, tmp_path, monkeypatch
):
    server = start_witnessed_index()
    publish_bindings(server.url, 1)
    wait_until_cosigned(server, 1)
    cli("backup", tmp_path / "backup", "--data", server.data)
    publish_bindings(server.url, 2)
    wait_until_cosigned(server, 3)
    server.stop()

    fork_data = new_data()
    cli("restore", tmp_path / "backup", "--accept-loss", "--data", fork_data)
    fork = serve("--witness", witness.setting, *SHORT_INTERVAL, data=fork_data, port=server.port)
    monkeypatch.setenv("FIRSTHOP_HOME", str(tmp_path / "other-home"))
    publish_bindings(fork.url, 3)

    # The second history is consistent in itself, and its cosigned prefix is recent.
    assert cli("audit", "--index", fork.url, "--json").json["size"] == 4
    error = cli("audit", "--index", fork.url, "--policy", tmp_path / "policy", "--json", expect=1).json
    assert error["reason"] == "fork"
    wait_until(lambda: f'firsthop_witness_fork{{witness="{witness.url}"}} 1.0' in read_metrics(fork))
    wait_until(lambda: "not a prefix of this log" in fork.log.read_text())


def test_unresponsive_witness_does_not_block_writes_or_other_witness(start_witnessed_index):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = start_witnessed_index(
            "--witness", f"{url}={Cosigner('silent.example').verifier_key}", "--limit", "fetch_seconds=2"
        )
        publish_bindings(server.url, 2)
        wait_until_cosigned(server, 2)
        assert f'firsthop_witness_age_seconds{{witness="{url}"}} +Inf' in read_metrics(server)


def test_invalid_witness_setting_prevents_start(cli, tmp_path):
    for setting, cause in [("https://w.example", "URL=VKEY"), ("https://w.example=key", "NAME+ID")]:
        assert cause in cli("serve", "--data", tmp_path / "data", "--witness", setting, expect=1).err
    assert not (tmp_path / "data").exists()


@pytest.fixture
async def submit_checkpoint(open_index, sandbox):
    """Submit to a mock witness that responds with `create_response(cosigner, note)`, and return its state."""
    cosigner, url = Cosigner("mock.example"), "https://witness.example/prefix"
    index = open_index(witnesses=(f"{url}={cosigner.verifier_key}",), network=sandbox.network)
    services = Services(index)

    async def submit_to_mock(create_response):
        sandbox.site.set_handler(
            f"{url}/add-checkpoint",
            lambda request: create_response(cosigner, request.body.decode().partition("\n\n")[2]),
        )
        await services.witness_submitter.submit_checkpoint()
        return (await index.db.run_read_transaction(witness_store.get_witnessing)).witnesses[url]

    yield submit_to_mock
    await services.aclose()


def create_valid_response(cosigner, note):
    return SiteResponse(cosigner.create_line(note, int(time.time())))


@pytest.mark.parametrize(
    ("create_response", "cause", "reports_fork"),
    [
        (lambda *_: SiteResponse("0\n", 409), "different root", True),
        (lambda *_: SiteResponse("7\n", 409), "has cosigned 7 entries", True),
        (lambda *_: SiteResponse("", 404), "verifierKey", False),
        (lambda *_: SiteResponse("<html>", 409), "status 409", False),
        (lambda *_: SiteResponse("<html>"), "not a signed note", False),
        (
            lambda _, note: SiteResponse(Cosigner("mock.example").create_line(note, 1)),
            "no cosignature",
            False,
        ),
        (lambda cosigner, note: create_valid_response(cosigner, "other" + note), "is invalid", False),
    ],
)
async def test_faulty_witness_is_recorded_until_it_cosigns(
    submit_checkpoint, create_response, cause, reports_fork
):
    state = await submit_checkpoint(create_response)
    assert (cause in state.error, state.reports_fork, state.cosigned_at) == (True, reports_fork, None)
    assert (await submit_checkpoint(lambda *_: SiteResponse("", 503))).reports_fork == reports_fork
    state = await submit_checkpoint(create_valid_response)
    assert (state.error, state.reports_fork) == (None, False)


async def test_idle_log_is_submitted_again_after_refresh_interval(submit_checkpoint, sandbox, clock):
    first_state = await submit_checkpoint(create_valid_response)
    assert await submit_checkpoint(create_valid_response) == first_state
    clock.advance(601)
    assert (await submit_checkpoint(create_valid_response)).cosigned_at > first_state.cosigned_at
    assert len(sandbox.site.requests) == 2
