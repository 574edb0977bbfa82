"""The client as MCP tools on standard input and output. Arguments come from a model, and are untrusted."""

from collections.abc import Sequence
from contextlib import aclosing
from typing import Annotated

import msgspec
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from msgspec import Meta

from firsthop.client.catalogue import AsyncCatalogueReader
from firsthop.client.mcp_tools import (
    INSTRUCTIONS,
    ResolveArguments,
    SearchArguments,
    Tool,
    describe_unknown_tool,
)
from firsthop.client.resolver import AsyncResolver
from firsthop.client.resolver.config import IndexConfig
from firsthop.client.search import search_index
from firsthop.core.errors import MalformedRequest
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.limits import DEFAULT_LIMITS, Limits
from firsthop.core.search import SearchResults
from firsthop.core.urls import normalize_index_url
from firsthop.net.http import Fetcher
from firsthop.net.policy import NetworkPolicy
from firsthop.version import __version__

_INSTRUCTIONS = f"{INSTRUCTIONS} Prefer find_agents to search: it verifies each match."
_IndexArgument = Annotated[str | None, Meta(description="An index's URL. By default, the first configured.")]


class _LocalResolveArguments(ResolveArguments):
    fetch: Annotated[bool, Meta(description="False stops at the pointer.")] = True


class _LocalSearchArguments(SearchArguments):
    index: _IndexArgument = None


class _VerifyArguments(msgspec.Struct):
    index: _IndexArgument = None


class _FindArguments(msgspec.Struct):
    text: Annotated[str, Meta(description="The task, as a sentence or keywords.")]
    protocol: Annotated[str | None, Meta(description="a2a or mcp. By default, any.")] = None
    limit: int = 5


class McpTools:
    """The tools that use `resolver`, and read the catalogues of `indexes` under the `network` policy."""

    def __init__(
        self, resolver: AsyncResolver, indexes: Sequence[IndexConfig], network: NetworkPolicy
    ) -> None:
        self._resolver, self._indexes = resolver, {index.url: index for index in indexes}
        self._fetcher = Fetcher(network)
        self._reader = AsyncCatalogueReader(network=network)
        # An unconfigured index's catalogue gets the same size limit as a peer's.
        limits = Limits(catalogue_bytes=DEFAULT_LIMITS.peer_catalogue_bytes)
        self._untrusted_reader = AsyncCatalogueReader(network=network, limits=limits)
        tools = [
            Tool("resolve", self._resolve_subject, _LocalResolveArguments, None),
            Tool("verify", self._verify_catalogue, _VerifyArguments, None),
            Tool("search", self._search_entries, _LocalSearchArguments, SearchResults),
            Tool("find_agents", self._find_agents, _FindArguments, None),
        ]
        self._tools = {tool.name: tool for tool in tools}

    async def serve_stdio(self) -> None:
        """Serve the tools until standard input closes, and then close the clients."""
        server = Server(
            "firsthop",
            version=__version__,
            instructions=_INSTRUCTIONS,
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
        )
        async with (
            self._resolver,
            self._reader,
            self._untrusted_reader,
            aclosing(self._fetcher),
            stdio_server() as (read_stream, write_stream),
        ):
            await server.run(read_stream, write_stream, server.create_initialization_options())

    async def _list_tools(self, *_: object) -> types.ListToolsResult:
        return types.ListToolsResult.model_validate(
            {"tools": [tool.to_definition() for tool in self._tools.values()]}
        )

    async def _call_tool(self, _: object, parameters: types.CallToolRequestParams) -> types.CallToolResult:
        if tool := self._tools.get(parameters.name):
            return types.CallToolResult.model_validate(await tool.call_handler(parameters.arguments or {}))
        text = describe_unknown_tool(parameters.name, self._tools)
        return types.CallToolResult(content=[types.TextContent(type="text", text=text)], is_error=True)

    async def _resolve_subject(self, arguments: _LocalResolveArguments) -> object:
        """Find an agent by its identity. Gives its descriptor, the endpoint to call, what was checked and
        what is only asserted. It does not call the agent, and a revoked agent is an error."""
        resolution = await self._resolver.resolve(
            arguments.subject,
            fetch=arguments.fetch,
            subject_type=arguments.subject_type,
            target_type=arguments.target_type,
        )
        return resolution.to_json()

    async def _verify_catalogue(self, arguments: _VerifyArguments) -> object:
        """Verify an index's signed catalogue under its key, which the first contact pins. That shows
        continuity of a key: not who holds it, nor that any entry is true."""
        url = self._select_index_url(arguments.index)
        if configured := self._indexes.get(url):
            catalogue = await self._reader.read(url, configured.key, token=configured.catalogue_token)
        else:
            catalogue = await self._untrusted_reader.read(url, trusted=False)
        return {
            "verified": True,
            "source": url,
            "entries": len(catalogue),
            "generatedAt": catalogue.generated_at,
            "key": catalogue.key.base64,
        }

    async def _search_entries(self, arguments: _LocalSearchArguments) -> SearchResults:
        """Find capabilities by what they do, in the catalogue of a configured index. Each match has its
        input schema, its origin and, if known, where it is called."""
        url = self._select_index_url(arguments.index)
        if url not in self._indexes:
            configured_urls = ", ".join(self._indexes) or "none"
            raise MalformedRequest(
                f"{format_truncated_repr(url)} is not among the configured indexes: {configured_urls}"
            )
        return await search_index(
            self._fetcher, url, arguments.to_query(), token=self._indexes[url].catalogue_token
        )

    async def _find_agents(self, arguments: _FindArguments) -> object:
        """Find agents for a task, and verify each one. A match has its subject, the skill or tool, and the
        endpoint from its verified descriptor. Those that failed are under failures: do not call them."""
        matches = await self._resolver.find_agents(
            arguments.text, protocol=arguments.protocol, limit=arguments.limit
        )
        return matches.to_json()

    def _select_index_url(self, index: str | None) -> str:
        if not (index or self._indexes):
            raise MalformedRequest("no index is configured: start the server as `firsthop mcp --index URL`")
        return normalize_index_url(index) if index else next(iter(self._indexes))
