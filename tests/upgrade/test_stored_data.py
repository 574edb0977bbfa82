"""What release 0.1.0 stored opens whole: an index, a backup and client homes.

Every migration must pass this module, on the engine that --database selects. Tests that write use a subject
that no other test reads; the others compare states that were read before any test ran.
"""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from firsthop.demo.index_process import reserve_port
from tests.support.system import wait_until
from tests.upgrade.deployment import INDEX_URL, Deployment
from tests.upgrade.sample_index import (
    ADMITTED_PEER,
    EXPECTED_RESOLUTIONS,
    PUBLISHERS,
    REMOVED_PEER,
    SampleRecords,
    import_attestations,
    read_state,
    select_members,
    store_sample,
)

STATE_KINDS = [
    "lookups",
    "revocations",
    "publisher_reports",
    "histories",
    "checkpoint",
    "index_keys",
    "catalogue",
    "catalogue_entries",
    "catalogue_sources",
    "peers",
    "operator_tokens",
]


@dataclass
class StoredIndex:
    """A stopped index of the old release, and what that release reported just before it stopped."""

    deployment: Deployment
    records: SampleRecords
    state: dict
    pins: dict
    audit: dict
    backup_directory: Path
    """A backup of the final state."""
    outdated_backup_directory: Path
    """A backup that lacks the last publish of shop.example, which the user `reader` has seen."""


def resolve_all_subjects(deployment, user):
    return {subject: deployment.resolve_card_name(user, subject) for subject in EXPECTED_RESOLUTIONS}


@pytest.fixture(scope="module")
def stored_index(create_deployment, old_release, tmp_path_factory):
    deployment = create_deployment(old_release)
    backup, outdated_backup = (tmp_path_factory.mktemp("backup") / "index" for _ in range(2))
    with deployment.run_server("--limit", "proof_reuse=1"):
        records = store_sample(deployment)
        deployment.run_operator("backup", outdated_backup)
        deployment.publish_card("owner", "shop.example", "shop", "--ttl", "600")
        assert resolve_all_subjects(deployment, "reader") == EXPECTED_RESOLUTIONS
        deployment.run_online("reader", "verify", INDEX_URL)
        audit = deployment.run_client("reader", "audit")
        state = read_state(deployment, records)
        deployment.run_operator("backup", backup)
    pins = deployment.run_local("reader", "pins", "list")
    old_release.close()
    return StoredIndex(deployment, records, state, pins, audit, backup, outdated_backup)


@pytest.fixture
def reader_home(stored_index, tmp_path):
    """A copy of the client home that the old release wrote for `reader`. It is also a valid user name."""
    return shutil.copytree(stored_index.deployment.homes_directory / "reader", tmp_path / "reader")


@pytest.fixture(scope="module")
def upgrade_result(stored_index, new_release):
    """The upgraded deployment, and its state and resolutions before any test wrote to it."""
    with stored_index.deployment.with_release(new_release).run_server() as deployment:
        state = read_state(deployment, stored_index.records)
        yield deployment, state, resolve_all_subjects(deployment, "new_reader")


@pytest.fixture
def upgraded(upgrade_result):
    return upgrade_result[0]


@pytest.mark.parametrize("kind", STATE_KINDS)
def test_upgraded_index_reports_the_same_state(stored_index, upgrade_result, kind):
    _, state, _ = upgrade_result
    assert select_members(state[kind], stored_index.state[kind]) == stored_index.state[kind]


def test_sample_contains_every_binding_status(stored_index):
    state = stored_index.state
    assert list(state) == STATE_KINDS
    reports = [binding for report in state["publisher_reports"].values() for binding in report["bindings"]]
    statuses = {document.get("status") for document in [*reports, *state["revocations"].values()]}
    assert statuses >= {"pending", "active", "suspended", "unverifiable", "expired", "superseded", "revoked"}
    assert len(state["catalogue_entries"]["entries"]) == 4
    assert len(state["catalogue_sources"]["sources"]) == 1


def test_every_subject_resolves_as_before(upgrade_result):
    _, _, resolutions = upgrade_result
    assert resolutions == EXPECTED_RESOLUTIONS


def test_replayed_statement_does_not_restore_a_revoked_binding(stored_index, upgraded):
    response = upgraded.send_request(
        "POST", "/statements", json={"statement": stored_index.records.revoked_statement}
    )
    assert (response.status_code, response.json()["reason"]) == (409, "sequence")
    assert upgraded.resolve_card_name("new_reader", "revoked@shop.example") == "revoked"


def test_barred_key_cannot_publish(upgraded):
    assert upgraded.publish_card("barred", "barred.example", "barred", expect=1)["reason"] == "barred"


def test_operator_suspension_lasts_until_reinstated(upgraded):
    upgraded.run_client("owner", "reactivate", "suspended@shop.example", expect=None)
    assert upgraded.resolve_card_name("new_reader", "suspended@shop.example") == "suspended"
    upgraded.run_operator("bindings", "reinstate", "suspended@shop.example")
    assert upgraded.resolve_card_name("new_reader", "suspended@shop.example") == "suspended-card"


def test_import_skips_revoked_erased_and_proven_subjects(upgraded):
    counts = import_attestations(upgraded)
    assert (counts["added"], counts["unchanged"]) == (0, 1)
    assert (counts["leftOut"]["withdrawn"], counts["leftOut"]["proven"]) == (2, 1)


def test_owner_reactivates_a_paused_binding(upgraded):
    upgraded.run_client("owner", "reactivate", "paused@shop.example")
    assert upgraded.resolve_card_name("new_reader", "paused@shop.example") == "paused-card"


def test_publish_by_the_same_owner_is_no_ownership_change(upgraded):
    assert "ownerChangedAt" not in upgraded.publish_card("owner", "superseded@shop.example", "third-version")
    assert upgraded.resolve_card_name("new_reader", "superseded@shop.example") == "third-version"


