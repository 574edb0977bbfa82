"""Finds an A2A agent by a sentence, stops the index, and calls the agent with a2a-sdk."""

import asyncio

import httpx
from a2a.client import ClientConfig, create_client
from a2a.client.card_resolver import parse_agent_card
from a2a.helpers import get_stream_response_text, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill, Role, SendMessageRequest
from a2a.utils.errors import UnsupportedOperationError
from environment import ExampleEnvironment
from starlette.applications import Starlette

from firsthop import Resolver

SUBJECT, HOST = "orders@moon-bakery.example", "agents.host.example"


def main():
    with ExampleEnvironment() as environment:
        http_options = environment.serve_app(HOST, create_agent_app())
        environment.start_index()
        environment.publish_listing(
            SUBJECT, f"https://{HOST}/.well-known/agent-card.json", "application/a2a-agent-card+json"
        )

        with Resolver(environment.index.url, **environment.client_options) as resolver:
            [agent] = resolver.find_agents("buy a loaf of bread", protocol="a2a", limit=1)
        print(f"{agent.subject} is at {agent.endpoint.url}")

        environment.index.stop()
        print("The index is stopped.")
        asyncio.run(send_order(agent, http_options))


async def send_order(agent, http_options):
    # Use the verified card instead of downloading it again, and retain only its safe endpoints.
    card = agent.descriptor.document
    safe_urls = {endpoint.url for endpoint in agent.descriptor.endpoints if endpoint.safe}
    card["supportedInterfaces"] = [item for item in card["supportedInterfaces"] if item["url"] in safe_urls]

    async with httpx.AsyncClient(**http_options) as http_client:
        client = await create_client(parse_agent_card(card), ClientConfig(httpx_client=http_client))
        request = SendMessageRequest(message=new_text_message("two rye loaves", role=Role.ROLE_USER))
        async for reply in client.send_message(request):
            print(get_stream_response_text(reply))


class OrderExecutor(AgentExecutor):
    async def execute(self, context, event_queue):
        await event_queue.enqueue_event(new_text_message(f"Baking {context.get_user_input()}."))

    async def cancel(self, context, event_queue):
        raise UnsupportedOperationError


def create_agent_app():
    card = AgentCard(
        name="Moon Bakery orders",
        description="Takes orders for bread.",
        version="1.0.0",
        supported_interfaces=[
            AgentInterface(url=f"https://{HOST}/a2a", protocol_binding="JSONRPC", protocol_version="1.0")
        ],
        capabilities=AgentCapabilities(streaming=False),
        default_input_modes=["text/plain"],
        default_output_modes=["text/plain"],
        skills=[AgentSkill(id="order", name="Order", description="Order bread.", tags=["bread"])],
    )
    handler = DefaultRequestHandler(OrderExecutor(), InMemoryTaskStore(), card)
    return Starlette(routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/a2a")])


if __name__ == "__main__":
    main()
