"""Finds an MCP server by a sentence, stops the index, and calls a tool with the official SDK."""

import asyncio

import httpx2
from environment import ExampleEnvironment
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.server import MCPServer
from starlette.responses import JSONResponse

from firsthop import Resolver

SUBJECT, HOST = "prices@moon-bakery.example", "tools.host.example"


def main():
    with ExampleEnvironment() as environment:
        http_options = environment.serve_app(HOST, create_mcp_app())
        environment.start_index()
        environment.publish_listing(
            SUBJECT, f"https://{HOST}/mcp/server-card", "application/mcp-server-card+json"
        )

        with Resolver(environment.index.url, **environment.client_options) as resolver:
            [server] = resolver.find_agents("how much does bread cost?", protocol="mcp", limit=1)
        print(f"{server.subject} is at {server.endpoint.url}")

        environment.index.stop()
        print("The index is stopped.")
        asyncio.run(call_price_tool(server.endpoint.url, http_options))


async def call_price_tool(url, http_options):
    async with (
        httpx2.AsyncClient(**http_options) as http_client,
        Client(streamable_http_client(url, http_client=http_client)) as client,
    ):
        result = await client.call_tool("get_price", {"loaves": 2})
        print(result.content[0].text)


def create_mcp_app():
    server = MCPServer("Moon Bakery prices", log_level="WARNING")

    @server.tool()
    def get_price(loaves: int) -> str:
        """Return the price of `loaves` loaves."""
        return f"{loaves} loaves cost {4 * loaves} euros."

    @server.custom_route("/mcp/server-card", methods=["GET"])
    async def get_server_card(request):
        return JSONResponse(
            {
                "$schema": "https://static.modelcontextprotocol.io/schemas/v1/server-card.schema.json",
                "name": "example.moon-bakery/prices",
                "version": "1.0.0",
                "description": "Quotes prices for bread.",
                "remotes": [{"type": "streamable-http", "url": f"https://{HOST}/mcp"}],
            }
        )

    return server.streamable_http_app(host=HOST)


if __name__ == "__main__":
    main()
