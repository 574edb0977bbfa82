"""Suspensions, ownership continuity, barring, ordering and repairs."""

import re
from functools import partial
from pathlib import Path

import pytest

from firsthop.core.errors import Revoked
from firsthop.core.formatting import to_utc_datetime
from firsthop.core.limits import DAY
from firsthop.core.subjects import parse_subject
from firsthop.index.registry.attestation import Attestation
from firsthop.index.registry.jobs import log_expiries
from firsthop.index.registry.rechecks import recheck_due_proofs
from firsthop.index.registry.repairs import ErasurePurger, undo_clock_jump
from firsthop.index.registry.transitions import TRANSITIONS, State
from tests.support.publishing import CARD, MCP, URL, decode_records

DOMAIN, NAME, OTHER_URL = "bakery.example", "orders@bakery.example", "https://cards.example/other.json"


@pytest.fixture
def delegate(registry, domain_owner):
    """A key that has published NAME under a delegation."""
    publisher = registry.create_publisher()
    domain_owner.delegate_subject(NAME, publisher, 100 * DAY)
    publisher.publish_binding(NAME)
    return publisher


@pytest.fixture
def co_owner(registry, domain_owner):
    publisher = registry.create_publisher()
    registry.prove_domain(DOMAIN, domain_owner, publisher)
    return publisher


def list_history_events(publisher):
    return [record.event for record in decode_records(publisher.submit_statement("history", NAME).receipts)]


def get_successor(registry, **members):
    with pytest.raises(Revoked) as error_info:
        registry.resolve_targets(NAME, **members)
    return error_info.value.successor


def attest_binding(registry, url=OTHER_URL):
    registry.run(registry.operator.attest_binding(Attestation(parse_subject(NAME, "agent-name"), CARD, url)))


@pytest.mark.parametrize("url", [URL, OTHER_URL])
def test_publish_retains_a_suspension(registry, domain_owner, url):
    domain_owner.publish_binding(NAME)
    domain_owner.submit_statement("suspend", NAME)
    assert domain_owner.publish_binding(NAME, url).status == "suspended"
    assert registry.resolve_urls(NAME) == "suspended"
    domain_owner.submit_statement("reactivate", NAME)
    assert registry.resolve_urls(NAME) == [url]


def test_delegate_cannot_end_an_owners_suspension(registry, domain_owner, delegate):
    delegate.submit_statement("suspend", NAME)
    domain_owner.submit_statement("suspend", NAME)
    assert registry.get_error_code(lambda: delegate.submit_statement("reactivate", NAME)) == "suspended"
    for action in ("suspend", "renew"):
        delegate.submit_statement(action, NAME)
    assert registry.get_error_code(lambda: delegate.submit_statement("reactivate", NAME)) == "suspended"
    delegate.submit_statement("revoke", NAME)
    assert [delegate.publish_binding(NAME, type=type).status for type in (MCP, CARD)] == ["suspended"] * 2
    assert registry.resolve_urls(NAME) == "suspended"
    domain_owner.submit_statement("reactivate", NAME)
    assert registry.resolve_urls(NAME) == [URL, URL]


def test_delegate_ends_its_own_suspension(registry, delegate):
    delegate.submit_statement("suspend", NAME)
    delegate.submit_statement("reactivate", NAME)
    assert registry.resolve_urls(NAME) == [URL]


def test_attestation_retains_an_owners_suspension(registry, domain_owner):
    attest_binding(registry, URL)
    domain_owner.submit_statement("suspend", NAME)
    attest_binding(registry)
    assert registry.resolve_urls(NAME) == "suspended"


def test_key_without_proof_can_only_withdraw(registry, domain_owner):
    domain_owner.publish_binding(NAME)
    registry.prove_domain(DOMAIN)
    assert domain_owner.submit_statement("suspend", NAME).bindings[0].status == "suspended"
    for action, members in [
        ("publish", {"target_type": CARD, "target_url": URL}),
        ("reactivate", {}),
        ("revoke", {"successor": "thief.example"}),
        ("endorse", {"delegate": registry.create_publisher().did}),
    ]:
        submit = partial(domain_owner.submit_statement, action, NAME, **members)
        assert registry.get_error_code(submit) == "unauthorized"
    domain_owner.submit_statement("revoke", NAME)
    assert get_successor(registry) is None
    domain_owner.submit_statement("bar")
    assert domain_owner.submit_statement("status").barred


@pytest.mark.parametrize("erases", [False, True])
def test_listing_the_previous_key_does_not_hide_a_new_owner(registry, domain_owner, erases):
    domain_owner.publish_binding(NAME)
    domain_owner.publish_binding(NAME, type=MCP)
    registry.prove_domain(DOMAIN)
    registry.advance_days_and_recheck(30)
    buyer = registry.create_publisher()
    registry.prove_domain(DOMAIN, domain_owner, buyer)
    if erases:
        buyer.submit_statement("erase", NAME)
    target = buyer.publish_binding(NAME, OTHER_URL)
    assert {target.owner_changed_at for target in registry.resolve_targets(NAME)} == {target.issued_at}
    assert list_history_events(buyer) == ["owner-changed", "published"]


def test_co_owners_change_ownership_once_and_retain_revocations(registry, domain_owner, co_owner):
    domain_owner.publish_binding(NAME)
    domain_owner.submit_statement("revoke", NAME)
    changed_at = co_owner.publish_binding(NAME, OTHER_URL).owner_changed_at
    assert get_successor(registry, check_target=URL) is None
    registry.clock.advance(100)
    for publisher in (domain_owner, co_owner):
        assert publisher.publish_binding(NAME, OTHER_URL).owner_changed_at == changed_at is not None


