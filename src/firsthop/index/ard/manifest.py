"""The entries that describe registries: this index's manifest, and referrals to its peers."""

from contextlib import suppress

import msgspec

from firsthop.client.catalogue_fetch import CatalogueCacheMetadata
from firsthop.descriptors.json_documents import JsonObject
from firsthop.index.ard.identifiers import create_identifier
from firsthop.index.ard.messages import ArdEntry
from firsthop.store import peer_store
from firsthop.store.database import Connection

_REGISTRY_TYPE = "application/ai-registry+json"


class _ArdMembers(msgspec.Struct):
    ard_url: str


def build_manifest(name: str, url: str) -> JsonObject:
    """Return the manifest of the index `name` at `url`. Its only entry is the registry."""
    details = {
        "description": "Searches the agents, MCP servers and other capabilities of this index and its peers.",
        "representativeQueries": ["find an agent for a task", "search for an MCP server"],
    }
    entries = [_build_registry_entry(name, url, url) | details]
    return {"specVersion": "1.0", "host": {"displayName": name}, "entries": entries}


def list_referrals(connection: Connection) -> dict[str, ArdEntry]:
    """Return a referral by peer URL, for each admitted peer whose discovery document advertises ARD."""
    referrals = {}
    for url in peer_store.list_admitted_urls(connection):
        if (row := peer_store.get_peer(connection, url)) and row.cache_metadata:
            with suppress(ValueError, RecursionError):
                discovery = msgspec.json.decode(row.cache_metadata, type=CatalogueCacheMetadata).discovery
                # A peer cannot refer clients to another host.
                if msgspec.json.decode(discovery.body, type=_ArdMembers).ard_url == url:
                    referrals[url] = _build_registry_entry(url.partition("://")[2], url, f"{url}/search")
    return referrals


def _build_registry_entry(name: str, index_url: str, url: str) -> ArdEntry:
    identifier = create_identifier(index_url, "registry")
    return {"identifier": identifier, "displayName": name, "type": _REGISTRY_TYPE, "url": url}
