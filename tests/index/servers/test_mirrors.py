"""Mirroring a registry over TLS into an in-process index."""

import asyncio
import json

import pytest

from firsthop.core.errors import Problem, RateLimited, Unavailable
from firsthop.demo.sandbox.site import SiteResponse
from firsthop.index.catalogue import local_entries
from firsthop.index.catalogue.entry_parser import EntryCollector
from firsthop.index.catalogue.update import open_update
from firsthop.index.mirrors.manager import MirrorOptions
from firsthop.index.servers.derivation import update_servers
from firsthop.index.servers.release_queries import list_served_releases
from firsthop.store import entry_store
from firsthop.store.release_store import ReleaseFilter
from tests.support.mcp_registry import OFFICIAL, REGISTRY_URL, RegistrySimulator, create_record

pytestmark = pytest.mark.anyio

NAMES = [f"com.acme/{letter}" for letter in "abcde"]


@pytest.fixture
async def index(open_index, sandbox_module):
    index = open_index(network=sandbox_module.network)
    yield index
    await index.db.aclose()


@pytest.fixture
def registry(sandbox_module):
    return RegistrySimulator(sandbox_module, map(create_record, NAMES), page_size=2)


def list_entries(index):
    with index.db.read() as connection:
        return [json.loads(entry.body) for entry in entry_store.stream_entries(connection, entry_store.LOCAL)]


def list_entry_names(index):
    return sorted(entry["name"] for entry in list_entries(index))


def list_records(index, **conditions):
    update_servers(index)
    with index.db.read() as connection:
        rows = list_served_releases(connection, index, ReleaseFilter(**conditions), (), 100)
    return [json.loads(row.body) for row in rows]


async def add_mirror(services, url=REGISTRY_URL, **options):
    return await services.mirrors.add_mirror(MirrorOptions(url, **options))


async def test_scheduled_run_reads_only_changes(services, index, registry, clock):
    await add_mirror(services, REGISTRY_URL + "/v0.1/servers")
    assert list_entry_names(index) == NAMES
    assert {entry["mirror_url"] for entry in list_entries(index)} == {REGISTRY_URL}
    # The official registry does not report that 1.0.0 is no longer the latest.
    remotes = [{"type": "sse", "url": "https://moved.example/sse"}]
    registry.put_records(create_record(NAMES[0], "0.9-hotfix", day=5, remotes=remotes))
    await services.mirrors.refresh_due_mirrors()
    assert len(registry.queries) == 3

    for _ in range(2):
        clock.advance(3601)
        await services.mirrors.refresh_due_mirrors()

    assert registry.queries[-1]["updated_since"] == "2026-01-05T09:00:00.123Z"
    assert list_entry_names(index) == NAMES
    assert list_entries(index)[-1]["invoke_url"] == "https://moved.example/sse"
    flags = {
        item["server"]["version"]: item["_meta"][OFFICIAL]["isLatest"]
        for item in list_records(index, name=NAMES[0])
    }
    assert flags == {"0.9-hotfix": True, "1.0.0": False}


async def test_upstream_deletion_removes_the_entry_and_is_reported(services, index, registry):
    await add_mirror(services)
    registry.put_records(create_record(NAMES[1], status="deleted", day=2))

    await services.mirrors.refresh_mirror(REGISTRY_URL)

    assert NAMES[1] not in list_entry_names(index)
    assert list_records(index, name=NAMES[1]) == []
    [record] = list_records(index, name=NAMES[1], include_deleted=True)
    assert record["_meta"][OFFICIAL]["status"] == "deleted"


@pytest.mark.parametrize(
    "response",
    [
        SiteResponse("", 500),
        SiteResponse("<html>"),
        SiteResponse({"error": "x"}),
        SiteResponse('{"servers":[{"ser'),
    ],
    ids=["500", "html", "no-list", "truncated"],
)
async def test_failed_full_walk_removes_nothing_and_resumes(services, index, registry, response):
    await add_mirror(services)
    registry.failures[5] = response

    with pytest.raises(Unavailable):
        await services.mirrors.refresh_mirror(REGISTRY_URL, full=True)

    status = await services.mirrors.get_status(REGISTRY_URL)
    assert (status.entries, status.is_complete, REGISTRY_URL in status.error) == (5, False, True)
    status = await services.mirrors.refresh_mirror(REGISTRY_URL)
    assert registry.queries[5]["cursor"] == registry.queries[4]["cursor"]
    assert (status.entries, status.is_complete, status.error) == (5, True, None)


