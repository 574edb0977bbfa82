import pytest

from firsthop.core.errors import Revoked, Stale, Suspended, Unauthorized
from firsthop.core.formatting import to_utc_datetime
from firsthop.core.limits import DAY
from firsthop.core.statements import DNS_AID_MEDIA_TYPE
from firsthop.core.subjects import parse_subject
from firsthop.evidence.model import build_token_audience
from tests.support.issuer import Issuer
from tests.support.publishing import MCP, URL, decode_records

AGENT_NAME, OTHER_URL, EMAIL_SUBJECT = (
    "orders@bakery.example",
    "https://cards.example/other.json",
    "mailto:john@mail.example",
)


def test_revocation_reports_successor(registry, domain_owner):
    domain_owner.publish_binding(AGENT_NAME)
    domain_owner.publish_binding("shop@bakery.example")
    domain_owner.submit_statement("revoke", AGENT_NAME, successor="shop@bakery.example")
    with pytest.raises(Revoked) as error_info:
        registry.resolve_targets(AGENT_NAME)
    assert error_info.value.successor == "shop@bakery.example"
    assert registry.resolve_urls("shop@bakery.example") == [URL]


def test_expired_binding_reports_successor(registry, domain_owner):
    domain_owner.publish_binding(
        AGENT_NAME, expires_at=to_utc_datetime(registry.clock() + 100), successor="shop@bakery.example"
    )
    assert registry.resolve_targets(AGENT_NAME)[0].successor == "shop@bakery.example"
    registry.clock.advance(100)
    with pytest.raises(Stale) as error_info:
        registry.resolve_targets(AGENT_NAME)
    assert error_info.value.members["successor"] == "shop@bakery.example"


def test_publish_by_new_owner_supersedes_bindings(registry, domain_owner):
    card_host = registry.create_publisher()
    domain_owner.publish_binding(AGENT_NAME, successor="x.example")
    domain_owner.publish_binding(AGENT_NAME, type=MCP)
    domain_owner.publish_binding("bakery.example")
    domain_owner.delegate_subject(AGENT_NAME, card_host)
    new_owner = registry.create_domain_owner("bakery.example")
    new_owner.publish_binding(AGENT_NAME, OTHER_URL)

    [target] = registry.resolve_targets(AGENT_NAME)
    assert (target.target_url, target.successor, target.owner_changed_at) == (
        OTHER_URL,
        None,
        target.issued_at,
    )
    assert registry.resolve_urls("bakery.example") == "unverifiable"
    assert [r.event for r in decode_records(new_owner.submit_statement("history", AGENT_NAME).receipts)] == [
        "owner-changed",
        "published",
    ]
    assert domain_owner.get_binding_report(AGENT_NAME).status == "superseded"
    for operation in (
        lambda: domain_owner.publish_binding(AGENT_NAME),
        lambda: domain_owner.submit_statement("revoke", AGENT_NAME),
        lambda: card_host.publish_binding(AGENT_NAME),
    ):
        assert registry.get_error_code(operation) == "unauthorized"
    registry.clock.advance(100)
    assert new_owner.publish_binding(AGENT_NAME).owner_changed_at == target.owner_changed_at


def test_key_rotation_is_not_ownership_change(registry, domain_owner):
    domain_owner.publish_binding(AGENT_NAME)
    domain_owner.publish_binding(AGENT_NAME, type=MCP)
    new = registry.create_publisher()
    domain_owner.submit_statement("endorse", AGENT_NAME, delegate=new.did)
    registry.prove_domain("bakery.example", domain_owner, new)
    assert new.publish_binding(AGENT_NAME, OTHER_URL).owner_changed_at is None
    assert sorted(registry.resolve_urls(AGENT_NAME)) == [URL, OTHER_URL]
    registry.prove_domain("bakery.example", new)
    assert new.publish_binding(AGENT_NAME, OTHER_URL).owner_changed_at is None
    assert registry.resolve_urls(AGENT_NAME) == [OTHER_URL]


