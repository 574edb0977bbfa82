"""`firsthop publish` reads its target before it signs."""

import pytest

from tests.support.publishing import CARD, MCP, URL
from tests.support.registry_simulator import create_card


@pytest.fixture(scope="module")
def server(serve_module):
    return serve_module()


@pytest.fixture
def run_publish(cli, server, sandbox):
    did = cli("key", "new").out.strip()

    def publish_target(*options, target=URL, expect=0):
        arguments = "--index", server.url, "--json", *sandbox.client_arguments
        return cli("publish", did, "--target", target, *options, *arguments, expect=expect)

    return publish_target


def test_target_type_is_inferred(run_publish, sandbox):
    sandbox.site.put(URL, create_card())
    result = run_publish()
    assert (result.json["targetType"], result.json["warnings"]) == (CARD, [])
    assert run_publish(target="dns:_index._agents.a.example").json["targetType"].endswith("dns-aid+json")


def test_contradicting_descriptor_is_refused_before_signing(run_publish, sandbox, cli, server):
    sandbox.site.put(URL, create_card())
    problem = run_publish("--target-type", MCP, expect=1).json
    assert problem["reason"] == "wrong-type"
    assert CARD in problem["detail"]
    assert cli("status", "--index", server.url, "--json", expect=None).json["bindings"] == []


@pytest.mark.parametrize(
    ("response", "options", "expected"),
    [
        ({"body": "", "status": 404}, (), "answered 404"),
        ({"body": "", "status": 503}, (), "answered 503"),
        ({"body": "<!doctype html><html>"}, (), "HTML"),
        ({"body": create_card(), "delay": 60}, (), "within 3 s"),
        ({"body": {"name": "Orders", "skills": [], "capabilities": {}}}, (), "no endpoint"),
        ({"body": create_card()}, ("--target-digest", "sha256:" + "0" * 64), "digest"),
    ],
)
def test_unusable_target_is_only_a_warning(run_publish, sandbox, response, options, expected):
    sandbox.site.put(URL, **response)
    result = run_publish("--target-type", CARD, *options)
    [warning] = result.json["warnings"]
    assert expected in warning
    assert f"Warning: {warning}" in result.err


def test_private_target_is_only_a_warning(run_publish, sandbox):
    result = run_publish("--target-type", CARD, target=f"https://127.0.0.1:{sandbox.https_port}/card.json")
    assert "could not be read" in result.err
    assert sandbox.site.requests == []


def test_type_without_a_reader_is_not_contradicted(run_publish, sandbox):
    sandbox.site.put(URL, create_card())
    assert run_publish("--target-type", "application/json").json["warnings"] == []


def test_unreadable_target_needs_a_type(run_publish):
    assert "--target-type" in run_publish(expect=1).json["detail"]


@pytest.mark.parametrize("options", [("--no-fetch",), ("--method", "gateway")])
def test_no_fetch_and_gateway_send_no_request(run_publish, sandbox, options):
    sandbox.site.put(URL, create_card())
    assert run_publish("--target-type", MCP, *options).json["targetType"] == MCP
    assert "--target-type" in run_publish(*options, expect=2).json["detail"]
    assert sandbox.site.requests == []
