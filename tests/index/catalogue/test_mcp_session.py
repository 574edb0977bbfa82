"""The ways in which deployed MCP servers differ, against the SDK's servers and a configurable one."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from mcp.server import MCPServer
from starlette.applications import Starlette
from starlette.routing import Mount

from examples.environment import serve_asgi_app
from firsthop.core.errors import MalformedRequest, Unauthorized, Unavailable
from firsthop.core.limits import DEFAULT_LIMITS
from firsthop.demo.sandbox import SiteResponse
from firsthop.demo.sandbox.site import SiteRequest
from firsthop.index.catalogue.url_reader import SourceOptions, read_url
from firsthop.net.event_stream import iterate_events

URL = "https://tools.example/mcp"
TOOL = {"name": "bake", "inputSchema": {"type": "object"}}


@pytest.fixture
def read_source(fetcher):
    return lambda url=URL, **options: read_url(
        fetcher, url, DEFAULT_LIMITS, url != URL, SourceOptions(**options)
    )


def list_names(source):
    return [entry.document["name"] for entry in source.entries]


def create_handler(pages=None, capabilities=None, intercept=lambda request, message: None):
    """Return a server with `pages` by cursor. A response from `intercept` replaces the regular one."""

    def handle_request(request):
        message = json.loads(request.body or "{}")
        if response := intercept(request, message):
            return response
        if message.get("method") == "initialize":
            result = {
                "protocolVersion": message["params"]["protocolVersion"],
                "serverInfo": {"name": "oven"},
                "capabilities": capabilities or {"tools": {}},
            }
        elif message.get("method") == "tools/list":
            result = (pages or {None: {"tools": [TOOL]}})[message["params"].get("cursor")]
        else:
            return SiteResponse("", 405)
        reply = json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result})
        return SiteResponse(reply, headers={"Set-Cookie": "node=b; Path=/; Secure"})

    return handle_request


async def test_live_tool_keeps_annotations_title_and_output_schema(read_source, sandbox):
    members = {"title": "Bake", "annotations": {"destructiveHint": True}}
    sandbox.site.set_handler(
        URL, create_handler({None: {"tools": [TOOL | members | {"outputSchema": {"type": "object"}}]}})
    )
    [entry] = (await read_source()).entries
    assert entry.document.items() >= (members | {"output_schema": {"type": "object"}}).items()


async def test_server_without_tools_is_listed_and_not_asked_for_them(read_source, sandbox):
    sandbox.site.set_handler(URL, create_handler(capabilities={"prompts": {}}))
    assert list_names(await read_source()) == ["oven"]
    assert not any(b"tools/list" in request.body for request in sandbox.site.requests)


@pytest.mark.parametrize(
    ("second_page", "expected"),
    [
        ({"tools": [TOOL | {"name": "slice"}]}, ["bake", "slice"]),
        ({"tools": [TOOL], "nextCursor": ""}, ["bake"]),
    ],
)
async def test_empty_cursor_is_followed_once(read_source, sandbox, second_page, expected):
    sandbox.site.set_handler(
        URL, create_handler({None: {"tools": [TOOL], "nextCursor": ""}, "": second_page})
    )
    assert list_names(await read_source()) == expected


async def test_cookies_are_returned_only_within_the_session(read_source, sandbox):
    sandbox.site.set_handler(URL, create_handler())
    await read_source()
    await read_source()
    cookies = {
        method: [request.headers.get("Cookie") for request in sandbox.site.requests if method in request.body]
        for method in (b'"initialize"', b"tools/list")
    }
    assert cookies == {b'"initialize"': [None, None], b"tools/list": ["node=b", "node=b"]}


@pytest.mark.parametrize("supported", [["2025-06-18"], []])
async def test_rejected_revision_is_retried_or_shown(read_source, sandbox, supported):
    def reject_revision(_, message):
        if message.get("method") == "initialize" and message["params"]["protocolVersion"] not in supported:
            error = {"code": -32602, "message": "Wrong revision", "data": {"supported": supported}}
            return SiteResponse({"jsonrpc": "2.0", "id": message["id"], "error": error}, 400)
        return None

    sandbox.site.set_handler(URL, create_handler(intercept=reject_revision))
    if supported:
        assert list_names(await read_source()) == ["bake"]
    else:
        with pytest.raises(MalformedRequest, match="-32602: 'Wrong revision'"):
            await read_source()


async def test_invalid_tools_are_skipped_and_named(read_source, sandbox):
    tools = [{"name": "broken", "description": "\ud83d"}, TOOL, {"description": "nameless"}]
    sandbox.site.set_handler(URL, create_handler({None: {"tools": tools}}))
    source = await read_source()
    assert list_names(source) == ["bake"]
    assert sorted((notice.kind, notice.item) for notice in source.notices) == [
        ("skipped", "'broken'"),
        ("skipped", "'oven'"),
    ]


@pytest.mark.parametrize("summary", [{"name": "oven", "endpoint": URL}, {"name": "oven"}, {"status": "ok"}])
async def test_summary_in_response_to_get_does_not_replace_tools(read_source, sandbox, summary):
    sandbox.site.set_handler(
        URL, create_handler(intercept=lambda request, _: request.method == "GET" and SiteResponse(summary))
    )
    assert list_names(await read_source()) == ["bake"]


async def test_summary_does_not_replace_tools_during_an_outage(read_source, sandbox):
    summary = SiteResponse({"name": "oven", "endpoint": URL})
    sandbox.site.set_handler(
        URL, lambda request: summary if request.method == "GET" else SiteResponse("", 503)
    )
    with pytest.raises(Unavailable):
        await read_source()


async def test_credentials_are_sent_and_not_published(read_source, sandbox):
    def require_key(request, _):
        return request.headers.get("X-Key") != "hunter2" and SiteResponse("", 401)

    sandbox.site.set_handler(URL, create_handler(intercept=require_key))
    with pytest.raises(Unauthorized):
        await read_source()
    source = await read_source(credentials={"X-Key": "hunter2"}, publish_values=True)
    [entry], [record] = source.entries, source.records
    assert entry.document["headers"] == ["X-Key"] and b"hunter2" not in entry.body + record.json


async def test_redirect_to_another_origin_is_named_and_not_followed(read_source, sandbox):
    sandbox.site.put(URL, "", 307, {"Location": "https://other.example/mcp"})
    with pytest.raises(MalformedRequest, match=r"other\.example"):
        await read_source(credentials={"X-Key": "hunter2"})
    assert {request.url for request in sandbox.site.requests} == {URL}


@pytest.mark.parametrize(
    ("query", "published_query", "notice_kinds"),
    [
        ("toolsets=billing", "toolsets=billing", []),
        ("toolsets=a,b&key=hunter2", "toolsets=a,b&key={key}", ["withheld"]),
    ],
)
async def test_query_is_kept_unless_it_may_be_a_secret(
    read_source, sandbox, query, published_query, notice_kinds
):
    sandbox.site.set_handler(URL, create_handler())
    source = await read_source(f"{URL}?{query}")
    assert [entry.document["invoke_url"] for entry in source.entries] == [f"{URL}?{published_query}"]
    assert [notice.kind for notice in source.notices] == notice_kinds


def create_sdk_server():
    server = MCPServer("oven")
    server.tool(name="bake")(lambda: "done")
    return server


async def test_sdk_server_with_only_the_sse_transport(read_source):
    with serve_asgi_app(create_sdk_server().sse_app()) as port:
        [entry] = (await read_source(f"http://127.0.0.1:{port}/sse")).entries
    assert (entry.document["name"], entry.document["transport"]) == ("bake", "sse")


async def test_mounted_sdk_server_that_redirects_to_a_trailing_slash(read_source):
    server = create_sdk_server()
    routes = [Mount("/mcp", server.streamable_http_app(streamable_http_path="/"))]
    with serve_asgi_app(Starlette(routes=routes, lifespan=lambda _: server.session_manager.run())) as port:
        assert list_names(await read_source(f"http://127.0.0.1:{port}/mcp")) == ["bake"]


async def test_reply_on_a_stream_that_stays_open(read_source):
    handler, is_finished = create_handler(), asyncio.Event()

    async def stream_reply(request):
        reply = handler(SiteRequest(request.method, URL, request.headers, await request.read()))
        response = web.StreamResponse(status=reply.status, headers={"Content-Type": "text/event-stream"})
        if reply.status == 200:
            await response.prepare(request)
            await response.write(f"data: {reply.body}\n\n".encode())
            await is_finished.wait()
        return response

    async with RawTestServer(stream_reply) as server:
        source = await read_source(str(server.make_url("/mcp")))
        is_finished.set()
    assert list_names(source) == ["bake"]


@pytest.mark.parametrize("line_end", [b"\n", b"\r", b"\r\n"])
@pytest.mark.parametrize("chunk_size", [1, 2, 3, 1000])
async def test_events_do_not_depend_on_chunk_boundaries(line_end, chunk_size):
    stream = b": ping\n\nevent: endpoint\ndata: /a\n\ndata:1\ndata:2\n\n".replace(b"\n", line_end)

    async def iterate_chunks():
        for start in range(0, len(stream), chunk_size):
            yield stream[start : start + chunk_size]

    assert [event async for event in iterate_events(iterate_chunks())] == [("endpoint", b"/a"), ("", b"1\n2")]
