"""The tools of /mcp. They answer from stored data, and make no outbound request."""

import msgspec

from firsthop.client.mcp_tools import ResolveArguments, SearchArguments, Tool
from firsthop.client.resolver.results import Pointer
from firsthop.core.errors import NotFound
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.search import SearchResults
from firsthop.core.subjects import SubjectType
from firsthop.core.targets import ResolveRequest, Target, decode_stored_target
from firsthop.descriptors.media_types import canonicalize_media_type
from firsthop.index.listings.stored_endpoints import StoredEndpoint, find_stored_endpoint
from firsthop.web.http import Request
from firsthop.web.services import WebServices


class StoredResolution(msgspec.Struct, kw_only=True, rename="camel"):
    """A subject's pointer as the index stores it. The descriptor was not fetched for this call."""

    subject: str
    subject_type: SubjectType
    target: Pointer
    stored_endpoint: StoredEndpoint | None
    alternatives: list[Pointer]
    source: str
    binding: Target


class IndexTools:
    """The tools for one HTTP `request`, which supplies the tokens and the rate-limit key."""

    def __init__(self, services: WebServices, request: Request) -> None:
        self._services, self._index, self._request = services, services.index, request

    def create_tools(self) -> dict[str, Tool]:
        """Return the tools of the enabled planes, by name."""
        tools = []
        if self._index.settings.resolution:
            tools.append(Tool("resolve", self._resolve_subject, ResolveArguments, StoredResolution))
        if self._index.settings.catalogue:
            tools.append(Tool("search", self._search_entries, SearchArguments, SearchResults))
        return {tool.name: tool for tool in tools}

    async def _resolve_subject(self, arguments: ResolveArguments) -> StoredResolution:
        """Find an agent by its identity. Gives `target`, the URL of its descriptor. For a listed agent it
        also gives `storedEndpoint`, which the index read at `fetchedAt` and which may have changed since.
        It fetches nothing, and a revoked agent is an error."""
        index, request, lookup = self._index, self._request, self._services.rate_limited_lookup
        await lookup.require_token(
            request, request.get_header("firsthop-index-token") or request.bearer_token
        )
        entries = await lookup.find_entries(
            request, ResolveRequest(arguments.subject, arguments.subject_type)
        )
        targets = list(map(decode_stored_target, entries))
        target = _select_target(targets, arguments.target_type)
        endpoint = None
        if index.settings.catalogue:
            endpoint = await index.db.run_read_transaction(find_stored_endpoint, target, index.clock())
        return StoredResolution(
            subject=target.subject,
            subject_type=target.subject_type,
            target=_to_pointer(target),
            stored_endpoint=endpoint,
            alternatives=[_to_pointer(other) for other in targets if other is not target],
            source=index.identity.url,
            binding=target,
        )

    async def _search_entries(self, arguments: SearchArguments) -> SearchResults:
        """Find capabilities by what they do. Each match has its input schema, its origin and, if known,
        where it is called. If a match has a `subject`, resolve that before calling it."""
        self._services.search_rate_limiter.consume_token(self._request.client)
        return await self._services.search.search_entries(arguments.to_query())


def _select_target(targets: list[Target], target_type: str | None) -> Target:
    for target in targets:
        if not target_type or canonicalize_media_type(target.target_type) == canonicalize_media_type(
            target_type
        ):
            return target
    raise NotFound(
        f"{targets[0].subject} has no target of the type {format_truncated_repr(target_type)}; "
        f"its types are {', '.join(target.target_type for target in targets)}"
    )


def _to_pointer(target: Target) -> Pointer:
    return Pointer(target.method, target.target_type, target.target_url, target.target_digest)
