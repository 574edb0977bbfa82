"""The publisher's commands, against a running index."""

import random
import re
import stat

import httpx
import pytest
from msgspec.structs import replace

from firsthop.core.keys import PrivateKey
from firsthop.core.statements import sign_statement, verify_statement
from firsthop.evidence.model import build_token_audience
from tests.support.issuer import Issuer, TrustDomain
from tests.support.publishing import CARD, URL, get_mailed_code, publish_domain_proof

TARGET_ARGUMENTS = ("--target", URL, "--target-type", CARD, "--no-fetch")


@pytest.fixture(scope="module")
def sandbox(sandbox_module):
    return sandbox_module


@pytest.fixture(scope="module")
def issuer(sandbox):
    return Issuer(sandbox)


@pytest.fixture(scope="module")
def trust_domain(tmp_path_factory):
    return TrustDomain(tmp_path_factory.mktemp("spiffe"))


@pytest.fixture(scope="module")
def server(serve_module, sandbox, trust_domain):
    return serve_module(*sandbox.server_arguments, *trust_domain.arguments)


@pytest.fixture
def index_arguments(server):
    return "--index", server.url


@pytest.fixture
def did(cli):
    """The did:key of a new default key."""
    return cli("key", "new").out.strip()


@pytest.fixture
def resolve_subject(cli, index_arguments, sandbox):
    def run_resolve(subject, expect=0):
        return cli(
            "resolve",
            subject,
            *index_arguments,
            "--no-fetch",
            "--json",
            *sandbox.client_arguments,
            expect=expect,
        ).json

    return run_resolve


def test_key_new_prints_only_did_and_never_overwrites(cli, tmp_path):
    file = tmp_path / "a.key"
    printed = cli("key", "new", file).out
    assert re.fullmatch(r"did:key:z6Mk\w+\n", printed)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert "never overwritten" in cli("key", "new", file, expect=1).err
    assert cli("key", "show", file).out == printed


def test_first_publish_prints_proof_and_succeeds_once_it_is_served(
    cli, index_arguments, sandbox, resolve_subject
):
    first = cli("publish", " Onboard.Example. ", *TARGET_ARGUMENTS, *index_arguments, expect=1)
    assert "Made the key" in first.err
    proof_url, content = re.search(r"    (https://\S+)\n\n    (.*)\n", first.out).groups()
    assert "pending" in cli("status", *index_arguments).out

    sandbox.site.put(proof_url, "<html>Not quite</html>")
    assert "HTML page" in cli("publish", "onboard.example", *TARGET_ARGUMENTS, *index_arguments, expect=3).err
    sandbox.site.put(proof_url, content)
    assert (
        "Published onboard.example"
        in cli("publish", "onboard.example", *TARGET_ARGUMENTS, *index_arguments).out
    )
    assert resolve_subject("onboard.example")["target"]["targetUrl"] == URL
    assert "1 proved to be in the log" in cli("history", *index_arguments).out


@pytest.mark.parametrize(
    "subject_kind",
    ["domain", "agent-name", "email", "uri", "urn", "did-key", "did-web", "platform", "workload"],
)
def test_each_type_is_published_resolved_and_revoked(
    subject_kind, cli, index_arguments, did, server, sandbox, issuer, trust_domain, resolve_subject
):
    domain, evidence = f"{subject_kind}.example", ()
    subject = {
        "domain": domain,
        "agent-name": f"orders@{domain}",
        "email": f"john@{domain}",
        "uri": f"https://{domain}/agents/a",
        "urn": f"urn:air:{domain}:billing:v2",
        "did-key": did,
        "did-web": f"did:web:{domain}",
        "platform": "github:acme/agent",
        "workload": "spiffe://prod.example/api",
    }[subject_kind]
    if subject_kind in ("domain", "agent-name", "uri", "urn"):
        publish_domain_proof(sandbox, domain, server.url, did, by="file" if subject_kind == "uri" else "txt")
    elif subject_kind != "did-key":
        [step] = cli("publish", subject, *TARGET_ARGUMENTS, *index_arguments, "--json", expect=1).json[
            "steps"
        ]
        if subject_kind == "did-web":
            sandbox.site.put(step["where"], step["content"])
        elif subject_kind == "email":
            evidence = "--code", get_mailed_code(sandbox)
        else:
            token_issuer = issuer if subject_kind == "platform" else trust_domain
            evidence = "--token", token_issuer.issue_token(build_token_audience(server.url, did))

    published = cli("publish", subject, *TARGET_ARGUMENTS, *index_arguments, *evidence, "--json").json
    assert published["subjectType"] == subject_kind.removesuffix("-key").removesuffix("-web")
    assert resolve_subject(subject)["target"]["targetUrl"] == URL
    cli("revoke", subject, *index_arguments)
    assert resolve_subject(subject, expect=1)["code"] == "revoked"
    assert [binding["status"] for binding in cli("status", *index_arguments, "--json").json["bindings"]] == [
        "revoked"
    ]


