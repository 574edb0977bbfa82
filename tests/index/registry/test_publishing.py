import asyncio

import pytest

from firsthop.core.errors import MalformedRequest, RateLimited, Stale, Unauthorized, Unavailable
from firsthop.core.formatting import to_utc_datetime
from firsthop.core.limits import DAY, Limits
from firsthop.core.statements import Submission
from firsthop.index.registry.jobs import prune_expired_state
from tests.support.publishing import CARD, MCP, URL, decode_records, get_mailed_code

AGENT_NAME, OTHER_URL = "orders@bakery.example", "https://cards.example/other.json"


def test_publishes_with_txt_file_and_email_evidence(registry):
    txt_publisher, file_publisher, email_publisher = (
        registry.create_domain_owner("a.example"),
        registry.create_domain_owner("b.example", by="file"),
        registry.create_publisher(),
    )
    txt_publisher.publish_binding("a.example")
    file_publisher.publish_binding("b.example")
    email_publisher.publish_by_mail("mailto:john@mail.example")
    for publisher, subject, type, days in [
        (txt_publisher, "a.example", "dns-txt-challenge", 7),
        (file_publisher, "b.example", "https-domain-challenge", 7),
        (email_publisher, "mailto:john@mail.example", "email-challenge", 365),
    ]:
        [target] = registry.resolve_targets(subject)
        assert target.authority.type == type
        assert (
            target.authority.expires_at == target.expires_at == to_utc_datetime(registry.clock() + days * DAY)
        )
        assert [
            record.event for record in decode_records(publisher.submit_statement("history").receipts)
        ] == ["published"]


def test_unproven_publish_reports_steps_and_pending_status(registry, domain_owner):
    domain_owner.publish_binding(AGENT_NAME)
    assert registry.resolve_urls(AGENT_NAME) == [URL]
    assert domain_owner.get_binding_report(AGENT_NAME).live
    with pytest.raises(Unauthorized) as error_info:
        domain_owner.publish_binding("unproved.example")
    assert [step["kind"] for step in error_info.value.members["steps"]] == ["file", "dns-txt"]
    assert registry.resolve_urls("unproved.example") == "not-found"
    pending = domain_owner.get_binding_report("unproved.example")
    assert (pending.status, pending.live) == ("pending", False)
    assert "_firsthop.unproved.example" in pending.explanation
    assert "publish" in pending.next_step


def test_unproven_claim_does_not_reserve_subject(registry):
    squatter = registry.create_publisher()
    assert (
        registry.get_error_code(lambda: squatter.publish_binding("bakery.example", OTHER_URL))
        == "unauthorized"
    )
    assert registry.resolve_urls("bakery.example") == "not-found"
    target = registry.create_domain_owner("bakery.example").publish_binding("bakery.example")
    assert registry.resolve_urls("bakery.example") == [URL]
    assert target.owner_changed_at is None


def test_unproven_claim_expires(registry):
    squatter = registry.create_publisher()
    registry.get_error_code(lambda: squatter.publish_binding("bakery.example"))
    registry.clock.advance(7 * DAY)
    registry.run(prune_expired_state(registry.index, registry.services.evidence))
    registry.clock.advance(-DAY)
    assert squatter.submit_statement("status").bindings == []


def test_only_proven_key_succeeds_among_concurrent_claims(registry, domain_owner):
    publishers = [
        *(registry.create_publisher() for _ in range(8)),
        domain_owner,
        *(registry.create_publisher() for _ in range(8)),
    ]
    tokens = [
        a.sign_statement(
            "publish", AGENT_NAME, target_type=CARD, target_url=URL if a is domain_owner else OTHER_URL
        )
        for a in publishers
    ]

    async def submit_concurrently():
        submit = registry.services.registry.submit_statement
        return await asyncio.gather(*(submit(Submission(token)) for token in tokens), return_exceptions=True)

    assert [isinstance(result, Unauthorized) for result in registry.run(submit_concurrently())] == [
        a is not domain_owner for a in publishers
    ]
    assert registry.resolve_urls(AGENT_NAME) == [URL]


def test_concurrent_first_publishes_all_succeed(registry, domain_owner):
    tokens = [
        domain_owner.sign_statement("publish", f"a{n}@bakery.example", target_type=CARD, target_url=URL)
        for n in range(40)
    ]

    async def submit_concurrently():
        return await asyncio.gather(
            *(registry.services.registry.submit_statement(Submission(token)) for token in tokens)
        )

    assert sorted(
        r.position for result in registry.run(submit_concurrently()) for r in result.receipts
    ) == list(range(40))


