"""Fetches a descriptor over HTTP, and maps error statuses to Problems."""

from collections.abc import Mapping
from urllib.parse import urlsplit

from firsthop.core.errors import MalformedRequest, NotFound, Problem, Reason, Unauthorized, Unavailable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.urls import DEPLOYED_DISCOVERY_PATH, DISCOVERY_PATH
from firsthop.descriptors.media_types import KINDS
from firsthop.net.event_stream import is_event_stream
from firsthop.net.http import Fetcher, HttpResponse

# No */*: an MCP server may respond to that with an endless event stream.
_ACCEPT_HEADERS = {
    "Accept": ", ".join([*KINDS, "application/json", "application/*;q=0.5", "text/plain;q=0.1"]),
    "A2A-Version": "1.0",  # otherwise a server may send a 0.3 translation, with the 1.0 signature
}


async def fetch_document(
    fetcher: Fetcher,
    url: str,
    max_bytes: int,
    trusted_origin: str | None = None,
    credentials: Mapping[str, str] | None = None,
) -> HttpResponse:
    """Return the 200 response from `url`. Raise as `convert_status_to_error` and `Fetcher.request` do.

    The only redirect followed is from a descriptor's well-known path to the same path on `www.`, and it is
    followed without the `credentials` headers.
    """
    headers = {**_ACCEPT_HEADERS, **(credentials or {})}
    response = await fetcher.request(
        url, headers=headers, max_bytes=max_bytes, trusted_origin=trusted_origin, skip_event_stream=True
    )
    if _is_www_redirect(response):
        response = await fetcher.request(
            response.headers["Location"], headers=_ACCEPT_HEADERS, max_bytes=max_bytes, skip_event_stream=True
        )
    if response.status != 200:
        raise convert_status_to_error(response)
    if is_event_stream(response.headers):
        raise MalformedRequest(f"{url} is an event stream, not a document", reason=Reason.EVENT_STREAM)
    return response


def _is_www_redirect(response: HttpResponse) -> bool:
    if response.status not in (301, 302, 303, 307, 308):
        return False
    parts = urlsplit(response.url)
    return (
        parts.path.startswith("/.well-known/")
        and parts.path not in (DISCOVERY_PATH, DEPLOYED_DISCOVERY_PATH)
        and response.headers.get("Location", "").lower() == f"https://www.{parts.netloc}{parts.path}".lower()
    )


def convert_status_to_error(response: HttpResponse) -> Problem:
    """Return the error for a non-200 `response`. Only 404 and 410 map to NotFound."""
    status, prefix = response.status, f"{response.url} answered {response.status}"
    if status in (404, 410):
        return NotFound(f"{prefix}: the document does not exist", reason=Reason.ABSENT, httpStatus=status)
    if status in (401, 403):
        challenge = response.headers.get("WWW-Authenticate")
        requirement = f"credentials ({format_truncated_repr(challenge)})" if challenge else "credentials"
        detail = f"{prefix}: the server requires {requirement}"
        return Unauthorized(detail, reason=Reason.PROTECTED, status=status, httpStatus=status)
    if 300 <= status < 400:
        location = format_truncated_repr(response.headers.get("Location", ""))
        detail = f"{prefix}, a redirect to {location}, which is not followed"
        return MalformedRequest(detail, reason=Reason.REDIRECT, httpStatus=status)
    if status >= 500 or status in (408, 429):
        return Unavailable(f"{prefix}: try again later", reason=Reason.SERVER_ERROR, httpStatus=status)
    return MalformedRequest(
        f"{prefix}: the server returned no document", reason=Reason.REFUSED, httpStatus=status
    )