def test_publish_by_a_new_owner_is_an_ownership_change(upgraded):
    code = upgraded.request_mail_code("new_owner", "mailto:john@mail.example", "new-john")
    binding = upgraded.publish_card("new_owner", "mailto:john@mail.example", "new-john", "--code", code)
    assert binding["ownerChangedAt"] == binding["issuedAt"]


def test_previous_owner_cannot_revoke(upgraded):
    upgraded.run_client("previous_owner", "revoke", "transferred.example", expect=1)
    assert upgraded.resolve_card_name("new_reader", "transferred.example") == "new-owner"


def test_delegation_authorizes_until_it_is_withdrawn(upgraded):
    upgraded.publish_card("card_host", "undelegated@shop.example", "refused", expect=1)
    upgraded.publish_card("card_host", "delegated@shop.example", "moved")
    assert upgraded.resolve_card_name("new_reader", "delegated@shop.example") == "moved"
    upgraded.run_client(
        "owner", "undelegate", "delegated@shop.example", "--to", upgraded.get_did("card_host")
    )
    assert upgraded.resolve_card_name("new_reader", "delegated@shop.example") == "revoked"


def test_restored_proof_reactivates_an_unverifiable_binding(upgraded):
    upgraded.set_dns_proof("unverifiable.example", "unproven")
    upgraded.run_client("unproven", "renew", "unverifiable.example")
    assert upgraded.resolve_card_name("new_reader", "unverifiable.example") == "restored-proof"


def test_mail_code_from_before_the_upgrade_is_accepted(stored_index, upgraded):
    code = stored_index.records.unused_mail_code
    upgraded.publish_card("claimant", "mailto:jane@mail.example", "jane", "--code", code)
    assert upgraded.resolve_card_name("new_reader", "mailto:jane@mail.example") == "jane"


def test_operator_tokens_keep_their_access(stored_index, upgraded):
    def add_entry(token):
        headers = {"Authorization": f"Bearer {token}"}
        return upgraded.send_request(
            "POST", "/admin/catalogue/entries", json=[{"name": "x"}], headers=headers
        )

    assert add_entry(stored_index.records.removed_operator_token).status_code == 401
    assert add_entry(stored_index.records.operator_token).status_code == 200


def test_search_covers_local_and_admitted_entries(upgraded):
    def search_entries(query):
        return str(upgraded.run_client("new_reader", "search", query, expect=None))

    wait_until(lambda: "order_bread" in search_entries("bread") and "tide_times" in search_entries("tide"))
    assert ADMITTED_PEER in search_entries("tide")
    assert REMOVED_PEER not in search_entries("tide")


def test_client_home_keeps_its_pins_and_stored_catalogue(stored_index, new_release, reader_home):
    deployment = stored_index.deployment.with_release(new_release)
    pins = deployment.run_local(reader_home, "pins", "list")
    assert [pin["key"] for pin in pins["pins"]] == [stored_index.state["index_keys"]["key"]]
    assert select_members(pins, stored_index.pins) == stored_index.pins
    deployment.run_local(reader_home, "verify", INDEX_URL, "--offline")


def test_audit_continues_from_the_saved_checkpoint(stored_index, upgraded, reader_home):
    assert upgraded.run_client(reader_home, "audit")["previousSize"] == stored_index.audit["size"]


def test_audit_proves_the_saved_receipts(upgraded):
    receipt_counts = {user: upgraded.run_client(user, "audit")["receipts"] for user in PUBLISHERS}
    assert receipt_counts["owner"] >= 20
    assert receipt_counts["barred"] >= 2


def restore_backup(stored_index, release, data_directory, backup_directory):
    deployment = replace(
        stored_index.deployment, release=release, data_directory=data_directory, port=reserve_port()
    )
    assert deployment.run_operator("restore", backup_directory)["held"] is True
    assert deployment.run_operator("restore", "--accept-loss")["held"] is False
    return deployment


def test_backup_restores_the_same_state(stored_index, new_release, new_data, tmp_path):
    backup_files = {path: path.read_bytes() for path in stored_index.backup_directory.iterdir()}
    deployment = restore_backup(stored_index, new_release, new_data(), stored_index.backup_directory)
    with replace(deployment, homes_directory=copy_keys(stored_index, tmp_path)).run_server() as restored:
        state = read_state(restored, stored_index.records)
    # An accepted loss appends one signature line to the otherwise identical checkpoint.
    *note_lines, generation_line = state["checkpoint"].splitlines(keepends=True)
    assert generation_line.startswith("— index.example/log/generation ")
    state["checkpoint"] = "".join(note_lines)
    assert select_members(state, stored_index.state) == stored_index.state
    # The old release must still be able to restore it, to undo the upgrade.
    assert {path: path.read_bytes() for path in backup_files} == backup_files


def copy_keys(stored_index, output_directory):
    """Create client homes with only the publishers' keys, and so no checkpoint of a later log."""
    for user in PUBLISHERS:
        (output_directory / user).mkdir()
        shutil.copy(stored_index.deployment.homes_directory / user / "publisher.key", output_directory / user)
    return output_directory


def test_client_home_detects_a_rollback(stored_index, new_release, new_data, reader_home, tmp_path):
    backup_directory = stored_index.outdated_backup_directory
    with restore_backup(stored_index, new_release, new_data(), backup_directory).run_server() as deployment:
        assert deployment.resolve_card_name(tmp_path / "empty-home", "shop.example") == "shop"
        assert deployment.run_client(reader_home, "resolve", "shop.example", expect=1)["reason"] == "rollback"
        assert deployment.run_client(reader_home, "audit", expect=1)["reason"] == "fork"
