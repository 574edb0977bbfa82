"""Scheduled registry jobs, and their effect on the feed and the log."""

import json
import re

import pytest

from firsthop.core.errors import NotFound, Stale
from firsthop.core.formatting import to_utc_datetime
from firsthop.core.limits import DAY, Limits
from firsthop.core.targets import BindingStatus, Feed, verify_notice, verify_target
from firsthop.index import transparency_log
from firsthop.index.registry import email_renewal
from firsthop.index.registry.jobs import log_expiries, resign_bindings
from firsthop.index.registry.rechecks import recheck_due_proofs
from tests.support.publishing import MCP, URL, decode_records

AGENT_NAME, OTHER_URL, EMAIL_SUBJECT = (
    "orders@bakery.example",
    "https://cards.example/other.json",
    "mailto:john@mail.example",
)
PROOF_URL = "https://bakery.example/.well-known/proof.json"


def get_feed(registry, since=None):
    _, body = registry.run(registry.services.change_feed.get_signed_feed(since))
    return verify_notice(body, Feed, registry.index.identity.keys[0].public)


def get_status(registry, target):
    body = registry.run(registry.services.change_feed.get_signed_status(target.id))
    return verify_notice(body, BindingStatus, registry.index.identity.keys[0].public).status


def get_log_size(registry):
    with registry.index.db.read() as connection:
        return transparency_log.get_tree_size(connection)


def test_proof_is_fetched_once_per_day(registry):
    domain_owner = registry.create_domain_owner("bakery.example", by="file")
    for n in range(5):
        domain_owner.publish_binding(f"a{n}@bakery.example")
    requests = registry.sandbox.site.requests
    requests.clear()
    for _ in range(100):
        registry.resolve_targets("a0@bakery.example")
    registry.run(recheck_due_proofs(registry.index, registry.services.writer, registry.services.evidence))
    assert requests == []
    registry.advance_days_and_recheck(30)
    assert [request.url for request in requests] == [PROOF_URL] * 30
    assert registry.resolve_urls("a4@bakery.example") == [URL]


@pytest.mark.parametrize(
    "response", [{"body": "", "status": 404}, {"body": "", "status": 410}, {"body": {"firsthop": []}}]
)
def test_removed_proof_invalidates_binding_until_restored(registry, response):
    domain_owner = registry.create_domain_owner("bakery.example", by="file")
    domain_owner.publish_binding(AGENT_NAME)
    registry.sandbox.site.put(PROOF_URL, **response)
    registry.advance_days_and_recheck(1)
    assert registry.resolve_urls(AGENT_NAME) == "unverifiable"
    assert "proof.json" in domain_owner.get_binding_report(AGENT_NAME).explanation
    registry.prove_domain("bakery.example", domain_owner, by="file")
    registry.advance_days_and_recheck(1)
    assert registry.resolve_urls(AGENT_NAME) == [URL]


@pytest.mark.parametrize(
    "response", [{"body": "", "status": 503}, {"body": "", "status": 429}, {"body": "{"}]
)
def test_inconclusive_recheck_keeps_binding_until_expiry(registry, response):
    domain_owner = registry.create_domain_owner("bakery.example", by="file")
    domain_owner.publish_binding(AGENT_NAME)
    registry.sandbox.site.put(PROOF_URL, **response)
    registry.advance_days_and_recheck(6)
    assert registry.resolve_urls(AGENT_NAME) == [URL]
    assert "last recheck failed" in domain_owner.get_binding_report(AGENT_NAME).next_step
    registry.advance_days_and_recheck(1)
    registry.run(log_expiries(registry.index, registry.services.writer))
    assert registry.resolve_urls(AGENT_NAME) == "stale"
    registry.prove_domain("bakery.example", domain_owner, by="file")
    registry.advance_days_and_recheck(1)
    assert registry.resolve_urls(AGENT_NAME) == [URL]


def test_failed_rechecks_back_off(registry, domain_owner):
    domain_owner.publish_binding(AGENT_NAME)
    registry.sandbox.zone.set_failure("_firsthop.bakery.example")
    registry.advance_days_and_recheck(1)
    minutes = []
    for minute in range(1, 200):
        registry.clock.advance(60)
        registry.sandbox.zone.queries.clear()
        registry.run(recheck_due_proofs(registry.index, registry.services.writer, registry.services.evidence))
        minutes += [minute] * bool(registry.sandbox.zone.queries)
    gaps = [later - earlier for earlier, later in zip([0, *minutes], minutes, strict=False)]
    assert len(gaps) >= 4
    assert gaps == sorted(set(gaps))


