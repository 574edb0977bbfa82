"""Reading and checking descriptors, `firsthop inspect`, and reading a live MCP server as a source."""

import asyncio
import json
import sys
import time

import rfc8785
from joserfc import jws
from joserfc.jwk import ECKey
from mcp import Client, StdioServerParameters, types
from mcp.server.lowlevel import Server

from benchmarks.harness import measure_command, measure_mean_seconds
from examples.environment import serve_asgi_app
from firsthop.client.descriptor_checks import Trust, verify_descriptor
from firsthop.core.limits import DEFAULT_LIMITS
from firsthop.core.subjects import parse_subject
from firsthop.demo.sandbox import Sandbox
from firsthop.descriptors.ai_catalog_traversal import find_subject_entries
from firsthop.descriptors.read import read_descriptor
from firsthop.index.catalogue.url_reader import SourceOptions, read_url
from firsthop.net.http import Fetcher

CARD_URL = "https://bakery.example/.well-known/agent-card.json"
CARD = {
    "name": "Orders",
    "description": "Takes orders",
    "version": "1.0.0",
    "supportedInterfaces": [
        {"url": "https://a.example/", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
    ],
    "capabilities": {},
    "defaultInputModes": ["text/plain"],
    "defaultOutputModes": ["text/plain"],
    "skills": [
        {"id": f"s{n}", "name": f"S{n}", "description": "Does it. " * 15, "tags": ["a"]} for n in range(10)
    ],
}


def run_benchmarks(bench):
    _measure_card_checks(bench)
    for entry_count in (100, 10_000):
        _measure_catalog_lookup(bench, entry_count)
    for entry_count in (100, 10_000, *([100_000] if bench.include_large else [])):
        asyncio.run(_measure_mcp_source(bench, entry_count))
    with Sandbox(bench.create_scratch_directory()) as sandbox:
        sandbox.site.put(CARD_URL, CARD)
        _measure_inspect_command(bench, "a card, over TLS", CARD_URL, *sandbox.client_arguments)
        asyncio.run(_measure_mcp_tools(bench, sandbox))


def _measure_card_checks(bench):
    key = ECKey.generate_key("P-256")
    protected, _, signature = jws.serialize_compact({"alg": "ES256"}, rfc8785.dumps(CARD), key).split(".")
    body = json.dumps(CARD | {"signatures": [{"protected": protected, "signature": signature}]}).encode()
    bench.report_figure(
        "read a card of 10 skills", measure_mean_seconds(lambda: read_descriptor(body), 2000) * 1e6, "µs"
    )
    trust = Trust([key.as_dict(private=False)], require_signature=True)
    arguments = Fetcher(), read_descriptor(body), CARD_URL, trust, DEFAULT_LIMITS, time.time()
    with asyncio.Runner() as runner:
        mean_seconds = measure_mean_seconds(lambda: runner.run(verify_descriptor(*arguments)), 300)
    bench.report_figure("verify its ES256 signature", mean_seconds * 1e6, "µs")


def _measure_catalog_lookup(bench, entry_count):
    entries = [
        {
            "identifier": f"urn:air:bakery.example:agent:a{n}",
            "type": "application/a2a-agent-card+json",
            "description": "Does it. " * 15,
            "url": f"https://bakery.example/{n}.json",
        }
        for n in range(entry_count)
    ]
    path, last_subject = (
        bench.create_scratch_directory() / "catalog.json",
        parse_subject(f"a{entry_count - 1}@bakery.example"),
    )
    path.write_text(json.dumps({"specVersion": "0.9", "entries": entries}))

    def find_last_entry():
        assert asyncio.run(
            find_subject_entries(
                read_descriptor(path.read_bytes()), CARD_URL, last_subject, None, DEFAULT_LIMITS
            )
        )

    bench.report_figure(
        f"read a catalog of {entry_count:,} entries and find the last",
        measure_mean_seconds(find_last_entry, 5) * 1e3,
        "ms",
    )
    _measure_inspect_command(bench, f"a catalog of {entry_count:,} entries", path)


def _measure_inspect_command(bench, label, *arguments):
    seconds, megabytes = measure_command("inspect", *arguments)
    bench.report_figure(f"firsthop inspect: {label}", seconds * 1e3, "ms")
    bench.report_figure(f"firsthop inspect: {label}, peak memory", megabytes, "MB")


async def _measure_mcp_source(bench, entry_count):
    async def list_tools(_, parameters):
        start = int((parameters and parameters.cursor) or 0)
        tools = [types.Tool(name=f"t{n}", input_schema={"type": "object"}) for n in range(start, start + 100)]
        return types.ListToolsResult(
            tools=tools, next_cursor=str(start + 100) if start + 100 < entry_count else None
        )

    fetcher = Fetcher()
    with serve_asgi_app(Server("many", on_list_tools=list_tools).streamable_http_app()) as port:
        for _ in range(2):  # The first iteration imports the client's and the server's modules.
            start_time = time.perf_counter()
            assert (
                len(
                    (
                        await read_url(
                            fetcher, f"http://127.0.0.1:{port}/mcp", DEFAULT_LIMITS, True, SourceOptions()
                        )
                    ).entries
                )
                == entry_count
            )
        bench.report_figure(
            f"list {entry_count:,} tools of an SDK server, 100 a page",
            (time.perf_counter() - start_time) * 1e3,
            "ms",
        )
        await fetcher.aclose()


async def _measure_mcp_tools(bench, sandbox):
    arguments = ["-m", "firsthop", "mcp", *sandbox.client_arguments]
    server = StdioServerParameters(
        command=sys.executable, args=arguments, env={"FIRSTHOP_HOME": str(bench.create_scratch_directory())}
    )
    start_time = time.perf_counter()
    async with Client(server) as client:
        assert not (await client.call_tool("resolve", {"subject": "bakery.example"})).is_error
        bench.report_figure(
            "firsthop mcp: start, and the first resolve", (time.perf_counter() - start_time) * 1e3, "ms"
        )
        start_time = time.perf_counter()
        for _ in range(200):
            await client.call_tool("resolve", {"subject": "bakery.example"})
        bench.report_figure(
            "firsthop mcp: a cached resolve", (time.perf_counter() - start_time) / 200 * 1e3, "ms"
        )