def test_ownership_change_is_detected_after_erasure(registry, domain_owner):
    domain_owner.publish_binding(AGENT_NAME)
    attacker = registry.create_domain_owner("bakery.example")
    attacker.submit_statement("erase", AGENT_NAME)
    assert attacker.publish_binding(AGENT_NAME, OTHER_URL).owner_changed_at is not None


def test_latest_email_proof_transfers_ownership(registry):
    old, new = registry.create_publisher(), registry.create_publisher()
    old.publish_by_mail(EMAIL_SUBJECT)
    assert registry.get_error_code(lambda: new.publish_binding(EMAIL_SUBJECT, OTHER_URL)) == "unauthorized"
    assert registry.resolve_urls(EMAIL_SUBJECT) == [URL]
    assert new.publish_by_mail(EMAIL_SUBJECT, OTHER_URL).owner_changed_at is not None
    assert registry.get_error_code(lambda: old.publish_binding(EMAIL_SUBJECT)) == "unauthorized"
    assert registry.resolve_urls(EMAIL_SUBJECT) == [OTHER_URL]


def test_platform_owner_is_account_not_key(registry):
    issuer, subject = Issuer(registry.sandbox, clock=registry.clock), "github:acme/agent"

    def publish_from_workflow(url, **claims):
        publisher = registry.create_publisher()
        token = issuer.issue_token(build_token_audience(registry.index.identity.url, publisher.did), **claims)
        return publisher, token, publisher.publish_binding(subject, url, credential=token)

    publish_from_workflow(URL)
    second, token, target = publish_from_workflow(OTHER_URL)
    assert target.owner_changed_at is None
    assert token not in str(target)
    assert registry.get_error_code(lambda: second.publish_binding(subject, URL)) == "unauthorized"
    assert (
        registry.get_error_code(lambda: second.publish_binding(subject, URL, credential=token))
        == "unauthorized"
    )

    issuer.add_repository("acme/agent", id=2002)
    registry.clock.advance(DAY)
    with pytest.raises(Unauthorized, match="pinned"):
        publish_from_workflow(URL, repository_id="2002")
    assert registry.resolve_urls(subject) == [OTHER_URL]
    registry.run(registry.operator.erase_subject(parse_subject(subject)))
    assert publish_from_workflow(URL, repository_id="2002")[2].owner_changed_at is not None


def test_target_host_cannot_write_subject(registry, domain_owner):
    card_host = registry.create_domain_owner("cards.example")
    domain_owner.publish_binding("bakery.example", "https://cards.example/b.json")
    for action in (
        lambda: card_host.publish_binding("bakery.example", OTHER_URL),
        lambda: card_host.submit_statement("revoke", "bakery.example"),
    ):
        assert registry.get_error_code(action) == "unauthorized"
    assert registry.resolve_urls("bakery.example") == ["https://cards.example/b.json"]


def test_delegate_is_limited_to_delegated_subject(registry, domain_owner):
    card_host = registry.create_publisher()
    domain_owner.publish_binding(AGENT_NAME, OTHER_URL, MCP)
    domain_owner.delegate_subject(AGENT_NAME, card_host)
    target = card_host.publish_binding(AGENT_NAME)
    assert (target.publisher.identifier, bool(target.delegation)) == (card_host.did, True)
    for operation in (
        lambda: card_host.publish_binding("payroll@bakery.example"),
        lambda: card_host.delegate_subject(AGENT_NAME, registry.create_publisher()),
        lambda: card_host.submit_statement("erase", AGENT_NAME),
        lambda: card_host.submit_statement("revoke", AGENT_NAME, target_type=MCP),
        lambda: card_host.submit_statement("revoke", AGENT_NAME, successor="host.example"),
    ):
        assert registry.get_error_code(operation) == "unauthorized"
    card_host.submit_statement("revoke", AGENT_NAME)
    assert registry.resolve_urls(AGENT_NAME) == [OTHER_URL]


