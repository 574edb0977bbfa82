"""The revocation check and stored withdrawals, under faults that only the registry simulator can produce."""

import time

import pytest

from firsthop import Limits, PrivateKey, Revoked, Unavailable
from firsthop.client.resolver import clocks
from firsthop.core.statements import DNS_AID_MEDIA_TYPE
from firsthop.demo.sandbox import SiteResponse
from tests.support.registry_simulator import (
    CARD,
    CATALOG,
    MCP,
    RegistrySimulator,
    create_card,
    create_catalog,
    create_entry,
    create_problem_response,
)

SUBJECT, CARD_URL = "orders@moon.example", "https://moon.example/orders.json"
CATALOG_URL, CHECK_PATH = "https://moon.example/.well-known/ai-catalog.json", "/revocation-check"
SHORT_LIMITS = Limits(fallback_timeout=0.3, resolve_seconds=3)


@pytest.fixture(autouse=True)
def direct_path(sandbox):
    sandbox.site.put(CARD_URL, create_card("Direct"))
    sandbox.site.put(CATALOG_URL, create_catalog(create_entry("orders", CARD_URL)))


def revoke_target(registry, subject=SUBJECT, url=CARD_URL, target_type=CARD):
    return registry.update_target(registry.publish_binding(subject, url, target_type), status="revoked")


def override_all_responses(registry, response):
    for path in ("/resolve", "/feed", CHECK_PATH):
        registry.override_response(response, path)


@pytest.mark.parametrize("has_check", [True, False])
@pytest.mark.parametrize(
    ("status", "expected"), [(503, "unavailable/http-status"), (429, "unavailable"), (401, "unauthorized")]
)
def test_failing_index_fails_direct_result_unless_opted_out(
    create_resolver, registry, clock, get_resolve_error, has_check, status, expected
):
    override_all_responses(registry, SiteResponse(status=status))
    if not has_check:
        registry.override_response(SiteResponse(status=404), CHECK_PATH)
    assert get_resolve_error(create_resolver()) == expected
    resolver = create_resolver(unsafe_fail_open=True)
    assert [index.index for index in resolver.resolve(SUBJECT).unheard] == [registry.url]
    registry.response_overrides.clear()
    revoke_target(registry)
    clock.advance(1)
    assert get_resolve_error(resolver) == "revoked"


def test_stalled_index_names_the_opt_out(create_resolver, registry):
    registry.override_response(SiteResponse(delay=100), CHECK_PATH)
    with pytest.raises(Unavailable, match="--unsafe-fail-open"):
        create_resolver(limits=SHORT_LIMITS).resolve(SUBJECT)
    limits = Limits(fallback_timeout=0.3, resolve_seconds=60, fetch_seconds=60)
    assert create_resolver(limits=limits, unsafe_fail_open=True).resolve(SUBJECT).unheard


def test_check_may_exceed_fallback_timeout(create_resolver, registry):
    registry.response_overrides[CHECK_PATH] = lambda response: time.sleep(0.3) or response
    assert create_resolver(limits=Limits(fallback_timeout=0.1)).resolve(SUBJECT).path == "direct"


def test_cached_direct_result_is_not_used_while_index_is_down(
    create_resolver, registry, clock, get_resolve_error
):
    resolver = create_resolver()
    resolver.resolve(SUBJECT)
    override_all_responses(registry, SiteResponse(status=503))
    clock.advance(1)
    assert get_resolve_error(resolver) == "unavailable/http-status"


def test_every_index_must_respond_and_any_may_revoke(
    create_resolver, sandbox, registry, clock, get_resolve_error
):
    second_registry = RegistrySimulator(sandbox, clock, "https://second.example")
    urls = [registry.url, second_registry.url]
    override_all_responses(registry, SiteResponse(status=503))
    assert get_resolve_error(create_resolver(urls[::-1])) == "unavailable/http-status"
    revoke_target(second_registry)
    assert get_resolve_error(create_resolver(urls)) == "revoked"
    registry.response_overrides.clear()
    registry.publish_binding(SUBJECT, CARD_URL)
    override_all_responses(second_registry, SiteResponse(status=503))
    assert get_resolve_error(create_resolver(urls, unsafe_fail_open=True)) == "revoked"


def test_listed_direct_result_stays_cached_until_its_own_withdrawal(
    create_resolver, sandbox, registry, clock, get_resolve_error
):
    card_url, resolver = "https://sun.example/.well-known/agent-card.json", create_resolver()
    sandbox.site.put(card_url, create_card())
    target = registry.publish_binding("sun.example", card_url)
    resolver.resolve("sun.example")
    revoke_target(registry)
    clock.advance(1)
    assert resolver.resolve("sun.example").cached
    registry.update_target(target, status="suspended")
    clock.advance(1)
    assert get_resolve_error(resolver, "sun.example") == "suspended"


def test_revocation_during_slow_retry_is_detected(create_resolver, registry, clock, get_resolve_error):
    pending_subjects = [SUBJECT, "other@sun.example"]

    def delay_response(response):
        if pending_subjects:
            revoke_target(registry, pending_subjects.pop())
            clock.advance(3)
        return response

    registry.response_overrides[CHECK_PATH] = delay_response
    assert get_resolve_error(create_resolver()) == "revoked"


def test_replayed_check_is_rejected(create_resolver, registry, get_resolve_error):
    responses = []
    registry.response_overrides[CHECK_PATH] = lambda response: responses.append(response) or responses[0]
    create_resolver().resolve(SUBJECT)
    revoke_target(registry)
    registry.override_response(SiteResponse(status=503))
    assert get_resolve_error(create_resolver(unsafe_fail_open=True)) == "stale/rollback"


