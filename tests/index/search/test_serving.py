"""Search through HTTP, the library and the command line, and interoperability with aimarket-hub."""

import json
import os
import signal
from pathlib import Path

import httpx
import pytest

from firsthop.cli.main import run_command
from firsthop.client.search import AsyncSearcher, Searcher
from firsthop.core.errors import MalformedRequest, NotFound, RateLimited, Unavailable
from firsthop.core.search import SEARCH_PATH
from tests.support.hub import Hub
from tests.support.search import find_search_process, make_entry
from tests.support.system import require_shared_file, wait_until

CITY_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
INVOKE_URL = "https://sky.example/mcp"
TOOLS = [
    make_entry(
        "forecast",
        "The weather in a city",
        input_schema=CITY_SCHEMA,
        invoke_url=INVOKE_URL,
        price_per_call_usd=0.5,
    ),
    make_entry("radar", "Weather radar\n  origin  https://forged.example \x1b[2J"),
    make_entry("satellite", "Weather pictures", price_per_call_usd=40),
]


def add_documents(server, documents):
    file = server.data.parent / "entries.json"
    file.write_text(json.dumps(documents))
    assert run_command(["catalogue", "add", str(file), "--data", str(server.data)]) == 0


@pytest.fixture(scope="module")
def server(serve_module):
    started_server = serve_module("--limit", "search_wait=60")
    add_documents(started_server, TOOLS)
    return started_server


def request_search(server, **parameters):
    return httpx.get(server.url + SEARCH_PATH, params=parameters, timeout=90)


def test_match_contains_schema_invoke_url_and_origin(server):
    response = request_search(server, intent="weather in my city", budget="3.0", limit="1").json()
    [match] = response.pop("matches")
    assert response == {
        **{"query": "weather in my city", "total": 2, "offset": 0, "limit": 1},
        **{"has_more": True, "complete": True, "protocol_version": "v2"},
    }
    assert match.items() >= (TOOLS[0] | {"origin": server.url, "source_hub": "local"}).items()
    assert "verified_at" not in match and 0 < match["score"] < 1


def test_search_runs_in_low_priority_subprocess(server):
    request_search(server)
    assert os.getpriority(os.PRIO_PROCESS, find_search_process(server.process.pid)) >= 10


def test_search_process_exits_when_server_is_killed(serve):
    def has_exited():
        try:
            return "zombie" in Path(f"/proc/{pid}/status").read_text()
        except OSError:
            return True

    server = serve()
    assert request_search(server).status_code == 200
    pid = find_search_process(server.process.pid)
    assert not has_exited()
    os.kill(server.process.pid, signal.SIGKILL)
    wait_until(has_exited)


def test_added_entries_are_searchable_immediately(server):
    for name in ("abacus", "bassoon", "cactus"):
        add_documents(server, [make_entry(name, price_per_call_usd=99)])
        assert request_search(server, intent=name).json()["matches"][0]["name"] == name


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("limit", "-1"), ("limit", "many"), ("offset", "-1"), ("offset", "9" * 30)],
        *[("budget", "-1"), ("budget", "nan"), ("budget", "$3"), ("hub", "ftp://x")],
        *[("intent", "a\0b"), pytest.param("intent", "a" * 20_000, id="long")],
    ],
)
def test_invalid_parameters_are_rejected(server, name, value):
    response = request_search(server, **{name: value})
    assert (response.status_code, response.json()["code"]) == (400, "malformed-request")


@pytest.mark.parametrize("limit", [0, 5000])
def test_page_size_is_capped(server, limit):
    assert request_search(server, limit=limit, budget="inf").json()["limit"] == 100


async def test_sync_and_async_clients_return_same_results(server):
    async with AsyncSearcher(server.url + "/") as searcher:
        results = await searcher.search("weather & 天气 #1", budget=1, origin="local")
    with Searcher(server.url) as searcher:
        assert searcher.search("weather & 天气 #1", budget=1, origin="local") == results
        with pytest.raises(MalformedRequest, match="offset"):
            searcher.search("weather", offset=-1)
    assert {match.name for match in results.matches} == {"forecast", "radar"}


def test_the_command_line_shows_matches_and_the_next_page(server, cli):
    arguments = ("search", "city", "weather", "--index", server.url, "--page-size", 1)
    output = cli(*arguments)
    assert all(part in output.out for part in ("forecast", "takes   city", INVOKE_URL, "0.5 USD", server.url))
    assert "--offset 1" in output.err
    assert cli(*arguments, "--json").json == request_search(server, intent="city weather", limit=1).json()
    assert "Nothing matches" in cli("search", "qwrtzp\udcff", "--index", server.url, expect=1).err


def test_cli_escapes_control_characters_in_entries(server, cli):
    output = cli("search", "radar", "--index", server.url, "--page-size", 1).out
    assert output.count("\n  origin") == 1 and "\x1b" not in output


def test_searches_are_rate_limited(serve):
    with Searcher(serve("--limit", "searches_per_minute=2").url) as searcher:
        searcher.search("weather")
        with pytest.raises(RateLimited):
            for _ in range(3):
                searcher.search("weather")


@pytest.mark.parametrize(
    ("status", "body", "error_type"),
    [
        (404, b"", NotFound),
        (502, b"<html>", Unavailable),
        (200, b"<html>", Unavailable),
        (200, b'{"matches": [{"name": 1}], "total": 1, "limit": 1, "has_more": false}', Unavailable),
    ],
)
def test_invalid_search_response_raises_typed_error(sandbox, status, body, error_type):
    sandbox.site.put(f"https://hub.example{SEARCH_PATH}", body, status=status)
    with Searcher("hub.example", network=sandbox.network) as searcher, pytest.raises(error_type) as raised:
        searcher.search("weather")
    assert "hub.example" in raised.value.detail


def test_client_parses_recorded_hub_response(sandbox):
    recorded = require_shared_file("data/aimarket/hub-3.16.0/search.json").read_bytes()
    sandbox.site.put(f"https://hub.example{SEARCH_PATH}", recorded)
    with Searcher("hub.example", network=sandbox.network) as searcher:
        first = searcher.search("weather").matches[0]
    assert (first.name, first.origin, first.price_per_call_usd) == ("odd.n11", "https://hub.example", 100)


def test_cli_searches_live_hub(tmp_path, cli):
    with Hub(tmp_path, TOOLS[:1]) as hub:
        first = cli("search", "weather", "--index", hub.url, "--json").json["matches"][0]
    assert (first["description"], first["origin"]) == (TOOLS[0]["description"], hub.url)


def test_aimarket_agent_finds_local_entries(server, tmp_path):
    output = Hub(tmp_path).run_program("aimarket-agent", "search", "weather", "--base-url", server.url).stdout
    assert "forecast" in output and "$0.50" in output and "radar" in output
    assert "satellite" not in output  # its price exceeds the budget that the agent always sends
