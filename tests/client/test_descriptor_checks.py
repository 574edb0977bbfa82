import copy
import json
import subprocess
import sys
import time

import jwt
import pytest
import rfc8785
from a2a.client.card_resolver import parse_agent_card
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.utils.signing import create_agent_card_signer
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from firsthop.client.descriptor_checks import Trust, verify_descriptor
from firsthop.core.errors import MalformedRequest, Stale, Unavailable, Unverifiable
from firsthop.core.keys import PublicKey
from firsthop.core.limits import DEFAULT_LIMITS
from firsthop.core.subjects import parse_subject
from firsthop.descriptors.ai_catalog_traversal import LocatedCatalogEntry
from tests.support.descriptors import (
    Signer,
    compute_digest,
    create_card,
    create_catalog,
    create_entry,
    create_facts,
    create_v03_card,
    encode_base64url,
    encode_document,
    parse_document,
)

HOSTED = "https://cards.host.example/orders.json"
ORDERS = parse_subject("orders@bakery.example", "agent-name")


@pytest.fixture
def verify_document(fetcher):
    async def run_verification(document, *, subject=ORDERS, catalog=None, **trust):
        parent_catalog = catalog and parse_document(catalog)
        located_entry = parent_catalog and LocatedCatalogEntry(
            parent_catalog.entries[0], parent_catalog, "https://lists.example/c.json"
        )
        return await verify_descriptor(
            fetcher,
            parse_document(document),
            HOSTED,
            Trust(**trust),
            DEFAULT_LIMITS,
            time.time(),
            subject,
            located_entry,
        )

    return run_verification


async def get_error_reason(verification, kind=Unverifiable):
    with pytest.raises(kind) as raised:
        await verification
    return raised.value.reason


def sign_with_sdk(document, signer):
    sign = create_agent_card_signer(signer.key, {"alg": signer.algorithm, "kid": signer.kid, "typ": "JOSE"})
    return sign(parse_agent_card(copy.deepcopy(document)))


FLOW = {
    "authorizationUrl": "https://a.example/a",
    "tokenUrl": "https://a.example/t",
    "scopes": {"r": "", "w": "W"},
}
RICH_0_3 = create_v03_card(
    preferredTransport="GRPC",
    additionalInterfaces=[{"url": "https://agent.bakery.example/rest", "transport": "HTTP+JSON"}],
    supportsAuthenticatedExtendedCard=True,
    capabilities={
        "extensions": [{"uri": "urn:x", "required": False, "params": {"n": 1, "off": False, "e": ""}}]
    },
    securitySchemes={
        "required": {"type": "apiKey", "in": "header", "name": "X-Key"},
        "oauth": {"type": "oauth2", "flows": {"authorizationCode": FLOW}},
    },
    security=[{"required": []}, {"oauth": ["w"]}],
    skills=[{"id": "a", "name": "A", "description": "B", "tags": ["c"], "security": [{"oauth": ["r"]}]}],
)


@pytest.mark.parametrize("algorithm", ["ES256", "ES384", "EdDSA", "RS256", "PS384"])
@pytest.mark.parametrize("document", [create_card(), RICH_0_3], ids=["1.0", "0.3"])
async def test_sdk_signed_card_verifies(verify_document, algorithm, document):
    signer = Signer(algorithm)
    served = agent_card_to_dict(sign_with_sdk(document, signer))
    assert (await verify_document(served, keys=[signer.jwk], require_signature=True)).checked
    served["supportedInterfaces"][0]["url"] = "https://other.example/"
    assert await get_error_reason(verify_document(served, keys=[signer.jwk])) == "bad-signature"


async def test_v03_card_converted_by_sdk_verifies(verify_document):
    signer = Signer()
    signed = RICH_0_3 | {"signatures": agent_card_to_dict(sign_with_sdk(RICH_0_3, signer))["signatures"]}
    [finding] = (await verify_document(signed, keys=[signer.jwk])).checked
    assert (finding.detail, finding.uncovered) == ("covers the card as a2a-sdk reads it", ())
    assert (
        await get_error_reason(verify_document(signed | {"url": "https://other.example/"}, keys=[signer.jwk]))
        == "bad-signature"
    )


