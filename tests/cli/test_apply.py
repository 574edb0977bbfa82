"""`firsthop apply` and its library form, against a running index."""

import itertools
import sys
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import click
import pytest

from firsthop import Manifest, PrivateKey, Publisher, RateLimited, Revoked
from firsthop.client.state import create_key_file
from tests.support.manifests import create_binding, write_manifest
from tests.support.publishing import CARD, MCP, URL, get_mailed_code, publish_domain_proof

NEW_URL = "https://cards.example/new.json"
domain_numbers = itertools.count()


@pytest.fixture(scope="module")
def sandbox(sandbox_module):
    return sandbox_module


@pytest.fixture(scope="module")
def server(serve_module, sandbox):
    return serve_module(*sandbox.server_arguments)


@dataclass
class Fleet:
    """One key, with its manifest file."""

    cli: object
    sandbox: object
    index: str
    publisher: Publisher
    path: Path

    def create_domain(self, *, is_proved=True):
        domain = f"fleet{next(domain_numbers)}.example"
        if is_proved:
            self.prove_domain(domain)
        return domain

    def prove_domain(self, domain):
        publish_domain_proof(self.sandbox, domain, self.index, self.publisher.did, by="file")

    def run_apply(self, bindings, *options, expect=0):
        return self.cli(
            "apply", write_manifest(self.path, bindings), "--index", self.index, *options, expect=expect
        )

    def get_actions(self, bindings, *options):
        return [step["action"] for step in self.run_apply(bindings, "--json", *options).json["plan"]]

    def get_statuses(self):
        return {report.subject: report.status for report in self.publisher.status().bindings}


@pytest.fixture
def fleet(cli, sandbox, server, home, tmp_path):
    with Publisher(server.url, create_key_file(home / "publisher.key")) as publisher:
        yield Fleet(cli, sandbox, server.url, publisher, tmp_path / "agents.toml")


@pytest.fixture
def domain(fleet):
    return fleet.create_domain()


def test_plan_is_printed_and_dry_run_writes_nothing(fleet, domain):
    fleet.run_apply([create_binding(f"a@{domain}"), create_binding(f"b@{domain}")])
    bindings = [create_binding(f"a@{domain}"), create_binding(f"b@{domain}", NEW_URL), create_binding(domain)]
    history = fleet.publisher.history()
    assert fleet.run_apply(bindings, "--dry-run").out.splitlines() == [
        f"unchanged a@{domain} → {URL}",
        f"change    b@{domain} → {NEW_URL}  (target: {URL} → {NEW_URL})",
        f"create    {domain} → {URL}",
        "Plan: 1 create, 1 change, 1 unchanged.",
        "Nothing was written.",
    ]
    assert fleet.publisher.history() == history
    assert fleet.run_apply(bindings).out.endswith("Applied 2 steps.\n")
    assert {report.subject: report.target_url for report in fleet.publisher.status().bindings} == {
        binding["subject"]: binding["target"] for binding in bindings
    }


def test_second_run_writes_nothing(fleet, domain):
    bindings = [
        create_binding(f" Orders@{domain.upper()}", "https://Cards.example/café.json", ttl=60),
        create_binding(f"orders@{domain}", target_type=MCP.upper(), target_digest="sha256:" + "a" * 64),
        create_binding(f"https://{domain}/a", method="gateway", successor=f"Orders@{domain}"),
        create_binding(domain, valid_from="2090-01-01", expires_at="2091-01-01T12:00:00.5+02:00"),
        create_binding(fleet.publisher.did, list=False),
    ]
    assert fleet.get_actions(bindings) == ["create"] * 5
    history = fleet.publisher.history()
    assert fleet.get_actions(bindings, "--prune", "--restore") == ["unchanged"] * 5
    assert fleet.publisher.history() == history


@pytest.mark.parametrize(
    "option",
    [
        {"ttl": 5},
        {"method": "gateway"},
        {"target_digest": "sha256:" + "b" * 64},
        {"valid_from": "2020-01-01"},
        {"expires_at": "2090-01-01"},
        {"successor": "next.example"},
    ],
    ids=str,
)
def test_adding_or_removing_an_option_is_a_change(fleet, domain, option):
    plain, extended = [create_binding(domain)], [create_binding(domain, **option)]
    actions = [fleet.get_actions(bindings)[0] for bindings in (plain, extended, extended, plain, plain)]
    assert actions == ["create", "change", "unchanged", "change", "unchanged"]


