"""MCP's two HTTP transports, over the guarded fetcher. The SDK's client would bypass the address guard."""

import json
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from urllib.parse import urljoin

from firsthop.client.descriptor_fetch import convert_status_to_error
from firsthop.core.errors import MalformedRequest, Problem, Reason
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.limits import Limits
from firsthop.core.urls import parse_origin
from firsthop.descriptors.json_documents import JsonObject, as_dict, encode_json
from firsthop.net.event_stream import EVENT_STREAM, ServerSentEvent, is_event_stream, iterate_events
from firsthop.net.http import Fetcher, HttpResponse, StreamedResponse

_MAX_REDIRECTS = 3


class McpTransport:
    """Exchanges the messages of one session with the server at `url`, by Streamable HTTP by default.

    `credentials` and the session's cookies are sent only to the origin of `url`, and are not stored.
    """

    def __init__(
        self,
        fetcher: Fetcher,
        url: str,
        limits: Limits,
        trusted_origin: str | None,
        credentials: Mapping[str, str],
    ) -> None:
        self.url = url
        self.type = "streamable-http"
        self.headers: dict[str, str] = {}
        """The protocol headers to send with each request."""
        self._fetcher, self._limits, self._trusted_origin = fetcher, limits, trusted_origin
        self._credentials, self._message_url = credentials, url
        self._cookies: dict[str, str] = {}
        self._remaining_bytes = limits.admin_request_bytes
        self._events: AsyncIterator[ServerSentEvent] | None = None

    async def switch_to_sse(self, exit_stack: AsyncExitStack) -> None:
        """Use the HTTP+SSE transport of revision 2024-11-05. `exit_stack` closes its stream."""
        response = await exit_stack.enter_async_context(
            self._open_stream("GET", {"Accept": EVENT_STREAM}, None, self._limits.catalogue_fetch_seconds)
        )
        events = iterate_events(self._count_bytes(response))
        first_event = await anext(events, None) if is_event_stream(response.headers) else None
        if first_event is None or first_event.type != "endpoint":
            raise self.create_error("opened no event stream with an endpoint event")
        self._message_url = self._resolve_same_origin_url(first_event.data.decode(errors="replace"))
        self.type, self._events = "sse", events

    async def send_message(self, message: JsonObject) -> JsonObject:
        """Send `message`, and return the JSON-RPC response, or {} for a notification.

        The response may contain lone surrogates. Raises a Problem if there is no response.
        """
        headers = {"Content-Type": "application/json", "Accept": f"application/json, {EVENT_STREAM}"}
        async with self._open_stream("POST", headers, encode_json({"jsonrpc": "2.0"} | message)) as response:
            if "id" not in message:
                return {}
            if message["method"] == "initialize" and (session_id := response.headers.get("Mcp-Session-Id")):
                self.headers["Mcp-Session-Id"] = session_id
            is_success = response.status in (200, 202)
            async for body in self._iterate_bodies(response, is_success):
                reply = _decode_message(body)
                if "method" not in reply and reply.get("id") in (message["id"], None):
                    is_rejection = response.status < 500 and response.status not in (401, 403, 404, 405, 429)
                    if (is_success and "result" in reply) or (is_rejection and as_dict(reply.get("error"))):
                        return reply
        if not is_success:
            raise convert_status_to_error(HttpResponse(response.status, response.headers, b"", self.url))
        raise self.create_error(f"gave no MCP result for {message['method']}")

    async def delete_session(self) -> None:
        """Delete the server-side session, if any. Errors are ignored."""
        if "Mcp-Session-Id" in self.headers:
            with suppress(Problem):
                async with self._open_stream("DELETE", {}, None):
                    pass

    def create_error(self, description: str) -> MalformedRequest:
        """Return the error for a protocol violation. `description` follows the server's URL."""
        return MalformedRequest(f"{self.url} {description}", reason=Reason.BAD_MCP)

    async def _iterate_bodies(self, response: StreamedResponse, is_success: bool) -> AsyncIterator[bytes]:
        events = self._events if is_success else None
        if events is None and is_event_stream(response.headers):
            events = iterate_events(self._count_bytes(response))
        if events is None:
            yield b"".join([chunk async for chunk in self._count_bytes(response)])
        else:
            async for event in events:
                yield event.data

    async def _count_bytes(self, response: StreamedResponse) -> AsyncIterator[bytes]:
        async for chunk in response.chunks:
            self._remaining_bytes -= len(chunk)
            if self._remaining_bytes < 0:
                raise self.create_error(f"sent more than {self._limits.admin_request_bytes:,} bytes")
            yield chunk

    @asynccontextmanager
    async def _open_stream(
        self, method: str, headers: dict[str, str], body: bytes | None, timeout_seconds: float | None = None
    ) -> AsyncIterator[StreamedResponse]:
        """Follow redirects that preserve the method and the origin, such as /mcp to /mcp/."""
        for _ in range(_MAX_REDIRECTS + 1):
            cookie = "; ".join(f"{name}={value}" for name, value in self._cookies.items())
            async with self._fetcher.open_stream(
                self._message_url,
                method=method,
                headers={
                    **({"Cookie": cookie} if cookie else {}),
                    **self._credentials,
                    **headers,
                    **self.headers,
                },
                body=body,
                timeout_seconds=timeout_seconds,
                trusted_origin=self._trusted_origin,
            ) as response:
                self._cookies |= response.cookies
                if response.status not in (307, 308):
                    yield response
                    return
                self._message_url = self._resolve_same_origin_url(response.headers.get("Location", ""))
        raise self.create_error(f"redirects more than {_MAX_REDIRECTS} times")

    def _resolve_same_origin_url(self, reference: str) -> str:
        with suppress(ValueError, MalformedRequest):
            url = urljoin(self._message_url, reference)
            if parse_origin(url) == parse_origin(self.url):
                return url
        raise self.create_error(f"refers to {format_truncated_repr(reference)}, which is not on its origin")


def _decode_message(body: bytes) -> JsonObject:
    # Unlike msgspec, `json` accepts a lone surrogate, so that one tool cannot invalidate a whole page.
    try:
        return as_dict(json.loads(body.decode("utf-8-sig", errors="surrogateescape")))
    except ValueError, RecursionError:
        return {}
