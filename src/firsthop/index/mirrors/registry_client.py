"""Fetches pages of another registry's `/v0.1/servers`."""

import asyncio
import math
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import NamedTuple
from urllib.parse import urlencode

import msgspec

from firsthop.core.errors import MalformedRequest, Reason, Unavailable
from firsthop.core.formatting import parse_time
from firsthop.core.limits import DAY, MINUTE
from firsthop.index.context import Index
from firsthop.index.servers.release_queries import MAX_PAGE_SIZE
from firsthop.net.http import Fetcher, HttpResponse
from firsthop.store.mirror_store import Mirror, Walk

SERVERS_PATH = "/v0.1/servers"

_MAX_RETRY_COUNT = 3
_MAX_SLEEP_SECONDS = 10
_MAX_RETRY_AFTER_SECONDS = 7 * DAY
# A registry can commit a change some time after the timestamp that it gives it.
_COMMIT_DELAY_SECONDS = 1 * MINUTE


class _Metadata(msgspec.Struct, rename="camel"):
    next_cursor: str | None = None
    legacy_cursor: str | None = msgspec.field(default=None, name="next_cursor")
    last_changed_at: str | None = None


class _ServerList(msgspec.Struct):
    servers: list[msgspec.Raw] | None
    metadata: _Metadata | None = None


class Page(NamedTuple):
    """The undecoded records of one page. `next_cursor` is "" on the last page."""

    items: list[msgspec.Raw]
    next_cursor: str
    complete_until: float
    """The registry's time up to which it had committed every change."""
    is_exact: bool
    """True if the registry stated `complete_until`, as a firsthop index does."""


class RegistryClient:
    """Reads the registry of `mirror` with `fetcher`, and sends it the bearer `token` unless that is ""."""

    def __init__(self, index: Index, fetcher: Fetcher, mirror: Mirror, token: str) -> None:
        self._index, self._fetcher, self._mirror = index, fetcher, mirror
        self._headers = {"Accept": "application/json"} | (
            {"Authorization": f"Bearer {token}"} if token else {}
        )

    async def fetch_page(self, walk: Walk) -> Page:
        """Return the page at the cursor of `walk`, after waiting out a short Retry-After.

        Raises Unavailable, with the members `httpStatus` and `retryAfter` if the registry sent them.
        """
        parameters = {
            "limit": MAX_PAGE_SIZE,
            "include_deleted": "true",
            "updated_since": walk.updated_since,
            "cursor": walk.cursor,
        }
        query = urlencode({name: value for name, value in parameters.items() if value})
        retry_count = 0
        while True:
            response = await self._fetcher.request(
                f"{self._mirror.url}{SERVERS_PATH}?{query}",
                headers=self._headers,
                max_bytes=self._index.limits.admin_request_bytes,
                timeout_seconds=self._index.limits.catalogue_fetch_seconds,
                trusted_origin=self._mirror.url if self._mirror.is_trusted else None,
            )
            response_time = _parse_http_date(response.headers.get("Date", "")) or self._index.clock()
            if response.status == 200:
                return self._parse_page(response, response_time)
            delay_seconds = _get_retry_after(response.headers, response_time)
            if delay_seconds is None or delay_seconds > _MAX_SLEEP_SECONDS or retry_count == _MAX_RETRY_COUNT:
                raise Unavailable(
                    f"{self._mirror.url}{SERVERS_PATH} returned HTTP {response.status}",
                    reason=Reason.HTTP_STATUS,
                    httpStatus=response.status,
                    retryAfter=delay_seconds,
                )
            retry_count += 1
            await asyncio.sleep(delay_seconds)

    def _parse_page(self, response: HttpResponse, response_time: float) -> Page:
        try:
            document = msgspec.json.decode(response.body, type=_ServerList)
            metadata = document.metadata or _Metadata()
            changed_at = (
                parse_time(metadata.last_changed_at, "lastChangedAt") if metadata.last_changed_at else None
            )
        except (ValueError, RecursionError, MalformedRequest) as error:
            raise Unavailable(
                f"{self._mirror.url}{SERVERS_PATH} did not return a list of servers: {error}",
                reason=Reason.MALFORMED,
            ) from None
        return Page(
            document.servers or [],
            metadata.next_cursor or metadata.legacy_cursor or "",
            response_time - _COMMIT_DELAY_SECONDS if changed_at is None else changed_at,
            changed_at is not None,
        )


def _parse_http_date(text: str) -> float | None:
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(text).timestamp()
    return None


def _get_retry_after(headers: Mapping[str, str], now: float) -> int | None:
    """Return the Retry-After header, a number or a date, in seconds after `now`."""
    text = headers.get("Retry-After", "").strip()
    if text.isascii() and text.isdigit():
        seconds = float(text)
    elif (retry_at := _parse_http_date(text)) is not None:
        seconds = max(retry_at - now, 0)
    else:
        return None
    return math.ceil(min(seconds, _MAX_RETRY_AFTER_SECONDS))
