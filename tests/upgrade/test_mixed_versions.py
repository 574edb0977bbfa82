"""Clients and servers are upgraded independently, so each release must work with the other."""

import json

import pytest

from firsthop.demo.sample_data import TOOLS
from tests.support.system import wait_until
from tests.upgrade.deployment import CARD_TYPE, INDEX_URL


@pytest.fixture(
    scope="module",
    params=[("old_release", "new_release"), ("new_release", "old_release")],
    ids=["old client, new server", "new client, old server"],
)
def client(request, create_deployment):
    """A Deployment that runs the commands of one release against a running server of the other."""
    client_release, server_release = map(request.getfixturevalue, request.param)
    with create_deployment(server_release).run_server() as server:
        entries_file = server.homes_directory / "entries.json"
        entries_file.write_text(json.dumps(TOOLS["index"]))
        server.run_operator("catalogue", "add", entries_file)
        yield server.with_release(client_release)


def test_binding_lifecycle(client):
    subject = "orders@shop.example"
    type_options = ["--subject-type", "agent-name"]
    assert (
        client.publish_card("owner", subject, "orders", *type_options, expect=1)["reason"]
        == "evidence-needed"
    )
    assert client.resolve_card_name("reader", subject) == "not-found"
    client.set_dns_proof("shop.example", "owner")
    client.publish_card("owner", subject, "orders", *type_options)
    assert client.run_client("reader", "resolve", subject, "--recheck")["signed"] is True
    for command, expected in [
        ("suspend", "suspended"),
        ("reactivate", "orders"),
        ("renew", "orders"),
        ("revoke", "revoked"),
    ]:
        client.run_client("owner", command, subject)
        assert client.resolve_card_name("reader", subject) == expected
    assert [binding["status"] for binding in client.run_client("owner", "status")["bindings"]] == ["revoked"]
    assert client.run_client("owner", "history")["events"][-1]["event"] == "revoked"
    assert client.run_client("owner", "audit")["receipts"] >= 4
    client.run_client("owner", "erase", subject)
    assert client.resolve_card_name("reader", subject) == "not-found"
    client.sandbox.zone.remove("_firsthop.shop.example")


def test_delegation_of_a_mailbox(client):
    subject, delegate_did = "mailto:john@mail.example", client.get_did("card_host")
    client.publish_card("john", subject, "john", "--code", client.request_mail_code("john", subject, "john"))
    client.run_client("john", "delegate", subject, "--to", delegate_did)
    client.publish_card("card_host", subject, "hosted")
    assert client.resolve_card_name("reader", subject) == "hosted"
    client.run_client("john", "undelegate", subject, "--to", delegate_did)
    assert client.resolve_card_name("reader", subject) == "revoked"


def test_catalogue_verification_and_search(client):
    client.run_online("reader", "verify", INDEX_URL)
    client.run_online("reader", "check", INDEX_URL)
    wait_until(lambda: "order_bread" in str(client.run_client("reader", "search", "bread", expect=None)))


def test_revocation_overrules_direct_result(client):
    card_url = client.host_card("direct")
    catalog = {
        "specVersion": "1.0",
        "entries": [{"identifier": "orders", "type": CARD_TYPE, "url": card_url}],
    }
    client.sandbox.site.put("https://direct.example/.well-known/ai-catalog.json", catalog)
    subject, type_options = "orders@direct.example", ["--subject-type", "agent-name"]
    assert client.run_client("reader", "resolve", subject)["path"] == "direct"
    client.set_dns_proof("direct.example", "direct_owner")
    client.publish_card("direct_owner", subject, "direct", *type_options)
    client.run_client("direct_owner", "revoke", subject)
    client.publish_card("direct_owner", subject, "replacement", *type_options)
    assert client.resolve_card_name("reader", subject) == "revoked"
