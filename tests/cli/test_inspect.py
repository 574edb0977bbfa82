import json

import pytest
import rfc8785

from tests.support.descriptors import (
    CATALOG,
    MCP,
    Signer,
    compute_digest,
    create_card,
    create_catalog,
    create_entry,
    create_server_card,
)
from tests.support.system import require_shared_file

URL = "https://bakery.example/card.json"


@pytest.fixture
def write_json(tmp_path):
    def write_document(document, name="descriptor.json"):
        (tmp_path / name).write_text(json.dumps(document))
        return tmp_path / name

    return write_document


@pytest.fixture
def run_inspect(cli, sandbox):
    return lambda *arguments, expect=0: cli("inspect", *arguments, *sandbox.client_arguments, expect=expect)


def test_inspect_distinguishes_target_failures(run_inspect, sandbox):
    def inspect_response(expect, *page, **details):
        sandbox.site.put(URL, *page, **details)
        return run_inspect(URL, "--json", "--timeout", 0.3 if "delay" in details else 10, expect=expect).json

    valid = inspect_response(0, create_card())
    assert (valid["kind"], valid["checked"]) == ("a2a-agent-card", [])
    assert [request.url for request in sandbox.site.requests] == [URL]  # the agent itself was not tried
    assert (
        inspect_response(1, "<html>Welcome</html>", headers={"Content-Type": "text/html"})["reason"] == "html"
    )
    assert inspect_response(1, "", 404)["code"] == "not-found"
    protected = inspect_response(1, "", 401, {"WWW-Authenticate": "Bearer"})
    assert (protected["code"], "requires credentials" in protected["detail"]) == ("unauthorized", True)
    assert inspect_response(3, create_card(), delay=5)["reason"] == "timeout"


def test_media_type_aliases_are_canonicalized(run_inspect, write_json):
    document = create_catalog(
        create_entry("urn:ai:bakery.example:old", create_server_card(), "application/mcp-server+json"),
        create_entry("urn:air:bakery.example:new", create_server_card(), MCP),
        create_entry("novel", "https://bakery.example/n", "application/x-novel+json"),
    )
    listed = run_inspect(write_json(document), "--json").json["entries"]
    assert [item["type"] for item in listed] == [MCP, MCP, "application/x-novel+json"]
    assert [item["identifier"] for item in listed] == [item["identifier"] for item in document["entries"]]


def test_signature_covers_published_media_type(run_inspect, write_json, sandbox):
    signer = Signer()
    signer.publish_did_document(sandbox.site)
    old = create_entry("urn:ai:bakery.example:old", create_server_card(), "application/mcp-server+json")
    path = write_json(signer.add_endorsement(create_catalog(old), "ai-catalog+jws"))
    assert (
        "covers the whole catalog"
        in run_inspect(path, "--trust-issuer", signer.did, "--require-signature").out
    )


def test_real_files_are_inspected_without_requests(run_inspect, sandbox):
    for path in require_shared_file("data/descriptors").glob("*/*.json"):
        refused = "not-a-card" in path.name
        assert run_inspect(path, expect=int(refused)).out.startswith("kind") != refused
    assert sandbox.site.requests == []


def test_redirect_is_reported_and_not_followed(run_inspect, sandbox):
    sandbox.site.put(URL, "", 301, {"Location": "https://www.bakery.example/card.json"})
    assert "https://www.bakery.example/card.json" in run_inspect(URL, expect=1).err
    assert len(sandbox.site.requests) == 1


def test_wrong_content_type_is_a_warning(run_inspect, sandbox):
    sandbox.site.put(URL, create_card(), headers={"Content-Type": "text/plain"})
    assert run_inspect(URL, "--json").json["warnings"] == ["it is served as 'text/plain', not as JSON"]


def test_trust_key_verifies_card_and_error_includes_kind(run_inspect, write_json):
    signer = Signer()
    key, signed = write_json(signer.jwk, "key.jwk"), signer.sign_card(create_card())
    assert "covers the whole card" in run_inspect(write_json(signed), "--trust-key", key).out
    error = run_inspect(write_json(signed | {"version": "2"}), "--trust-key", key, "--json", expect=1).json
    assert (error["code"], error["kind"]) == ("unverifiable", "a2a-agent-card")
    assert "no file" in run_inspect(write_json(signed), "--trust-key", "absent.jwk", expect=1).err


def test_inline_catalog_entries_are_inspected(run_inspect, write_json):
    inner = create_catalog(
        create_entry("local", create_card("http://localhost:1")),
        create_entry("mislabelled", create_server_card()),
    )
    stdout = run_inspect(write_json(create_catalog(create_entry("inner", inner, CATALOG)))).out
    assert "loopback" in stdout
    assert "listed as a2a-agent-card, but is mcp-server" in stdout
    assert (
        "not the expected"
        in run_inspect(
            write_json(create_catalog(create_entry("a", create_card(), digest=compute_digest(b"")))), expect=1
        ).err
    )


def test_entry_signature_does_not_cover_catalog(run_inspect, write_json, sandbox):
    signer = Signer()
    signer.publish_did_document(sandbox.site)
    listed = create_entry("a", create_card(), digest=compute_digest(rfc8785.dumps(create_card())))
    path = write_json(create_catalog(listed | {"trustManifests": [signer.create_manifest(listed)]}))
    assert "the publisher endorses this content" in run_inspect(path).out
    run_inspect(path, "--trust-issuer", signer.did, "--require-signature", expect=1)


def test_control_characters_in_document_are_escaped(run_inspect, write_json):
    stdout = run_inspect(write_json(create_card(name="A\nchecked   all\x1b[2J"))).out
    assert "\nchecked" not in stdout
    assert "\x1b" not in stdout


def test_index_documents_refer_to_verify_command(run_inspect, serve):
    index = serve().url
    for path, kind in [
        ("/.well-known/agent-marketplace", "discovery-document"),
        ("/.well-known/ai-market.json", "discovery-document"),
        ("/catalogue", "signed-catalogue"),
    ]:
        report = run_inspect(index + path, "--json").json
        assert (report["kind"], "firsthop verify" in report["advice"]) == (kind, True)


def test_oversized_file_is_rejected(run_inspect, write_json):
    assert (
        run_inspect(write_json(create_card(description="x" * 2**22)), "--json", expect=1).json["reason"]
        == "too-large"
    )


def test_subject_argument_refers_to_resolve_command(run_inspect):
    assert "firsthop resolve" in run_inspect("bakery.example", expect=2).err
