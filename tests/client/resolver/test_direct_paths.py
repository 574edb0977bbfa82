"""The direct paths: well-known files, DNS-AID, faulty DNS servers, and revocation checks at an index."""

import base64
import hashlib
import json

import pytest
from msgspec.structs import replace

from firsthop import Limits, MalformedRequest, NotFound
from firsthop.core.statements import DNS_AID_MEDIA_TYPE
from firsthop.demo.sandbox import SiteResponse
from tests.support.registry_simulator import (
    CATALOG,
    create_card,
    create_catalog,
    create_entry,
)

SUBJECT, OWN_CARD_URL, WELL_KNOWN_URL = (
    "orders@moon.example",
    "https://moon.example/orders.json",
    "https://moon.example/.well-known/",
)
INDEX_RECORD_NAME = "_index._agents.moon.example"
SHORT_FALLBACK_LIMITS = Limits(fallback_timeout=0.6, resolve_seconds=60, dns_seconds=50, fetch_seconds=50)


@pytest.fixture
def direct_resolver(create_resolver):
    return create_resolver([])


@pytest.fixture
def catalog_entry(sandbox):
    sandbox.site.put(OWN_CARD_URL, create_card("Direct"))
    sandbox.site.put(
        WELL_KNOWN_URL + "ai-catalog.json",
        create_catalog(create_entry("urn:air:moon.example:agent:orders", OWN_CARD_URL)),
    )


@pytest.mark.parametrize("file_name", ["ai-catalog.json", "ard.json"])
def test_agent_resolves_from_well_known_catalog(direct_resolver, sandbox, get_resolve_error, file_name):
    inline_entry = {
        "identifier": "urn:ai:moon.example:orders",
        "type": "application/a2a-agent-card+json",
        "data": create_card(),
    }
    sandbox.site.put(WELL_KNOWN_URL + file_name, create_catalog(inline_entry))
    resolution = direct_resolver.resolve(SUBJECT)
    assert (resolution.path, resolution.source, resolution.signed, resolution.descriptor.name) == (
        "direct",
        WELL_KNOWN_URL + file_name,
        False,
        "Orders",
    )
    assert get_resolve_error(direct_resolver, "payroll@moon.example") == "not-found"


@pytest.mark.parametrize("file_name", ["agent-card.json", "agent.json"])
def test_well_known_card_resolves_only_for_domain(direct_resolver, sandbox, get_resolve_error, file_name):
    sandbox.site.put(WELL_KNOWN_URL + file_name, create_card())
    assert direct_resolver.resolve("moon.example").endpoint.url == "https://agents.example/orders"
    assert get_resolve_error(direct_resolver) == "not-found"


def test_email_subject_skips_direct_paths(
    create_resolver, sandbox, registry, catalog_entry, get_resolve_error
):
    assert (
        get_resolve_error(create_resolver(), f"mailto:{SUBJECT}")
        == get_resolve_error(create_resolver(), subject_type="email")
        == "not-found"
    )
    assert sandbox.zone.queries == []
    assert all(request.url.startswith(registry.url) for request in sandbox.site.requests)
    with pytest.raises(MalformedRequest, match="needs an index"):
        create_resolver([]).resolve(f"mailto:{SUBJECT}")


def test_policy_selects_path(create_resolver, registry, binding, catalog_entry):
    assert create_resolver(paths="direct-only").resolve(SUBJECT).descriptor.name == "Direct"
    assert not registry.get_requests("/resolve")
    assert create_resolver().resolve(SUBJECT).descriptor.name == "Direct"
    for paths in ("registry-only", "registry-first"):
        assert create_resolver(paths=paths).resolve(SUBJECT).descriptor.name == "Orders"


def test_no_fetch_falls_back_to_direct_paths(create_resolver, sandbox, registry, catalog_entry):
    assert create_resolver().resolve(SUBJECT, fetch=False).target.target_url == OWN_CARD_URL
    assert OWN_CARD_URL not in [request.url for request in sandbox.site.requests]


