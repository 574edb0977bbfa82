"""Builds the discovery document, in the draft's naming and in that of deployed hubs."""

from collections.abc import Sequence
from typing import Any

import msgspec

from firsthop.core.discovery import SERVED_VERSION, SIGNATURE_PROFILE
from firsthop.core.urls import DEPLOYED_DISCOVERY_PATH, DISCOVERY_PATH
from firsthop.index.catalogue.builds import format_generated_at
from firsthop.index.identity import Identity
from firsthop.store.build_store import CatalogueBuild


def build_catalogue_members(build: CatalogueBuild, catalogue_url: str, manifest_url: str) -> dict[str, Any]:
    """Return the members of the discovery document that describe `build`."""
    return {
        "protocol_versions": [SERVED_VERSION],
        "catalogue_url": catalogue_url,
        "manifest_url": manifest_url,
        "capabilities_count": build.entry_count,
        "generated_at": format_generated_at(build),
    }


def build_discovery_documents(
    name: str, identity: Identity, members: dict[str, Any], peers: Sequence[str]
) -> dict[str, bytes]:
    """Return the encoded discovery documents, keyed by URL path.

    If `members` is empty, the documents list no protocol version but still contain the public key.
    """
    document = {
        "name": name,
        "protocol_versions": [],
        **members,
        "signer_public_key": identity.keys[0].public.base64,
        "signature_profile": SIGNATURE_PROFILE,
    }
    if len(identity.keys) > 1:
        document["successor_public_key"] = identity.keys[1].public.base64
    peers_by_path = {
        DISCOVERY_PATH: [peer + DISCOVERY_PATH for peer in peers],
        DEPLOYED_DISCOVERY_PATH: [{"url": peer, "name": peer.partition("://")[2]} for peer in peers],
    }
    return {
        path: msgspec.json.encode(document | {"peers": peer_list})
        for path, peer_list in peers_by_path.items()
    }