def test_attestation_between_owners_does_not_hide_the_change(registry, domain_owner):
    domain_owner.publish_binding(NAME)
    domain_owner.submit_statement("revoke", NAME)
    attest_binding(registry)
    buyer = registry.create_domain_owner(DOMAIN)
    assert buyer.publish_binding(NAME).owner_changed_at is not None
    assert list_history_events(buyer) == ["owner-changed", "published"]


def test_endorsed_key_reads_the_history(domain_owner, co_owner):
    domain_owner.publish_binding(NAME)
    domain_owner.submit_statement("endorse", NAME, delegate=co_owner.did)
    assert co_owner.publish_binding(NAME).owner_changed_at is None
    assert list_history_events(co_owner) == ["published", "endorsed", "superseded", "published"]


def test_only_an_unbarred_owner_can_endorse(registry, domain_owner, co_owner):
    domain_owner.publish_binding(NAME)
    code = registry.get_error_code(lambda: co_owner.submit_statement("endorse", NAME, delegate=co_owner.did))
    assert code == "unauthorized"
    domain_owner.submit_statement("endorse", NAME, delegate=co_owner.did)
    domain_owner.submit_statement("bar")
    assert co_owner.publish_binding(NAME).owner_changed_at is not None


def test_erasure_retains_ownership_only_as_hashes(registry, domain_owner):
    domain_owner.publish_binding(NAME)
    domain_owner.submit_statement("erase", NAME)
    with registry.index.db.read() as connection:
        [row] = connection.fetch_all("SELECT subject, owners FROM ownership")
    assert "orders" not in str(row) and domain_owner.did not in str(row)
    assert domain_owner.publish_binding(NAME).owner_changed_at is None


def test_bar_removes_successors_and_retains_withdrawals(registry, domain_owner, co_owner):
    domain_owner.publish_binding(NAME)
    domain_owner.publish_binding(DOMAIN)
    co_owner.submit_statement("revoke", NAME, successor="thief.example")
    co_owner.submit_statement("suspend", DOMAIN)
    co_owner.submit_statement("bar")
    assert (get_successor(registry), registry.resolve_urls(DOMAIN)) == (None, "suspended")
    domain_owner.submit_statement("reactivate", DOMAIN)
    assert registry.resolve_urls(DOMAIN) == [URL]


def test_bar_retains_a_successor_named_by_another_key(registry, domain_owner, co_owner):
    co_owner.publish_binding(NAME)
    domain_owner.submit_statement("revoke", NAME, successor="shop.example")
    co_owner.submit_statement("bar")
    assert get_successor(registry) == "shop.example"


def test_order_follows_publication(registry, domain_owner):
    domain_owner.publish_binding(NAME, OTHER_URL, MCP)
    domain_owner.publish_binding(NAME)
    for action, target_type in [("renew", None), ("suspend", MCP), ("reactivate", MCP), ("renew", None)]:
        domain_owner.submit_statement(action, NAME, target_type=target_type)
        assert registry.resolve_urls(NAME)[0] == URL
    registry.advance_days_and_recheck(1)
    assert registry.resolve_urls(NAME) == [URL, OTHER_URL]


@pytest.mark.parametrize("days", [2, 400])
def test_bindings_recover_from_a_clock_jump(registry, domain_owner, days):
    index, writer = registry.index, registry.services.writer
    domain_owner.publish_binding(DOMAIN, expires_at=to_utc_datetime(registry.clock() + DAY))
    domain_owner.publish_binding("shop@bakery.example")
    attest_binding(registry)
    registry.clock.advance(days * DAY)
    registry.run(log_expiries(index, writer))
    registry.run(recheck_due_proofs(index, writer, registry.services.evidence))
    registry.clock.advance(60 - days * DAY)
    registry.run(undo_clock_jump(index, writer))
    assert [registry.resolve_urls(subject) for subject in (DOMAIN, NAME)] == [[URL], [OTHER_URL]]
    registry.prove_domain(DOMAIN)
    registry.advance_days_and_recheck(1)
    assert registry.resolve_urls("shop@bakery.example") == "unverifiable"


def test_erased_name_leaves_the_files_after_a_backup_ends(registry, domain_owner):
    def is_name_on_disk():
        files = registry.index.settings.data.glob("index.db*")
        return any(b"orders@" in file.read_bytes() for file in files)

    purger = ErasurePurger(registry.index)
    domain_owner.publish_binding(NAME)
    with registry.index.db.read() as snapshot:
        snapshot.fetch_all("SELECT id FROM bindings")
        domain_owner.submit_statement("erase", NAME)
        registry.run(purger.purge_erasures())
        assert is_name_on_disk() == (registry.index.settings.database is None)
    registry.run(purger.purge_erasures())
    assert not is_name_on_disk()


def test_documented_table_matches_the_code():
    text = (Path(__file__).parents[3] / "docs/states.md").read_text(encoding="utf-8")
    names = dict(re.findall(r"^\| `([\w-]+)` \| ([^:|]+?)(?::.*)? \|$", text, re.MULTILINE))
    header, *rows = [
        line.strip("| ").split(" | ") for line in text.splitlines() if line.count(" | ") == len(State) + 1
    ]
    assert {
        (action, actor): {
            names[state]: names[state if cell == "=" else cell] if "*" not in cell else cell.strip("*")
            for state, cell in zip(header[2:], cells, strict=True)
        }
        for action, actor, *cells in rows
    } == TRANSITIONS
