"""Following a binding: faulty descriptor hosts, catalogs, gateways, and rechecks of the subject's proof."""

import hashlib
import json

import pytest

from firsthop import PrivateKey, Trust
from firsthop.core.formatting import to_utc_datetime
from firsthop.demo.sandbox import SiteResponse
from tests.support.publishing import publish_domain_proof
from tests.support.registry_simulator import CARD, CATALOG, MCP, create_card, create_catalog, create_entry

SUBJECT, CARD_URL, CATALOG_URL = (
    "orders@moon.example",
    "https://cards.example/orders.json",
    "https://cards.example/all.json",
)
MCP_SERVER_CARD = {
    "name": "example.moon/orders",
    "remotes": [{"type": "streamable-http", "url": "https://mcp.example/"}],
}


def compute_digest(document):
    return "sha256:" + hashlib.sha256(json.dumps(document).encode()).hexdigest()


def list_fetched_urls(sandbox):
    return [request.url for request in sandbox.site.requests if "index.example" not in request.url]


def test_no_fetch_contacts_only_index(create_resolver, sandbox, binding):
    resolution = create_resolver().resolve(SUBJECT, fetch=False)
    assert (resolution.target.target_url, resolution.descriptor, resolution.endpoint) == (
        CARD_URL,
        None,
        None,
    )
    assert (list_fetched_urls(sandbox), sandbox.zone.queries) == ([], [])


def test_gateway_is_not_fetched(resolver, sandbox, registry):
    registry.publish_binding(SUBJECT, "https://gateway.example/", method="gateway")
    resolution = resolver.resolve(SUBJECT)
    assert (resolution.target.method, resolution.descriptor, list_fetched_urls(sandbox)) == (
        "gateway",
        None,
        [],
    )


def test_unknown_target_type_is_not_fetched(resolver, sandbox, registry):
    registry.publish_binding(SUBJECT, CARD_URL, "application/agentskill+zip")
    assert (resolver.resolve(SUBJECT).target.target_type, list_fetched_urls(sandbox)) == (
        "application/agentskill+zip",
        [],
    )


def test_modified_card_fails_digest(create_resolver, sandbox, registry, get_resolve_error):
    registry.publish_binding(SUBJECT, CARD_URL, target_digest=compute_digest(create_card()))
    sandbox.site.put(CARD_URL, json.dumps(create_card()))
    assert create_resolver().resolve(SUBJECT).checked[-1].what == "target digest"
    sandbox.site.put(CARD_URL, json.dumps(create_card(url="https://evil.example/")))
    assert get_resolve_error(create_resolver()) == "unverifiable/digest-mismatch"


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (SiteResponse("<html>Parked</html>"), "unverifiable/not-a-descriptor"),
        (SiteResponse({"hello": "world"}), "unverifiable/not-a-descriptor"),
        (SiteResponse(MCP_SERVER_CARD), "unverifiable/wrong-type"),
        (SiteResponse(status=404), "unavailable/absent"),
        (SiteResponse(status=401), "unavailable/protected"),
        (SiteResponse(status=302, headers={"Location": "https://evil.example/"}), "unavailable/redirect"),
        (SiteResponse(b" " * 5_000_000), "unavailable/too-large"),
    ],
)
def test_invalid_target_response_raises_error(
    resolver, sandbox, binding, get_resolve_error, response, expected
):
    sandbox.site.set_handler(CARD_URL, lambda _: response)
    assert (get_resolve_error(resolver), list_fetched_urls(sandbox)) == (expected, [CARD_URL])


def test_loopback_target_is_blocked(create_resolver, sandbox, registry, get_resolve_error):
    registry.publish_binding(SUBJECT, f"https://127.0.0.1:{sandbox.https_port}/card.json")
    assert get_resolve_error(create_resolver(paths="registry-only")) == "unavailable/blocked-address"
    assert list_fetched_urls(sandbox) == []


def test_loopback_endpoint_is_not_returned(resolver, sandbox, binding):
    sandbox.site.put(CARD_URL, create_card(url="http://localhost:8000/"))
    resolution = resolver.resolve(SUBJECT)
    assert (resolution.endpoint, "loopback" in resolution.notices[0]) == (None, True)