def test_quota_limits_new_subjects_per_registered_domain(create_registry):
    registry = create_registry(limits=Limits(subjects_per_domain=3))
    owner = registry.create_publisher()
    for n in range(1, 5):
        registry.prove_domain(f"a{n}.shop.example", owner)
    for n in range(1, 4):
        owner.publish_binding(f"a{n}.shop.example")
    with pytest.raises(RateLimited) as error_info:
        owner.publish_binding("a4.shop.example")
    assert 0 < error_info.value.members["retryAfter"] <= 7 * DAY
    assert owner.submit_statement("renew", "a1.shop.example").bindings[0].status == "active"
    assert owner.publish_binding("a1.shop.example", OTHER_URL).status == "active"
    assert registry.create_domain_owner("other.example").publish_binding("other.example").status == "active"
    registry.clock.advance(error_info.value.members["retryAfter"])
    assert owner.publish_binding("a4.shop.example").status == "active"


def test_did_key_publishes_only_its_own_subject(registry):
    publisher = registry.create_publisher()
    publisher.publish_binding(publisher.did)
    assert registry.resolve_urls(publisher.did) == [URL]
    assert (
        registry.get_error_code(lambda: registry.create_publisher().publish_binding(publisher.did, OTHER_URL))
        == "unauthorized"
    )
    with pytest.raises(MalformedRequest, match="did:") as error_info:
        publisher.publish_binding("did:example:123")
    assert error_info.value.reason == "unsupported"


def test_domain_proof_excludes_subdomains_and_emails(registry, domain_owner):
    for subject in (AGENT_NAME, "https://bakery.example/a", "urn:air:bakery.example:billing:v2"):
        domain_owner.publish_binding(subject)
        assert registry.resolve_urls(subject) == [URL]
    for subject in (
        "www.bakery.example",
        "a@www.bakery.example",
        "mailto:" + AGENT_NAME,
        "did:web:bakery.example",
    ):
        assert registry.get_error_code(lambda: domain_owner.publish_binding(subject)) == "unauthorized"  # noqa: B023


def test_email_binding_does_not_shadow_agent_name(registry):
    registry.create_publisher().publish_by_mail("mailto:" + AGENT_NAME, OTHER_URL)
    assert registry.resolve_urls(AGENT_NAME) == [OTHER_URL]
    domain_owner = registry.create_domain_owner("bakery.example")
    domain_owner.publish_binding("bakery.example")
    assert registry.resolve_urls(AGENT_NAME) == "not-found"
    domain_owner.publish_binding(AGENT_NAME)
    assert registry.resolve_urls(AGENT_NAME) == [URL]
    domain_owner.submit_statement("revoke", AGENT_NAME)
    assert registry.resolve_urls(AGENT_NAME) == "revoked"
    assert (
        registry.resolve_urls("mailto:" + AGENT_NAME)
        == registry.resolve_urls(AGENT_NAME, "email")
        == [OTHER_URL]
    )


def test_mail_code_is_single_use(registry):
    publisher = registry.create_publisher()
    publisher.publish_by_mail("mailto:john@mail.example")
    with pytest.raises(Unauthorized, match="used before"):
        publisher.publish_binding(
            "mailto:john@mail.example", OTHER_URL, credential=get_mailed_code(registry.sandbox)
        )
    assert publisher.publish_binding("mailto:john@mail.example", OTHER_URL).status == "active"


def test_publish_supersedes_only_same_target_type(registry, domain_owner):
    domain_owner.publish_binding(AGENT_NAME)
    domain_owner.publish_binding(AGENT_NAME, "https://cards.example/mcp", MCP, method="gateway")
    domain_owner.publish_binding(AGENT_NAME, OTHER_URL)
    assert registry.resolve_urls(AGENT_NAME) == [OTHER_URL, "https://cards.example/mcp"]
    assert registry.resolve_urls(AGENT_NAME, max_results=1) == [OTHER_URL]
    assert registry.resolve_urls(AGENT_NAME, accepted_methods=["gateway"]) == ["https://cards.example/mcp"]
    domain_owner.submit_statement("revoke", AGENT_NAME, target_type=MCP)
    assert registry.resolve_urls(AGENT_NAME) == [OTHER_URL]


def test_unmatched_accepted_methods_returns_not_found(registry, domain_owner):
    domain_owner.publish_binding(AGENT_NAME)
    assert registry.resolve_urls(AGENT_NAME, accepted_methods=["gateway"]) == "not-found"


def test_binding_limit_rejects_publish_without_changes(registry, domain_owner):
    for n in range(10):
        domain_owner.publish_binding(AGENT_NAME, type=f"a/t{n}")
    before = registry.resolve_targets(AGENT_NAME)
    with pytest.raises(MalformedRequest, match="10 bindings"):
        domain_owner.publish_binding(AGENT_NAME, type="a/more")
    assert registry.resolve_targets(AGENT_NAME) == before