def test_undelegate_revokes_bindings_permanently(registry, domain_owner):
    card_host = registry.create_publisher()
    domain_owner.delegate_subject(AGENT_NAME, card_host)
    card_host.publish_binding(AGENT_NAME)
    domain_owner.submit_statement("undelegate", AGENT_NAME, delegate=card_host.did)
    assert registry.resolve_urls(AGENT_NAME) == "revoked"
    assert registry.get_error_code(lambda: card_host.publish_binding(AGENT_NAME)) == "unauthorized"
    domain_owner.delegate_subject(AGENT_NAME, card_host)
    assert registry.resolve_urls(AGENT_NAME) == "revoked"


def test_delegation_ends_on_expiry_or_proof_removal(registry, domain_owner):
    card_host = registry.create_publisher()
    domain_owner.delegate_subject(AGENT_NAME, card_host, 100)
    card_host.publish_binding(AGENT_NAME)
    registry.clock.advance(100)
    assert registry.resolve_urls(AGENT_NAME) == "stale"
    assert registry.get_error_code(lambda: card_host.publish_binding(AGENT_NAME)) == "unauthorized"
    domain_owner.delegate_subject(AGENT_NAME, card_host, 30 * DAY)
    assert registry.resolve_urls(AGENT_NAME) == [URL]
    registry.prove_domain("bakery.example")
    registry.advance_days_and_recheck(1)
    assert registry.resolve_urls(AGENT_NAME) == "unverifiable"
    assert [delegation.status for delegation in card_host.submit_statement("status").delegations] == [
        "unverifiable"
    ]


def test_bar_revokes_published_and_delegated_bindings(registry, domain_owner):
    card_host = registry.create_publisher()
    domain_owner.publish_binding("bakery.example")
    domain_owner.publish_binding(domain_owner.did)
    domain_owner.submit_statement("revoke", domain_owner.did, successor="thief.example")
    domain_owner.delegate_subject(AGENT_NAME, card_host)
    card_host.publish_binding(AGENT_NAME)
    domain_owner.submit_statement("bar")
    for subject in ("bakery.example", domain_owner.did, AGENT_NAME):
        with pytest.raises(Revoked) as error_info:
            registry.resolve_targets(subject)
        assert error_info.value.successor is None
    assert registry.get_error_code(lambda: domain_owner.publish_binding("bakery.example")) == "unauthorized"
    assert registry.get_error_code(lambda: card_host.publish_binding(AGENT_NAME)) == "unauthorized"
    assert domain_owner.submit_statement("status").barred


def test_revoke_needs_no_evidence_fetch(registry, domain_owner):
    domain_owner.publish_binding(AGENT_NAME)
    registry.clock.advance(DAY)
    query_count = len(registry.sandbox.zone.queries)
    domain_owner.submit_statement("revoke", AGENT_NAME)
    assert (registry.resolve_urls(AGENT_NAME), len(registry.sandbox.zone.queries)) == ("revoked", query_count)


def test_owner_can_revoke_co_owner_binding_during_dns_failure(registry, domain_owner):
    co_owner = registry.create_publisher()
    registry.prove_domain("bakery.example", domain_owner, co_owner)
    domain_owner.publish_binding("bakery.example")
    co_owner.publish_binding(AGENT_NAME)
    registry.sandbox.zone.set_failure("_firsthop.bakery.example")
    registry.clock.advance(60)
    assert (
        registry.get_error_code(lambda: registry.create_publisher().submit_statement("revoke", AGENT_NAME))
        == "unavailable"
    )
    domain_owner.submit_statement("revoke", AGENT_NAME)
    assert registry.resolve_urls(AGENT_NAME) == "revoked"


