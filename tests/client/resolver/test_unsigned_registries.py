"""Third-party registries: the NANDA draft's unsigned responses, and nanda-index-v2."""

import json

import pytest

from firsthop.demo.sandbox import SiteResponse
from tests.support.registry_simulator import CARD, create_card
from tests.support.system import require_shared_file

SUBJECT, CARD_URL, REGISTRY_URL = (
    "orders@moon.example",
    "https://cards.example/orders.json",
    "https://other.example",
)
TARGET = {
    "subject": SUBJECT,
    "subjectType": "agent-name",
    "method": "artifact",
    "targetType": CARD,
    "targetUrl": CARD_URL,
    "authority": {"type": "domain-control", "issuer": REGISTRY_URL, "expiresAt": "2999-12-31T23:59:59Z"},
}
ENTRY_HEADER = {"identifier": "x", "type": "application/agent-resolution-target+json"}


@pytest.fixture
def unsigned_resolver(create_resolver, sandbox):
    sandbox.site.put(CARD_URL, create_card())
    return create_resolver(REGISTRY_URL, paths="registry-only")


@pytest.mark.parametrize(
    "document",
    [
        {"specVersion": "1.0", "entries": [ENTRY_HEADER | {"data": TARGET}]},
        {"entries": [ENTRY_HEADER | TARGET]},
        {"registry": {"id": REGISTRY_URL}, "subject": SUBJECT, "targets": [TARGET | {"sequence": 1}]},
        TARGET | {"subject": "urn:ai:domain:Moon.example:agent:orders", "subjectType": "urn"},
        [TARGET],
    ],
)
def test_each_response_format_is_parsed_unsigned_and_uncached(unsigned_resolver, sandbox, document):
    sandbox.site.put(f"{REGISTRY_URL}/resolve", document)
    unsigned_resolver.resolve(SUBJECT)
    resolution = unsigned_resolver.resolve(SUBJECT)
    assert (resolution.signed, resolution.checked, resolution.cached, resolution.descriptor.name) == (
        False,
        (),
        False,
        "Orders",
    )
    assert "unsigned" in resolution.notices[0]


@pytest.mark.parametrize(
    "response",
    [SiteResponse("<html>"), SiteResponse({"ok": True}), SiteResponse(status=401), SiteResponse(status=501)],
)
def test_invalid_discovery_document_means_unsigned_registry(unsigned_resolver, sandbox, response):
    sandbox.site.set_handler(f"{REGISTRY_URL}/.well-known/agent-marketplace", lambda _: response)
    sandbox.site.put(f"{REGISTRY_URL}/resolve", [TARGET])
    assert not unsigned_resolver.resolve(SUBJECT).signed


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"subject": "payroll@moon.example"}, "unverifiable/wrong-subject"),
        ({"targetUrl": "http://cards.example/"}, "unverifiable/malformed"),
        ({"method": "registry"}, "unverifiable/malformed"),
        ({"revoked": True}, "revoked"),
        ({"status": "suspended"}, "suspended"),
        ({"status": "pending"}, "not-found"),
        ({"expiresAt": "2001-01-01T00:00:00Z"}, "stale/expired"),
    ],
)
def test_unusable_target_raises_error(unsigned_resolver, sandbox, get_resolve_error, overrides, expected):
    sandbox.site.put(f"{REGISTRY_URL}/resolve", {"targets": [TARGET | {"subjectType": "email"} | overrides]})
    assert get_resolve_error(unsigned_resolver, f"mailto:{SUBJECT}") == expected


@pytest.mark.parametrize(
    ("body", "status", "expected"),
    [
        ({"targets": []}, 200, "not-found"),
        ({"title": "Unknown"}, 404, "not-found"),
        ({"type": f"{REGISTRY_URL}/problems/revoked"}, 404, "revoked"),
        ({"code": "stale"}, 409, "stale"),
        ({"code": "policy-rejected"}, 422, "unavailable/http-status"),
    ],
)
def test_error_response_maps_to_exception(
    unsigned_resolver, sandbox, get_resolve_error, body, status, expected
):
    sandbox.site.put(f"{REGISTRY_URL}/resolve", body, status)
    assert get_resolve_error(unsigned_resolver) == expected


