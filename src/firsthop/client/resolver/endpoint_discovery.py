"""Finds the path that an SVCB record omits, in the descriptors that its host publishes."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import NamedTuple
from urllib.parse import urljoin

from msgspec.structs import replace

from firsthop.client.resolver.config import ResolverContext
from firsthop.client.resolver.http import fetch_body
from firsthop.core.errors import MalformedRequest, Problem, Unverifiable
from firsthop.core.urls import parse_origin
from firsthop.descriptors.ai_catalog import AiCatalog
from firsthop.descriptors.ai_catalog_traversal import LocatedCatalogEntry, load_entry_descriptor
from firsthop.descriptors.model import Descriptor, Endpoint, get_url_caution
from firsthop.descriptors.read import read_descriptor

_CATALOG_PATHS = ("/.well-known/ard.json", "/.well-known/ai-catalog.json")
_CARD_PATHS = {
    "mcp": ("/.well-known/mcp/server-card.json", "/.well-known/mcp.json", "/mcp/server-card"),
    "a2a": ("/.well-known/agent-card.json", "/.well-known/agent.json"),
}
_CARD_KINDS = {"mcp": "mcp-server", "a2a": "a2a-agent-card"}


class DiscoveredEndpoint(NamedTuple):
    """An `endpoint`, and the `descriptor` at `url` that names it."""

    endpoint: Endpoint
    descriptor: Descriptor
    url: str


async def discover_endpoint(
    context: ResolverContext, origin: str, protocol: str
) -> DiscoveredEndpoint | None:
    """Return the endpoint for `protocol` (a2a or mcp) on `origin`, or None if there are none or several.

    Raises Unverifiable if a catalog's digest does not match.
    """

    async def find_endpoints(url: str) -> list[DiscoveredEndpoint]:
        try:
            async with asyncio.timeout(context.fallback_timeout / 2):
                cards = await _load_cards(context, url, _CARD_KINDS[protocol])
        except Unverifiable:
            raise
        except Problem, TimeoutError:
            return []
        return [
            DiscoveredEndpoint(endpoint, card, card_url)
            for card, card_url in cards
            if (endpoint := _select_endpoint(card, origin, protocol))
        ]

    results = await asyncio.gather(
        *(find_endpoints(origin + path) for path in _CARD_PATHS[protocol] + _CATALOG_PATHS)
    )
    matches = [match for result in results for match in result]
    return (
        matches[0] if len({(match.endpoint.url, match.endpoint.tenant) for match in matches}) == 1 else None
    )


async def _load_cards(context: ResolverContext, url: str, kind: str) -> list[tuple[Descriptor, str]]:
    descriptor = read_descriptor(await fetch_body(context, url), context.limits)
    if not isinstance(descriptor, AiCatalog):
        return [(descriptor, url)]
    entries = [
        LocatedCatalogEntry(entry, descriptor, url) for entry in descriptor.entries if entry.kind == kind
    ]
    if len(entries) > context.limits.catalog_fetches:
        return []
    return [
        (await load_entry_descriptor(entry, partial(fetch_body, context), context.limits), entry.url or url)
        for entry in entries
    ]


def _select_endpoint(card: Descriptor, origin: str, protocol: str) -> Endpoint | None:
    for endpoint in card.endpoints:
        with suppress(ValueError, MalformedRequest):
            url = urljoin(origin, endpoint.url)
            if (
                endpoint.protocol == protocol
                and parse_origin(url) == parse_origin(origin)
                and not get_url_caution(url)
            ):
                return replace(endpoint, url=url, safe=True, caution=None)
    return None
