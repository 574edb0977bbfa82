"""Listings from the command line against real servers, including the previous release on either side."""

import json

import pytest

from tests.support.system import wait_until
from tests.upgrade.deployment import get_card_url

TYPE_OPTIONS = ("--subject-type", "agent-name")


@pytest.fixture(scope="module")
def deployment(create_deployment, new_release):
    with create_deployment(new_release).run_server() as server:
        server.set_dns_proof("shop.example", "owner")
        yield server


def search_subjects(deployment):
    matches = deployment.send_request("GET", "/ai-market/v2/search?intent=orders&listed=true").json()[
        "matches"
    ]
    return [match["subject"] for match in matches]


def test_old_client_uses_a_listed_binding(deployment, old_release):
    subject, old_client = "orders@shop.example", deployment.with_release(old_release)
    assert (
        deployment.publish_card("owner", subject, "orders", *TYPE_OPTIONS, "--list")["listing"]["status"]
        == "queued"
    )
    [queued] = deployment.run_operator("listings", "list", "--status", "queued")["listings"]
    assert (queued["subject"], queued["targetUrl"]) == (subject, get_card_url("orders"))
    deployment.run_operator("listings", "approve", subject)
    wait_until(lambda: search_subjects(deployment) == [subject])
    assert old_client.resolve_card_name("reader", subject) == "orders"
    assert old_client.run_client("reader", "search", "orders")["matches"]
    old_client.publish_card("owner", subject, "orders", *TYPE_OPTIONS)
    for command in ("status", "history"):
        old_client.run_client("owner", command)
    [binding] = deployment.run_client("owner", "status", subject)["bindings"]
    assert binding["listing"]["status"] == "live"

    entry_name = deployment.run_client("reader", "search", "orders")["matches"][0]["name"]
    assert "listings reject" in deployment.run_operator("catalogue", "remove", entry_name, expect=1)["detail"]
    assert "listing" not in deployment.publish_card("owner", subject, "orders", *TYPE_OPTIONS, "--no-list")
    assert search_subjects(deployment) == []


def test_unlisted_binding_is_in_no_public_document(deployment):
    def read_public_documents():
        tree_size = int(deployment.send_request("GET", "/log/checkpoint").text.splitlines()[1])
        paths = [
            "/.well-known/agent-marketplace",
            "/.well-known/ai-market.json",
            "/capabilities",
            "/feed?since=0",
        ]
        paths += ["/ai-market/v2/search", "/capabilities?q=orders", f"/log/tile/entries/000.p/{tree_size}"]
        paths.append(deployment.send_request("GET", paths[0]).json()["manifest_url"].partition(".example")[2])
        return [deployment.send_request("GET", path).raise_for_status().content for path in paths]

    deployment.set_dns_proof("open.example", "owner")
    deployment.run_operator("listings", "reject", "--domain", "spam.example", "--reason", "Spam.")
    deployment.publish_card("owner", "private@open.example", "private", *TYPE_OPTIONS)
    deployment.run_operator("listings", "approve", "--domain", "open.example", "--quota", "5")
    deployment.publish_card("owner", "public@open.example", "public", *TYPE_OPTIONS, "--list")
    wait_until(lambda: b"public@open.example" in read_public_documents()[-1])
    documents = b"".join(read_public_documents())
    assert b"private@" not in documents and b"private.json" not in documents
    decisions = deployment.run_operator("listings", "list")["domains"]
    assert [(item["domain"], item["quota"]) for item in decisions] == [
        ("open.example", 5),
        ("spam.example", None),
    ]

    # An imported copy of the catalogue must not take over the entries of a listing.
    copy = deployment.homes_directory / "copy.json"
    copy.write_text(json.dumps(json.loads(read_public_documents()[-1])))
    assert deployment.run_operator("catalogue", "add", copy)["updated"] == 0
    deployment.run_client("owner", "revoke", "public@open.example")
    assert search_subjects(deployment) == []


@pytest.mark.parametrize(
    "arguments", [(), ("a.example", "--domain", "a.example"), ("a.example", "--quota", "1")]
)
def test_approve_needs_one_selection(deployment, arguments):
    assert deployment.run_operator("listings", "approve", *arguments, expect=2)["reason"] == "usage"


def test_old_server_publishes_and_the_client_reports_no_listing(create_deployment, old_release, new_release):
    with create_deployment(old_release).run_server() as server:
        client = server.with_release(new_release)
        client.set_dns_proof("old.example", "owner")
        client.publish_card("owner", "old.example", "first", "--no-list")
        problem = client.publish_card("owner", "old.example", "second", "--list", expect=1)
        assert problem["reason"] == "listing-unsupported" and "was published" in problem["detail"]
        assert client.resolve_card_name("reader", "old.example") == "second"
