"""Announces this index to another index."""

from contextlib import suppress

import msgspec

from firsthop.client.discovery import locate_index
from firsthop.core import discovery
from firsthop.core.discovery import Acknowledgement
from firsthop.core.errors import MalformedRequest, NotFound, Problem, RateLimited, Unauthorized, Unavailable
from firsthop.core.urls import normalize_index_url
from firsthop.index.context import Index
from firsthop.index.federation.admission import PeerAdmission
from firsthop.net.http import HttpResponse
from firsthop.store import entry_store

_ERRORS_BY_STATUS: dict[int, type[Problem]] = {
    400: MalformedRequest,
    401: Unauthorized,
    403: Unauthorized,
    404: NotFound,
    422: MalformedRequest,
    429: RateLimited,
}


async def send_announcement(
    index: Index, admission: PeerAdmission, to: str, *, trusted: bool
) -> Acknowledgement:
    """Post a signed announcement to the index `to`, and return its acknowledgement.

    `trusted` permits a private address. Raises the Problem that corresponds to a rejection's status code, and
    Unavailable for any other failure.
    """
    identity = index.identity
    url = admission.normalize_peer_url(await locate_index(admission.fetcher.dns, to))
    local_origin = await index.db.run_read_transaction(entry_store.get_origin, entry_store.LOCAL)
    message = discovery.sign_announcement(
        identity.url, index.settings.name, local_origin.entry_count if local_origin else 0, identity.keys[0]
    )
    response = await admission.fetcher.request(
        url + discovery.ANNOUNCE_PATH,
        method="POST",
        headers={"Content-Type": "application/json"},
        body=msgspec.json.encode(message),
        max_bytes=index.limits.answer_bytes,
        trusted_origin=normalize_index_url(to) if trusted else None,
    )
    if response.status // 100 == 2:
        with suppress(ValueError, RecursionError):
            if (acknowledgement := msgspec.json.decode(response.body, type=Acknowledgement)).acknowledged:
                return acknowledgement
    raise _ERRORS_BY_STATUS.get(response.status, Unavailable)(
        f"{url} did not accept the announcement of {identity.url}: "
        f"HTTP {response.status}{_format_error_detail(response)}"
    )


def _format_error_detail(response: HttpResponse) -> str:
    """Return the `detail` member, which both problem documents and the errors of deployed hubs have."""
    try:
        return f", {msgspec.json.decode(response.body)['detail']!s:.400}"
    except ValueError, RecursionError, LookupError, TypeError:
        return ""
