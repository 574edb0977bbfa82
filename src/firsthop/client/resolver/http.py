"""The resolver's traced HTTP requests, and the conversion of error responses to exceptions."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from firsthop.client.descriptor_fetch import fetch_document
from firsthop.client.resolver.config import IndexConfig, ResolverContext
from firsthop.client.tracing import TraceSpan
from firsthop.core.errors import Problem, Reason, Stale, Unavailable, Unverifiable, parse_problem_document
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.keys import PublicKey
from firsthop.core.targets import (
    ENVELOPE_MEDIA_TYPE,
    REVOCATION_CHECK_PATH,
    BindingStatus,
    CheckedTarget,
    Feed,
    ResolveRequest,
    RevocationCheckRequest,
    RevocationCheckResponse,
    verify_notice,
)
from firsthop.descriptors.json_documents import JsonObject, as_dict, get_string
from firsthop.net.http import HttpResponse

_LOOKUP_HEADERS = {
    "Content-Type": "application/json",
    "Accept": f"{ENVELOPE_MEDIA_TYPE}, application/json;q=0.9",
}
_CODE_BY_STATUS = {401: "unauthorized", 403: "unauthorized", 410: "revoked", 429: "rate-limited"}


class RegistryHttpClient:
    """Sends requests to `index` at `base_url`. Only a trusted one gets a token or a private address."""

    def __init__(self, index: IndexConfig, context: ResolverContext, base_url: str) -> None:
        self._index_url, self.base_url, self._context = index.url, base_url, context
        self._trusted_origin = base_url if index.is_trusted else None
        self.headers = {"Authorization": f"Bearer {index.token}"} if index.token else {}

    async def post_lookup(self, request: ResolveRequest) -> HttpResponse:
        """POST `request` to /resolve. Raises Unavailable if there is no response."""
        return await self.send_request("/resolve", _LOOKUP_HEADERS, msgspec.json.encode(request))

    async def fetch_feed(self, since: int | None, pin: PublicKey) -> Feed | None:
        """Return the changes after the position `since`, or None if there are none.

        Raises Unverifiable if the feed is not signed by `pin` or does not start at `since`, or the Problem
        of an error response.
        """
        path, headers = (
            ("/feed", {}) if since is None else (f"/feed?since={since}", {"If-None-Match": f'"{since}"'})
        )
        try:
            response = await self.send_request(path, headers, timeout_seconds=self._context.fallback_timeout)
        except Unavailable as error:
            if since is None or error.reason != Reason.TOO_LARGE:
                raise
            # The changes since this position can only grow, so skip them.
            feed = await self.fetch_feed(None, pin)
            return feed and replace(feed, gap=True)
        if response.status == 304 and since is not None:
            return None
        feed = verify_notice(_require_body(response), Feed, pin)
        if feed.since != since or (feed.position < (since or 0) and not feed.gap):
            raise Unverifiable(f"the feed does not continue from position {since}", reason=Reason.ROLLBACK)
        return feed

    async def fetch_status(self, pin: PublicKey, binding_id: str) -> BindingStatus:
        """Return the status of `binding_id`, verified under `pin`.

        Raises Unverifiable, or the Problem of an error response.
        """
        path = f"/revocations/{quote(binding_id, safe='')}"
        response = await self.send_request(path, {}, timeout_seconds=self._context.fallback_timeout)
        status = verify_notice(_require_body(response), BindingStatus, pin)
        if status.id != binding_id:
            raise Unverifiable("the status is for a different binding", reason=Reason.WRONG_SUBJECT)
        return status

    async def post_revocation_check(
        self, pin: PublicKey, targets: list[CheckedTarget]
    ) -> RevocationCheckResponse | None:
        """Return the state of `targets`, verified under `pin`, or None if the index has no such route.

        Raises Unverifiable, Stale for a replayed response, or the Problem of an error response.
        """
        request = RevocationCheckRequest(targets, secrets.token_urlsafe(16))
        headers = {"Content-Type": "application/json"}
        response = await self.send_request(REVOCATION_CHECK_PATH, headers, msgspec.json.encode(request))
        if response.status in (404, 405, 501):
            return None
        body = _require_body(response)
        with self.record_key_change(response):
            check = verify_notice(body, RevocationCheckResponse, pin)
        if check.request != request or len(check.withdrawals) != len(targets):
            raise Stale("it responds to a different revocation check", reason=Reason.ROLLBACK)
        return check

    @contextmanager
    def record_key_change(self, response: HttpResponse) -> Iterator[None]:
        """If the block finds `response` signed by another key, store that for `firsthop pins accept`."""
        try:
            yield
        except Unverifiable as error:
            if error.reason == Reason.KEY_CHANGED:
                rejected_key = PublicKey.parse(error.members["offeredKey"])
                self._context.pins.record_rejected_key(self._index_url, rejected_key, response.body)
            raise

    async def send_request(
        self,
        path: str,
        headers: dict[str, str],
        body: bytes | None = None,
        timeout_seconds: float | None = None,
    ) -> HttpResponse:
        """GET `path`, or POST `body` to it. Raises Unavailable if there is no response."""
        method, url = "GET" if body is None else "POST", self.base_url + path
        with TraceSpan(method, url) as span:
            response = await self._context.fetcher.request(
                url,
                method=method,
                headers=headers | self.headers,
                body=body,
                max_bytes=self._context.limits.answer_bytes,
                timeout_seconds=timeout_seconds,
                trusted_origin=self._trusted_origin,
            )
            span.outcome = str(response.status)
            return response


async def fetch_body(context: ResolverContext, url: str) -> bytes:
    """GET an untrusted `url`, without a token. Raises the same exceptions as `fetch_document`."""
    with TraceSpan("GET", url) as span:
        response = await fetch_document(context.fetcher, url, context.limits.descriptor_bytes)
        span.outcome = "200"
        return response.body


def _require_body(response: HttpResponse) -> bytes:
    if response.status != 200:
        raise parse_error_response(response)
    return response.body


def parse_json_body(response: HttpResponse) -> Any:
    """Return the decoded body of `response`, or None if it is not JSON."""
    try:
        return msgspec.json.decode(response.body)
    except ValueError, RecursionError:
        return None


def parse_error_document(status: int, document: JsonObject) -> Problem | None:
    """Return the error that `document` identifies by `code` or by the last segment of `type`, if any."""
    code = get_string(document, "code") or get_string(document, "type").replace(":", "/").rpartition("/")[2]
    return parse_problem_document(document | {"code": code}, status) if 400 <= status < 600 else None


def parse_error_response(response: HttpResponse) -> Problem:
    """Return the exception for a `response` whose status is not 200."""
    status, document = response.status, as_dict(parse_json_body(response))
    error = parse_error_document(status, document) or parse_problem_document(
        {"code": _CODE_BY_STATUS.get(status), "detail": f"HTTP {status}"}, status
    )
    if error is None:
        message = get_string(document, "detail", "title", "error")
        hint = ", and redirects are not followed" if 300 <= status < 400 else ""
        suffix = f": {format_truncated_repr(message)}" if message else ""
        return Unavailable(f"it returned HTTP {status}{hint}{suffix}", reason=Reason.HTTP_STATUS)
    retry_after = response.headers.get("Retry-After", "")
    if retry_after.isascii() and retry_after.isdigit() and len(retry_after) < 10:
        error.members.setdefault("retryAfter", int(retry_after))
    return error


def prefix_error(error: Problem, prefix: str, **members: Any) -> Problem:
    """Return a copy of `error` with `prefix` before its detail, and with `members` added."""
    return type(error)(
        f"{prefix}: {error.detail}", reason=error.reason, status=error.status, **error.members | members
    )
