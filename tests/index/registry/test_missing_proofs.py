"""Proofs whose URL returns status 403 or an HTML page, and rechecks on request."""

import pytest

from firsthop.core.errors import MalformedRequest
from firsthop.core.limits import DAY, HOUR
from firsthop.index.registry.rechecks import recheck_due_proofs
from tests.support.publishing import URL, RegistryHarness

DOMAIN, PROOF_URL = "bakery.example", "https://bakery.example/.well-known/proof.json"
MISSING_RESPONSES = [
    {"body": "<Error>AccessDenied</Error>", "status": 403},
    {"body": "<!doctype html><p>Home"},
]


@pytest.fixture
def owner(registry):
    owner = registry.create_domain_owner(DOMAIN, by="file")
    owner.publish_binding(DOMAIN)
    return owner


def run_due_rechecks(registry, after_seconds):
    registry.clock.advance(after_seconds)
    registry.run(recheck_due_proofs(registry.index, registry.services.writer, registry.services.evidence))


def request_recheck(registry, subject=DOMAIN):
    return registry.create_publisher().submit_statement("recheck", subject)


@pytest.mark.parametrize("response", MISSING_RESPONSES)
def test_missing_proof_is_removed_after_24_hours_and_can_be_restored(registry, owner, response):
    registry.sandbox.site.put(PROOF_URL, **response)
    run_due_rechecks(registry, DAY)
    for _ in range(23):
        run_due_rechecks(registry, HOUR)
    run_due_rechecks(registry, HOUR - 2)
    assert registry.resolve_urls(DOMAIN) == [URL]
    run_due_rechecks(registry, 4)
    assert registry.resolve_urls(DOMAIN) == "unverifiable"
    assert "No proof has been served since" in owner.get_binding_report(DOMAIN).explanation
    registry.prove_domain(DOMAIN, owner, by="file")
    assert request_recheck(registry).keys == [owner.did]
    assert registry.resolve_urls(DOMAIN) == [URL]


@pytest.mark.parametrize("response", MISSING_RESPONSES)
def test_missing_did_document_is_removed_after_24_hours(registry, response):
    did, url, owner = (
        f"did:web:{DOMAIN}",
        f"https://{DOMAIN}/.well-known/did.json",
        registry.create_publisher(),
    )
    method = {"id": f"{did}#k", "type": "Multikey", "controller": did, "publicKeyMultibase": owner.did[8:]}
    registry.sandbox.site.put(
        url, {"@context": "https://www.w3.org/ns/did/v1", "id": did, "assertionMethod": [method]}
    )
    owner.publish_binding(did)
    registry.sandbox.site.put(url, **response)
    run_due_rechecks(registry, DAY)
    assert registry.resolve_urls(did) == [URL]
    run_due_rechecks(registry, DAY + 2)
    assert registry.resolve_urls(did) == "unverifiable"


def test_success_restarts_the_24_hours(registry, owner):
    registry.sandbox.site.put(PROOF_URL, "", 403)
    run_due_rechecks(registry, DAY)
    registry.prove_domain(DOMAIN, owner, by="file")
    owner.publish_binding(DOMAIN)
    registry.sandbox.site.put(PROOF_URL, "", 403)
    run_due_rechecks(registry, DAY + 2)
    assert registry.resolve_urls(DOMAIN) == [URL]


def test_server_error_neither_ends_nor_restarts_the_24_hours(registry, owner):
    registry.sandbox.site.put(PROOF_URL, "", 403)
    run_due_rechecks(registry, DAY)
    registry.sandbox.site.put(PROOF_URL, "<html>", 503)
    run_due_rechecks(registry, 2 * DAY)
    assert request_recheck(registry).result == "unknown"
    assert registry.resolve_urls(DOMAIN) == [URL]
    registry.sandbox.site.put(PROOF_URL, "", 403)
    assert request_recheck(registry).result == "removed"
    assert registry.resolve_urls(DOMAIN) == "unverifiable"


def test_requested_rechecks_do_not_shorten_the_24_hours(registry, owner):
    registry.sandbox.site.put(PROOF_URL, "", 403)
    expected_deadline = int(registry.clock() + DAY)
    for _ in range(24):
        report = request_recheck(registry)
        assert (report.result, report.removed_at.timestamp()) == ("missing", expected_deadline)
        assert registry.resolve_urls(DOMAIN) == [URL]
        registry.clock.advance(HOUR)
    run_due_rechecks(registry, 2)
    assert registry.resolve_urls(DOMAIN) == "unverifiable"


def test_private_index_discloses_deadline_only_to_an_owner(open_index, sandbox, clock, request):
    registry = RegistryHarness(open_index(network=sandbox.network, resolve_token="secret"), sandbox, clock)
    request.addfinalizer(registry.close)
    owner = registry.create_domain_owner(DOMAIN, by="file")
    owner.publish_binding(DOMAIN)
    sandbox.site.put(PROOF_URL, "", 403)
    assert request_recheck(registry).removed_at is None
    assert owner.submit_statement("recheck", DOMAIN).removed_at is not None


def test_recheck_of_an_email_is_refused(registry):
    with pytest.raises(MalformedRequest, match="needs a domain's or a did:web's subject"):
        request_recheck(registry, "mailto:john@mail.example")
