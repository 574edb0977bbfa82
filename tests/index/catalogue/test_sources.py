"""Catalogue entries imported from descriptors and MCP servers."""

import json

import pytest

from firsthop.core.errors import Problem
from firsthop.core.limits import HOUR
from firsthop.demo.sandbox import SiteResponse
from firsthop.index.catalogue import local_entries
from firsthop.index.catalogue.sources import list_source_statuses

URL = "https://bakery.example/card.json"


def create_card(*skills):
    return {
        "name": "Bakery",
        "description": "Takes orders.",
        "protocolVersion": "0.3.0",
        "url": "https://bakery.example/a2a",
        "skills": [{"id": skill, "name": skill} for skill in skills],
    }


@pytest.fixture
async def index(open_index, sandbox):
    opened_index = open_index(network=sandbox.network)
    yield opened_index
    await opened_index.db.aclose()


def list_stored_entries(index):
    with index.db.read() as connection:
        return [
            json.loads(bytes(listed_entry.entry))
            for listed_entry in local_entries.list_entries(connection).entries
        ]


def list_entry_names(index):
    return [document["name"] for document in list_stored_entries(index)]


async def test_refresh_updates_entries_and_keeps_them_on_failure(index, services, sandbox, clock):
    source_manager = services.sources

    async def refresh_after(seconds, *page):
        sandbox.site.put(URL, *page)
        clock.advance(seconds)
        await source_manager.refresh_due_sources()
        [status] = await index.db.run_read_transaction(list_source_statuses)
        return list_entry_names(index), bool(status.error)

    await source_manager.add_upload(b'{"name": "manual"}', None)
    sandbox.site.put(URL, create_card("order", "cancel"))
    await source_manager.add_source(URL, HOUR, trusted=False)
    assert await refresh_after(60, create_card("order")) == (["manual", "order", "cancel"], False)
    assert await refresh_after(HOUR, create_card("order", "track")) == (["manual", "order", "track"], False)
    for failure in ((b"", 503), (b"", 404), (b"<html>",), ([{"description": "no name"}],)):
        assert await refresh_after(HOUR, *failure) == (["manual", "order", "track"], True)
    assert await refresh_after(HOUR, create_card("track")) == (["manual", "track"], False)
    source_manager.remove_source(URL)
    assert list_entry_names(index) == ["manual"]


async def test_readding_source_keeps_schedule_by_default(index, services, sandbox):
    sandbox.site.put(URL, create_card("order"))
    for refresh_seconds, expected in ((HOUR, HOUR), (None, HOUR), (0, None)):
        await services.sources.add_source(URL, refresh_seconds, trusted=False)
        assert [
            status.refresh_seconds for status in await index.db.run_read_transaction(list_source_statuses)
        ] == [expected]


async def test_source_removed_during_its_refresh_stays_removed(index, services, sandbox, clock):
    def remove_source_during_fetch(request):
        source_manager.remove_source(URL)
        return SiteResponse(create_card("order"))

    source_manager = services.sources
    sandbox.site.put(URL, create_card("order"))
    await source_manager.add_source(URL, HOUR, trusted=False)
    sandbox.site.set_handler(URL, remove_source_during_fetch)
    clock.advance(HOUR)
    await source_manager.refresh_due_sources()
    assert (list_entry_names(index), await index.db.run_read_transaction(list_source_statuses)) == ([], [])


async def test_source_is_not_stored_if_first_fetch_fails(index, services):
    with pytest.raises(Problem):
        await services.sources.add_source(URL, HOUR, trusted=False)
    assert await index.db.run_read_transaction(list_source_statuses) == []


async def test_same_named_tools_of_two_mcp_servers_are_both_stored(index, services, sandbox):
    def handle_mcp_request(request):
        message = json.loads(request.body or "{}")
        if "id" not in message:
            return SiteResponse(b"", 202 if message else 405)
        tool = {"name": "search", "inputSchema": {"type": "object", "required": ["q"]}}
        results = {
            "initialize": {
                "protocolVersion": "2025-06-18",
                "serverInfo": {"name": "mcp"},
                "capabilities": {"tools": {}},
            },
            "tools/list": {"tools": [tool]},
        }
        is_known_method = message["method"] in results
        response = (
            {"result": results[message["method"]]}
            if is_known_method
            else {"error": {"code": -32601, "message": "no"}}
        )
        return SiteResponse({"jsonrpc": "2.0", "id": message["id"]} | response)

    urls = ["https://one.example/mcp", "https://two.example/mcp"]
    for url in urls:
        sandbox.site.set_handler(url, handle_mcp_request)
        await services.sources.add_source(url + "?key=secret", None, trusted=False)
    assert [
        (document["invoke_url"], document["input_schema"]["required"])
        for document in list_stored_entries(index)
    ] == [(url + "?key={key}", ["q"]) for url in urls]
    assert "secret" not in json.dumps(list_stored_entries(index))


def test_cli_adds_descriptors_from_file_and_url(cli, new_data, sandbox, tmp_path):
    data = ("--data", new_data(), "--json", *sandbox.client_arguments)
    listed_entry = {
        "identifier": "urn:air:bakery.example:agent:x",
        "displayName": "Inline",
        "data": create_card("bake"),
    }
    document = {"specVersion": "1.0", "entries": [listed_entry | {"type": "application/a2a-agent-card+json"}]}
    (tmp_path / "catalog.json").write_text("\ufeff" + json.dumps(document, indent=2))
    cli("catalogue", "add", tmp_path / "catalog.json", *data)
    sandbox.site.put(URL, create_card("order"))
    cli("catalogue", "add", URL, "--refresh", "2h", *data)
    documents = [row["entry"] for row in cli("catalogue", "list", *data).json["entries"]]
    assert [(document["name"], document["invoke_url"]) for document in documents] == [
        (name, create_card()["url"]) for name in ("Inline", "order")
    ]
    assert (documents[1]["description"], documents[1]["input_schema"]) == ("", {"type": "object"})
    [source] = cli("catalogue", "sources", *data).json["sources"]
    assert (source["entries"], source["refreshSeconds"]) == (1, 2 * HOUR)
    assert cli("catalogue", "remove", "--source", URL, *data).json["total"] == 1


async def test_same_named_tools_from_urls_differing_in_query_are_both_stored(index, services, sandbox):
    source_manager = services.sources
    for description in ("a", "b", "A", "B"):
        url = f"https://gateway.example/tools?server={description.lower()}"
        sandbox.site.put(url, [{"name": "search", "description": description}])
        result = await source_manager.add_source(url, None, trusted=False)
    assert (result.updated, result.warnings) == (1, [])
    assert [document["description"] for document in list_stored_entries(index)] == ["A", "B"]
    assert source_manager.remove_source(url).total == 1
