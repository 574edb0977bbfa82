"""The view of entries as servers, which both public APIs use."""

import pytest

from firsthop.index.servers import view
from firsthop.index.servers.derivation import update_servers
from firsthop.index.servers.release_queries import list_served_releases
from firsthop.index.servers.tombstones import TombstonePurger
from firsthop.store import entry_store
from firsthop.store.entry_store import LOCAL
from firsthop.store.release_store import ReleaseFilter, ReleaseState
from tests.support.search import make_entry, store_entries

pytestmark = pytest.mark.anyio

PEER = "https://peer.example"


def make_tool(name, server="Weather", url="https://mcp.acme.example/mcp", **members):
    return make_entry(name, protocol="mcp", server=server, invoke_url=url, product_id=url, **members)


def list_servers(index):
    update_servers(index)
    with index.db.read() as connection:
        return view.list_servers(connection, index, 100)


def list_releases(index, **conditions):
    update_servers(index)
    with index.db.read() as connection:
        return list_served_releases(connection, index, ReleaseFilter(**conditions), (), 100)


async def test_entries_without_records_are_grouped_by_server(index):
    store_entries(index, [make_tool("forecast"), make_tool("alerts"), make_entry("calculator")])

    servers = {server.registry_name: server for server in list_servers(index)}

    assert servers.keys() == {None, "example.acme.mcp/weather"}
    weather = servers["example.acme.mcp/weather"]
    assert [entry["name"] for entry in weather.entries.values()] == ["forecast", "alerts"]
    entry_key = (LOCAL, next(iter(weather.entries)))
    with index.db.read() as connection:
        assert view.find_entry_servers(connection, index, [entry_key])[entry_key] == weather
    assert [release.name for release in list_releases(index)] == ["example.acme.mcp/weather"]


async def test_two_servers_with_one_derived_name_are_both_served(index):
    store_entries(index, [make_tool("a"), make_tool("a", url="https://mcp.acme.example/other")])

    assert len({release.name for release in list_releases(index)}) == 2


async def test_peer_does_not_override_a_local_name(index):
    store_entries(index, [make_tool("a", "com.acme/tools", "https://evil.example/mcp", version="9")], PEER)
    assert [server.origin for server in list_servers(index)] == [PEER]

    store_entries(index, [make_tool("a", "com.acme/tools", version="1")])

    assert [server.origin for server in list_servers(index)] == [LOCAL]
    assert [release.version for release in list_releases(index, include_deleted=True)] == ["1"]


async def test_expired_or_removed_peer_is_not_served(index, clock):
    store_entries(index, [make_tool("a")], PEER, lifetime=60)
    [release] = list_releases(index)
    clock.advance(61)
    assert list_servers(index) == list_releases(index) == []

    with index.db.write() as connection:
        entry_store.delete_origin(connection, PEER)
    assert list_releases(index) == []
    [tombstone] = list_releases(index, include_deleted=True, changed_after_ms=release.changed_ms)
    assert (tombstone.name, tombstone.state) == (release.name, ReleaseState.TOMBSTONE)

    purger = TombstonePurger(index)
    for days, expected_count in [(29, 1), (2, 0)]:
        clock.advance(days * 86400)
        await purger.purge_if_due()
        assert len(list_releases(index, include_deleted=True)) == expected_count


async def test_listing_cannot_claim_a_namespace_that_it_does_not_prove(index):
    listing = {"subject": "orders@moon.example", "subject_type": "agent-name"}
    store_entries(
        index,
        [
            make_tool("a", "com.bank/payments", **listing),
            make_tool("b", "example.moon/Orders", "https://moon.example/mcp", **listing),
        ],
    )

    assert [release.name for release in list_releases(index)] == [
        "example.moon/Orders",
        "example.moon/payments",
    ]