def test_empty_catalog_and_off_domain_record_fall_back_to_registry(create_resolver, sandbox, binding):
    sandbox.site.put(WELL_KNOWN_URL + "ai-catalog.json", create_catalog())
    assert create_resolver().resolve(SUBJECT).path == "registry"
    sandbox.zone.put(INDEX_RECORD_NAME, "SVCB", "1 evil.example. alpn=h2")
    sandbox.site.put(
        "https://evil.example/.well-known/ai-catalog.json",
        create_catalog(create_entry("orders", OWN_CARD_URL)),
    )
    resolution = create_resolver().resolve(SUBJECT)
    assert (resolution.path, resolution.source, "evil.example" in resolution.notices[0]) == (
        "registry",
        "https://index.example",
        True,
    )
    assert not any("evil" in request.url for request in sandbox.site.requests)


@pytest.mark.parametrize(
    "response",
    [SiteResponse("<html>"), SiteResponse({"posts": []}), SiteResponse(status=403), SiteResponse(status=500)],
)
def test_absent_or_failing_host_falls_back_to_registry(create_resolver, sandbox, binding, response):
    sandbox.site.set_handler(WELL_KNOWN_URL + "ai-catalog.json", lambda _: response)
    sandbox.zone.set_failure(INDEX_RECORD_NAME)
    assert create_resolver().resolve(SUBJECT).path == "registry"


def test_direct_verification_failure_does_not_fall_back(
    create_resolver, sandbox, binding, catalog_entry, get_resolve_error
):
    sandbox.site.put(
        WELL_KNOWN_URL + "ai-catalog.json",
        create_catalog(create_entry("orders", OWN_CARD_URL, digest="sha256:" + "0" * 64)),
    )
    assert get_resolve_error(create_resolver()) == "unverifiable/digest-mismatch"


def test_stalled_direct_path_falls_back_to_registry(create_resolver, sandbox, binding):
    sandbox.zone.set_failure("orders.moon.example", None)
    sandbox.site.put(WELL_KNOWN_URL + "ard.json", create_catalog(), delay=100)
    resolution = create_resolver(limits=SHORT_FALLBACK_LIMITS).resolve(SUBJECT)
    assert (resolution.path, "slow" in resolution.notices[0]) == ("registry", True)


def test_stalled_path_does_not_block_lower_priority_paths(create_resolver, sandbox, catalog_entry):
    sandbox.zone.set_failure("orders.moon.example", None)
    assert create_resolver([], limits=SHORT_FALLBACK_LIMITS).resolve(SUBJECT).descriptor.name == "Direct"


def test_outage_is_distinguished_from_absence(
    create_resolver, direct_resolver, sandbox, registry, catalog_entry, get_resolve_error
):
    sandbox.zone.set_failure("payroll.moon.example")
    assert get_resolve_error(direct_resolver, "payroll@moon.example") == "unavailable/dns"
    with pytest.raises(NotFound, match="SERVFAIL"):
        create_resolver().resolve("payroll@moon.example")
    sandbox.site.put(OWN_CARD_URL, "", status=503)
    assert get_resolve_error(create_resolver()) == "unavailable/server-error"


def test_direct_result_expires_after_one_minute(
    direct_resolver, sandbox, catalog_entry, clock, get_resolve_error
):
    direct_resolver.resolve(SUBJECT)
    sandbox.site.remove(WELL_KNOWN_URL + "ai-catalog.json")
    clock.advance(59)
    assert direct_resolver.resolve(SUBJECT).cached
    clock.advance(1)
    assert get_resolve_error(direct_resolver) == "not-found"


@pytest.mark.parametrize("status", ["revoked", "suspended"])
@pytest.mark.parametrize("is_already_bound", [True, False])
def test_withdrawal_invalidates_cached_direct_result(
    create_resolver, registry, catalog_entry, clock, get_resolve_error, status, is_already_bound
):
    resolver, target = create_resolver(), is_already_bound and registry.publish_binding(SUBJECT, OWN_CARD_URL)
    assert resolver.resolve(SUBJECT).path == "direct"
    clock.advance(1)
    assert resolver.resolve(SUBJECT).cached
    registry.update_target(target or registry.publish_binding(SUBJECT, OWN_CARD_URL), status=status)
    clock.advance(1)
    assert get_resolve_error(resolver) == status


def test_direct_result_includes_successor_from_index(create_resolver, registry, catalog_entry):
    registry.publish_binding(SUBJECT, OWN_CARD_URL, successor="shop@moon.example")
    resolution = create_resolver().resolve(SUBJECT)
    assert (resolution.path, resolution.successor) == ("direct", "shop@moon.example")


