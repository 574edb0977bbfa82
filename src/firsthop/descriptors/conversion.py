"""Converts any descriptor to catalogue entries and records.

Unless `publish_values` is True, header, environment and query values are withheld and reported.
"""

from typing import Any
from urllib.parse import urlsplit

from firsthop.core.errors import MalformedRequest, Reason
from firsthop.core.limits import Limits
from firsthop.descriptors.ai_catalog import AiCatalog
from firsthop.descriptors.ai_catalog_traversal import Fetch
from firsthop.descriptors.card_conversion import convert_card, get_descriptor_url_member
from firsthop.descriptors.catalog_conversion import convert_catalog
from firsthop.descriptors.did import DidDocument
from firsthop.descriptors.json_documents import JsonObject, as_dict, get_string
from firsthop.descriptors.mcp import read_server
from firsthop.descriptors.model import Descriptor
from firsthop.descriptors.read_result import ReadResult


async def convert_descriptor(
    descriptor: Descriptor,
    limits: Limits,
    *,
    url: str = "",
    fetch: Fetch | None = None,
    publish_values: bool = False,
) -> ReadResult:
    """Return the entries, records and notices of `descriptor`.

    Args:
        descriptor: A card, a server.json, AgentFacts or a catalog.
        limits: Bounds the traversal of a catalog.
        url: The URL that `descriptor` was fetched from, or "" for a file.
        fetch: Fetches the documents that a catalog links to. If None, links are stored and not fetched.
        publish_values: Keep header, environment and query values.

    Raises:
        MalformedRequest: `descriptor` is a DID document.
        Problem: A nested catalog is unreadable, or a digest does not match.
    """
    if isinstance(descriptor, DidDocument):
        raise MalformedRequest("it is a DID document, which offers no capabilities", reason=Reason.UNRELATED)
    if isinstance(descriptor, AiCatalog):
        return await convert_catalog(descriptor, url, fetch, limits, publish_values)
    result = convert_card(descriptor, publish_values)
    result.entries = [entry | get_descriptor_url_member(url) for entry in result.entries]
    return result


def convert_live_server(
    remote: JsonObject, handshake: JsonObject, tools: list[Any], publish_values: bool
) -> ReadResult:
    """Return the result for a live MCP server. `remote` has its `url` and `type`, as in a server.json."""
    info = as_dict(handshake.get("serverInfo"))
    document = handshake | {
        "name": get_string(info, "name") or urlsplit(remote["url"]).netloc,
        "description": get_string(info, "description"),
        "transport": remote,
        "tools": tools,
    }
    return convert_card(read_server(document), publish_values, report_defects=False)