def test_missing_required_signature_is_rejected(create_resolver, binding, get_resolve_error):
    strict_resolver = create_resolver(paths="registry-only", trust=Trust(require_signature=True))
    assert [get_resolve_error(strict_resolver), get_resolve_error(strict_resolver, fetch=False)] == [
        "unverifiable/unsigned"
    ] * 2


def test_target_type_selects_binding_by_alias(resolver, sandbox, registry, binding, get_resolve_error):
    sandbox.site.put("https://cards.example/mcp", MCP_SERVER_CARD)
    registry.publish_binding(SUBJECT, "https://cards.example/mcp", "application/mcp-server+json")
    assert resolver.resolve(SUBJECT, target_type=MCP).endpoint.protocol == "mcp"
    assert resolver.resolve(SUBJECT, target_type=CARD).endpoint.protocol == "a2a"
    assert get_resolve_error(resolver, target_type="application/agentfacts+json") == "not-found"


@pytest.fixture
def domain_binding(sandbox, registry):
    sandbox.site.put(CARD_URL, create_card())
    other_entries = [
        create_entry(name, "https://evil.example/")
        for name in ("orders-eu", "urn:air:sun.example:agent:orders")
    ]
    sandbox.site.put(
        CATALOG_URL,
        create_catalog(*other_entries, create_entry("urn:air:moon.example:agent:orders", "orders.json")),
    )
    return registry.publish_binding("moon.example", CATALOG_URL, CATALOG)


def test_unbound_agent_resolves_from_domain_catalog(resolver, domain_binding, get_resolve_error):
    resolution = resolver.resolve(SUBJECT)
    assert (resolution.subject, resolution.binding.subject, resolution.descriptor.name) == (
        SUBJECT,
        "moon.example",
        "Orders",
    )
    assert resolver.resolve(SUBJECT, fetch=False).target.target_url == CARD_URL
    assert resolver.resolve("moon.example").descriptor.kind == "ai-catalog"
    assert [get_resolve_error(resolver, name) for name in ("order@moon.example", f"mailto:{SUBJECT}")] == [
        "not-found"
    ] * 2


def test_agent_does_not_resolve_to_domain_card(resolver, registry, get_resolve_error):
    card_binding = registry.publish_binding("moon.example", CARD_URL)
    assert get_resolve_error(resolver) == "not-found"
    registry.update_target(card_binding, status="revoked")
    assert get_resolve_error(resolver) == "not-found"


def test_revoked_agent_does_not_fall_back_to_catalog(
    resolver, registry, domain_binding, clock, get_resolve_error
):
    resolver.resolve(SUBJECT)
    registry.update_target(registry.publish_binding(SUBJECT, CARD_URL), status="revoked")
    clock.advance(1)
    assert get_resolve_error(resolver) == "revoked"


def test_catalog_revocation_applies_to_its_agents(
    resolver, registry, domain_binding, clock, get_resolve_error
):
    resolver.resolve(SUBJECT)
    registry.update_target(domain_binding, status="revoked")
    clock.advance(1)
    assert get_resolve_error(resolver) == "revoked"


def test_removed_catalog_entry_expires_within_one_minute(
    resolver, sandbox, domain_binding, clock, get_resolve_error
):
    resolver.resolve(SUBJECT)
    sandbox.site.put(CATALOG_URL, create_catalog())
    clock.advance(60)
    assert get_resolve_error(resolver) == "not-found"


def test_catalog_entry_with_wrong_digest_or_scheme_is_rejected(
    create_resolver, sandbox, domain_binding, get_resolve_error
):
    sandbox.site.put(
        CATALOG_URL, create_catalog(create_entry("orders", CARD_URL, digest=compute_digest("other")))
    )
    assert get_resolve_error(create_resolver()) == "unverifiable/digest-mismatch"
    sandbox.site.put(CATALOG_URL, create_catalog(create_entry("orders", "javascript:alert(1)")))
    assert get_resolve_error(create_resolver(), fetch=False) == "unverifiable/not-a-descriptor"


@pytest.fixture
def rechecking_resolver(create_resolver):
    return create_resolver(paths="registry-only", recheck=True)