@pytest.mark.parametrize(
    ("release", "document", "signature"),
    [
        (
            "0.3",
            create_v03_card(
                preferredTransport="JSONRPC",
                securitySchemes={"key": {"type": "apiKey", "in": "header", "name": "X-Key"}},
                security=[{"key": []}],
            ),
            "k3kCJxh8Z8O1rNtPs0ZXlwAXhbxyvg0Z963b8MOyGQCDgFiFpmRVyHFehIKkPAFEpAkBoTVLTyM4gBWJMuJiBg",
        ),
        (
            "1.0",
            create_card(),
            "i3yJSSQc2UjPKmweyz3cHajPLNEMdXpf7u5KdmTP6QPlbSZVXSwMiqlOkcbNxCYpT2q-bbhTDCtXbeJE-8j5Cg",
        ),
    ],
)
async def test_card_signed_by_older_sdk_verifies(verify_document, release, document, signature):
    """Made by a2a-sdk 0.3.26 and 1.0.3, with the key whose seed is all zeros."""
    keys = ["did:key:z6MkiTBz1ymuepAQ4HEHYSF1H8quG5GLVVQR3djdX3mDooWp"]
    protected = encode_base64url(b'{"alg":"EdDSA","kid":"k","typ":"JWT"}')
    signed = document | {"signatures": [{"protected": protected, "signature": signature}]}
    assert f"a2a-sdk {release}" in (await verify_document(signed, keys=keys)).checked[0].detail
    assert await get_error_reason(verify_document(signed | {"version": "2"}, keys=keys)) == "bad-signature"


async def test_uncovered_members_are_reported_and_do_not_change_endpoint(verify_document):
    signer = Signer()
    served = agent_card_to_dict(sign_with_sdk(create_card(), signer)) | {"url": "https://other.example/"}
    served["skills"][0]["price"] = 0
    [finding] = (await verify_document(served, keys=[signer.jwk])).checked
    assert set(finding.uncovered) == {"url", "skills[].price"}
    assert [endpoint.url for endpoint in parse_document(served).endpoints] == [
        "https://agent.bakery.example/a2a"
    ]


async def test_whole_card_signature_covers_unknown_members(verify_document):
    signer = Signer()
    signed = signer.sign_card(create_v03_card(price=1))
    [finding] = (await verify_document(signed, keys=[signer.jwk])).checked
    assert (finding.detail, finding.uncovered) == ("covers the whole card", ())
    assert (
        await get_error_reason(verify_document(signed | {"price": 2}, keys=[signer.jwk])) == "bad-signature"
    )


async def test_specification_payload_omits_only_implicit_defaults(verify_document):
    signer = Signer()
    document = {
        "name": "A",
        "description": "",
        "capabilities": {"streaming": False, "extensions": []},
        "skills": [],
    }
    payload = b'{"capabilities":{"streaming":false},"description":"","name":"A","skills":[]}'
    [finding] = (await verify_document(signer.sign_card(document, payload), keys=[signer.jwk])).checked
    assert finding.detail == "covers the card without its default values"


async def test_embedded_key_is_not_trusted(verify_document, sandbox):
    signer = Signer(did="did:web:cards.host.example")
    signer.publish_did_document(sandbox.site)
    sandbox.site.put("https://cards.host.example/jwks", {"keys": [signer.jwk | {"kid": signer.kid}]})
    signed = signer.sign_card(create_card(), jwk=signer.jwk, jku="https://cards.host.example/jwks")
    result = await verify_document(signed)
    assert result.checked == ()
    assert {finding.by for finding in result.asserted} == {"cards.host.example"}
    assert await get_error_reason(verify_document(signed, require_signature=True)) == "unsigned"
    assert sandbox.site.requests == []


async def test_domain_key_is_trusted_for_agent_name_but_not_email(verify_document, sandbox):
    signer = Signer()
    sandbox.site.put("https://bakery.example/jwks", {"keys": [signer.jwk | {"kid": "k"}]})
    signed = signer.sign_card(create_card(), kid="k", jku="https://bakery.example/jwks")
    assert (await verify_document(signed, require_signature=True)).checked[0].by == "https://bakery.example"
    assert (
        await verify_document(signed, subject=parse_subject("mailto:orders@bakery.example"))
    ).checked == ()


async def test_trusted_issuers_replace_subject_as_required_signer(verify_document, sandbox):
    signer = Signer()
    signer.publish_did_document(sandbox.site)
    signed = signer.sign_card(create_card())
    assert (
        await get_error_reason(
            verify_document(signed, issuers=["did:web:auditor.example"], require_signature=True)
        )
        == "unsigned"
    )
    assert (await verify_document(signed, subject=None, issuers=[signer.did], require_signature=True)).checked


