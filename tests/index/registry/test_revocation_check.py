"""The index's side of the revocation check, and the size of its feed."""

import json

import pytest

from firsthop import Limits, MalformedRequest
from firsthop.core.subjects import parse_subject
from firsthop.core.targets import (
    CheckedTarget,
    RevocationCheckRequest,
    RevocationCheckResponse,
    Withdrawal,
    verify_notice,
)
from firsthop.index.registry.transaction import RegistryTransaction
from tests.support.publishing import MCP, URL, RegistryHarness

DOMAIN, OTHER_URL = "shop.example", "https://cards.example/b.json"


@pytest.fixture
def owner(registry):
    return registry.create_domain_owner(DOMAIN)


def get_signed_check(registry, subject=DOMAIN, url=URL):
    parsed = parse_subject(subject)
    request = RevocationCheckRequest([CheckedTarget(parsed.name, parsed.type, url)], "nonce")
    return registry.run(registry.services.revocation_checker.get_signed_response(request))


def get_withdrawal(registry, url=URL):
    body, key = get_signed_check(registry, url=url), registry.index.identity.keys[0].public
    return verify_notice(body, RevocationCheckResponse, key).withdrawals[0]


def test_live_target_and_unknown_target_get_the_same_response(registry, owner):
    owner.publish_binding(DOMAIN)
    live, unknown = (json.loads(get_signed_check(registry, name)) for name in (DOMAIN, "other.example"))
    assert {name for name in live if live[name] != unknown[name]} == {"request", "signatures"}


def test_subject_without_direct_path_is_rejected(registry):
    with pytest.raises(MalformedRequest, match="no direct path"):
        get_signed_check(registry, "mailto:john@mail.example")


@pytest.mark.parametrize("is_erased", [False, True])
def test_change_of_owner_lifts_revocation(registry, owner, is_erased):
    owner.publish_binding(DOMAIN)
    owner.submit_statement("revoke", DOMAIN, successor="next.example")
    owner.publish_binding(DOMAIN, OTHER_URL)
    if is_erased:
        owner.submit_statement("erase", DOMAIN)
    expected = Withdrawal("revoked", None if is_erased else "next.example")
    assert get_withdrawal(registry, "https://Cards.example:443/a.json#top") == expected
    assert [get_withdrawal(registry, url) for url in (OTHER_URL, "\0")] == [None, None]
    registry.create_domain_owner(DOMAIN).publish_binding(DOMAIN, OTHER_URL)
    assert get_withdrawal(registry) is None


def test_url_is_withdrawn_only_if_no_binding_to_it_is_active(registry, owner):
    first_type = owner.publish_binding(DOMAIN).target_type
    owner.publish_binding(DOMAIN, type=MCP)
    owner.submit_statement("revoke", DOMAIN, target_type=first_type)
    assert get_withdrawal(registry) is None
    owner.submit_statement("suspend", DOMAIN, target_type=MCP)
    assert get_withdrawal(registry) == Withdrawal("suspended")


def test_erased_operator_suspension_covers_every_url_only_if_none_was_retained(registry, owner):
    owner.publish_binding(DOMAIN)
    registry.run(registry.operator.suspend_subject(parse_subject(DOMAIN), "abuse"))
    owner.submit_statement("erase", DOMAIN)
    assert [get_withdrawal(registry, url) for url in (URL, OTHER_URL)] == [Withdrawal("suspended"), None]
    with RegistryTransaction.open(registry.index) as transaction:  # the state that release 0.1.0 left
        transaction.connection.execute("DELETE FROM erased_withdrawals")
    assert get_withdrawal(registry) == Withdrawal("suspended")


def test_feed_over_the_response_limit_reports_gap(open_index, sandbox, clock):
    registry = RegistryHarness(open_index(limits=Limits(answer_bytes=1000)), sandbox, clock)
    gaps = []
    for _ in range(2):
        for _ in range(5):
            publisher = registry.create_publisher()
            publisher.publish_binding(publisher.did)
        gaps.append(json.loads(registry.run(registry.services.change_feed.get_signed_feed(0))[1])["gap"])
    registry.close()
    assert gaps == [False, True]