def test_revocation_applies_only_to_same_target_url(
    create_resolver, registry, binding, catalog_entry, get_resolve_error
):
    registry.update_target(binding, status="revoked")
    assert create_resolver().resolve(SUBJECT).path == "direct"
    registry.update_target(registry.publish_binding(SUBJECT, OWN_CARD_URL), status="revoked")
    registry.publish_binding(SUBJECT, binding.target_url)
    assert get_resolve_error(create_resolver()) == "revoked"


def test_catalog_revocation_applies_to_its_agents(
    create_resolver, registry, catalog_entry, get_resolve_error
):
    registry.update_target(
        registry.publish_binding("moon.example", WELL_KNOWN_URL + "ai-catalog.json", CATALOG),
        status="revoked",
    )
    assert get_resolve_error(create_resolver()) == "revoked"


def test_mailbox_revocation_does_not_apply_to_agent_name(create_resolver, registry, catalog_entry):
    registry.update_target(registry.publish_binding(f"mailto:{SUBJECT}", OWN_CARD_URL), status="revoked")
    assert create_resolver().resolve(SUBJECT).subject_type == "agent-name"


def test_invalid_index_response_fails_direct_result(
    create_resolver, registry, binding, catalog_entry, get_resolve_error
):
    registry.override_response(
        registry.create_lookup_response(replace(binding, subject="payroll@moon.example"))
    )
    assert get_resolve_error(create_resolver()) == "unverifiable/wrong-subject"


def compute_sha256(body):
    return base64.urlsafe_b64encode(hashlib.sha256(body.encode()).digest()).rstrip(b"=").decode()


def test_agent_record_takes_priority_over_catalog(direct_resolver, sandbox, catalog_entry):
    sandbox.zone.put("orders.moon.example", "SVCB", "1 mcp.moon.example. alpn=mcp port=8443")
    resolution = direct_resolver.resolve(SUBJECT)
    assert "mcp endpoint is on https://mcp.moon.example:8443," in resolution.notices[0]
    assert (resolution.source, resolution.asserted[0].what) == ("dns:orders.moon.example", "DNS record")


def test_capability_document_digest_is_verified(create_resolver, sandbox, get_resolve_error):
    body = json.dumps(create_card())
    sandbox.zone.put(
        "orders.moon.example", "SVCB", f'1 . alpn=a2a key65409="a.json" key65401="{compute_sha256(body)}"'
    )
    sandbox.site.put("https://orders.moon.example/.well-known/a.json", body)
    assert create_resolver([]).resolve(SUBJECT).descriptor.name == "Orders"
    sandbox.site.put("https://orders.moon.example/.well-known/a.json", body + " ")
    assert get_resolve_error(create_resolver([])) == "unverifiable/digest-mismatch"


def test_svcb_parameters_are_read_from_txt(direct_resolver, sandbox, catalog_entry):
    sandbox.zone.put("orders.moon.example", "SVCB", "1 moon.example. alpn=a2a")
    sandbox.zone.put("orders.moon.example", "TXT", "version=1", f"dnsaid_key65400={OWN_CARD_URL}")
    assert direct_resolver.resolve(SUBJECT).target.target_url == OWN_CARD_URL


def test_index_record_resolves_to_catalog(direct_resolver, sandbox, catalog_entry):
    sandbox.zone.put(INDEX_RECORD_NAME, "SVCB", "1 agents.moon.example. alpn=h2")
    sandbox.site.put(
        "https://agents.moon.example/.well-known/ai-catalog.json",
        create_catalog(create_entry("payroll", OWN_CARD_URL)),
    )
    assert (
        direct_resolver.resolve("payroll@moon.example").source
        == direct_resolver.resolve("moon.example").source
        == f"dns:{INDEX_RECORD_NAME}"
    )


def test_txt_index_lists_agents_and_resolves_legacy_names(direct_resolver, sandbox):
    sandbox.zone.put(INDEX_RECORD_NAME, "TXT", "agents=orders:mcp, billing:a2a,a.b:mcp")
    sandbox.zone.put("_orders._mcp._agents.moon.example", "SVCB", "1 mcp.moon.example. alpn=mcp")
    assert direct_resolver.resolve("moon.example").agents == (SUBJECT, "billing@moon.example")
    assert "https://mcp.moon.example," in direct_resolver.resolve(SUBJECT).notices[0]


