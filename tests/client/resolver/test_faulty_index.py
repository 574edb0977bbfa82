"""A pinned index that returns invalid responses, with one fault in each test."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from firsthop import DamagedDatabase, MalformedRequest, PrivateKey, Problem, Stale
from firsthop.client.pins import PinStore
from firsthop.client.resolver.verification import verify_lookup_response
from firsthop.core.errors import Unverifiable
from firsthop.core.formatting import to_utc_datetime
from firsthop.core.limits import DEFAULT_LIMITS
from firsthop.core.subjects import parse_subject
from firsthop.core.targets import PublisherId
from firsthop.demo.sandbox import SiteResponse
from tests.support.registry_simulator import MCP, RegistrySimulator, create_card

SUBJECT, CARD_URL, ATTACKER_URL = (
    "orders@moon.example",
    "https://cards.example/orders.json",
    "https://evil.example/a.json",
)


def test_valid_response_reports_checked_and_asserted_findings(resolver, registry, binding):
    resolution = resolver.resolve(" Orders@Moon.Example ")
    assert (resolution.subject, resolution.subject_type, resolution.path, resolution.signed) == (
        SUBJECT,
        "agent-name",
        "registry",
        True,
    )
    assert (resolution.target.target_url, resolution.endpoint.url) == (
        CARD_URL,
        "https://agents.example/orders",
    )
    assert (resolution.descriptor.name, resolution.binding.revision) == ("Orders", binding.revision)
    assert [(finding.what, finding.by) for finding in resolution.checked] == [
        ("index signature", registry.url),
        ("publisher's statement", registry.publisher.public.did),
    ]
    assert [finding.by for finding in resolution.asserted] == [registry.url, "cards.example"]
    assert resolution.notices == ()


def test_attestation_is_reported_as_operator_claim(resolver, registry):
    registry.attest_binding(SUBJECT, CARD_URL)
    [claim] = resolver.resolve(SUBJECT, fetch=False).asserted
    assert "operator attests" in claim.detail


def test_modified_byte_fails_signature(resolver, registry, binding, get_resolve_error):
    registry.override_response(
        SiteResponse(
            registry.create_lookup_response(binding).body.replace(b"cards.example", b"carts.example")
        )
    )
    assert get_resolve_error(resolver) == "unverifiable/bad-signature"


def test_mutated_response_never_yields_other_target(registry, binding):
    body, pin = registry.create_lookup_response(binding).body, registry.keys[0].public
    [original] = verify_lookup_response(body, registry.url, pin, parse_subject(SUBJECT), DEFAULT_LIMITS)

    @settings(max_examples=400)
    @given(st.integers(0, len(body) - 1), st.binary(max_size=2))
    def check_mutation(offset, replacement):
        try:
            candidates = verify_lookup_response(
                body[:offset] + replacement + body[offset + 1 :],
                registry.url,
                pin,
                original.subject,
                DEFAULT_LIMITS,
            )
        except Unverifiable:
            return
        assert candidates == [original]

    check_mutation()


@pytest.mark.parametrize("body", [b"<html>", b"[]", b'{"entries": [1]}', b"[" * 100_000, b'{"targets": []}'])
def test_invalid_body_with_status_200_is_rejected(resolver, registry, get_resolve_error, body):
    registry.override_response(SiteResponse(body))
    assert get_resolve_error(resolver) == "unverifiable/unsigned"


def test_pinned_index_cannot_become_unsigned(create_resolver, registry, binding, get_resolve_error):
    create_resolver().resolve(SUBJECT, fetch=False)
    unsigned_document = json.loads(registry.create_lookup_response(binding).body)
    del unsigned_document["entries"][0]["data"]["signatures"]
    registry.override_response(SiteResponse(unsigned_document))
    registry.override_response(SiteResponse(status=404), "/.well-known/agent-marketplace")
    assert get_resolve_error(create_resolver()) == "unverifiable/unsigned"


def test_signed_response_is_not_read_as_unsigned_when_discovery_fails(
    resolver, registry, binding, get_resolve_error
):
    registry.override_response(SiteResponse(status=503), "/.well-known/agent-marketplace")
    assert get_resolve_error(resolver) == "unavailable/no-key"
    registry.response_overrides.clear()
    assert resolver.resolve(SUBJECT).signed


def test_key_change_is_rejected_until_accepted(
    create_resolver, sandbox, registry, binding, get_resolve_error
):
    create_resolver(paths="registry-only").resolve(SUBJECT)
    [old_key], new_key = registry.keys, PrivateKey.generate()
    registry.keys = [new_key]
    key_members = {"publicKey": new_key.public.base64, "jku": "https://keys.example/jwks.json"}
    registry.response_overrides["/resolve"] = lambda response: SiteResponse(
        json.loads(response.body) | key_members
    )
    running_resolver = create_resolver(paths="registry-only")
    assert get_resolve_error(running_resolver) == "unverifiable/key-changed"
    pin = PinStore().get_pin(registry.url)
    assert (pin.key, pin.candidate_keys) == (old_key.public.base64, [new_key.public.base64])
    assert not any("keys.example" in request.url for request in sandbox.site.requests)
    PinStore().accept_key(registry.url)
    assert running_resolver.resolve(SUBJECT).signed


def test_key_rotation_verifies_under_old_pin(create_resolver, registry, binding):
    create_resolver().resolve(SUBJECT, fetch=False)
    registry.keys.insert(0, PrivateKey.generate())
    assert registry.keys[1].public.base64 in create_resolver().resolve(SUBJECT, fetch=False).checked[0].detail


def test_configured_key_skips_discovery(create_resolver, registry, binding, get_resolve_error):
    assert create_resolver(index_key=registry.keys[0].public.did).resolve(SUBJECT, fetch=False).signed
    assert (
        get_resolve_error(create_resolver(index_key=PrivateKey.generate().public.base64))
        == "unverifiable/key-changed"
    )
    assert not registry.get_requests("/.well-known/agent-marketplace")


def test_signed_response_cannot_be_replayed_for_other_subject_or_revision(
    create_resolver, registry, binding, get_resolve_error
):
    registry.override_response(registry.create_lookup_response(binding))
    assert get_resolve_error(create_resolver(), "payroll@moon.example") == "unverifiable/wrong-subject"
    registry.response_overrides.clear()
    registry.publish_binding(SUBJECT, "https://cards.example/2.json")
    create_resolver().resolve(SUBJECT, fetch=False)
    registry.override_response(registry.create_lookup_response(binding))
    assert get_resolve_error(create_resolver()) == "stale/rollback"


def test_email_and_agent_name_targets_are_not_interchangeable(resolver, registry, binding, get_resolve_error):
    mailbox = registry.publish_binding(f"mailto:{SUBJECT}", CARD_URL)
    registry.override_response(registry.create_lookup_response(mailbox))
    assert get_resolve_error(resolver, subject_type="agent-name") == "unverifiable/wrong-subject"
    registry.override_response(registry.create_lookup_response(binding))
    assert get_resolve_error(resolver, f"mailto:{SUBJECT}") == "unverifiable/wrong-subject"
    registry.override_response(registry.create_lookup_response(mailbox, binding))
    assert get_resolve_error(resolver) == "unverifiable/wrong-subject"


def test_bare_name_resolves_as_email_until_seen_as_agent_name(
    create_resolver, registry, binding, get_resolve_error
):
    registry.override_response(
        registry.create_lookup_response(registry.publish_binding(f"mailto:{SUBJECT}", CARD_URL))
    )
    resolution = create_resolver().resolve(SUBJECT, fetch=False)
    assert (resolution.subject_type, "mailbox" in resolution.notices[0]) == ("email", True)
    override = registry.response_overrides.pop("/resolve")
    create_resolver().resolve(SUBJECT, fetch=False, subject_type="agent-name")
    registry.response_overrides["/resolve"] = override
    assert get_resolve_error(create_resolver()) == "stale/rollback"


@pytest.mark.parametrize(
    "members",
    [
        {"target_url": ATTACKER_URL},
        {"target_type": MCP},
        {"method": "gateway"},
        {"target_digest": None},
        {"sequence": 99},
        {"successor": "evil.example"},
        {"ttl": 61},
        {"publisher": PublisherId(PrivateKey.generate().public.did, "did")},
        {"expires_at": to_utc_datetime(2**32)},
        {"valid_from": to_utc_datetime(0)},
    ],
    ids=lambda members: next(iter(members)),
)
def test_target_must_match_publish_statement(resolver, registry, clock, get_resolve_error, members):
    validity_period = {
        "valid_from": to_utc_datetime(clock() - 60),
        "expires_at": to_utc_datetime(clock() + 60),
    }
    original = registry.publish_binding(
        SUBJECT, CARD_URL, target_digest="sha256:" + "0" * 64, ttl=60, **validity_period
    )
    registry.update_target(original, **members)
    assert get_resolve_error(resolver) == "unverifiable/statement-mismatch"


@pytest.mark.parametrize(
    "members", [{"subject": "payroll@moon.example"}, {"action": "revoke"}, {"index": "https://other.example"}]
)
def test_statement_for_other_subject_action_or_index_is_rejected(
    resolver, registry, binding, get_resolve_error, members
):
    statement_members = {
        "subject": SUBJECT,
        "sequence": 1,
        "target_type": binding.target_type,
        "target_url": CARD_URL,
    }
    registry.update_target(binding, statement=registry.create_statement(**statement_members | members))
    assert get_resolve_error(resolver) == "unverifiable/statement-mismatch"


def test_evidence_without_statement_is_rejected(resolver, registry, binding, get_resolve_error):
    registry.update_target(binding, statement=None)
    assert get_resolve_error(resolver) == "unverifiable/no-statement"


def test_did_key_published_by_other_key_is_rejected(resolver, registry, get_resolve_error):
    own_did, other = registry.publisher.public.did, PrivateKey.generate().public.did
    registry.publish_binding(own_did, CARD_URL)
    registry.publish_binding(other, CARD_URL)
    assert resolver.resolve(own_did, fetch=False).asserted == ()
    assert get_resolve_error(resolver, other) == "unverifiable/wrong-publisher"


def test_attested_non_https_target_is_rejected(resolver, registry, get_resolve_error):
    registry.update_target(registry.attest_binding(SUBJECT, CARD_URL), target_url="file:///etc/passwd")
    assert get_resolve_error(resolver, fetch=False) == "unverifiable/malformed"


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        ("revoked", "revoked"),
        ("suspended", "suspended"),
        ("superseded", "stale/superseded"),
        ("expired", "stale/expired"),
        ("unverifiable", "unverifiable/evidence-gone"),
    ],
)
def test_inactive_target_in_response_is_rejected(
    resolver, registry, binding, get_resolve_error, status, expected
):
    registry.override_response(registry.create_lookup_response(replace(binding, status=status)))
    assert get_resolve_error(resolver) == expected


def test_target_is_rejected_before_valid_from(resolver, registry, clock, get_resolve_error):
    registry.publish_binding(SUBJECT, CARD_URL, valid_from=to_utc_datetime(clock() + 60))
    assert get_resolve_error(resolver) == "stale/not-yet-valid"


def test_new_binding_tolerates_clock_skew(resolver, binding, clock):
    clock.advance(-60)
    assert resolver.resolve(SUBJECT).signed


def test_expiry_reports_successor_without_following_it(resolver, registry, clock):
    end = to_utc_datetime(clock() + 600)
    registry.publish_binding(SUBJECT, CARD_URL, expires_at=end, successor="shop@moon.example")
    registry.publish_binding("shop@moon.example", CARD_URL)
    before = resolver.resolve(SUBJECT, fetch=False)
    assert (before.ends_at, before.successor, len(before.notices)) == (end, "shop@moon.example", 2)
    clock.advance(601)
    with pytest.raises(Stale) as after:
        resolver.resolve(SUBJECT, fetch=False)
    assert after.value.members["successor"] == "shop@moon.example"
    assert not any(b"shop@" in request.body for request in registry.get_requests("/resolve"))


def test_owner_change_is_reported(resolver, registry, binding, clock):
    registry.update_target(binding, owner_changed_at=to_utc_datetime(clock()))
    resolution = resolver.resolve(SUBJECT)
    assert (resolution.owner_changed_at, "owner" in resolution.notices[0]) == (to_utc_datetime(clock()), True)


def test_replay_after_revocation_is_rejected(create_resolver, registry, binding, get_resolve_error):
    registry.update_target(binding, status="revoked")
    assert get_resolve_error(create_resolver()) == "revoked"
    registry.override_response(registry.create_lookup_response(binding))
    assert get_resolve_error(create_resolver()) == "stale/rollback"


def test_replay_after_feed_revocation_is_rejected(resolver, registry, binding, clock, get_resolve_error):
    resolver.resolve(SUBJECT)
    registry.update_target(binding, status="revoked")
    registry.override_response(registry.create_lookup_response(binding))
    clock.advance(1)
    assert get_resolve_error(resolver) == "stale/rollback"


def test_revoked_sibling_binding_cannot_be_replayed(create_resolver, registry, binding, get_resolve_error):
    newest = registry.publish_binding(SUBJECT, "https://cards.example/mcp.json", MCP)
    assert [other.target_url for other in create_resolver().resolve(SUBJECT, fetch=False).alternatives] == [
        CARD_URL
    ]
    registry.update_target(newest, status="revoked")
    assert create_resolver().resolve(SUBJECT, fetch=False).target.target_url == CARD_URL
    registry.override_response(registry.create_lookup_response(newest, binding))
    assert get_resolve_error(create_resolver()) == "stale/rollback"


def test_response_omitting_active_binding_is_rejected(create_resolver, registry, binding, get_resolve_error):
    registry.publish_binding(SUBJECT, "https://cards.example/mcp.json", MCP)
    create_resolver().resolve(SUBJECT, fetch=False)
    registry.override_response(registry.create_lookup_response(binding))
    assert get_resolve_error(create_resolver()) == "stale/rollback"


def test_unwritable_revision_store_warns_and_detects_rollback(
    create_resolver, registry, binding, tmp_path, clock, get_resolve_error
):
    (tmp_path / "home" / "revisions.db").mkdir(parents=True)
    resolver = create_resolver(paths="registry-only")
    registry.override_response(SiteResponse(status=404), "/feed")
    registry.update_target(binding)
    assert "cannot be written" in resolver.resolve(SUBJECT).notices[0]
    registry.override_response(registry.create_lookup_response(binding))
    assert get_resolve_error(resolver) == "stale/rollback"


def test_damaged_revision_store_raises_error(resolver, binding, home):
    home.mkdir()
    (home / "revisions.db").write_bytes(b"not a database" * 100)
    with pytest.raises(DamagedDatabase, match=r"revisions\.db is damaged"):
        resolver.resolve(SUBJECT)


@pytest.fixture
def second_registry(sandbox, clock):
    other = RegistrySimulator(sandbox, clock, "https://second.example")
    sandbox.site.put(ATTACKER_URL, create_card("Second"))
    other.publish_binding(SUBJECT, ATTACKER_URL)
    return other


def test_not_found_falls_back_to_next_registry(create_resolver, registry, second_registry):
    assert create_resolver([registry.url, second_registry.url]).resolve(SUBJECT).source == second_registry.url


@pytest.mark.parametrize(
    ("response", "code"),
    [
        (SiteResponse({"code": "revoked"}, 410), "revoked"),
        (SiteResponse({"code": "suspended"}, 409), "suspended"),
        (SiteResponse({"code": "stale"}, 409), "stale"),
        (SiteResponse({"code": "unverifiable"}, 409), "unverifiable"),
        (SiteResponse(b"", 401), "unauthorized"),
        (SiteResponse(b"", 429), "rate-limited"),
        (SiteResponse(b"", 500), "unavailable"),
        (SiteResponse(b"<html>a proxy's page", 404), "unavailable"),
        (SiteResponse(b"", 302, {"Location": "https://second.example/resolve"}), "unavailable"),
        (SiteResponse(b"junk"), "unverifiable"),
    ],
)
def test_registry_error_does_not_fall_back(create_resolver, registry, second_registry, response, code):
    registry.override_response(response)
    with pytest.raises(Problem) as error_info:
        create_resolver([registry.url, second_registry.url], paths="registry-only").resolve(SUBJECT)
    assert (error_info.value.code, error_info.value.members["index"]) == (code, registry.url)
    assert not second_registry.get_requests("/resolve")


def test_stalled_index_raises_unavailable(create_resolver, registry, get_resolve_error):
    registry.override_response(SiteResponse({"code": "not-found"}, 404, delay=60))
    assert get_resolve_error(create_resolver(timeout=0.5)) == "unavailable/timeout"


def test_token_is_sent_only_to_its_index(create_resolver, sandbox, registry, second_registry):
    sandbox.site.put("https://second.example/card.json", create_card())
    second_registry.publish_binding(SUBJECT, "https://second.example/card.json")
    create_resolver([registry.url, second_registry.url], index_token={"Second.example/": "secret"}).resolve(
        SUBJECT
    )
    authorized_urls = {request.url for request in sandbox.site.requests if "Authorization" in request.headers}
    assert authorized_urls == {
        second_registry.url + path for path in ("/.well-known/agent-marketplace", "/feed", "/resolve")
    }
    with pytest.raises(MalformedRequest, match="specify its index"):
        create_resolver([registry.url, second_registry.url], index_token="secret")