def test_a_workflow_publishes_with_no_stored_secret(
    cli, index_arguments, sandbox, issuer, monkeypatch, resolve_subject
):
    issuer.add_repository("acme/workflow", id=7)
    for name, value in issuer.create_job_environment(repository="acme/workflow", repository_id="7").items():
        monkeypatch.setenv(name, value)
    cli("publish", "github:Acme/Workflow", *TARGET_ARGUMENTS, *index_arguments, *sandbox.client_arguments)
    assert resolve_subject("github:acme/workflow")["target"]["targetUrl"] == URL


def test_delegation_suspension_and_key_migration(
    cli, index_arguments, did, server, sandbox, resolve_subject, tmp_path
):
    host_key, new_key, orders = tmp_path / "host.key", tmp_path / "new.key", "orders@split.example"
    host, new = (cli("key", "new", file).out.strip() for file in (host_key, new_key))
    publish_domain_proof(sandbox, "split.example", server.url, did)
    cli("delegate", orders, "--to", host, "--expires", "90d", *index_arguments)
    cli("publish", orders, *TARGET_ARGUMENTS, *index_arguments, "--key", host_key)
    cli("suspend", orders, *index_arguments)
    assert resolve_subject(orders, expect=1)["code"] == "suspended"
    cli("reactivate", orders, *index_arguments)
    assert resolve_subject(orders)["binding"]["publisher"]["identifier"] == host
    cli("undelegate", orders, "--to", host, *index_arguments)
    assert resolve_subject(orders, expect=1)["code"] == "revoked"

    cli("publish", "split.example", *TARGET_ARGUMENTS, "--ttl", 60, *index_arguments)
    assert new in cli("key", "migrate", "--to", new_key, *index_arguments, expect=1).out
    publish_domain_proof(sandbox, "split.example", server.url, did, new)
    cli("key", "migrate", "--to", new_key, *index_arguments)
    cli("key", "bar", *index_arguments)
    target = resolve_subject("split.example")["binding"]
    assert (target["publisher"]["identifier"], target["ttl"], "ownerChangedAt" in target) == (new, 60, False)
    cli("renew", "split.example", *index_arguments, "--key", new_key)
    cli("erase", "split.example", *index_arguments, "--key", new_key)
    assert resolve_subject("split.example", expect=1)["code"] == "not-found"


def test_revoke_by_unauthorized_key_is_rejected(cli, index_arguments, did, tmp_path):
    cli("publish", did, *TARGET_ARGUMENTS, *index_arguments)
    cli("key", "new", tmp_path / "other.key")
    assert (
        cli("revoke", did, *index_arguments, "--key", tmp_path / "other.key", "--json", expect=1).json["code"]
        == "unauthorized"
    )


def test_revoke_succeeds_after_high_sequence(cli, index_arguments, did, server, sandbox):
    publish_domain_proof(sandbox, "far.example", server.url, did, lowest=2**50)
    assert (
        cli("publish", "far.example", *TARGET_ARGUMENTS, *index_arguments, "--json").json["sequence"] == 2**50
    )
    assert cli("revoke", "far.example", *index_arguments, "--json").json["bindings"][0]["status"] == "revoked"


