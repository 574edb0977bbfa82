"""Behaviour that is specific to github.com, against mocks of its issuer and API."""

import re
import subprocess
import textwrap
import time
from contextlib import aclosing

import pytest

from firsthop.core.errors import Unauthorized, Unavailable
from firsthop.demo.sandbox import SiteResponse
from firsthop.evidence import github
from firsthop.evidence.model import build_token_audience
from firsthop.net.http import Fetcher
from tests.support.issuer import Issuer
from tests.support.system import ROOT

REPOSITORY, REPOSITORY_URL = "github:acme/agent", f"{github.API_URL}/repos/acme/agent"
REPOSITORY_RESPONSE = SiteResponse({"id": 1001, "default_branch": "main"})


@pytest.fixture(autouse=True)
def short_retry_delays(monkeypatch):
    monkeypatch.setattr(github, "_RETRY_DELAYS_SECONDS", (0, 0, 0))
    monkeypatch.delenv("GITHUB_TOKEN", raising=False)


@pytest.fixture
def audience(harness):
    return build_token_audience(harness.url, harness.key)


@pytest.fixture
def token(sandbox, clock, audience):
    return Issuer(sandbox, clock=clock).issue_token(audience)


def serve_in_order(sandbox, url, responses):
    iterator = iter(responses)
    sandbox.site.set_handler(url, lambda _: next(iterator))


async def test_token_request_is_retried_a_bounded_number_of_times(sandbox, monkeypatch):
    url = "https://runner.example/token"
    monkeypatch.setenv("ACTIONS_ID_TOKEN_REQUEST_URL", url)
    monkeypatch.setenv("ACTIONS_ID_TOKEN_REQUEST_TOKEN", "secret")
    failures = [SiteResponse(status=status) for status in (502, 503, 504)]
    serve_in_order(sandbox, url, [*failures, SiteResponse({"value": "jwt"}), *failures, *failures])
    async with aclosing(Fetcher(sandbox.network)) as fetcher:
        assert await github.fetch_ambient_token(fetcher, "audience") == "jwt"
        with pytest.raises(Unavailable, match="HTTP 502"):
            await github.fetch_ambient_token(fetcher, "audience")
    assert len(sandbox.site.requests) == 8


async def test_api_request_is_retried(sandbox, harness, token):
    serve_in_order(sandbox, REPOSITORY_URL, [SiteResponse(status=503), REPOSITORY_RESPONSE])
    assert await harness.is_authorized(REPOSITORY, token)


async def test_github_token_lifts_anonymous_rate_limit(sandbox, harness, token, monkeypatch):
    def handle_request(request):
        is_authenticated = request.headers.get("Authorization") == "Bearer api-secret"
        return REPOSITORY_RESPONSE if is_authenticated else SiteResponse({"message": "rate limit"}, 403)

    sandbox.site.set_handler(REPOSITORY_URL, handle_request)
    with pytest.raises(Unavailable, match="GITHUB_TOKEN"):
        await harness.check_claim(REPOSITORY, token)
    monkeypatch.setenv("GITHUB_TOKEN", "api-secret\n")
    assert await harness.is_authorized(REPOSITORY, token)


async def test_expired_github_token_falls_back_to_anonymous_request(sandbox, harness, token, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", "expired")
    serve_in_order(sandbox, REPOSITORY_URL, [SiteResponse(status=401), REPOSITORY_RESPONSE])
    assert await harness.is_authorized(REPOSITORY, token)
    assert "Authorization" not in sandbox.site.requests[-1].headers


async def test_enterprise_issuer_proves_the_same_account(sandbox, harness, clock, audience, token):
    enterprise_token = Issuer(sandbox, f"{github.ISSUER_URL}/acme-inc", clock=clock).issue_token(audience)
    proof = await harness.check_claim(REPOSITORY, enterprise_token)
    assert proof.find_grant(harness.key, harness.url)
    assert proof.account == (await harness.check_claim(REPOSITORY, token)).account


@pytest.mark.parametrize("suffix", [".other.example", "/a/b", "/../a", "/a?b"])
async def test_other_issuer_with_github_prefix_is_refused(sandbox, harness, clock, audience, suffix):
    token = Issuer(sandbox, clock=clock).issue_token(audience, iss=github.ISSUER_URL + suffix)
    with pytest.raises(Unauthorized, match="its issuer"):
        await harness.check_claim(REPOSITORY, token)


@pytest.mark.parametrize(("idle_days", "expected_status"), [(44, 0), (46, 1)])
def test_documented_workflow_fails_before_github_disables_schedule(idle_days, expected_status):
    page = (ROOT / "docs" / "evidence.md").read_text()
    script = textwrap.dedent(re.search(r"run: \|\n( +pushed_at=.*?)```", page, re.S)[1])
    mock_gh = f"gh() {{ echo {int(time.time()) - idle_days * 86400}; }}\n"
    result = subprocess.run(["bash", "-e", "-c", mock_gh + script], capture_output=True)
    assert (result.returncode, b"::error::" in result.stdout) == (expected_status, bool(expected_status))