def test_check_under_other_key_is_rejected_and_not_stored(create_resolver, registry, get_resolve_error):
    create_resolver().resolve(SUBJECT)
    registry.keys = [PrivateKey.generate()]
    revoke_target(registry)
    assert get_resolve_error(create_resolver()) == "unverifiable/key-changed"
    assert create_resolver([]).resolve(SUBJECT).path == "direct"


def test_older_index_state_does_not_lift_stored_withdrawal(create_resolver, registry, get_resolve_error):
    revoke_target(registry)
    assert get_resolve_error(create_resolver()) == "revoked"
    registry.targets, registry.position = {}, 1
    with pytest.raises(Revoked, match=f"firsthop pins forget {registry.url}"):
        create_resolver().resolve(SUBJECT)


@pytest.mark.parametrize("paths", ["direct-first", "registry-only"])
def test_either_path_stores_and_lifts_withdrawal(create_resolver, registry, get_resolve_error, paths):
    revoke_target(registry)
    assert get_resolve_error(create_resolver(paths=paths)) == "revoked"
    assert get_resolve_error(create_resolver([])) == "revoked"
    registry.publish_binding(SUBJECT, CARD_URL)
    create_resolver(paths=paths).resolve(SUBJECT)
    assert create_resolver([]).resolve(SUBJECT).path == "direct"


def test_index_without_check_is_looked_up_and_nothing_is_stored(create_resolver, registry, get_resolve_error):
    registry.override_response(SiteResponse(status=404), CHECK_PATH)
    assert create_resolver().resolve(SUBJECT).path == "direct"
    revoke_target(registry)
    registry.publish_binding(SUBJECT, "https://cards.example/new.json")
    assert get_resolve_error(create_resolver()) == "revoked"
    assert create_resolver([]).resolve(SUBJECT).path == "direct"


@pytest.mark.parametrize("subject", [SUBJECT, "moon.example"])
@pytest.mark.parametrize(
    ("url", "target_type"),
    [
        ("dns:_index._agents.moon.example", DNS_AID_MEDIA_TYPE),
        ("dns:_agents.moon.example", DNS_AID_MEDIA_TYPE),
        (CATALOG_URL, CATALOG),
        ("https://moon.example/middle.json", CATALOG),
        ("https://moon.example/inner.json", CATALOG),
    ],
)
def test_every_url_on_the_route_is_checked(
    create_resolver, sandbox, registry, get_resolve_error, subject, url, target_type
):
    middle_url, inner_url = "https://moon.example/middle.json", "https://moon.example/inner.json"
    sandbox.zone.put("_index._agents.moon.example", "SVCB", "1 moon.example. alpn=h2")
    sandbox.site.put(CATALOG_URL, create_catalog(create_entry("middle", middle_url, CATALOG)))
    sandbox.site.put(middle_url, create_catalog(create_entry("inner", inner_url, CATALOG)))
    sandbox.site.put(inner_url, create_catalog(create_entry("urn:air:moon.example:agent:orders", CARD_URL)))
    assert create_resolver().resolve(SUBJECT).descriptor.name == "Direct"
    revoke_target(registry, subject, url, target_type)
    assert get_resolve_error(create_resolver()) == "revoked"


def test_unsigned_error_does_not_store_its_revision(create_resolver, registry, binding, get_resolve_error):
    target = {"id": binding.id, "status": "revoked", "targetType": CARD, "revision": 2**52}
    error = Revoked("forged", subjectType="agent-name", targets=[target | {"targetUrl": binding.target_url}])
    registry.override_response(create_problem_response(error))
    assert get_resolve_error(create_resolver(paths="registry-only")) == "revoked"
    registry.response_overrides.clear()
    assert create_resolver(paths="registry-only").resolve(SUBJECT).signed


def test_missing_binding_is_checked_again_after_status_outage(
    create_resolver, registry, binding, get_resolve_error
):
    sibling = registry.publish_binding(SUBJECT, "https://cards.example/mcp.json", MCP)
    create_resolver().resolve(SUBJECT, fetch=False)
    registry.override_response(registry.create_lookup_response(binding))
    registry.override_response(SiteResponse(status=503), f"/revocations/{sibling.id}")
    assert get_resolve_error(create_resolver(paths="registry-only")) == "unavailable/http-status"
    del registry.response_overrides[f"/revocations/{sibling.id}"]
    assert get_resolve_error(create_resolver(paths="registry-only")) == "stale/rollback"


def test_backward_clock_step_does_not_extend_cache(
    create_resolver, sandbox, registry, binding, clock, monkeypatch, get_resolve_error
):
    resolver, direct_resolver = create_resolver(paths="registry-only"), create_resolver([])
    resolver.resolve(SUBJECT)
    direct_resolver.resolve(SUBJECT)
    registry.update_target(binding, status="revoked")
    sandbox.site.remove(CATALOG_URL)
    # The wall clock has stepped back by as much as has elapsed.
    monkeypatch.setattr(clocks, "get_system_uptime", lambda: 61)
    assert get_resolve_error(resolver) == "revoked"
    assert get_resolve_error(direct_resolver) == "not-found"


def test_oversized_feed_is_treated_as_gap(create_resolver, registry, binding, clock):
    resolver = create_resolver(paths="registry-only", limits=Limits(answer_bytes=5000, resolve_seconds=60))
    resolver.resolve(SUBJECT)
    for number in range(100):
        registry.publish_binding(f"agent{number}@sun.example", CARD_URL)
    clock.advance(1)
    assert not resolver.resolve(SUBJECT).cached
    clock.advance(1)
    assert resolver.resolve(SUBJECT).cached
