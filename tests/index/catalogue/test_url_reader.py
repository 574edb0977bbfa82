"""Reading a URL: live MCP servers, descriptors and lists."""

import json
from unittest.mock import ANY

import pytest
from mcp import types
from mcp.server.lowlevel import Server

from examples.environment import serve_asgi_app
from firsthop.core.errors import MalformedRequest, NotFound, Unauthorized, Unavailable, Unverifiable
from firsthop.core.limits import DEFAULT_LIMITS, Limits
from firsthop.demo.sandbox import SiteResponse
from firsthop.descriptors.conversion import convert_descriptor
from firsthop.index.catalogue.url_reader import SourceOptions, read_url
from tests.support.descriptors import (
    CATALOG,
    MCP,
    compute_digest,
    create_card,
    create_catalog,
    create_entry,
    create_server_card,
    parse_document,
)
from tests.support.system import require_shared_file

URL = "https://bakery.example/source"
SCHEMA = {"type": "object", "properties": {"loaves": {"type": "integer"}}}


@pytest.fixture
def read_entries(fetcher):
    async def read_documents(url=URL, limits=DEFAULT_LIMITS, trusted=False):
        source = await read_url(fetcher, url, limits, trusted, SourceOptions())
        return [entry.document for entry in source.entries]

    return read_documents


def create_sdk_server(*, handshake_only, **options):
    """Return an SDK server with three pages of tools, and a list that records the HTTP methods."""

    async def list_tools(_, parameters):
        page = int((parameters and parameters.cursor) or 0)
        tools = [types.Tool(name=f"tool{page}{n}", input_schema=SCHEMA) for n in range(2)]
        return types.ListToolsResult(tools=tools, next_cursor=str(page + 1) if page < 2 else None)

    app, methods = Server("oven", on_list_tools=list_tools).streamable_http_app(**options), []

    async def record_request(scope, receive, send):
        methods.append(scope.get("method"))
        if handshake_only and (b"mcp-method", b"server/discover") in scope.get("headers", ()):
            scope["path"] = "/unknown"
        await app(scope, receive, send)

    return record_request, methods


@pytest.mark.parametrize("handshake_only", [False, True])
@pytest.mark.parametrize("options", [{}, {"json_response": True}, {"stateless_http": True}], ids=str)
async def test_sdk_server_tools_are_read_from_all_pages(read_entries, handshake_only, options):
    app, methods = create_sdk_server(handshake_only=handshake_only, **options)
    with serve_asgi_app(app) as port:
        url = f"http://127.0.0.1:{port}/mcp"
        entries = await read_entries(url, trusted=True)
    assert [entry["name"] for entry in entries] == [
        "tool00",
        "tool01",
        "tool10",
        "tool11",
        "tool20",
        "tool21",
    ]
    assert entries[0] == {
        "transport": "streamable-http",
        "product_id": ANY,
        "record_key": ANY,
        "name": "tool00",
        "description": "",
        "input_schema": SCHEMA,
        "server": "oven",
        "protocol": "mcp",
        "invoke_url": url,
        "invoke_caution": "this URL is on loopback, which is the caller's own machine",
    }
    assert ("DELETE" in methods) == (handshake_only and "stateless_http" not in options)


async def test_untrusted_url_may_not_be_private(read_entries):
    app, methods = create_sdk_server(handshake_only=False)
    with serve_asgi_app(app) as port, pytest.raises(Unavailable) as error:
        await read_entries(f"http://127.0.0.1:{port}/mcp")
    assert (error.value.reason, any(methods)) == ("blocked-address", False)


def create_scripted_handler(pages, revision="2025-03-26"):
    """Return a handshake server whose tools/list result is `pages(cursor)`, among other events."""

    def handle_request(site_request):
        request = json.loads(site_request.body or "{}")
        if request.get("method") == "initialize":
            reply = {"result": {"protocolVersion": revision, "serverInfo": {"name": "old"}}}
        elif request.get("method") == "tools/list":
            reply = pages(request["params"].get("cursor"))
        else:
            return SiteResponse("", 405)
        lines = json.dumps(reply | {"id": request["id"]}, indent=1, ensure_ascii=False).split("\n")
        stream = ': hello\r\n\r\ndata:\r\n\r\ndata: {"method": "notifications/message"}\r\n\r\n'
        stream += "".join(f"data: {line}\r\n" for line in lines) + "\r\n"
        return SiteResponse(stream, headers={"Content-Type": "text/event-stream"})

    return handle_request


async def test_event_stream_allows_comments_notifications_and_multiline_data(read_entries, sandbox):
    sandbox.site.set_handler(
        URL,
        create_scripted_handler(lambda _: {"result": {"tools": [{"name": "a", "description": "x\u2028y"}]}}),
    )
    assert [(entry["description"], entry["input_schema"]) for entry in await read_entries()] == [
        ("x\u2028y", {"type": "object"})
    ]