def test_only_publish_ends_revocation(registry, domain_owner):
    domain_owner.publish_binding(AGENT_NAME)
    domain_owner.submit_statement("revoke", AGENT_NAME)
    assert registry.get_error_code(lambda: domain_owner.submit_statement("renew", AGENT_NAME)) == "not-found"
    assert (
        registry.get_error_code(lambda: domain_owner.submit_statement("reactivate", AGENT_NAME)) == "revoked"
    )
    registry.advance_days_and_recheck(2)
    assert registry.resolve_urls(AGENT_NAME) == "revoked"
    domain_owner.publish_binding(AGENT_NAME)
    assert registry.resolve_urls(AGENT_NAME) == [URL]


def test_check_target_reports_revoked_url_despite_live_binding(registry, domain_owner):
    domain_owner.publish_binding(AGENT_NAME)
    domain_owner.submit_statement("revoke", AGENT_NAME)
    domain_owner.publish_binding(AGENT_NAME, OTHER_URL)
    assert registry.resolve_urls(AGENT_NAME, check_target=URL) == "revoked"
    assert registry.resolve_urls(AGENT_NAME, check_target="https://never.example/") == [OTHER_URL]
    domain_owner.publish_binding(AGENT_NAME)
    domain_owner.publish_binding(AGENT_NAME, OTHER_URL)
    assert registry.resolve_urls(AGENT_NAME, check_target=URL) == [OTHER_URL]


@pytest.mark.parametrize(
    ("published_url", "checked_url"),
    [
        ("https://bakery.example", "https://bakery.example/"),
        ("https://bakery.example/a/../.b", "https://BAKERY.example./.b"),
        ("DNS:_index._agents.Bakery.example.?type=SVCB", "dns:_index._agents.bakery.example"),
    ],
)
def test_check_target_matches_equivalent_urls(registry, domain_owner, published_url, checked_url):
    domain_owner.publish_binding(AGENT_NAME, published_url, DNS_AID_MEDIA_TYPE)
    domain_owner.submit_statement("revoke", AGENT_NAME)
    domain_owner.publish_binding(AGENT_NAME, OTHER_URL)
    assert registry.resolve_urls(AGENT_NAME, check_target=checked_url) == "revoked"


def test_publisher_can_suspend_and_reactivate(registry, domain_owner):
    domain_owner.publish_binding(AGENT_NAME)
    domain_owner.submit_statement("suspend", AGENT_NAME)
    registry.advance_days_and_recheck(1)
    assert registry.resolve_urls(AGENT_NAME) == "suspended"
    domain_owner.submit_statement("reactivate", AGENT_NAME)
    assert registry.resolve_urls(AGENT_NAME) == [URL]
    assert [r.event for r in decode_records(domain_owner.submit_statement("history").receipts)] == [
        "published",
        "suspended",
        "reactivated",
    ]


def test_publisher_cannot_undo_operator_suspension(registry, domain_owner):
    domain_owner.publish_binding(AGENT_NAME)
    registry.run(registry.operator.suspend_subject(parse_subject(AGENT_NAME), "phishing"))
    with pytest.raises(Suspended) as error_info:
        registry.resolve_targets(AGENT_NAME)
    assert "phishing" not in str(error_info.value.document())
    assert "phishing" in domain_owner.get_binding_report(AGENT_NAME).explanation
    assert (
        registry.get_error_code(lambda: domain_owner.submit_statement("reactivate", AGENT_NAME))
        == "suspended"
    )
    domain_owner.submit_statement("renew", AGENT_NAME)
    assert registry.resolve_urls(AGENT_NAME) == "suspended"
    registry.run(registry.operator.reinstate_subject(parse_subject(AGENT_NAME)))
    assert registry.resolve_urls(AGENT_NAME) == [URL]

    registry.run(registry.operator.suspend_subject(parse_subject(AGENT_NAME), "again"))
    domain_owner.submit_statement("erase", AGENT_NAME)
    assert (
        registry.get_error_code(
            lambda: registry.create_domain_owner("bakery.example").publish_binding(AGENT_NAME)
        )
        == "suspended"
    )