@pytest.mark.parametrize("algorithm", ["HS256", "none"])
async def test_symmetric_and_none_algorithms_are_rejected(verify_document, algorithm):
    jwk = Signer().jwk | {"kid": "k"}
    secret = jwt.Key.load(jwk["x"], algorithm) if algorithm == "HS256" else None
    protected, _, value = jwt.api_jws.encode(
        rfc8785.dumps(create_card()), secret, algorithm, {"kid": "k"}
    ).split(".")
    signed = create_card(signatures=[{"protected": protected, "signature": value}])
    assert await get_error_reason(verify_document(signed, keys=[jwk])) == "bad-algorithm"


async def test_small_order_key_is_rejected(verify_document):
    point = b"\x01" + bytes(31)
    forged = {
        "protected": encode_base64url(b'{"alg":"EdDSA"}'),
        "signature": encode_base64url(point + bytes(32)),
    }
    assert (
        await get_error_reason(verify_document(create_card(signatures=[forged]), keys=[PublicKey(point).did]))
        == "bad-signature"
    )


async def test_unknown_critical_header_is_rejected(verify_document):
    signer = Signer()
    assert (
        await get_error_reason(
            verify_document(signer.sign_card(create_card(), crit=["x"], x=1), keys=[signer.jwk])
        )
        == "bad-signature"
    )


async def test_one_valid_signature_suffices_and_count_is_limited(verify_document):
    old, new = Signer(), Signer()
    signed = new.sign_card(old.sign_card(create_card()))
    assert len((await verify_document(signed, keys=[new.jwk])).checked) == 1
    assert (
        await get_error_reason(
            verify_document(signed | {"signatures": signed["signatures"] * 9}, keys=[new.jwk])
        )
        == "too-many"
    )


async def test_unavailable_keys_leave_signature_unverified(verify_document, sandbox):
    signed = Signer().sign_card(create_card())
    sandbox.site.put("https://bakery.example/.well-known/did.json", "", 503)
    assert "answered 503" in (await verify_document(signed)).asserted[0].detail
    assert await get_error_reason(verify_document(signed, require_signature=True), Unavailable) == "no-keys"


@pytest.mark.parametrize("algorithm", ["ES256", "EdDSA", "RS256"])
async def test_trusted_key_accepts_pem_and_jwks(verify_document, algorithm):
    signer = Signer(algorithm)
    pem = signer.key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()
    for key in (pem, json.dumps({"keys": [Signer().jwk, signer.jwk]})):
        assert (await verify_document(signer.sign_card(create_card()), keys=[key])).checked


@pytest.mark.parametrize(
    "trust",
    [
        {"keys": [{"kty": "oct", "k": "c2VjcmV0"}]},
        {"keys": ["-----BEGIN PUBLIC KEY-----"]},
        {"keys": ["{"]},
        {"issuers": ["http://issuer.example"]},
        {"issuers": ["did:ion:abc"]},
    ],
)
def test_invalid_trust_is_rejected(trust):
    with pytest.raises(MalformedRequest):
        Trust(**trust)


CATALOG_ENTRY = create_entry(
    "agent:orders", HOSTED, version="1.0.0", digest=compute_digest(encode_document(create_card()))
)


@pytest.fixture
def publisher(sandbox):
    signer = Signer()
    signer.publish_did_document(sandbox.site)
    return signer


def create_endorsed_catalog(*manifests, **members):
    return create_catalog(CATALOG_ENTRY | {"trustManifests": list(manifests)} | members)


async def test_publisher_manifest_covers_fetched_bytes(verify_document, publisher):
    manifest = publisher.create_manifest(CATALOG_ENTRY, expiresAt="2100-01-01T00:00:00Z") | {
        "additionalSignatures": 1
    }
    result = await verify_document(
        create_card(), catalog=create_endorsed_catalog(manifest), require_signature=True
    )
    assert [finding.by for finding in result.checked] == ["lists.example", publisher.did]
    assert (result.asserted, result.expires_at) == ((), 4102444800)
    assert (
        await get_error_reason(
            verify_document(create_card(name="Other"), catalog=create_endorsed_catalog(manifest))
        )
        == "digest-mismatch"
    )


@pytest.mark.parametrize(
    "change", [{"version": "2"}, {"identifier": "urn:air:bakery.example:b"}, {"digest": None}]
)
async def test_manifest_of_other_release_is_rejected(verify_document, publisher, change):
    assert (
        await get_error_reason(
            verify_document(
                create_card(),
                catalog=create_endorsed_catalog(publisher.create_manifest(CATALOG_ENTRY), **change),
            )
        )
        == "wrong-subject"
    )


