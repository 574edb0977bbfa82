"""Fetches proof documents over HTTPS, and distinguishes a removed document from a failed request."""

from collections.abc import Sequence
from urllib.parse import urljoin

from firsthop.core.errors import MalformedRequest, Problem, Reason, Unavailable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.limits import Limits
from firsthop.core.urls import normalize_url
from firsthop.net.http import Fetcher

_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_REQUEST_HEADERS = {"Accept": "application/json, */*;q=0.5", "Cache-Control": "no-cache"}
_MAX_LISTED_VALUES = 5


class ProofPossiblyRemoved(Unavailable):
    """Status 403 or an HTML page: a static host's response for a deleted file, but also a firewall's."""


def create_unreadable_proof_error(
    finding: str, parse_error: Problem, findings: list[str] | None = None
) -> Unavailable:
    """Return the error, with the detail `finding`, for a document that raised `parse_error`."""
    error_type = ProofPossiblyRemoved if parse_error.reason == Reason.HTML else Unavailable
    return error_type(finding, reason=Reason.UNREADABLE_PROOF, findings=findings)


async def fetch_proof_document(
    fetcher: Fetcher, limits: Limits, url: str, redirect_url: str | None = None
) -> bytes | str:
    """Return the body at `url` as bytes or, if the document does not exist, the cause as a string.

    A redirect is followed only to `redirect_url`. Raise Unavailable if the result is inconclusive.
    """
    try:
        response = await fetcher.request(url, headers=_REQUEST_HEADERS, max_bytes=limits.proof_bytes)
    except Unavailable as error:
        if error.reason in (Reason.NXDOMAIN, Reason.NO_ADDRESS):
            return f"no web host: {error.detail}"
        raise
    if response.status == 200:
        return response.body
    if response.status in (404, 410):
        return f"no file (HTTP {response.status})"
    if response.status not in _REDIRECT_STATUSES:
        error_type = ProofPossiblyRemoved if response.status == 403 else Unavailable
        raise error_type(f"{url} returned HTTP {response.status}", reason=Reason.HTTP_STATUS)
    location = response.headers.get("Location", "")
    if redirect_url and _resolve_location(url, location) == redirect_url:
        return await fetch_proof_document(fetcher, limits, redirect_url)
    rule = f"only a redirect to {redirect_url} is followed" if redirect_url else "redirects are not followed"
    raise Unavailable(
        f"{url} returned a redirect to {format_truncated_repr(location)}; {rule}", reason=Reason.REDIRECT
    )


def format_truncated_list(values: Sequence[str]) -> str:
    """Join the first five `values` with commas, and append the number omitted."""
    omitted_count = len(values) - _MAX_LISTED_VALUES
    return ", ".join(values[:_MAX_LISTED_VALUES]) + (
        f" and {omitted_count} more" if omitted_count > 0 else ""
    )


def _resolve_location(base_url: str, location: str) -> str | None:
    try:
        return normalize_url(urljoin(base_url, location))
    except ValueError, MalformedRequest:
        return None
