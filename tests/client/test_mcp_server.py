import json
import socket
import subprocess
import sys

import pytest
from mcp import Client, StdioServerParameters

from firsthop import AsyncPublisher, PrivateKey
from tests.support.descriptors import A2A, create_card
from tests.support.publishing import publish_domain_proof

NAME = "orders@bakery.example"


@pytest.fixture
def connect_client(sandbox, home):
    def create_client(*arguments, **options):
        command_arguments = ["-m", "firsthop", "mcp", *arguments, *sandbox.client_arguments]
        server_parameters = StdioServerParameters(
            command=sys.executable, args=command_arguments, env={"FIRSTHOP_HOME": str(home)}
        )
        return Client(server_parameters, **options)

    return create_client


async def call_tool(client, tool, *, fails=False, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error == fails, result
    assert json.loads(result.content[0].text) == result.structured_content
    return result.structured_content


async def test_sdk_client_calls_resolve_verify_and_search(connect_client, serve, sandbox, tmp_path):
    index = serve(*sandbox.server_arguments)
    (tmp_path / "card.json").write_text(json.dumps(create_card()))
    add_command = [
        sys.executable,
        "-m",
        "firsthop",
        "catalogue",
        "add",
        tmp_path / "card.json",
        "--data",
        index.data,
    ]
    subprocess.run(add_command, check=True)
    sandbox.site.put("https://cards.example/orders", create_card())
    async with (
        AsyncPublisher(index.url, PrivateKey.generate()) as publisher,
        connect_client("--index", index.url) as client,
    ):
        tool_names = [tool.name for tool in (await client.list_tools()).tools]
        assert tool_names == ["resolve", "verify", "search", "find_agents"]
        publish_domain_proof(sandbox, "bakery.example", index.url, publisher.did)
        await publisher.publish(NAME, "https://cards.example/orders", A2A)
        resolution = await call_tool(client, "resolve", subject=NAME)
        assert (resolution["endpoint"]["url"], resolution["signed"]) == (
            "https://agent.bakery.example/a2a",
            True,
        )
        assert (await call_tool(client, "verify"))["entries"] == 1
        assert (await call_tool(client, "search", text="order bread"))["matches"][0]["name"] == "Order"
        await publisher.revoke(NAME)
        assert (await call_tool(client, "resolve", subject=NAME, fetch=False, fails=True))[
            "code"
        ] == "revoked"


async def test_tool_argument_is_not_a_trusted_origin(connect_client):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with connect_client(mode="legacy") as client:
            assert (await call_tool(client, "verify", index=url, fails=True))["reason"] == "blocked-address"
            assert (
                "not among" in (await call_tool(client, "search", text="x", index=url, fails=True))["detail"]
            )
            assert (await call_tool(client, "resolve", subject=url, fails=True))[
                "code"
            ] == "malformed-request"
            assert "--index" in (await call_tool(client, "search", text="x", fails=True))["detail"]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_missing_extra_error_names_the_package(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    assert 'pip install "mcp>=' in cli("mcp", expect=1).err