def test_list_key_changes_the_listing_choice(fleet, domain):
    results = []
    for option in ({"list": True}, {"list": True}, {}, {"list": False}, {}):
        [action] = fleet.get_actions([create_binding(domain, **option)])
        results.append((action, fleet.publisher.status().bindings[0].listing is not None))
    assert results == [
        ("create", True),
        ("unchanged", True),
        ("unchanged", True),
        ("change", False),
        ("unchanged", False),
    ]


def test_prune_needs_confirmation(fleet, domain, monkeypatch):
    fleet.run_apply([create_binding(f"old@{domain}")])
    bindings = [create_binding(f"new@{domain}")]
    assert "--yes" in fleet.run_apply(bindings, "--prune", expect=1).err
    assert fleet.get_actions(bindings, "--prune", "--dry-run") == ["create", "revoke"]
    answers = iter([False, True])
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(click, "confirm", lambda *_, **__: next(answers))
    fleet.run_apply(bindings, "--prune", expect=1)
    assert fleet.get_statuses() == {f"old@{domain}": "active"}
    fleet.run_apply(bindings, "--prune")
    assert fleet.get_statuses() == {f"old@{domain}": "revoked", f"new@{domain}": "active"}
    assert fleet.get_actions(bindings, "--prune") == ["unchanged"]


def test_prune_revokes_only_own_bindings_under_named_domains(fleet, domain):
    subdomain, did = f"eu.{domain}", fleet.publisher.did
    fleet.prove_domain(subdomain)
    retained = [f"a@{domain}", f"a@{subdomain}", f"a@{fleet.create_domain()}", did]
    pruned = [f"b@{domain}", domain, f"urn:air:{domain}:billing"]
    fleet.run_apply([create_binding(subject) for subject in retained + pruned])
    with Publisher(fleet.index, PrivateKey.generate()) as delegate:
        fleet.publisher.delegate(f"hosted@{domain}", delegate.did, datetime.now(UTC) + timedelta(days=1))
        delegate.publish(f"hosted@{domain}", URL, CARD, subject_type="agent-name")
    assert fleet.get_actions([create_binding(retained[0])]) == ["unchanged"]
    fleet.run_apply([create_binding(retained[0])], "--prune", "--yes")
    assert fleet.get_statuses() == dict.fromkeys([*retained, f"hosted@{domain}"], "active") | dict.fromkeys(
        pruned, "revoked"
    )


def test_prune_revokes_a_replaced_target_type(fleet, domain):
    fleet.run_apply([create_binding(domain)])
    fleet.run_apply([create_binding(domain, target_type=MCP)], "--prune", "--yes")
    statuses = {report.target_type: report.status for report in fleet.publisher.status().bindings}
    assert statuses == {CARD: "revoked", MCP: "active"}


def test_empty_manifest_prunes_nothing(fleet, domain):
    fleet.run_apply([create_binding(domain)])
    assert "nothing is pruned" in fleet.run_apply([], "--prune", "--yes").err
    assert fleet.get_statuses() == {domain: "active"}


@pytest.mark.parametrize("target", [URL, NEW_URL])
@pytest.mark.parametrize(("action", "status"), [("suspend", "suspended"), ("revoke", "revoked")])
def test_only_restore_ends_a_suspension_or_revocation(fleet, domain, action, status, target):
    fleet.run_apply([create_binding(domain)])
    getattr(fleet.publisher, action)(domain)
    bindings, history = [create_binding(domain, target)], fleet.publisher.history()
    assert f"it is {status}; --restore" in fleet.run_apply(bindings, "--prune", "--yes").out
    assert fleet.publisher.history() == history
    assert fleet.get_actions(bindings, "--restore") == ["restore"]
    [report] = fleet.publisher.status().bindings
    assert (report.live, report.target_url) == (True, target)


def test_revocation_outlasts_a_change_of_another_target_type(fleet, domain):
    revoked_binding = create_binding(domain, target_type=MCP)
    fleet.run_apply([create_binding(domain), revoked_binding])
    fleet.publisher.revoke(domain, target_type=MCP)
    bindings = [create_binding(domain, NEW_URL), revoked_binding]
    assert fleet.get_actions(bindings) == ["change", "skip"]
    assert fleet.get_actions(bindings) == ["unchanged", "skip"]
    assert fleet.get_actions(bindings, "--restore") == ["unchanged", "restore"]
    assert fleet.get_actions(bindings) == ["unchanged", "unchanged"]