@pytest.mark.parametrize(
    "record",
    [
        "1 evil.example. alpn=mcp",
        "1 evilmoon.example. alpn=mcp",
        "0 orders.evil.example.",
        '1 moon.example. alpn=a2a key65400="https://evil.example/card.json"',
    ],
)
def test_off_domain_record_requires_validated_dnssec(create_resolver, sandbox, get_resolve_error, record):
    sandbox.zone.authenticated = True
    sandbox.zone.put("orders.moon.example", "SVCB", record)
    sandbox.zone.put("orders.evil.example", "SVCB", "1 evil.example. alpn=mcp")
    sandbox.site.put("https://evil.example/card.json", create_card())
    assert get_resolve_error(create_resolver([])) == "not-found/off-domain"
    validating_resolver = create_resolver([], network=replace(sandbox.network, dns_validates=True))
    assert validating_resolver.resolve(SUBJECT).checked[0].what == "DNS record"
    sandbox.zone.authenticated = False
    assert (
        get_resolve_error(create_resolver([], network=replace(sandbox.network, dns_validates=True)))
        == "not-found/off-domain"
    )


@pytest.mark.parametrize(
    "record",
    [
        "0 orders.moon.example.",
        "0 .",
        "1 moon.example. alpn=h2",
        '1 moon.example. mandatory=key65000 alpn=mcp key65000="x"',
        '1 moon.example. alpn=mcp key65409="../admin"',
        '1 moon.example. alpn=mcp key65400="https://moon.example@evil.example/"',
    ],
)
def test_alias_loop_or_invalid_record_is_not_found(direct_resolver, sandbox, get_resolve_error, record):
    sandbox.zone.put("orders.moon.example", "SVCB", record)
    assert get_resolve_error(direct_resolver) == "not-found"


def test_dotted_name_does_not_resolve_subdomain_agent(direct_resolver, sandbox, get_resolve_error):
    sandbox.zone.put("orders.eu.moon.example", "SVCB", "1 eu.moon.example. alpn=mcp")
    assert get_resolve_error(direct_resolver, "orders.eu@moon.example") == "not-found"


def test_dns_target_resolves_within_its_domain(resolver, sandbox, registry, get_resolve_error):
    sandbox.zone.put("orders.sun.example", "SVCB", "1 mcp.sun.example. alpn=mcp")
    sandbox.zone.put("evil.sun.example", "SVCB", "1 evil.example. alpn=mcp")
    registry.publish_binding("mailto:me@mail.example", "dns:orders.sun.example", DNS_AID_MEDIA_TYPE)
    registry.publish_binding("moon.example", "dns:_index._agents.sun.example", DNS_AID_MEDIA_TYPE)
    for subject in ("mailto:me@mail.example", SUBJECT):
        assert "https://mcp.sun.example," in resolver.resolve(subject).notices[0]
    assert get_resolve_error(resolver, "payroll@moon.example") == "not-found"
    assert get_resolve_error(resolver, "evil@moon.example") == "unverifiable/off-domain"
    assert get_resolve_error(resolver, "moon.example") == "unavailable/absent"


def test_slow_path_keeps_priority_within_fallback_timeout(create_resolver, sandbox, binding, catalog_entry):
    catalog = create_catalog(create_entry("orders", OWN_CARD_URL))
    sandbox.site.put(WELL_KNOWN_URL + "ard.json", catalog, delay=0.3)
    sandbox.site.put(WELL_KNOWN_URL + "ai-catalog.json", catalog)
    assert create_resolver().resolve(SUBJECT).source == WELL_KNOWN_URL + "ard.json"


def test_completed_path_beats_registry_after_fallback_timeout(
    create_resolver, sandbox, binding, catalog_entry
):
    sandbox.zone.set_failure("orders.moon.example", None)
    limits = replace(SHORT_FALLBACK_LIMITS, fallback_timeout=2)
    assert create_resolver(limits=limits).resolve(SUBJECT).descriptor.name == "Direct"
