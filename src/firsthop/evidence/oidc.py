"""Evidence for a platform subject such as github:owner/repo: the OIDC token of one of its workflow runs."""

import asyncio
import hashlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from cachetools import LRUCache

from firsthop.core.errors import MalformedRequest, Reason, Unavailable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.limits import Limits
from firsthop.evidence import github
from firsthop.evidence.jwt import JwtClaims, UnverifiedJwt, build_token_error, parse_jwk_set
from firsthop.evidence.model import Claim, Grant, Proof, ProofStep, build_token_audience
from firsthop.net.http import Fetcher

if TYPE_CHECKING:
    from joserfc.jwk import Key

OIDC_PROOF_TYPE = "oidc-token"
# An allowlist, because an outside pull request can also trigger workflow_run or issue_comment.
_ALLOWED_EVENTS = (
    "push", "release", "schedule", "workflow_dispatch", "repository_dispatch", "create", "deployment",
)  # fmt: skip
_MAX_ENTERPRISE_ISSUERS = 256


class _IssuerConfiguration(msgspec.Struct):
    issuer: str
    jwks_uri: str


class _WorkflowClaims(JwtClaims, kw_only=True):
    iss: str
    jti: Annotated[str, msgspec.Meta(min_length=1)]
    repository: str
    repository_id: Annotated[str, msgspec.Meta(pattern=r"\A[0-9]{1,20}\Z")] | int
    event_name: str
    ref: str
    environment: str | None = None


class IssuerKeyCache:
    """The signing keys of the OIDC issuer at `url`, cached for `limits.issuer_cache` seconds."""

    def __init__(self, url: str, fetcher: Fetcher, limits: Limits) -> None:
        self._url, self._fetcher, self._limits = url, fetcher, limits
        self._keys: list[Key] = []
        self._fetched_at = self._attempted_at = float("-inf")
        self._last_error: str | None = None
        self._refresh_lock = asyncio.Lock()

    async def get_keys_for_token(self, token: UnverifiedJwt[Any], now: float) -> list[Key]:
        """Return the keys, refreshed if they expired or none matches `token`. Raise Unavailable on failure.

        Any client can send an unknown `kid`, so refreshes are at least `limits.proof_reuse` seconds apart.
        """
        if abs(now - self._fetched_at) < self._limits.issuer_cache and token.select_candidate_keys(
            self._keys
        ):
            return self._keys
        async with self._refresh_lock:
            if abs(now - self._attempted_at) >= self._limits.proof_reuse:
                try:
                    self._keys, self._fetched_at, self._last_error = await self._fetch_keys(), now, None
                except (Unavailable, MalformedRequest, ValueError, RecursionError) as error:
                    self._last_error = str(error)
                self._attempted_at = now
        if self._last_error:
            raise Unavailable(
                f"could not get the keys of {self._url}: {self._last_error}", reason=Reason.ISSUER
            )
        return self._keys

    async def _fetch_keys(self) -> list[Key]:
        body = await self._fetch_body(self._url.rstrip("/") + "/.well-known/openid-configuration")
        configuration = msgspec.json.decode(body, type=_IssuerConfiguration)
        if configuration.issuer.rstrip("/") != self._url:
            raise ValueError(
                f"its configuration names another issuer, {format_truncated_repr(configuration.issuer)}"
            )
        return parse_jwk_set(await self._fetch_body(configuration.jwks_uri), uses=("sig", None))

    async def _fetch_body(self, url: str) -> bytes:
        response = await self._fetcher.request(
            url, max_bytes=self._limits.answer_bytes, trusted_origin=self._url
        )
        if response.status != 200:
            raise Unavailable(f"{url} returned HTTP {response.status}")
        return response.body