def test_lower_sequence_is_rejected_as_rollback(unsigned_resolver, sandbox, get_resolve_error):
    sandbox.site.put(f"{REGISTRY_URL}/resolve", [TARGET | {"sequence": 2}])
    unsigned_resolver.resolve(SUBJECT)
    sandbox.site.put(f"{REGISTRY_URL}/resolve", [TARGET | {"sequence": 1}])
    assert get_resolve_error(unsigned_resolver) == "stale/rollback"


def test_policy_rejects_unsigned_registry(create_resolver, sandbox, get_resolve_error):
    sandbox.site.put(f"{REGISTRY_URL}/resolve", [TARGET])
    assert (
        get_resolve_error(create_resolver(REGISTRY_URL, allow_unsigned=False), fetch=False)
        == "unverifiable/unsigned"
    )


@pytest.fixture
def nanda_v2_resolver(unsigned_resolver, sandbox):
    """A resolver for responses recorded from the real server. Every host in them maps to the sandbox."""
    for exchange in json.loads(require_shared_file("data/nanda-v2/resolve.json").read_text()):
        reply = exchange["response"]
        sandbox.site.put(REGISTRY_URL + exchange["request"]["path"], reply["body"], reply["status"])
    return unsigned_resolver


def test_nanda_v2_rejects_record_of_other_agent(nanda_v2_resolver, get_resolve_error):
    resolution = nanda_v2_resolver.resolve("orders@moon-bakery.example", fetch=False)
    assert (resolution.target.target_url.endswith("/orders.json"), resolution.signed) == (True, False)
    assert get_resolve_error(nanda_v2_resolver, "payroll@moon-bakery.example") == "not-found"


def test_nanda_v2_resolves_email_subject(nanda_v2_resolver):
    assert nanda_v2_resolver.resolve("person@mail.example", fetch=False).subject_type == "email"


def test_nanda_v2_resolves_dns_aid_target(nanda_v2_resolver, sandbox):
    sandbox.zone.put("refunds._agents.skyblue.example", "SVCB", "1 a2a.skyblue.example. alpn=a2a")
    assert nanda_v2_resolver.resolve("refunds@skyblue.example").endpoint.url == "https://a2a.skyblue.example"


def put_nanda_v2_response(sandbox, locator, document, status=200):
    sandbox.site.put(f"{REGISTRY_URL}/api/v1/resolve?locator={locator}", document, status)


def test_nanda_v2_follows_second_hop(unsigned_resolver, sandbox, get_resolve_error):
    record = {"identifier": "urn:ai:domain:moon.example", "registry_url": "https://registry.moon.example/"}
    for name in ("orders", "payroll", "nobody"):
        put_nanda_v2_response(sandbox, f"urn:ai:domain:moon.example:agent:{name}", {"index_record": record})
    for name in ("orders", "payroll"):
        catalog_entry = {"identifier": "orders", "mediaType": CARD, "url": CARD_URL}
        sandbox.site.put(f"https://registry.moon.example/agents/{name}", catalog_entry)
    assert unsigned_resolver.resolve(SUBJECT).endpoint.url == "https://agents.example/orders"
    assert get_resolve_error(unsigned_resolver, "payroll@moon.example") == "unverifiable/wrong-subject"
    assert get_resolve_error(unsigned_resolver, "nobody@moon.example") == "not-found"


def test_nanda_v2_retries_with_urn_air_locator(unsigned_resolver, sandbox):
    put_nanda_v2_response(
        sandbox, "urn:ai:domain:moon.example:agent:orders", {"error": "invalid_locator"}, 400
    )
    catalog_entry = {"identifier": "urn:air:moon.example:agent:orders", "type": CARD, "url": CARD_URL}
    put_nanda_v2_response(sandbox, catalog_entry["identifier"], {"match": "exact", "entry": catalog_entry})
    assert unsigned_resolver.resolve(SUBJECT).descriptor.name == "Orders"