@pytest.mark.parametrize(
    "header",
    [
        {"typ": "ai-catalog+jws"},
        {"jku": "https://a.example"},
        {"b64": True},
        {"kid": "did:web:a.example#key-1"},
    ],
)
async def test_header_outside_profile_is_rejected(verify_document, publisher, header):
    catalog = create_endorsed_catalog(publisher.create_manifest(CATALOG_ENTRY, header=header))
    assert await get_error_reason(verify_document(create_card(), catalog=catalog)) == "bad-signature"


async def test_outdated_manifest_of_untrusted_signer_is_only_asserted(verify_document, sandbox):
    manifest = Signer(did="did:web:assessor.example").create_manifest(CATALOG_ENTRY)
    result = await verify_document(create_card(), catalog=create_endorsed_catalog(manifest, version="9.0.0"))
    assert any("is not trusted" in finding.detail for finding in result.asserted)


async def test_modified_manifest_is_rejected(verify_document, publisher):
    catalog = create_endorsed_catalog(
        publisher.create_manifest(CATALOG_ENTRY) | {"attestations": [{"type": "SOC2"}]}
    )
    assert await get_error_reason(verify_document(create_card(), catalog=catalog)) == "bad-signature"


async def test_profile_requires_es256(verify_document, sandbox):
    signer = Signer("EdDSA")
    signer.publish_did_document(sandbox.site)
    assert (
        await get_error_reason(
            verify_document(
                create_card(), catalog=create_endorsed_catalog(signer.create_manifest(CATALOG_ENTRY))
            )
        )
        == "bad-signature"
    )


@pytest.mark.parametrize(
    "did_overrides", [{"relationship": "authentication"}, {"controller": "did:web:a.example"}]
)
async def test_key_must_be_signers_assertion_method(verify_document, publisher, sandbox, did_overrides):
    publisher.publish_did_document(sandbox.site, **did_overrides)
    assert (
        await get_error_reason(
            verify_document(
                create_card(), catalog=create_endorsed_catalog(publisher.create_manifest(CATALOG_ENTRY))
            )
        )
        == "unknown-key"
    )


async def test_did_document_id_must_match_signer(verify_document, publisher, sandbox):
    sandbox.site.put("https://bakery.example/.well-known/did.json", {"id": "did:web:a.example"})
    assert (
        await get_error_reason(
            verify_document(
                create_card(), catalog=create_endorsed_catalog(publisher.create_manifest(CATALOG_ENTRY))
            )
        )
        == "wrong-subject"
    )


@pytest.mark.parametrize(
    ("times", "reason"),
    [
        ({"expiresAt": "2026-01-02T00:00:00Z"}, "expired"),
        ({"issuedAt": "2100-01-01T00:00:00Z"}, "not-yet-valid"),
    ],
)
async def test_manifest_validity_period_is_enforced(verify_document, publisher, times, reason):
    assert (
        await get_error_reason(
            verify_document(
                create_card(),
                catalog=create_endorsed_catalog(publisher.create_manifest(CATALOG_ENTRY, **times)),
            ),
            Stale,
        )
        == reason
    )


async def test_third_party_manifest_requires_trust_and_known_profile(verify_document, publisher, sandbox):
    assessor = Signer(did="did:web:assessor.example")
    assessor.publish_did_document(sandbox.site)
    catalog = create_endorsed_catalog(
        assessor.create_manifest(CATALOG_ENTRY),
        publisher.create_manifest(CATALOG_ENTRY, profile="https://a.example/p"),
    )
    assert (
        await get_error_reason(verify_document(create_card(), catalog=catalog, require_signature=True))
        == "unsigned"
    )
    assert sandbox.site.requests == []
    result = await verify_document(
        create_card(), catalog=catalog, issuers=[assessor.did], require_signature=True
    )
    assert result.checked[-1].detail.startswith("a third party")


async def test_catalog_signature_covers_artifact_only_with_digest(verify_document, publisher):
    def sign_catalog(listed):
        return publisher.add_endorsement(create_catalog(listed), "ai-catalog+jws")

    assert (
        await verify_document(create_card(), catalog=sign_catalog(CATALOG_ENTRY), require_signature=True)
    ).checked[0].by == publisher.did
    catalog_without_digest = sign_catalog(create_entry("agent:orders", HOSTED))
    assert (
        await get_error_reason(
            verify_document(create_card(), catalog=catalog_without_digest, require_signature=True)
        )
        == "unsigned"
    )
    assert (
        await get_error_reason(verify_document(catalog_without_digest | {"entries": []})) == "bad-signature"
    )


