"""Records written by the dns-aid package, served by Knot."""

import base64
import hashlib
import json
import subprocess

import pytest
from msgspec.structs import replace

from tests.support.knot import Knot
from tests.support.registry_simulator import create_card, create_catalog, create_entry
from tests.support.system import require_peer

CARD_JSON = json.dumps(create_card())
PUBLISH_SCRIPT = """
import asyncio, sys
import dns.resolver
from dns_aid.backends.ddns import DDNSBackend
from dns_aid.core.catalog_pointer import publish_catalog_pointer
from dns_aid.core.indexer import IndexEntry, update_index
from dns_aid.core.publisher import publish

port, key_name, secret, digest = sys.argv[1:]
# dns-aid reads the current index with the default resolver, so replace the system resolver.
dns.resolver.default_resolver = resolver = dns.resolver.Resolver(configure=False)
resolver.port, resolver.nameservers = int(port), ["127.0.0.1"]

class LimitedBackend(DDNSBackend):  # a DNS provider that rejects private-use keys
    supports_private_svcb_keys = False

async def main():
    access = dict(server="127.0.0.1", port=int(port), key_name=key_name, key_secret=secret)
    knot, cap = DDNSBackend(**access), dict(cap_uri="https://moon.example/card.json", cap_sha256=digest)
    results = [
        await publish("chat", "moon.example", "mcp", "mcp.moon.example", port=8443, backend=knot),
        await publish("orders", "moon.example", "a2a", "moon.example", backend=knot, **cap),
        await publish("old", "moon.example", "a2a", "moon.example", backend=LimitedBackend(**access), **cap),
        await publish(
            "known", "moon.example", "a2a", "a2a.moon.example", backend=knot,
            well_known_path="agent-card.json", bap="a2a=1.0", publish_walkable_alias=True,
        ),
        await publish("away", "moon.example", "mcp", "mcp.sun.example", backend=knot),
        await update_index("moon.example", knot, [IndexEntry("chat", "mcp"), IndexEntry("orders", "a2a")]),
    ]
    assert all(result.success for result in results), results
    await publish_catalog_pointer("sun.example", "www.sun.example", filename="ard.json", backend=knot)

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def knot():
    python = require_peer("dns-aid") / "python"
    digest = base64.urlsafe_b64encode(hashlib.sha256(CARD_JSON.encode()).digest()).rstrip(b"=")
    with Knot({"moon.example": "", "sun.example": ""}) as server:
        subprocess.run(
            [python, "-c", PUBLISH_SCRIPT, str(server.port), server.key_name, server.secret, digest],
            check=True,
        )
        yield server


@pytest.fixture
def resolver(create_resolver, sandbox, knot):
    sandbox.site.put("https://moon.example/card.json", CARD_JSON)
    return create_resolver([], network=replace(sandbox.network, dns=knot.address))


def test_plain_record_resolves_to_an_origin_with_an_unknown_path(resolver):
    [notice] = resolver.resolve("chat@moon.example").notices
    assert notice == "The mcp endpoint is on https://mcp.moon.example:8443, but its path is unknown."


@pytest.mark.parametrize("name", ["orders", "old"])
def test_capability_document_and_digest_are_read_from_svcb_or_txt(resolver, name):
    resolution = resolver.resolve(f"{name}@moon.example")
    assert (resolution.descriptor.name, [finding.what for finding in resolution.checked]) == (
        "Orders",
        ["target digest"],
    )


def test_well_known_path_resolves_to_descriptor(resolver, sandbox):
    sandbox.site.put("https://a2a.moon.example/.well-known/agent-card.json", create_card("Known"))
    assert resolver.resolve("known@moon.example").descriptor.name == "Known"


def test_off_domain_record_is_not_followed(resolver, get_resolve_error):
    assert get_resolve_error(resolver, "away@moon.example") == "not-found/off-domain"


def test_txt_index_lists_agents(resolver):
    assert resolver.resolve("moon.example").agents == ("chat@moon.example", "orders@moon.example")


def test_catalog_pointer_resolves_agent(resolver, sandbox):
    catalog_entry = create_entry("urn:air:sun.example:agent:orders", "https://moon.example/card.json")
    sandbox.site.put("https://www.sun.example/.well-known/ard.json", create_catalog(catalog_entry))
    assert resolver.resolve("orders@sun.example").source == "dns:_index._agents.sun.example"
