import json

import base58
import pytest

from firsthop.core.errors import MalformedRequest, Unavailable
from firsthop.core.keys import encode_base64url, parse_did_key

DID, URL = "did:web:shop.example", "https://shop.example/.well-known/did.json"


async def test_did_key_authorizes_only_its_own_key(sandbox, harness):
    assert await harness.is_authorized(harness.key)
    assert not await harness.is_authorized(harness.other_key)
    assert not sandbox.site.requests and not sandbox.zone.queries


@pytest.mark.parametrize(
    ("subject", "expected_message"),
    [
        ("did:plc:abc", "method plc is unsupported"),
        ("did:key:zDnaerDaTF5BXEavCrfRZEk316dpbLsfPDZ3WJ5hRTPFU2169", "not an Ed25519"),
        ("urn:isbn:0451450523", "names no domain"),
        ("mailto:john@example.net", "no mail server"),
        ("gitlab:acme/agent", "no issuer for the platform gitlab"),
        ("spiffe://prod.example/api", "no bundle for the trust domain prod.example"),
    ],
)
async def test_unsupported_subject_error_names_cause(harness, subject, expected_message):
    with pytest.raises(MalformedRequest, match=expected_message) as error_info:
        await harness.check_claim(subject)
    assert error_info.value.reason == "unsupported"


@pytest.mark.parametrize(("did", "url"), [(DID, URL), (DID + ":a:B", "https://shop.example/a/B/did.json")])
async def test_did_web_step_adds_key_and_keeps_existing_keys(sandbox, harness, did, url):
    for key in (harness.other_key, harness.key):
        assert not await harness.is_authorized(did, key=key)
        [step] = harness.list_steps(did, await harness.check_claim(did), key=key)
        sandbox.site.put(step.where, step.content)
    proof = await harness.check_claim(did)
    assert ([grant.key for grant in proof.grants], proof.evidence_url) == (
        [harness.other_key, harness.key],
        url,
    )


async def test_only_assertion_method_keys_are_authorized(sandbox, harness):
    raw = parse_did_key(harness.key).raw
    for key_members in [
        {"publicKeyJwk": {"kty": "OKP", "crv": "Ed25519", "x": encode_base64url(raw)}},
        {"type": "Ed25519VerificationKey2018", "publicKeyBase58": base58.b58encode(raw).decode()},
    ]:
        method = {"id": f"{DID}#a"} | key_members
        for members, expected in [
            ({"verificationMethod": [method], "assertionMethod": ["#a"]}, True),
            (
                {
                    "assertionMethod": [
                        None,
                        {"publicKeyJwk": {"kty": "OKP", "crv": "Ed25519", "x": "!"}},
                        method,
                    ]
                },
                True,
            ),
            ({"verificationMethod": [method], "keyAgreement": ["#a"], "authentication": ["#a"]}, False),
            ({"verificationMethod": [method], "assertionMethod": ["did:web:other.example#a"]}, False),
        ]:
            sandbox.site.put(URL, {"id": DID} | members)
            assert await harness.is_authorized(DID) is expected


async def test_wrong_id_html_or_redirect_raises_unavailable(sandbox, harness):
    other_document = json.loads(harness.list_steps("did:web:other.example")[0].content)
    for response, expected_message in [
        ({"body": other_document}, "its id is 'did:web:other.example'"),
        ({"body": "<html>"}, "HTML"),
        ({"body": "", "status": 301, "headers": {"Location": URL.replace("//", "//www.")}}, "not followed"),
    ]:
        sandbox.site.put(URL, **response)
        with pytest.raises(Unavailable, match=expected_message):
            await harness.check_claim(DID)
