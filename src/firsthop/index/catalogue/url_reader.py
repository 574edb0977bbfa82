"""Reads a URL as a document, a paged list of servers or a live MCP server."""

import asyncio
from contextlib import AsyncExitStack
from urllib.parse import urlsplit

import msgspec
from yarl import URL

from firsthop.client.descriptor_fetch import fetch_document
from firsthop.core.errors import MalformedRequest, NotFound, Problem, Reason, Unavailable, Unverifiable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.limits import Limits
from firsthop.core.urls import parse_origin
from firsthop.descriptors.conversion import convert_live_server
from firsthop.descriptors.json_documents import JsonObject, as_dict
from firsthop.descriptors.registry_lists import is_public_registry
from firsthop.index.catalogue.document_reader import DocumentReader, ParsedSource
from firsthop.index.catalogue.mcp_session import McpSession
from firsthop.index.catalogue.mcp_transport import McpTransport
from firsthop.net.http import Fetcher


class SourceOptions(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a source is read. A URL source stores its options for the next refresh."""

    credentials: dict[str, str] = {}
    """HTTP headers that are sent only to the source's origin, and are never published."""
    publish_values: bool = False
    """Publish header, environment and query values, which are otherwise withheld."""


async def read_url(
    fetcher: Fetcher, url: str, limits: Limits, trusted: bool, options: SourceOptions
) -> ParsedSource:
    """Return the whole content of `url`, or raise a Problem: a partial result would remove entries.

    `trusted` is True if the user supplied `url`, which permits a private origin.
    """
    timeout_seconds = limits.catalogue_fetch_seconds
    try:
        async with asyncio.timeout(timeout_seconds):
            return await _UrlReader(fetcher, url, limits, url if trusted else None, options).read_source()
    except TimeoutError:
        raise Unavailable(
            f"{url} was not read within {timeout_seconds:.3g} s", reason=Reason.TIMEOUT
        ) from None


class _UrlReader:
    def __init__(
        self, fetcher: Fetcher, url: str, limits: Limits, trusted_origin: str | None, options: SourceOptions
    ) -> None:
        self._fetcher, self._url, self._limits, self._trusted_origin = fetcher, url, limits, trusted_origin
        self._credentials = options.credentials
        self._publish_values = options.publish_values or (is_public_registry(url) and not options.credentials)

    async def read_source(self) -> ParsedSource:
        document: ParsedSource | Problem
        try:
            document = await self._read_document()
        except Problem as problem:
            if isinstance(problem, Unverifiable) or (
                isinstance(problem, Unavailable)
                and problem.reason not in (Reason.TIMEOUT, Reason.SERVER_ERROR)
            ):
                raise
            document = problem
        if isinstance(document, ParsedSource) and not self._may_be_server_information(document):
            return document
        transport = McpTransport(
            self._fetcher, self._url, self._limits, self._trusted_origin, self._credentials
        )
        session = McpSession(transport, self._limits)
        async with AsyncExitStack() as exit_stack:
            exit_stack.push_async_callback(transport.delete_session)
            try:
                handshake = await self._open_session(session, transport, exit_stack, document)
            except Problem as problem:
                if isinstance(document, Problem):
                    raise _combine_errors(document, problem) from None
                if self._is_mcp_path() and not isinstance(problem, NotFound | MalformedRequest):
                    raise  # the document would replace the tools of a server that is only down or locked
                return document
            tools = await session.list_tools(as_dict(handshake.get("capabilities")))
        remote = {
            "type": transport.type,
            "url": self._url,
            "headers": [{"name": name} for name in self._credentials],
        }
        result = convert_live_server(remote, handshake, tools, self._publish_values)
        result.notices += session.notices
        reader = self._create_reader()
        await asyncio.to_thread(reader.add_result, result)
        return await reader.finish_source()

    async def _open_session(
        self,
        session: McpSession,
        transport: McpTransport,
        exit_stack: AsyncExitStack,
        document: ParsedSource | Problem,
    ) -> JsonObject:
        try:
            return await session.negotiate_revision()
        except (MalformedRequest, NotFound) as problem:
            # MCP's rule for backwards compatibility: the POST fails with 4xx, and a GET opens a stream.
            may_stream = isinstance(document, Problem) and (
                document.reason == Reason.EVENT_STREAM
                or document.members.get("httpStatus") in (307, 308, 400, 406)
            )
            if not (may_stream and "httpStatus" in problem.members):
                raise
        await transport.switch_to_sse(exit_stack)
        return await session.negotiate_revision()

    def _may_be_server_information(self, document: ParsedSource) -> bool:
        """Many MCP endpoints answer a GET with a summary that resembles a card or a list of tools."""
        return self._is_mcp_path() or not (
            urlsplit(self._url).path.endswith((".json", ".jsonl"))
            or any(record.kind != "mcp-server" for record in document.records)
        )

    def _is_mcp_path(self) -> bool:
        return urlsplit(self._url).path.rstrip("/").endswith("/mcp")

    async def _read_document(self) -> ParsedSource:
        reader, page_url, cursors = self._create_reader(), self._url, set[str]()
        while True:
            body = await self._fetch_body(page_url, self._limits.admin_request_bytes)
            cursor = await asyncio.to_thread(reader.add_body, body)
            if cursor is None:
                return await reader.finish_source(self._fetch_linked_document)
            if cursor in cursors or len(cursors) >= self._limits.source_pages:
                raise MalformedRequest(
                    f"{self._url} repeats a cursor or has more than {self._limits.source_pages} pages, "
                    f"at the cursor {format_truncated_repr(cursor)}",
                    reason=Reason.TOO_MANY,
                )
            cursors.add(cursor)
            page_url = str(URL(self._url, encoded=True).update_query(cursor=cursor))

    def _create_reader(self) -> DocumentReader:
        return DocumentReader(
            self._limits,
            server=self._url.partition("?")[0],
            url=self._url,
            publish_values=self._publish_values,
        )

    async def _fetch_linked_document(self, url: str) -> bytes:
        return await self._fetch_body(url, self._limits.descriptor_bytes)

    async def _fetch_body(self, url: str, max_bytes: int) -> bytes:
        credentials = self._credentials if parse_origin(url) == parse_origin(self._url) else {}
        return (await fetch_document(self._fetcher, url, max_bytes, self._trusted_origin, credentials)).body


def _combine_errors(document_error: Problem, mcp_error: Problem) -> Problem:
    if mcp_error.detail == document_error.detail:
        return document_error
    is_mcp_cause = (
        document_error.reason in (Reason.REFUSED, Reason.EVENT_STREAM) or mcp_error.reason == Reason.PROTECTED
    )
    cause = mcp_error if is_mcp_cause else document_error
    detail = f"not a source. As a document: {document_error.detail}. As an MCP server: {mcp_error.detail}"
    return type(cause)(detail, reason=cause.reason)
