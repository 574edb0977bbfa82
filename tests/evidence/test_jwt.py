"""OIDC tokens and JWT-SVIDs, against a mock issuer and trust domain."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firsthop.core.errors import MalformedRequest, Unauthorized, Unavailable
from firsthop.core.keys import decode_base64url, encode_base64url
from firsthop.core.subjects import parse_subject
from firsthop.evidence.github import fetch_ambient_token
from firsthop.evidence.jwt import JwtClaims, UnverifiedJwt
from firsthop.evidence.model import Claim, build_token_audience
from firsthop.net.http import Fetcher
from tests.support.issuer import Issuer, TrustDomain, generate_key, sign_jwt

REPOSITORY, WORKLOAD = "github:Acme/Agent", "spiffe://prod.example/api"
P256_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551


@pytest.fixture
def issuer(sandbox, clock):
    return Issuer(sandbox, clock=clock)


@pytest.fixture
def trust_domain(tmp_path, clock):
    return TrustDomain(tmp_path, clock=clock)


@pytest.fixture
def harness(create_harness, trust_domain):
    return create_harness(spiffe_bundles=(trust_domain.setting,), oidc_environments=("Release",))


@pytest.fixture
def audience(harness):
    return build_token_audience(harness.url, harness.key)


def count_requests(sandbox, url_suffix):
    return sum(request.url.endswith(url_suffix) for request in sandbox.site.requests)


async def test_ambient_workflow_token_proves_repository(sandbox, harness, clock, monkeypatch):
    assert not await harness.is_authorized(REPOSITORY)
    [step], fetcher = harness.list_steps(REPOSITORY), Fetcher(sandbox.network)
    monkeypatch.delenv("ACTIONS_ID_TOKEN_REQUEST_URL", raising=False)
    assert await fetch_ambient_token(fetcher, step.content) is None
    for name, value in Issuer(sandbox, clock=clock, key_type="RSA").create_job_environment().items():
        monkeypatch.setenv(name, value)
    proof = await harness.check_claim(REPOSITORY, await fetch_ambient_token(fetcher, step.content))
    assert proof.find_grant(harness.key, harness.url)
    assert (proof.account, proof.lifetime) == ("https://token.actions.githubusercontent.com#1001", 90 * 86400)
    monkeypatch.setenv("ACTIONS_ID_TOKEN_REQUEST_TOKEN", "expired")
    with pytest.raises(Unavailable, match="HTTP 401"):
        await fetch_ambient_token(fetcher, step.content)


async def test_single_use_id_derives_from_jti(harness, issuer, audience, clock):
    single_use_values = [
        (await harness.check_claim(REPOSITORY, issuer.issue_token(audience, jti=jti))).single_use
        for jti in "aab"
    ]
    assert single_use_values[0] == single_use_values[1] != single_use_values[2]
    assert single_use_values[0][1] == int(clock()) + 300 + 30


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"aud": "https://github.com/acme"}, "must be https://index.example#did:key"),
        ({"iss": "https://other.example"}, "its issuer"),
        ({"exp": 1}, "expired"),
        ({"exp": None}, "exp"),
        ({"exp": 1e300}, "exp"),
        ({"nbf": 2**36}, "not valid before"),
        ({"jti": None}, "jti"),
        ({"repository": "acme/other"}, "for the repository"),
        ({"repository_id": None}, "repository_id"),
        ({"repository_id": "2002"}, "cannot read the repository"),
        ({"ref": "refs/heads/feature"}, r"default branch \('main'\)"),
        ({"ref": "refs/tags/main"}, "default branch"),
        ({"ref": "refs/heads/feature", "environment": "staging"}, r"names \(release\)"),
        (
            {"event_name": "pull_request", "ref": "refs/pull/1/merge", "environment": "release"},
            "pull request",
        ),
        ({"event_name": "pull_request_target"}, "pull request"),
        ({"event_name": "workflow_run"}, "pull request"),
    ],
)
async def test_unauthorized_run_error_names_cause(harness, issuer, audience, changes, expected_message):
    with pytest.raises(Unauthorized, match=expected_message):
        await harness.check_claim(REPOSITORY, issuer.issue_token(audience, **changes))


async def test_token_is_bound_to_one_key_and_index(harness, issuer, audience):
    for fields in ({"key": harness.other_key}, {"index": "https://second.example"}):
        with pytest.raises(Unauthorized, match="its audience"):
            await harness.check_claim(REPOSITORY, issuer.issue_token(audience), **fields)
    with pytest.raises(Unauthorized, match="more than one audience"):
        await harness.check_claim(REPOSITORY, issuer.issue_token([audience, "other"]))


async def test_default_branch_is_fetched_and_cached(sandbox, harness, issuer, audience):
    issuer.add_repository("acme/agent", default_branch="trunk")
    assert await harness.is_authorized(REPOSITORY, issuer.issue_token(audience, ref="refs/heads/trunk"))
    with pytest.raises(Unauthorized, match="trunk"):
        await harness.check_claim(REPOSITORY, issuer.issue_token(audience))
    assert count_requests(sandbox, "/repos/acme/agent") == 1


async def test_configured_environment_publishes_without_github_api(sandbox, harness, issuer, audience):
    sandbox.site.put("https://api.github.com/repos/acme/agent", {"message": "rate limit"}, 403)
    with pytest.raises(Unavailable, match="default branch"):
        await harness.check_claim(REPOSITORY, issuer.issue_token(audience))
    assert await harness.is_authorized(
        REPOSITORY, issuer.issue_token(audience, ref="refs/tags/v1", environment="release")
    )


@pytest.mark.parametrize(("suffix", "branch"), [("", "main"), ("/#trunk", "trunk")])
async def test_custom_issuer_uses_configured_branch(sandbox, create_harness, audience, suffix, branch):
    issuer = Issuer(sandbox, "https://ci.example/oidc", "ci")
    harness = create_harness(oidc_issuers=(issuer.setting + suffix,))
    assert await harness.is_authorized(
        "ci:acme/agent", issuer.issue_token(audience, ref=f"refs/heads/{branch}")
    )
    with pytest.raises(Unauthorized, match="default branch"):
        await harness.check_claim("ci:acme/agent", issuer.issue_token(audience, ref="refs/heads/master"))


async def test_unknown_key_ids_cause_one_refresh(sandbox, harness, issuer, audience, clock):
    old_token = issuer.issue_token(audience)
    assert await harness.is_authorized(REPOSITORY, old_token)
    issuer.rotate_key()
    clock.advance(11)
    forged_tokens = [
        sign_jwt(generate_key(str(n)), json.loads(decode_base64url(old_token.split(".")[1])))
        for n in range(9)
    ]
    results = await asyncio.gather(
        *(harness.check_claim(REPOSITORY, token) for token in forged_tokens), return_exceptions=True
    )
    assert {type(result) for result in results} == {Unauthorized}
    assert await harness.is_authorized(REPOSITORY, issuer.issue_token(audience))
    assert count_requests(sandbox, "/keys") == 2
    with pytest.raises(Unauthorized, match="not among"):
        await harness.check_claim(REPOSITORY, old_token)


async def test_removed_key_is_rejected_after_cache_expiry(harness, issuer, audience, clock):
    token = issuer.issue_token(audience, exp=clock() + 9999)
    assert await harness.is_authorized(REPOSITORY, token)
    issuer.rotate_key()
    clock.advance(601)
    with pytest.raises(Unauthorized, match="not among"):
        await harness.check_claim(REPOSITORY, token)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/.well-known/openid-configuration", {"issuer": "https://other.example", "jwks_uri": "/keys"}),
        ("/keys", "<html>"),
        ("/keys", {"keys": [{"kty": "oct", "k": "c2VjcmV0"}]}),
        ("/keys", {"keys": [{"kty": "EC", "crv": "P-1", "x": "", "y": ""}]}),
        ("/keys", {"keys": [{"kty": "RSA", "n": 5, "e": []}]}),
    ],
)
async def test_invalid_issuer_response_raises_unavailable_and_is_cached(
    sandbox, harness, issuer, audience, path, body
):
    sandbox.site.put(issuer.url + path, body)
    for _ in range(3):
        with pytest.raises(Unavailable, match="could not get the keys"):
            await harness.check_claim(REPOSITORY, issuer.issue_token(audience))
    assert count_requests(sandbox, path) == 1


async def test_svid_is_verified_with_current_bundle(harness, trust_domain, audience):
    old_token = trust_domain.issue_token(audience, header={"kid": None, "typ": None}, aud=["other", audience])
    proof = await harness.check_claim(WORKLOAD, old_token + "\n")
    assert proof.find_grant(harness.key, harness.url) and proof.account == WORKLOAD
    trust_domain.rotate_keys()
    assert await harness.is_authorized(WORKLOAD, trust_domain.issue_token(audience))
    with pytest.raises(Unauthorized, match="signature"):
        await harness.check_claim(WORKLOAD, old_token)


async def test_malleated_ecdsa_signature_has_same_single_use_id(harness, trust_domain, audience):
    token = trust_domain.issue_token(audience, jti=None)
    signing_input, _, signature = token.rpartition(".")
    raw = decode_base64url(signature)
    malleated_token = (
        f"{signing_input}.{encode_base64url(raw[:32] + (P256_ORDER - int.from_bytes(raw[32:])).to_bytes(32))}"
    )
    assert (await harness.check_claim(WORKLOAD, malleated_token)).single_use == (
        await harness.check_claim(WORKLOAD, token)
    ).single_use


async def test_invalid_svid_error_names_cause(harness, trust_domain, audience):
    payload = trust_domain.issue_token(audience).split(".")[1]
    for token, expected_message in [
        (trust_domain.issue_token(audience, sub=WORKLOAD + "/admin"), "it is for"),
        (trust_domain.issue_token("other"), "its audience"),
        (trust_domain.issue_token(audience, key=trust_domain.x509_key), "not among"),
        (trust_domain.issue_token(audience, key=generate_key(trust_domain.key.kid)), "signature"),
        (trust_domain.issue_token(audience, header={"typ": "wit+jwt"}), "its typ"),
        (encode_base64url(b'{"alg":"none"}') + f".{payload}.", "its algorithm"),
        (encode_base64url(b'{"alg":"HS256"}') + f".{payload}.AAAA", "its algorithm"),
        ("hunter2", "not a JWT"),
    ]:
        with pytest.raises(Unauthorized, match=expected_message):
            await harness.check_claim(WORKLOAD, token)


@pytest.mark.parametrize(
    ("claims", "now", "expected_message"),
    [
        ({"exp": 100.25}, 130, None),
        ({"exp": 100.25}, 130.25, "expired at 1970-01-01T00:01:40Z"),
        ({"nbf": 100}, 70, None),
        ({"nbf": 100}, 69.5, "not valid before 1970-01-01T00:01:40Z"),
        ({"iat": 100}, 69.5, "not valid before 1970-01-01T00:01:40Z"),
        ({"aud": []}, 0, "its audience"),
        ({"aud": "https://index.example#key2"}, 0, "its audience"),
    ],
)
def test_claims_are_validated_at_exact_boundaries(claims, now, expected_message):
    token = UnverifiedJwt(sign_jwt(KEY, {"aud": "https://index.example#key", "exp": 999} | claims), JwtClaims)
    claim = Claim(parse_subject(WORKLOAD), "key", "https://index.example")
    if expected_message is None:
        assert token.verify_claims([KEY], claim, now, 30).aud == "https://index.example#key"
    else:
        with pytest.raises(Unauthorized, match=expected_message):
            token.verify_claims([KEY], claim, now, 30)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5), st.lists, max_leaves=3
)
KEY = generate_key("a")


@given(
    st.dictionaries(st.sampled_from(["alg", "kid", "typ", "crit", "b64", "jwk", "jku", "x5c"]), JSON_VALUES),
    st.text(),
)
def test_arbitrary_header_and_signature_raise_unauthorized(members, signature):
    header = encode_base64url(json.dumps({"alg": "ES256"} | members).encode())
    payload = encode_base64url(b'{"aud": "https://index.example#key", "exp": 9}')
    claim = Claim(parse_subject(WORKLOAD), "key", "https://index.example")
    with pytest.raises(Unauthorized):
        UnverifiedJwt(f"{header}.{payload}.{signature}", JwtClaims).verify_claims([KEY], claim, 0, 0)


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"smtp": "smtp://mail.example"}, "needs --mail-from"),
        ({"smtp": "smtp://mail.example", "mail_from": "index"}, "--mail-from takes"),
        ({"smtp": "smtp://mail.example", "mail_from": "a@b@c"}, "--mail-from takes"),
        ({"smtp": "smtp+plain://mail.example", "mail_from": "a@b.example"}, "only for a relay on loopback"),
        ({"oidc_issuers": ("https://ci.example",)}, "PLATFORM=URL"),
        ({"oidc_issuers": ("ci=http://ci.example",)}, "must be https"),
        ({"oidc_issuers": ("ci=https://a.example", "CI=https://b.example")}, "given twice"),
        ({"spiffe_bundles": ("prod.example=absent.json",)}, "absent.json is not a SPIFFE bundle"),
        ({"spiffe_bundles": (f"prod.example={__file__}",)}, "not a SPIFFE bundle"),
        ({"proof_networks": ("intranet",)}, "allowed network"),
    ],
)
async def test_invalid_setting_is_rejected_at_startup(create_harness, fields, expected_message):
    with pytest.raises(MalformedRequest, match=expected_message):
        create_harness(**fields)


async def test_workload_api_bundle_without_use_is_accepted(harness, trust_domain, audience):
    jwk, x509_jwk = (key.as_dict(private=False) for key in (trust_domain.key, trust_domain.x509_key))
    trust_domain.file.write_text(json.dumps({"keys": [jwk]}))
    assert await harness.is_authorized(WORKLOAD, trust_domain.issue_token(audience))
    trust_domain.file.write_text(json.dumps({"keys": [jwk | {"use": "jwt-svid"}, x509_jwk]}))
    with pytest.raises(Unauthorized, match="not among"):
        await harness.check_claim(WORKLOAD, trust_domain.issue_token(audience, key=trust_domain.x509_key))
