"""`find_agents` against two running indexes, of which one crawls the other."""

import asyncio
import json
import os
import sys

from mcp import Client, StdioServerParameters

from firsthop import CatalogueReader, PrivateKey, Publisher, Resolver
from firsthop.demo.index_process import reserve_port
from tests.support.descriptors import A2A, MCP, create_card, create_server_card
from tests.support.publishing import publish_domain_proof
from tests.support.system import wait_until

ORIGIN_URL, PEER_URL = "https://origin.example", "https://peer.example"
ORDERS, TOOLS = "orders@bakery.example", "tools@bakery.example"


async def call_find_agents_tool(sandbox, **arguments):
    command = ["-m", "firsthop", "mcp", "--index", PEER_URL, *sandbox.client_arguments]
    async with Client(
        StdioServerParameters(command=sys.executable, args=command, env=dict(os.environ))
    ) as client:
        return (await client.call_tool("find_agents", arguments)).structured_content


def test_listed_agent_is_found_at_its_origin_and_through_a_peer(serve, sandbox, cli, tmp_path):
    ports = {"origin.example": reserve_port(), "peer.example": reserve_port()}
    for host, port in ports.items():
        sandbox.add_route(host, port)
    origin, peer = (
        serve(
            "--public-url", f"https://{host}", "--listing", "open", *sandbox.get_tls_arguments(host),
            *sandbox.client_arguments, port=port,
        )
        for host, port in ports.items()
    )  # fmt: skip
    unlisted_entries = [
        {"name": f"order_bread_{number}", "description": "Order bread"} for number in range(1100)
    ]
    (tmp_path / "tools.json").write_text(json.dumps(unlisted_entries))
    cli("catalogue", "add", tmp_path / "tools.json", "--data", origin.data)
    with (
        Publisher(ORIGIN_URL, PrivateKey.generate(), network=sandbox.network) as publisher,
        Resolver(ORIGIN_URL, network=sandbox.network, timeout=60) as origin_resolver,
        Resolver(PEER_URL, network=sandbox.network, timeout=60) as peer_resolver,
        CatalogueReader(network=sandbox.network) as reader,
    ):
        publish_domain_proof(sandbox, "bakery.example", ORIGIN_URL, publisher.did)
        for subject, document, target_type in [
            (ORDERS, create_card(), A2A),
            (TOOLS, create_server_card(), MCP),
        ]:
            sandbox.site.put(url := f"https://cards.example/{subject}", document)
            publisher.publish(subject, url, target_type, subject_type="agent-name", list=True)
        wait_until(lambda: len(origin_resolver.find_agents("")) == 2)
        wait_until(lambda: len(reader.read(ORIGIN_URL)) == len(unlisted_entries) + 2)
        for action in ("add", "admit"):
            cli("peers", action, ORIGIN_URL, "--data", peer.data, *sandbox.client_arguments)
        wait_until(lambda: len(peer_resolver.find_agents("")) == 2)

        for resolver in (origin_resolver, peer_resolver):
            [agent] = resolver.find_agents("order some bread", protocol="a2a")
            assert (agent.subject, agent.name, agent.origin) == (ORDERS, "Order", ORIGIN_URL)
            assert (agent.evidence, agent.endpoint.protocol_version) == ("dns-txt-challenge", "1.0")
        document = asyncio.run(call_find_agents_tool(sandbox, text="bakery tools", protocol="mcp"))
        assert [match["endpoint"]["url"] for match in document["matches"]] == [
            "https://tools.bakery.example/mcp"
        ]

        # The peer keeps its copy of the entry until its next crawl.
        publisher.revoke(ORDERS)
        wait_until(lambda: not peer_resolver.find_agents("order some bread", protocol="a2a"))
        [failure] = peer_resolver.find_agents("order some bread", protocol="a2a").failures
        assert (failure.subject, failure.error.code) == (ORDERS, "revoked")