async def test_only_a_complete_nonempty_walk_removes_a_missing_server(services, index, registry, clock):
    await add_mirror(services)
    del registry.records[NAMES[0] + ":1.0.0"]
    await services.mirrors.refresh_mirror(REGISTRY_URL)
    assert list_entry_names(index) == NAMES

    clock.advance(index.limits.mirror_full_walk)
    await services.mirrors.refresh_due_mirrors()
    assert list_entry_names(index) == NAMES[1:]

    registry.records.clear()
    await services.mirrors.refresh_mirror(REGISTRY_URL, full=True)
    assert list_entry_names(index) == NAMES[1:]


async def test_retry_after_is_honoured(services, index, registry, clock):
    registry.failures = {
        1: SiteResponse("", 429, {"Retry-After": "0"}),
        3: SiteResponse("", 503, {"Retry-After": "7200"}),
    }
    with pytest.raises(Unavailable):
        await add_mirror(services)
    assert list_entry_names(index) == NAMES[:2]

    clock.advance(7100)
    await services.mirrors.refresh_due_mirrors()
    with pytest.raises(RateLimited):
        await services.mirrors.refresh_mirror(REGISTRY_URL)
    assert len(registry.queries) == 3

    clock.advance(101)
    await services.mirrors.refresh_due_mirrors()
    assert list_entry_names(index) == NAMES


async def test_repeated_cursor_ends_the_walk(services, registry):
    page = SiteResponse({"servers": [], "metadata": {"nextCursor": "same"}})
    registry.failures = {1: page, 2: page}

    with pytest.raises(Problem, match="repeats a nextCursor"):
        await add_mirror(services)

    assert await services.mirrors.list_statuses() == []


async def test_changed_patterns_apply_to_stored_servers(services, index, registry):
    await add_mirror(services, allow=("COM.acme/[a-c]",), deny=("*/b",))
    assert list_entry_names(index) == [NAMES[0], NAMES[2]]

    await add_mirror(services, deny=("*/a",))
    assert list_entry_names(index) == NAMES[1:]

    await asyncio.to_thread(services.mirrors.remove_mirror, REGISTRY_URL)
    assert list_entries(index) == list_records(index) == []


async def test_token_is_sent_and_neither_it_nor_values_are_stored(services, index, registry, sandbox_module):
    remote = {"type": "sse", "url": "https://a.example/", "headers": [{"name": "X-Key", "value": "s3cret"}]}
    registry.put_records(create_record(NAMES[0], remotes=[remote]), create_record("no slash"))

    status = await add_mirror(services, token="t0ken")

    assert sandbox_module.site.requests[-1].headers["Authorization"] == "Bearer t0ken"
    assert [notice.partition(":")[0] for notice in status.last_run.notices] == ["withheld", "skipped"]
    with index.db.read() as connection:
        assert b"t0ken" not in connection.fetch_scalar("SELECT state FROM catalogue_mirrors")
    assert "s3cret" not in json.dumps([list_records(index), list_entries(index)])
    await add_mirror(services, publish_values=True)
    assert "s3cret" in json.dumps(list_records(index))


@pytest.mark.parametrize("url", ["https://inside.example/mcp", "https://mcp.example/com.acme/a"])
async def test_local_server_takes_the_name_from_a_mirror(services, index, registry, url):
    await add_mirror(services)
    collector = EntryCollector(index.limits)
    collector.add_document(
        {"name": NAMES[0], "server": NAMES[0], "protocol": "mcp", "invoke_url": url, "version": "7"}
    )
    with open_update(index) as update:
        local_ids = update.add_entries(collector.entries, "file")
        with update.commit():
            pass

    assert [item["server"]["version"] for item in list_records(index, name=NAMES[0])] == ["7"]
    services.mirrors.reconcile_names()
    registry.put_records(create_record(NAMES[0], "8", day=3))
    await services.mirrors.refresh_mirror(REGISTRY_URL)
    assert [entry["version"] for entry in list_entries(index) if entry["name"] == NAMES[0]] == ["7"]

    local_entries.remove_entries(index, list(local_ids))
    services.mirrors.reconcile_names()
    assert [item["server"]["version"] for item in list_records(index, name=NAMES[0])] == ["1.0.0", "8"]


async def test_earlier_mirror_keeps_its_names(services, index, registry, sandbox_module, clock):
    await add_mirror(services)
    clock.advance(1)
    other = RegistrySimulator(
        sandbox_module, [create_record(NAMES[0], "9"), create_record("org.other/a")], "https://a.example"
    )

    await add_mirror(services, other.url)

    assert list_entry_names(index) == [*NAMES, "org.other/a"]
    assert [item["server"]["version"] for item in list_records(index, name=NAMES[0])] == ["1.0.0"]