@pytest.mark.parametrize(
    ("pages", "cause"),
    [
        (lambda _: {"result": {"tools": [], "nextCursor": "again"}}, "pagination loop"),
        (lambda cursor: {"result": {"tools": [], "nextCursor": f"{cursor}+"}}, "more than 5 pages"),
        (
            lambda cursor: {"result": {"tools": [{"name": "a" * 4000}], "nextCursor": f"{cursor}+"}},
            "10,000 bytes",
        ),
        (
            lambda cursor: (
                {"error": {"message": "broken"}} if cursor else {"result": {"tools": [], "nextCursor": "2"}}
            ),
            "broken",
        ),
        (lambda _: {"result": {"tools": "none"}}, "no list of tools"),
    ],
    ids=["cursor-loop", "endless", "huge", "fails-half-way", "no-list"],
)
async def test_faulty_server_yields_no_entries(read_entries, sandbox, pages, cause):
    sandbox.site.set_handler(URL, create_scripted_handler(pages))
    with pytest.raises(MalformedRequest, match=cause):
        await read_entries(limits=Limits(source_pages=5, admin_request_bytes=10_000))


async def test_unknown_revision_is_rejected(read_entries, sandbox):
    sandbox.site.set_handler(URL, create_scripted_handler(None, "1999-01-01"))
    with pytest.raises(MalformedRequest, match="1999-01-01"):
        await read_entries()


@pytest.mark.parametrize(
    ("page", "kind", "cause"),
    [
        (("", 404), NotFound, "404"),
        (("", 401), Unauthorized, "credentials"),
        (("", 503), Unavailable, "503"),
        ((" ",), MalformedRequest, "empty"),
        (("<html>",), MalformedRequest, "HTML"),
        (({"hello": 1},), MalformedRequest, "hello"),
        (({"id": "did:web:a.example"},), MalformedRequest, "DID document"),
    ],
)
async def test_invalid_source_is_rejected_with_cause(read_entries, sandbox, page, kind, cause):
    sandbox.site.put(URL, *page)
    with pytest.raises(kind, match=cause):
        await read_entries()


async def test_source_timeout_covers_whole_read(read_entries, sandbox):
    sandbox.site.put(URL, create_card(), delay=5)
    with pytest.raises(Unavailable, match="not read within"):
        await read_entries(limits=Limits(catalogue_fetch_seconds=0.1))


async def test_card_skills_become_entries(read_entries, sandbox):
    sandbox.site.put(URL, create_card())
    assert await read_entries() == [
        {
            "name": "Order",
            "description": "Order bread",
            "input_schema": {"type": "object"},
            "server": "Orders",
            "protocol": "a2a",
            "invoke_url": "https://agent.bakery.example/a2a",
            "transport": "JSONRPC",
            "protocol_version": "1.0",
            "descriptor_url": URL,
            "version": "1.0.0",
            "server_description": create_card()["description"],
            **dict.fromkeys(
                ("skill_id", "tags", "input_modes", "output_modes", "product_id", "record_key"), ANY
            ),
        }
    ]


@pytest.mark.parametrize("wrap", [list, lambda t: {"tools": t}, lambda t: {"result": {"tools": t}}])
async def test_tool_list_keeps_its_members(read_entries, sandbox, wrap):
    tools = [{"name": "a", "inputSchema": SCHEMA, "price_per_call_usd": 1}]
    sandbox.site.put(URL, wrap(tools))
    [entry] = await read_entries()
    assert (entry["input_schema"], entry["price_per_call_usd"], entry["server"]) == (SCHEMA, 1, URL)


async def test_catalog_entries_include_invoke_url(read_entries, sandbox):
    releases = [create_entry("orders", f"/card{n}", version=f"{n}.0.0", displayName="Orders") for n in (2, 1)]
    sandbox.site.put(
        URL, create_catalog(*releases, create_entry("gone", "/gone"), create_entry("more", "/more", CATALOG))
    )
    sandbox.site.put("https://bakery.example/card2", create_card())
    sandbox.site.put(
        "https://bakery.example/more", create_catalog(create_entry("tools", create_server_card(), MCP))
    )
    assert [
        (entry["name"], entry["protocol"], entry.get("invoke_url")) for entry in await read_entries()
    ] == [
        ("Orders", "a2a", "https://agent.bakery.example/a2a"),
        ("gone", "a2a", None),
        ("tools", "mcp", "https://tools.bakery.example/mcp"),
    ]


async def test_unavailable_nested_catalog_fails_the_source(read_entries, sandbox):
    sandbox.site.put(
        URL, create_catalog(create_entry("a", create_card()), create_entry("more", "/more", CATALOG))
    )
    sandbox.site.put("https://bakery.example/more", "", 503)
    with pytest.raises(Unavailable, match="nested catalog"):
        await read_entries()


async def test_card_digest_mismatch_fails_the_source(read_entries, sandbox):
    sandbox.site.put(URL, create_catalog(create_entry("a", "/card", digest=compute_digest(b""))))
    sandbox.site.put("https://bakery.example/card", create_card())
    with pytest.raises(Unverifiable):
        await read_entries()


async def test_real_descriptors_yield_distinct_entry_names():
    for path in require_shared_file("data/descriptors").glob("*/*.json"):
        if "not-a-card" not in path.name and path.parent.name != "did":
            names = [
                entry["name"]
                for entry in (
                    await convert_descriptor(parse_document(path.read_text()), DEFAULT_LIMITS)
                ).entries
            ]
            assert len(set(names)) == len(names) > 0, path