def test_domain_without_live_bindings_is_not_rechecked(registry, domain_owner):
    domain_owner.publish_binding(AGENT_NAME)
    domain_owner.submit_statement("revoke", AGENT_NAME)
    registry.advance_days_and_recheck(1)
    registry.sandbox.zone.queries.clear()
    registry.advance_days_and_recheck(3)
    assert registry.sandbox.zone.queries == []


def test_lowest_sequence_invalidates_earlier_statements(registry, domain_owner):
    domain_owner.publish_binding(AGENT_NAME)
    registry.prove_domain("bakery.example", domain_owner, lowest=100)
    registry.advance_days_and_recheck(1)
    assert registry.resolve_urls(AGENT_NAME) == "unverifiable"
    with pytest.raises(Stale):
        domain_owner.publish_binding(AGENT_NAME)
    domain_owner.publish_binding(AGENT_NAME, sequence=100)
    assert registry.resolve_urls(AGENT_NAME) == [URL]


def test_logged_expiry_persists_after_clock_rollback(registry, domain_owner):
    domain_owner.publish_binding(AGENT_NAME, expires_at=to_utc_datetime(registry.clock() + 100))
    registry.clock.advance(100)
    registry.run(log_expiries(registry.index, registry.services.writer))
    registry.clock.advance(-50)
    domain_owner.submit_statement("renew", AGENT_NAME)
    assert registry.resolve_urls(AGENT_NAME) == "stale"
    assert "expired" in [
        record.event for record in decode_records(domain_owner.submit_statement("history").receipts)
    ]


def test_did_key_binding_expires_and_renews(registry):
    publisher = registry.create_publisher()
    publisher.publish_binding(publisher.did)
    registry.clock.advance(366 * DAY)
    assert registry.resolve_urls(publisher.did) == "stale"
    publisher.submit_statement("renew", publisher.did)
    assert registry.resolve_urls(publisher.did) == [URL]


def test_email_reminder_is_sent_once_with_single_use_link(registry):
    publisher, messages = registry.create_publisher(), registry.sandbox.mailbox.messages
    publisher.publish_by_mail(EMAIL_SUBJECT)
    for days, expected in [(300, 1), (40, 2), (1, 2)]:
        registry.clock.advance(days * DAY)
        registry.run(email_renewal.send_due_reminders(registry.index, registry.services.evidence))
        assert len(messages) == expected
    token = re.search(r"https://index.example/renew/(\S+)", messages[-1].text)[1]
    link_state = registry.run(email_renewal.get_link_state(registry.index, token))
    assert ([target.target_url for target in link_state.targets], link_state.is_used) == ([URL], False)
    registry.run(email_renewal.renew_by_token(registry.services.writer, token))
    renewed_targets = registry.resolve_targets(EMAIL_SUBJECT)
    registry.clock.advance(DAY)
    registry.run(email_renewal.renew_by_token(registry.services.writer, token))
    assert registry.resolve_targets(EMAIL_SUBJECT) == renewed_targets
    assert registry.run(email_renewal.get_link_state(registry.index, token)).is_used
    registry.clock.advance(340 * DAY)
    with pytest.raises(NotFound):
        registry.run(email_renewal.renew_by_token(registry.services.writer, token))
    assert registry.resolve_urls(EMAIL_SUBJECT) == [URL]
    registry.run(email_renewal.send_due_reminders(registry.index, registry.services.evidence))
    assert len(messages) == 3


def test_email_renewal_requires_new_code(registry):
    publisher = registry.create_publisher()
    publisher.publish_by_mail(EMAIL_SUBJECT)
    registry.clock.advance(DAY)
    assert (
        registry.get_error_code(lambda: publisher.submit_statement("renew", EMAIL_SUBJECT)) == "unauthorized"
    )
    assert len(registry.sandbox.mailbox.messages) == 2


def test_feed_lists_changes_since_position(registry, domain_owner):
    old = domain_owner.publish_binding("old@bakery.example")
    position, size = get_feed(registry).position, get_log_size(registry)
    new = domain_owner.publish_binding("new@bakery.example")
    domain_owner.submit_statement("revoke", "old@bakery.example")
    feed = get_feed(registry, position)
    assert [(change.id, change.status) for change in feed.changes] == [
        (new.id, "active"),
        (old.id, "revoked"),
    ]
    assert (feed.gap, get_log_size(registry)) == (False, size + 2)
    assert get_feed(registry, feed.position).changes == []