def test_retry_is_idempotent_and_replay_is_rejected(registry, domain_owner):
    first = domain_owner.sign_statement("publish", AGENT_NAME, target_type=CARD, target_url=URL)
    assert registry.submit_token(first) == registry.submit_token(first)
    domain_owner.publish_binding(AGENT_NAME, OTHER_URL)
    with pytest.raises(Stale):
        registry.submit_token(first)
    domain_owner.submit_statement("erase", AGENT_NAME)
    with pytest.raises(Stale):
        registry.submit_token(first)
    assert registry.resolve_urls(AGENT_NAME) == "not-found"


def test_retry_does_not_undo_co_owner_revocation(registry, domain_owner):
    co_owner = registry.create_publisher()
    registry.prove_domain("bakery.example", domain_owner, co_owner)
    token = domain_owner.sign_statement("publish", AGENT_NAME, target_type=CARD, target_url=URL)
    registry.submit_token(token)
    co_owner.submit_statement("revoke", AGENT_NAME)
    assert [binding.status for binding in registry.submit_token(token).bindings] == ["revoked"]
    assert registry.resolve_urls(AGENT_NAME) == "revoked"


def test_rejects_statement_with_wrong_index_or_time(registry, domain_owner):
    with pytest.raises(Unauthorized, match=r"for the index https://elsewhere\.example"):
        domain_owner.publish_binding(AGENT_NAME, index="https://elsewhere.example")
    with pytest.raises(Stale, match="check your clock"):
        domain_owner.publish_binding(AGENT_NAME, issued_at=to_utc_datetime(registry.clock() - DAY))


def test_publish_requires_recent_evidence_check(registry, domain_owner):
    domain_owner.publish_binding(AGENT_NAME)
    registry.sandbox.zone.set_failure("_firsthop.bakery.example")
    registry.clock.advance(60)
    with pytest.raises(Unavailable, match="SERVFAIL"):
        domain_owner.publish_binding(AGENT_NAME, OTHER_URL)
    assert registry.resolve_urls(AGENT_NAME) == [URL]


def test_clock_rollback_does_not_extend_evidence_reuse(registry, domain_owner):
    domain_owner.publish_binding(AGENT_NAME)
    registry.prove_domain("bakery.example")
    registry.clock.advance(-600)
    assert (
        registry.get_error_code(lambda: domain_owner.publish_binding(AGENT_NAME, OTHER_URL)) == "unauthorized"
    )


def test_new_binding_resolves_despite_clock_skew(registry, domain_owner):
    domain_owner.publish_binding(AGENT_NAME)
    registry.clock.advance(-5)
    assert registry.resolve_urls(AGENT_NAME) == [URL]


def test_binding_resolves_only_within_validity_period(registry, domain_owner):
    now = registry.clock()
    domain_owner.publish_binding(
        AGENT_NAME, valid_from=to_utc_datetime(now + 100), expires_at=to_utc_datetime(now + 200)
    )
    assert registry.resolve_urls(AGENT_NAME) == "stale"
    registry.clock.advance(100)
    assert registry.resolve_urls(AGENT_NAME) == [URL]
    registry.clock.advance(100)
    assert registry.resolve_urls(AGENT_NAME) == "stale"
    assert domain_owner.get_binding_report(AGENT_NAME).status == "expired"
    with pytest.raises(MalformedRequest, match="in the past"):
        domain_owner.publish_binding(AGENT_NAME, expires_at=to_utc_datetime(now))


def test_replayed_statement_discloses_no_other_subject(registry, domain_owner):
    domain_owner.publish_binding("secret@bakery.example")
    registry.prove_domain("bakery.example")
    registry.advance_days_and_recheck(1)
    registry.prove_domain("bakery.example", domain_owner)
    first = domain_owner.submit_statement("publish", AGENT_NAME, target_type=CARD, target_url=URL)
    assert {record.subject for record in decode_records(first.receipts)} == {
        "secret@bakery.example",
        AGENT_NAME,
    }
    replayed = registry.submit_token(registry.resolve_targets(AGENT_NAME)[0].statement)
    assert [record.subject for record in decode_records(replayed.receipts)] == [AGENT_NAME]


@pytest.mark.parametrize("action", ["revoke", "suspend", "reactivate", "renew", "erase"])
@pytest.mark.parametrize("claims_first", [False, True])
def test_private_index_does_not_disclose_subject_existence(create_registry, action, claims_first):
    registry = create_registry(resolve_token="open-sesame-open-sesame")
    domain_owner, unauthorized_publisher, absent = (
        registry.create_domain_owner("bakery.example"),
        registry.create_publisher(),
        "absent@bakery.example",
    )
    domain_owner.publish_binding(AGENT_NAME)

    def get_error_document(subject):
        if claims_first:
            registry.get_error_code(lambda: unauthorized_publisher.publish_binding(subject))
        with pytest.raises(Unauthorized) as error_info:
            unauthorized_publisher.submit_statement(action, subject)
        return error_info.value.document() | {"subject": None}

    assert get_error_document(AGENT_NAME) == get_error_document(absent)
    assert registry.get_error_code(lambda: domain_owner.submit_statement("revoke", absent)) == "not-found"