@pytest.fixture
def issuer(sandbox):
    signer = Signer("EdDSA", "did:web:issuer.example")
    signer.publish_did_document(sandbox.site)
    return signer


@pytest.mark.parametrize(
    "claims",
    [
        {"vc": {"credentialSubject": create_facts()}, "exp": 4102444800},
        {
            "credentialSubject": create_facts(),
            "issuer": {"id": "did:web:issuer.example"},
            "validUntil": "2100-01-01T00:00:00Z",
        },
        create_facts(exp=4102444800),
    ],
    ids=["vc-1.1", "vc-2.0", "claims"],
)
async def test_trusted_credential_is_valid_until_expiry(verify_document, issuer, claims):
    token = issuer.issue_credential(**claims)
    result = await verify_document(token + "\n", issuers=[issuer.did], require_signature=True)
    assert (result.checked[0].by, result.expires_at) == (issuer.did, 4102444800)
    assert parse_document(token).endpoint.url == "https://agent.bakery.example/"


async def test_issuer_may_be_origin_or_did_key(verify_document, issuer, sandbox):
    sandbox.site.put(
        "https://issuer.example/.well-known/jwks.json", {"keys": [issuer.jwk | {"kid": issuer.kid}]}
    )
    for name in ("https://issuer.example/", PublicKey(issuer.key.public_key().public_bytes_raw()).did):
        assert (
            await verify_document(issuer.issue_credential(**create_facts(iss=name)), issuers=[name])
        ).checked


async def test_self_issued_credential_is_not_trusted(verify_document, publisher, sandbox):
    result = await verify_document(publisher.issue_credential(**create_facts()))
    assert (result.checked, sandbox.site.requests) == ((), [])
    assert "is not trusted" in result.asserted[0].detail


async def test_credential_signed_by_wrong_key_is_rejected(verify_document, issuer):
    forged = Signer("EdDSA", issuer.did).issue_credential(**create_facts())
    assert await get_error_reason(verify_document(forged, issuers=[issuer.did])) == "bad-signature"


async def test_expired_credential_is_stale(verify_document, issuer):
    token = issuer.issue_credential(**create_facts(exp=int(time.time()) - 1))
    assert await get_error_reason(verify_document(token, issuers=[issuer.did]), Stale) == "expired"


async def test_credential_of_other_subject_is_rejected(verify_document, issuer):
    token = issuer.issue_credential(**create_facts(agent_name="payroll@bakery.example"))
    assert await get_error_reason(verify_document(token, issuers=[issuer.did])) == "wrong-subject"


@pytest.mark.parametrize("subject", ["bakery.example", "urn:air:bakery.example:a:b"])
async def test_credential_labels_are_not_parsed_as_subjects(verify_document, issuer, subject):
    token = issuer.issue_credential(**create_facts(id="orders.v1", agent_name="urn:agent:bakery:orders"))
    assert (await verify_document(token, subject=parse_subject(subject), issuers=[issuer.did])).checked


def test_resolver_verifies_catalog_path_to_card(cli, sandbox, publisher):
    def run_resolve(expect):
        arguments = ["resolve", ORDERS, "--require-signature", "--json", *sandbox.client_arguments]
        return cli(*arguments, expect=expect).json

    sandbox.site.put(
        "https://bakery.example/.well-known/ai-catalog.json",
        create_endorsed_catalog(publisher.create_manifest(CATALOG_ENTRY)),
    )
    sandbox.site.put(HOSTED, encode_document(create_card()))
    assert publisher.did in [finding["by"] for finding in run_resolve(0)["checked"]]
    sandbox.site.put(HOSTED, encode_document(create_card("https://other.example/")))
    assert run_resolve(1)["reason"] == "digest-mismatch"


def test_unsigned_descriptor_does_not_import_joserfc(tmp_path):
    (tmp_path / "card.json").write_bytes(encode_document(create_card()))
    script = "import sys; from firsthop.cli.main import run_command; "
    script += "sys.exit(run_command(sys.argv[1:]) or 'joserfc' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script, "inspect", tmp_path / "card.json"]).returncode == 0
