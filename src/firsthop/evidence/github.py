"""GitHub API calls: the running workflow's OIDC token, and a repository's default branch."""

import asyncio
import logging
import os
import re
from collections.abc import Awaitable, Callable
from functools import partial
from urllib.parse import quote

import msgspec

from firsthop.core.errors import Reason, Unavailable
from firsthop.core.limits import DEFAULT_LIMITS, Limits
from firsthop.net.http import Fetcher, HttpResponse

ISSUER_URL = "https://token.actions.githubusercontent.com"
API_URL = "https://api.github.com"
ENTERPRISE_ISSUER = re.compile(re.escape(ISSUER_URL) + "/[A-Za-z0-9][A-Za-z0-9_-]{0,99}")

log = logging.getLogger(__name__)
_RETRY_DELAYS_SECONDS = (0.25, 1, 3)
_TRANSIENT_STATUSES = (500, 502, 503, 504)
_TRANSIENT_REASONS = (Reason.CONNECTION, Reason.TIMEOUT, Reason.DNS)


class _TokenResponse(msgspec.Struct):
    value: str


class _RepositoryResponse(msgspec.Struct):
    id: int
    default_branch: str


async def fetch_ambient_token(fetcher: Fetcher, audience: str) -> str | None:
    """Request an OIDC token for `audience`, or return None outside a job with `id-token: write`.

    Raise Unavailable if the request fails.
    """
    url, request_token = (os.environ.get(f"ACTIONS_ID_TOKEN_REQUEST_{name}") for name in ("URL", "TOKEN"))
    if not (url and request_token):
        return None
    send_request = partial(
        fetcher.request,
        f"{url}{'&' if '?' in url else '?'}audience={quote(audience, safe='')}",
        headers={"Authorization": f"Bearer {request_token}"},
        max_bytes=DEFAULT_LIMITS.proof_bytes,
        trusted_origin=url,
    )
    response = await _send_with_retries(send_request)
    try:
        return msgspec.json.decode(response.body, type=_TokenResponse).value
    except ValueError, RecursionError:
        raise Unavailable(
            f"GitHub Actions returned no token for this job (HTTP {response.status})",
            reason=Reason.HTTP_STATUS,
        ) from None


async def fetch_default_branch(
    fetcher: Fetcher, limits: Limits, repository: str, repository_id: int
) -> str | None:
    """Return the default branch of `repository`, or None unless it is readable and has `repository_id`.

    The request is authenticated if GITHUB_TOKEN is set. Raise Unavailable if it fails.
    """
    url = f"{API_URL}/repos/{repository}"

    async def fetch_repository(api_token: str) -> HttpResponse:
        headers = {"Accept": "application/vnd.github+json"}
        if api_token:
            headers["Authorization"] = f"Bearer {api_token}"
        return await _send_with_retries(
            partial(fetcher.request, url, headers=headers, max_bytes=limits.answer_bytes)
        )

    api_token = os.environ.get("GITHUB_TOKEN", "").strip()
    response = await fetch_repository(api_token)
    if api_token and response.status == 401:
        log.warning("GitHub rejected GITHUB_TOKEN (HTTP 401); retrying without it")
        response = await fetch_repository("")
    if response.status in (301, 404):
        return None
    try:
        repository_response = msgspec.json.decode(response.body, type=_RepositoryResponse)
    except ValueError, RecursionError:
        hint = "; GITHUB_TOKEN on the index raises GitHub's rate limit" * (response.status in (403, 429))
        raise Unavailable(
            f"could not fetch the default branch from {url} (HTTP {response.status}){hint}",
            reason=Reason.HTTP_STATUS,
        ) from None
    return repository_response.default_branch if repository_response.id == repository_id else None


async def _send_with_retries(send_request: Callable[[], Awaitable[HttpResponse]]) -> HttpResponse:
    for delay_seconds in _RETRY_DELAYS_SECONDS:
        try:
            response = await send_request()
        except Unavailable as error:
            if error.reason not in _TRANSIENT_REASONS:
                raise
        else:
            if response.status not in _TRANSIENT_STATUSES:
                return response
        await asyncio.sleep(delay_seconds)
    return await send_request()