@pytest.mark.parametrize("by", ["txt", "file"])
def test_recheck_moves_authority_from_asserted_to_checked(
    rechecking_resolver, sandbox, registry, binding, by
):
    publish_domain_proof(sandbox, "moon.example", registry.url, registry.publisher.public.did, by=by)
    resolution = rechecking_resolver.resolve(SUBJECT)
    assert ("authority", "moon.example") in [(finding.what, finding.by) for finding in resolution.checked]
    assert [finding.by for finding in resolution.asserted] == ["cards.example"]


def test_recheck_rejects_target_forged_by_index(rechecking_resolver, sandbox, registry, get_resolve_error):
    publish_domain_proof(sandbox, "moon.example", registry.url, registry.publisher.public.did)
    registry.publish_binding(SUBJECT, "https://evil.example/", key=PrivateKey.generate())
    assert get_resolve_error(rechecking_resolver) == "unverifiable/not-admitted"
    registry.attest_binding("payroll@moon.example", "https://evil.example/")
    registry.publish_binding("mailto:shop@moon.example", "https://evil.example/")
    for name in ("payroll@moon.example", "shop@moon.example"):
        assert get_resolve_error(rechecking_resolver, name) == "unverifiable/not-recheckable"
    assert not any("evil" in url for url in list_fetched_urls(sandbox))


def test_recheck_rejects_sequence_below_lowest(
    rechecking_resolver, sandbox, registry, binding, get_resolve_error
):
    publish_domain_proof(
        sandbox, "moon.example", registry.url, registry.publisher.public.did, lowest=binding.sequence + 1
    )
    assert get_resolve_error(rechecking_resolver) == "unverifiable/below-lowest-sequence"


def test_recheck_fails_when_proof_is_unavailable(rechecking_resolver, sandbox, binding, get_resolve_error):
    sandbox.zone.set_failure("_firsthop.moon.example")
    assert get_resolve_error(rechecking_resolver) == "unavailable/dns"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, None),
        ({"sequence": 4}, "unverifiable/below-lowest-sequence"),
        ({"key": PrivateKey.generate()}, "unverifiable/not-admitted"),
        ({"subject": "payroll@moon.example"}, "unverifiable/statement-mismatch"),
        ({"delegate": PrivateKey.generate().public.did}, "unverifiable/statement-mismatch"),
        ({"expires_at": to_utc_datetime(2**30)}, "unverifiable/statement-mismatch"),
    ],
)
def test_recheck_verifies_delegation_against_owner_proof(
    rechecking_resolver, sandbox, registry, get_resolve_error, overrides, expected
):
    publish_domain_proof(sandbox, "moon.example", registry.url, registry.publisher.public.did, lowest=5)
    delegate_key = PrivateKey.generate()
    target = registry.publish_binding(SUBJECT, CARD_URL, key=delegate_key)
    delegation_members = {
        "subject": SUBJECT,
        "delegate": delegate_key.public.did,
        "expires_at": target.expires_at,
        "sequence": 5,
    }
    registry.update_target(
        target, delegation=registry.create_statement(action="delegate", **delegation_members | overrides)
    )
    if expected:
        assert get_resolve_error(rechecking_resolver, fetch=False) == expected
    else:
        assert "delegation" in [
            finding.what for finding in rechecking_resolver.resolve(SUBJECT, fetch=False).checked
        ]


def test_recheck_verifies_did_web_document(rechecking_resolver, sandbox, registry, get_resolve_error):
    did, key = "did:web:moon.example", registry.publisher.public.did.removeprefix("did:key:")
    method = {"id": f"{did}#1", "type": "Multikey", "controller": did, "publicKeyMultibase": key}
    document = {"id": did, "verificationMethod": [method], "assertionMethod": [method["id"]]}
    sandbox.site.put("https://moon.example/.well-known/did.json", document)
    registry.publish_binding(did, CARD_URL)
    assert rechecking_resolver.resolve(did, fetch=False).asserted == ()
    registry.publish_binding(did, CARD_URL, key=PrivateKey.generate())
    assert get_resolve_error(rechecking_resolver, did) == "unverifiable/not-admitted"