def test_options_come_from_the_environment_and_failures_have_their_exit_status(cli, did, server, monkeypatch):
    assert cli("publish", did, *TARGET_ARGUMENTS, "--json", expect=2).json["code"] == "malformed-request"
    assert (
        cli("publish", did, *TARGET_ARGUMENTS, "--index", "http://127.0.0.1:1", "--json", expect=3).json[
            "code"
        ]
        == "unavailable"
    )
    monkeypatch.setenv("FIRSTHOP_INDEX", f" localhost:{server.port}/ ")
    monkeypatch.setenv("FIRSTHOP_TARGET_TYPE", CARD)
    assert (
        cli("publish", did, "--target", URL, "--no-fetch", "--json").json["authority"]["issuer"] == server.url
    )


def test_email_is_rejected_without_mail_server(cli, serve, sandbox, did):
    server_without_mail = serve(*sandbox.client_arguments)
    assert (
        "no mail server"
        in cli(
            "publish", "mailto:a@b.example", *TARGET_ARGUMENTS, "--index", server_without_mail.url, expect=1
        ).err
    )


def test_an_acknowledged_write_survives_kill_9(cli, serve, did):
    server = serve()
    for command, status in [(("publish", did, *TARGET_ARGUMENTS), 200), (("revoke", did), 410)]:
        cli(*command, "--index", server.url)
        server.kill()
        server.start()
        assert httpx.post(server.url + "/resolve", json={"identity": did}).status_code == status


def test_operator_commands_change_attested_binding(cli, server, resolve_subject):
    data, subject = ("--data", server.data), "urn:isbn:0451450523"
    cli("bindings", "attest", subject, "--target", URL, "--target-type", CARD, *data)
    assert resolve_subject(subject)["binding"]["authority"]["type"] == "operator-attestation"
    cli("bindings", "suspend", subject, "--reason", "a complaint", *data)
    assert "a complaint" in cli("bindings", "show", subject, *data).out
    cli("bindings", "reinstate", subject, *data)
    cli("bindings", "revoke", subject, *data)
    assert resolve_subject(subject, expect=1)["code"] == "revoked"
    cli("bindings", "attest", subject, "--target", URL, "--target-type", CARD, *data)
    assert resolve_subject(subject)["target"]["targetUrl"] == URL
    cli("bindings", "erase", subject, *data)
    assert "no binding" in cli("bindings", "suspend", subject, "--reason", "x", *data, expect=1).err


@pytest.mark.parametrize("status", [302, 403, 200])
def test_bare_address_is_email_for_any_response_from_provider(cli, index_arguments, did, sandbox, status):
    address = f"john@provider{status}.example"
    sandbox.site.put(f"https://provider{status}.example/.well-known/proof.json", "<html>", status=status)
    assert "--code" in cli("publish", address, *TARGET_ARGUMENTS, *index_arguments, expect=1).out
    cli("publish", address, *TARGET_ARGUMENTS, *index_arguments, "--code", get_mailed_code(sandbox))
    assert [
        binding["subjectType"] for binding in cli("status", *index_arguments, "--json").json["bindings"]
    ] == ["email"]


def test_a_new_key_revokes_a_mailbox_by_its_bare_address(
    cli, index_arguments, did, sandbox, resolve_subject, tmp_path
):
    address, new = "john@lost.example", ("--key", tmp_path / "new.key")
    cli("publish", address, *TARGET_ARGUMENTS, *index_arguments, expect=1)
    cli("publish", address, *TARGET_ARGUMENTS, *index_arguments, "--code", get_mailed_code(sandbox))
    cli("key", "new", new[1])
    assert "--code" in cli("revoke", address, *index_arguments, *new, expect=1).out
    cli("revoke", address, *index_arguments, *new, "--code", get_mailed_code(sandbox))
    assert resolve_subject(address, expect=1)["code"] == "revoked"


