"""Ownership that release 0.1.0 only inferred is migrated, including that of erased subjects."""

import pytest


@pytest.fixture(scope="module")
def upgraded(create_deployment, old_release, new_release):
    deployment = create_deployment(old_release)
    with deployment.run_server():
        deployment.set_dns_proof("sold.example", "seller")
        deployment.publish_card("seller", "sold.example", "sold")
        deployment.set_dns_proof("sold.example", "owner")
        deployment.publish_card("owner", "sold.example", "bought")
        deployment.set_dns_proof("team.example", "owner", "leaked", "bystander")
        for name in ("erased", "reclaimed", "redirected", "attested"):
            deployment.publish_card("owner", f"{name}@team.example", name)
        deployment.publish_card("bystander", "bystander@team.example", "bystander")
        for name in ("erased", "reclaimed"):
            deployment.run_client("owner", "erase", f"{name}@team.example")
        deployment.run_client("leaked", "revoke", "redirected@team.example", "--successor", "thief.example")
        deployment.run_client("owner", "revoke", "attested@team.example")
        target = (
            "--target",
            "https://cards.example/x.json",
            "--target-type",
            "application/a2a-agent-card+json",
        )
        deployment.run_operator("bindings", "attest", "attested@team.example", *target)
    old_release.close()
    with deployment.with_release(new_release).run_server() as upgraded_deployment:
        yield upgraded_deployment


def test_new_owner_still_reads_no_earlier_history(upgraded):
    events = upgraded.run_client("owner", "history", "sold.example")["events"]
    assert [event["event"] for event in events] == ["owner-changed", "published"]
    assert upgraded.publish_card("owner", "sold.example", "again")["ownerChangedAt"] == events[0]["time"]


def test_erased_subject_retains_its_owner(upgraded):
    assert "ownerChangedAt" not in upgraded.publish_card("owner", "reclaimed@team.example", "reclaimed")
    assert "ownerChangedAt" in upgraded.publish_card("leaked", "erased@team.example", "taken")


def test_owner_before_an_attestation_is_retained(upgraded):
    assert "ownerChangedAt" in upgraded.publish_card("leaked", "attested@team.example", "taken")


def test_bar_removes_a_successor_from_before_the_upgrade(upgraded):
    def get_successor():
        return (
            upgraded.send_request("POST", "/resolve", json={"identity": "redirected@team.example"})
            .json()
            .get("successor")
        )

    upgraded.run_client("bystander", "key", "bar")
    assert get_successor() == "thief.example"
    upgraded.run_client("leaked", "key", "bar")
    assert get_successor() is None
