"""/mcp of a running index, through the SDK's client and over HTTP."""

import asyncio

import httpx
import jsonschema
import pytest
from mcp import Client

from firsthop import Publisher
from tests.support.served_catalogue import publish_agent
from tests.support.system import wait_until

SUBJECT, UNLISTED_SUBJECT = "tuner@piano.example", "secret@hidden.example"


def send_message(server, method, headers=None, **parameters):
    message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": parameters}
    return httpx.post(server.url + "/mcp", json=message, headers=headers)


def call_tool(server, name, headers=None, **arguments):
    return send_message(server, "tools/call", headers, name=name, arguments=arguments).json()["result"][
        "structuredContent"
    ]


@pytest.fixture(scope="module")
def server(serve_module, sandbox_module):
    server = serve_module(
        *sandbox_module.server_arguments, "--listing", "open", "--allow-listing-network", "127.0.0.0/8"
    )
    publish_agent(server, sandbox_module, UNLISTED_SUBJECT, "Tunes pianos", is_listed=False)
    publish_agent(server, sandbox_module, SUBJECT, "Tunes pianos", is_listed=True)
    wait_until(lambda: call_tool(server, "search", text="piano")["matches"])
    return server


@pytest.mark.parametrize(("mode", "revision"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")])
def test_sdk_client_searches_and_resolves_from_stored_data(server, sandbox_module, mode, revision):
    async def call_tools():
        async with Client(server.url + "/mcp", mode=mode) as client:
            assert client.protocol_version == revision
            schemas = {tool.name: tool.output_schema for tool in (await client.list_tools()).tools}
            calls = [("search", {"text": "tune a piano"})] + [
                ("resolve", {"subject": subject}) for subject in (SUBJECT, UNLISTED_SUBJECT, "no.example")
            ]
            results = [await client.call_tool(*call) for call in calls]
        for (name, _), result in zip(calls, results, strict=True):
            jsonschema.validate(result.structured_content, schemas[name])
        assert [result.is_error for result in results] == [False, False, False, True]
        return [result.structured_content for result in results]

    request_count = len(sandbox_module.site.requests)
    search, listed, unlisted, unknown = asyncio.run(call_tools())

    assert [match["subject"] for match in search["matches"]] == [SUBJECT]
    assert listed["target"]["targetUrl"] == "https://piano.example/card.json"
    assert listed["storedEndpoint"]["url"] == "https://piano.example/a2a"
    assert (unlisted["target"]["targetUrl"], unlisted["storedEndpoint"]) == (
        "https://hidden.example/card.json",
        None,
    )
    assert unknown["code"] == "not-found"
    assert len(sandbox_module.site.requests) == request_count


def test_revoked_agent_is_a_tool_error(server, sandbox_module):
    with Publisher(
        server.url, publish_agent(server, sandbox_module, "a@gone.example", "Mows", False)
    ) as publisher:
        publisher.revoke("a@gone.example")

    assert call_tool(server, "resolve", subject="a@gone.example")["code"] == "revoked"


def test_invalid_arguments_are_a_tool_error(server):
    assert "`subject`" in call_tool(server, "resolve")["detail"]
    assert "limit" in call_tool(server, "search", text="a", limit=-1)["detail"]
    assert call_tool(server, "resolve", subject=SUBJECT, target_type="a/b")["code"] == "not-found"


def test_protocol_errors(server):
    url, notification = server.url + "/mcp", {"jsonrpc": "2.0", "method": "notifications/initialized"}
    unsupported = send_message(server, "tools/list", {"mcp-protocol-version": "2099-01-01"})

    assert (unsupported.status_code, unsupported.json()["error"]["code"]) == (400, -32022)
    assert send_message(server, "prompts/list").json()["error"]["code"] == -32601
    assert send_message(server, "tools/call", name="verify").json()["error"]["code"] == -32602
    assert (
        httpx.post(url, content="{", headers={"content-type": "application/json"}).json()["error"]["code"]
        == -32700
    )
    assert httpx.post(url, json=[notification] * 11).json()["error"]["code"] == -32600
    assert httpx.post(url, json=notification).status_code == 202
    assert httpx.get(url).status_code == 405
    assert send_message(server, "ping", {"origin": "https://other.example"}).status_code == 403


def test_private_index_requires_both_tokens_and_counts_misses(serve):
    server = serve("--resolve-token", "lookup", "--catalogue-token", "read", "--limit", "misses_per_minute=4")
    catalogue_header = {"authorization": "Bearer read"}
    headers = catalogue_header | {"firsthop-index-token": "lookup"}

    assert send_message(server, "ping").status_code == 401
    assert call_tool(server, "resolve", catalogue_header, subject=SUBJECT)["code"] == "unauthorized"
    codes = [call_tool(server, "resolve", headers, subject=SUBJECT)["code"] for _ in range(8)]
    assert (codes[0], codes[-1]) == ("not-found", "rate-limited")
    response = httpx.post(
        server.url + "/resolve", json={"identity": SUBJECT}, headers={"authorization": "Bearer lookup"}
    )
    assert response.status_code == 429