def test_migrate_rejects_statement_not_signed_by_old_key(
    cli, index_arguments, did, server, sandbox, tmp_path
):
    new, attacker_key = cli("key", "new", tmp_path / "new.key").out.strip(), PrivateKey.generate()
    publish_domain_proof(sandbox, "moving.example", server.url, did, new)
    genuine_statement = cli("publish", "moving.example", *TARGET_ARGUMENTS, *index_arguments, "--json").json[
        "statement"
    ]
    forged_statement = replace(
        verify_statement(genuine_statement).statement, target_url="https://attacker.example/card.json"
    )
    report = cli("status", *index_arguments, "--json").out.replace(
        genuine_statement, sign_statement(attacker_key, forged_statement)
    )
    sandbox.site.put("https://malicious.example/statements", report)
    malicious_index_arguments = (
        "--index",
        "https://malicious.example",
        "--index-key",
        attacker_key.public.base64,
        *sandbox.client_arguments,
    )
    error = cli(
        "key", "migrate", "--to", tmp_path / "new.key", *malicious_index_arguments, "--json", expect=1
    ).json
    assert error["reason"] == "statement-mismatch"


def test_the_longest_spiffe_id_is_stored(cli, index_arguments, did, server, trust_domain, resolve_subject):
    subject = "spiffe://prod.example/" + random.Random(1).randbytes(1013).hex()
    token = trust_domain.issue_token(build_token_audience(server.url, did), sub=subject)
    cli("publish", subject, *TARGET_ARGUMENTS, *index_arguments, "--token", token)
    assert resolve_subject(subject)["subject"] == subject


def test_non_utf8_credential_is_rejected(cli, index_arguments, did, tmp_path):
    (tmp_path / "token").write_bytes(b"\xff\xfe")
    for credential_arguments in (("--code", "\udcff"), ("--token-file", tmp_path / "token")):
        error = cli(
            "publish",
            "mailto:ann@mail.example",
            *TARGET_ARGUMENTS,
            *index_arguments,
            *credential_arguments,
            "--json",
            expect=1,
        )
        assert error.json["reason"] == "bad-code"


def test_unwritable_home_does_not_hide_a_committed_write(cli, server, index_arguments, did, home, caplog):
    (home / "audit").write_text("")  # permissions would not stop root from creating the directory
    cli("publish", did, *TARGET_ARGUMENTS, *index_arguments)
    assert cli("revoke", did, *index_arguments, "--json").json["bindings"][0]["status"] == "revoked"
    assert caplog.text.count("receipts were not saved") == 2


def test_recheck_withdraws_a_key_at_once_and_needs_no_key(cli, sandbox, server, index_arguments, did, home):
    domain, url = "recheck.example", "https://recheck.example/.well-known/proof.json"
    publish_domain_proof(sandbox, domain, server.url, did, by="file")
    cli("publish", domain, *TARGET_ARGUMENTS, *index_arguments)
    (home / "publisher.key").unlink()
    resolve_arguments = (
        "resolve",
        domain,
        "--no-fetch",
        "--json",
        *index_arguments,
        *sandbox.client_arguments,
    )
    assert did in cli("recheck", f"orders@{domain}", *index_arguments).out
    sandbox.site.put(url, "", 503)
    cli("recheck", domain, *index_arguments, expect=3)
    sandbox.site.put(url, "", 403)
    assert "stay authorized until" in cli("recheck", domain, *index_arguments).out
    cli(*resolve_arguments)
    sandbox.site.put(url, {"firsthop": []})
    assert cli("recheck", domain, *index_arguments, "--json").json["result"] == "removed"
    assert cli(*resolve_arguments, expect=1).json["code"] == "unverifiable"


def test_file_instructions_mention_github_pages(cli, index_arguments):
    result = cli("publish", "pages.example", *TARGET_ARGUMENTS, *index_arguments, expect=1)
    assert result.out.count("include-hidden-files: true") == 1