class PlatformEvidence:
    """Authorizes a key that is named in the audience of a workflow run's OIDC token."""

    def __init__(
        self, issuer: str, branch: str | None, environments: Iterable[str], fetcher: Fetcher, limits: Limits
    ) -> None:
        """Accept tokens from the URL `issuer` for runs on `branch` or in one of `environments`.

        If `branch` is None, each repository's default branch is fetched from GitHub.
        """
        self._issuer, self._branch, self._fetcher, self._limits = issuer, branch, fetcher, limits
        self._environments = {name.lower() for name in environments}
        self._key_cache = IssuerKeyCache(issuer, fetcher, limits)
        self._enterprise_key_caches: LRUCache[str, IssuerKeyCache] = LRUCache(_MAX_ENTERPRISE_ISSUERS)
        self._branch_cache: LRUCache[int, tuple[float, str | None]] = LRUCache(limits.cache_entries)

    async def check_claim(self, claim: Claim, now: float) -> Proof:
        """Verify the token in `claim.credential`, or return no grants if there is none.

        Raise Unauthorized if it is invalid or its run may not publish, and Unavailable if a fetch fails.
        """
        if not claim.credential:
            audience = build_token_audience(claim.index, claim.key)
            finding = f"No token was given. Expected one from {self._issuer} with the audience {audience}."
            return Proof(type=OIDC_PROOF_TYPE, finding=finding)
        token, leeway = UnverifiedJwt(claim.credential, _WorkflowClaims), self._limits.token_leeway
        issuer, key_cache = self._select_issuer(token.unverified_issuer)
        run = token.verify_claims(await key_cache.get_keys_for_token(token, now), claim, now, leeway)
        if run.iss.rstrip("/") != issuer:
            raise build_token_error(f"its issuer is {format_truncated_repr(run.iss)}, not {self._issuer}")
        if len(run.audiences) > 1:
            raise build_token_error("it has more than one audience")
        if run.repository.lower() != claim.anchor.name.partition(":")[2]:
            raise build_token_error(
                f"it is for the repository {format_truncated_repr(run.repository)}, not for {claim.anchor}"
            )
        await self._authorize_run(run, now)
        return Proof(
            type=OIDC_PROOF_TYPE,
            grants=(Grant(claim.key, claim.index),),
            lifetime=self._limits.token_lifetime,
            evidence_url=self._issuer,
            account=f"{self._issuer}#{int(run.repository_id)}",
            single_use=(hashlib.sha256(f"{self._issuer} {run.jti}".encode()).hexdigest(), run.exp + leeway),
        )

    def list_steps(self, claim: Claim, current: Proof | None = None) -> list[ProofStep]:
        """Return the instruction to supply an OIDC token with the audience for `claim`."""
        summary = (
            "Publish from a workflow of the repository's default branch, with the permission "
            "`id-token: write`, or supply its OIDC token for this audience"
        )
        return [ProofStep("token", self._issuer, build_token_audience(claim.index, claim.key), summary)]

    def _select_issuer(self, claimed_issuer: str) -> tuple[str, IssuerKeyCache]:
        """Return a GitHub enterprise's issuer if `claimed_issuer` is one, else the configured issuer.

        Repository ids are unique across github.com, so the account does not depend on the result.
        """
        if self._issuer != github.ISSUER_URL or not github.ENTERPRISE_ISSUER.fullmatch(claimed_issuer):
            return self._issuer, self._key_cache
        key_cache = IssuerKeyCache(claimed_issuer, self._fetcher, self._limits)
        return claimed_issuer, self._enterprise_key_caches.setdefault(claimed_issuer, key_cache)

    async def _authorize_run(self, run: _WorkflowClaims, now: float) -> None:
        ref = format_truncated_repr(run.ref)
        if run.event_name not in _ALLOWED_EVENTS or run.ref.startswith("refs/pull/"):
            raise build_token_error(
                f"its run was triggered by {format_truncated_repr(run.event_name)} on {ref}. A pull request "
                f"may not publish, and the event must be one of {', '.join(_ALLOWED_EVENTS)}"
            )
        if run.environment and run.environment.lower() in self._environments:
            return
        branch = self._branch or await self._get_default_branch(run, now)
        if branch is None or run.ref != f"refs/heads/{branch}":
            branch_label = (
                format_truncated_repr(branch) if branch else "unknown: the index cannot read the repository"
            )
            raise build_token_error(
                f"its run is on {ref}. Only the default branch ({branch_label}) "
                "may publish, or an environment "
                "that the index's --oidc-environment names "
                f"({', '.join(sorted(self._environments)) or 'none'})"
            )

    async def _get_default_branch(self, run: _WorkflowClaims, now: float) -> str | None:
        """Return the default branch from the cache or GitHub's API. The token has no claim for it."""
        repository_id = int(run.repository_id)
        cached_entry = self._branch_cache.get(repository_id)
        if cached_entry and abs(now - cached_entry[0]) < self._limits.issuer_cache:
            return cached_entry[1]
        branch = await github.fetch_default_branch(self._fetcher, self._limits, run.repository, repository_id)
        self._branch_cache[repository_id] = now, branch
        return branch