def test_feed_lists_all_affected_bindings(registry, domain_owner):
    mailbox = registry.create_publisher().publish_by_mail("mailto:help@bakery.example")
    position = get_feed(registry).position
    first = domain_owner.publish_binding(AGENT_NAME)
    assert [change.id for change in get_feed(registry, position).changes] == [mailbox.id, first.id]
    position = get_feed(registry).position
    domain_owner.publish_binding(AGENT_NAME, OTHER_URL, MCP)
    assert get_feed(registry, position).related == [first.id]
    domain_owner.publish_binding(AGENT_NAME, OTHER_URL)
    assert get_status(registry, first) == "superseded"


def test_feed_reports_gap_instead_of_partial_changes(create_registry):
    registry = create_registry(limits=Limits(feed_changes=2))
    domain_owner, position = registry.create_domain_owner("bakery.example"), get_feed(registry).position
    for n in range(3):
        domain_owner.publish_binding(f"a{n}@bakery.example")
    assert get_feed(registry, position).gap
    assert get_feed(registry, get_feed(registry).position + 1).gap


def test_erasure_removes_personal_data_and_keeps_log(registry):
    publisher = registry.create_publisher()
    target = publisher.publish_by_mail("mailto:zebedee@mail.example", "https://cards.example/zebedee")
    registry.get_error_code(
        lambda: registry.create_publisher().publish_binding("mailto:zebedee@mail.example")
    )
    size = get_log_size(registry)
    publisher.submit_statement("erase", "mailto:zebedee@mail.example")
    assert (registry.resolve_urls("zebedee@mail.example"), get_status(registry, target)) == (
        "not-found",
        "revoked",
    )
    assert get_log_size(registry) > size
    assert publisher.submit_statement("history").receipts == []
    with registry.index.db.read() as connection:
        for table in ("bindings", "grants", "claims", "events", "marks", "counters", "quotas", "mail_codes"):
            assert "zebedee" not in repr(connection.fetch_all(f"SELECT * FROM {table}"))
    assert not [
        file for file in registry.index.settings.data.glob("index.db*") if b"zebedee" in file.read_bytes()
    ]


def test_entries_verify_under_both_keys_during_rotation(registry, domain_owner):
    before = domain_owner.publish_binding(AGENT_NAME)
    old, new = (key.public for key in registry.index.announce_successor().keys)

    def read_stored_target():
        with registry.index.db.read() as connection:
            return json.loads(connection.fetch_scalar("SELECT entry FROM bindings"))["data"]

    assert len(registry.resolve_targets(AGENT_NAME)[0].signatures) == 2
    assert len(read_stored_target()["signatures"]) == 1
    registry.run(resign_bindings(registry.index, registry.services.writer))
    assert (
        verify_target(read_stored_target(), old).revision
        == verify_target(read_stored_target(), new).revision
        == before.revision
    )
    registry.index.end_rotation(keep_successor=True)
    assert len(registry.resolve_targets(AGENT_NAME)[0].signatures) == 1
    registry.advance_days_and_recheck(10)
    assert registry.resolve_urls(AGENT_NAME) == [URL]


def test_proof_remains_valid_after_public_url_change(registry, domain_owner, create_registry):
    domain_owner.publish_binding(AGENT_NAME)
    moved = create_registry(data=registry.index.settings.data, public_url="https://moved.example")
    moved.index.update_public_url(listening=True)
    moved.advance_days_and_recheck(10)
    assert moved.resolve_targets(AGENT_NAME)[0].revocation_url.startswith(
        "https://moved.example/revocations/"
    )


@pytest.mark.parametrize("checked_by", ["scheduler", "other key"])
def test_publish_with_reused_evidence_is_rechecked(registry, domain_owner, checked_by):
    domain_owner.publish_binding(AGENT_NAME)
    domain_owner.submit_statement("revoke", AGENT_NAME)
    registry.advance_days_and_recheck(1)
    if checked_by == "other key":
        registry.advance_days_and_recheck(1)
        assert (
            registry.get_error_code(lambda: registry.create_publisher().publish_binding(AGENT_NAME))
            == "unauthorized"
        )
    domain_owner.publish_binding(AGENT_NAME)
    registry.prove_domain("bakery.example")
    registry.advance_days_and_recheck(1)
    assert registry.resolve_urls(AGENT_NAME) == "unverifiable"