def test_all_missing_proofs_are_printed_once_and_nothing_is_pruned(fleet, domain):
    fleet.run_apply([create_binding(f"old@{domain}")])
    unproved = [fleet.create_domain(is_proved=False) for _ in range(3)]
    bindings = [create_binding(f"a{n}@{name}") for name in [*unproved, domain] for n in range(5)]
    printed = fleet.run_apply(bindings, "--prune", "--yes", expect=1)
    assert [printed.out.count(f"    _firsthop.{name}") for name in unproved] == [1, 1, 1]
    assert "5 of 21 steps applied" in printed.err
    assert fleet.get_statuses()[f"old@{domain}"] == "active"
    assert list(fleet.get_statuses().values()).count("pending") == 3
    problem = fleet.run_apply(bindings, "--json", expect=1).json
    assert problem["reason"] == "evidence-needed"
    assert [proof["subject"] for proof in problem["missingProofs"]] == sorted(unproved)
    for name in unproved:
        fleet.prove_domain(name)
    fleet.run_apply(bindings)
    assert list(fleet.get_statuses().values()) == ["active"] * 21


def test_email_needs_its_code_and_an_explicit_type(fleet):
    address = "ann@mail.example"
    assert "--code CODE" in fleet.run_apply([create_binding(f"mailto:{address}")], expect=1).out
    fleet.publisher.publish(f"mailto:{address}", URL, CARD, credential=get_mailed_code(fleet.sandbox))
    assert "set subject_type" in fleet.run_apply([create_binding(address, NEW_URL)], expect=1).err
    assert fleet.get_actions([create_binding(address, NEW_URL, subject_type="email")]) == ["change"]


def test_delegated_subject_needs_no_proof(fleet):
    domain = fleet.create_domain(is_proved=False)
    with Publisher(fleet.index, PrivateKey.generate()) as owner:
        publish_domain_proof(fleet.sandbox, domain, fleet.index, owner.did)
        owner.delegate(f"b@{domain}", fleet.publisher.did, datetime.now(UTC) + timedelta(days=1))
    fleet.run_apply([create_binding(f"a@{domain}"), create_binding(f"b@{domain}")], expect=1)
    assert fleet.get_statuses() == {f"a@{domain}": "pending", f"b@{domain}": "active"}


@pytest.mark.parametrize("option", [{"target": "http://a.example/"}, {"expires_at": "2020-01-01"}], ids=str)
def test_bad_manifest_is_refused_whole(fleet, domain, option):
    error = fleet.run_apply([create_binding(domain), create_binding(f"b@{domain}") | option], expect=1).err
    assert "binding 2" in error
    assert f"b@{domain}" in error
    assert fleet.get_statuses() == {}


def test_interrupted_run_can_be_repeated(fleet, domain):
    manifest = Manifest.from_bindings(create_binding(f"a{n}@{domain}") for n in range(250))
    completed_steps = []

    def interrupt_run(step):
        completed_steps.append(step)
        if len(completed_steps) == 20:
            raise InterruptedError

    publisher = fleet.publisher
    with pytest.raises(InterruptedError):
        publisher.apply_plan(publisher.create_plan(manifest), on_step=interrupt_run)
    assert 0 < publisher.apply_plan(publisher.create_plan(manifest)) <= 230
    assert publisher.create_plan(manifest).count_steps()["unchanged"] == 250


def test_failed_entries_are_named_and_others_are_applied(serve, sandbox):
    server = serve(*sandbox.server_arguments, "--limit", "subjects_per_domain=2")
    subjects = ["a@full.example", "b@full.example", "c@full.example", "a@other.example", "b@other.example"]
    with Publisher(server.url, PrivateKey.generate()) as publisher:
        for domain in ("full.example", "other.example"):
            publish_domain_proof(sandbox, domain, server.url, publisher.did)
        plan = publisher.create_plan(Manifest.from_bindings(map(create_binding, subjects)))
        with pytest.raises(RateLimited, match=r"4 of 5 steps applied\n[bc]@full.example: .*quota"):
            publisher.apply_plan(plan)


def test_erased_subject_is_published_again_only_with_restore(fleet, domain):
    bindings = [create_binding(domain)]
    fleet.run_apply(bindings)
    fleet.publisher.revoke(domain)
    fleet.publisher.erase(domain)
    fleet.run_apply(bindings, expect=1)
    assert fleet.get_statuses() == {}
    fleet.run_apply(bindings, "--restore")
    assert fleet.get_statuses() == {domain: "active"}


def test_revocation_between_plan_and_write_is_retained(fleet, domain):
    fleet.run_apply([create_binding(domain)])
    write_manifest(fleet.path, [create_binding(domain, target="https://cards.example/changed.json")])
    plan = fleet.publisher.create_plan(Manifest.read(fleet.path))
    fleet.publisher.revoke(domain)
    with pytest.raises(Revoked, match="--restore"):
        fleet.publisher.apply_plan(plan)
    assert fleet.get_statuses() == {domain: "revoked"}
