"""Withdrawals bypass the rate limits, and never wait for a change to many bindings."""

import pytest

from firsthop.core.errors import RateLimited
from firsthop.core.statements import Submission
from firsthop.index.registry import lifecycle, restatement
from firsthop.store import restatement_store
from tests.support.publishing import URL

SUBJECTS = [f"agent{number}@bakery.example" for number in range(7)]


def submit_over_limit(publisher, action, subject=None, **members):
    registry, submission = (
        publisher.registry,
        Submission(publisher.sign_statement(action, subject, **members)),
    )
    return registry.get_error_code(
        lambda: registry.run(registry.services.registry.submit_statement(submission, RateLimited("limit")))
    )


@pytest.fixture
def large_owner(domain_owner, monkeypatch):
    """The owner of SUBJECTS, which fill more than two pages."""
    monkeypatch.setattr(lifecycle, "PAGE_SIZE", 3)
    for subject in SUBJECTS:
        domain_owner.publish_binding(subject)
    return domain_owner


def list_outcomes(registry):
    return [registry.resolve_urls(subject) for subject in SUBJECTS]


def finish_restatements(registry):
    registry.run(restatement.finish_restatements(registry.index, registry.services.writer))
    with registry.index.db.read() as connection:
        assert restatement_store.list_restatements(connection) == []


@pytest.mark.parametrize(
    ("action", "subject"), [("revoke", "bakery.example"), ("suspend", "bakery.example"), ("bar", None)]
)
def test_only_the_first_withdrawal_bypasses_the_limit(registry, domain_owner, action, subject):
    domain_owner.publish_binding("bakery.example")
    assert submit_over_limit(registry.create_publisher(), action, subject) == "rate-limited"
    assert submit_over_limit(domain_owner, action, subject) == "ok"
    assert registry.resolve_urls("bakery.example") in ("revoked", "suspended")
    assert submit_over_limit(domain_owner, action, subject) == "rate-limited"


def test_other_statements_stay_limited(domain_owner):
    domain_owner.publish_binding("bakery.example")
    for action in "renew", "reactivate", "erase", "status":
        assert submit_over_limit(domain_owner, action, "bakery.example") == "rate-limited"
    assert submit_over_limit(domain_owner, "revoke", "unknown@bakery.example") == "rate-limited"
    assert submit_over_limit(domain_owner, "revoke", "bakery.example", sequence=1) == "rate-limited"


def test_newly_proved_key_bypasses_the_limit(registry, domain_owner):
    domain_owner.publish_binding("bakery.example")
    assert (
        submit_over_limit(registry.create_domain_owner("bakery.example"), "revoke", "bakery.example") == "ok"
    )


def test_unknown_keys_cause_few_evidence_fetches_and_do_not_block_the_owner(
    registry, domain_owner, monkeypatch
):
    domain_owner.publish_binding("bakery.example")
    service, fetches = registry.services.registry, []
    check_evidence = service._check_evidence
    monkeypatch.setattr(service, "_check_evidence", lambda *args: fetches.append(1) or check_evidence(*args))
    for _ in range(25):
        assert submit_over_limit(registry.create_publisher(), "revoke", "bakery.example") == "rate-limited"
    assert len(fetches) == 10
    assert submit_over_limit(domain_owner, "revoke", "bakery.example") == "ok"


def test_vanished_proof_is_restated_in_pages(registry, large_owner):
    registry.create_domain_owner("bakery.example").publish_binding("new@bakery.example")
    assert list_outcomes(registry) == 3 * ["unverifiable"] + 4 * [[URL]]
    large_owner.submit_statement("revoke", SUBJECTS[-1])
    finish_restatements(registry)
    assert list_outcomes(registry) == 6 * ["unverifiable"] + ["revoked"]


def test_recheck_restates_every_page(registry, large_owner):
    registry.prove_domain("bakery.example")
    registry.advance_days_and_recheck(1)
    assert list_outcomes(registry) == 7 * ["unverifiable"]


def test_bar_is_acknowledged_after_every_page(registry, large_owner):
    result = large_owner.submit_statement("bar")
    assert ([target.subject for target in result.bindings], len(result.receipts)) == (SUBJECTS, 8)
    assert list_outcomes(registry) == 7 * ["revoked"]


def test_operator_bar_counts_every_page(registry, large_owner):
    assert registry.run(registry.operator.bar_key(large_owner.did)) == 7


def test_job_finishes_an_interrupted_bar(registry, large_owner, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.delattr(restatement, "finish_bar")
        large_owner.submit_statement("bar")
    registry.clock.advance(5)
    finish_restatements(registry)
    assert list_outcomes(registry) == 7 * ["revoked"]
