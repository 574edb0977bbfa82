"""Snapshot updates, precedence of the database over the snapshot, and the search process."""

import asyncio
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pytest

from firsthop.core.errors import NotFound, Unavailable
from firsthop.core.formatting import format_time
from firsthop.core.limits import Limits
from firsthop.core.search import SearchQuery
from firsthop.index.search import query_process
from firsthop.index.search.builder import SnapshotBuilder
from firsthop.index.search.jobs import SearchIndexer
from firsthop.index.search.service import CatalogueSearch, get_search_directory
from firsthop.index.services import Services
from firsthop.store import entry_store
from tests.support.federation import wait_until_async
from tests.support.search import make_entry, store_entries

PEER = "https://peer.example"
WEATHER, MAIL, MAPS = make_entry("a", "weather"), make_entry("b", "mail"), make_entry("c", "maps")


def test_only_new_and_edited_entries_are_analysed(harness):
    invoice_entries = [make_entry(f"t{n}", "invoices") for n in range(50)]
    assert harness.index_entries([*invoice_entries, WEATHER, MAIL]) == 52
    assert harness.index_entries([WEATHER], PEER) == 1
    assert harness.index_entries([*invoice_entries, make_entry("b", "calendar"), MAPS]) == 2
    assert [harness.search_names(word) for word in ("mail", "calendar", "maps")] == [[], ["b"], ["c"]]
    assert [match.origin for match in harness.run_query("weather").matches] == [PEER]
    assert harness.run_query("invoices").total == 50
    assert SnapshotBuilder(harness.index.db, harness.directory).update_snapshot() == 0
    assert len(list(harness.directory.glob("snapshot-*"))) == 1


def test_resigned_catalogue_is_not_reindexed(harness, clock):
    harness.index_entries([WEATHER], PEER)
    previous_snapshots = list(harness.directory.glob("snapshot-*"))
    clock.advance(3600)
    assert harness.index_entries([WEATHER], PEER) == 0
    assert list(harness.directory.glob("snapshot-*")) == previous_snapshots
    assert harness.run_query("weather").matches[0].verified_at == format_time(clock())


def test_removals_and_edits_take_effect_before_indexing(harness):
    harness.index_entries([WEATHER, MAIL, MAPS])
    store_entries(harness.index, [MAIL | {"price_per_call_usd": 9}, MAPS])
    assert harness.search_names(budget=1) == ["c"]
    assert harness.search_names("weather") == []
    assert not harness.run_query("weather").complete


def test_removed_peer_is_excluded_immediately_and_can_be_readded(harness):
    harness.index_entries([WEATHER], PEER)
    with harness.index.db.write(entry_store.LOCK) as connection:
        entry_store.delete_origin(connection, PEER)
    results = harness.run_query("weather")
    assert (results.matches, results.total, results.complete) == ([], 0, True)
    harness.builder.update_snapshot()
    assert harness.search_names("weather") == harness.search_names() == []
    harness.index_entries([MAIL, WEATHER], PEER)
    assert harness.search_names("weather") == ["a"]


def test_expired_peer_is_excluded_immediately(harness, clock):
    harness.index_entries([WEATHER], PEER, lifetime=60)
    harness.index_entries([make_entry("own", "weather")])
    assert harness.run_query("weather").total == 2
    clock.advance(60)
    assert harness.search_names("weather") == harness.search_names() == ["own"]


def corrupt_file(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"garbage!")


CORRUPTIONS = {
    "directory deleted": shutil.rmtree,
    "manifest": lambda directory: (directory / "manifest.json").write_bytes(b"{"),
    "vectors": lambda directory: corrupt_file(next(directory.glob("*/rows.npy"))),
    "postings": lambda directory: corrupt_file(next(directory.glob("*/*.idx"))),
    "file deleted": lambda directory: next(directory.glob("*/*.term")).unlink(),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_snapshot_is_rebuilt(harness, corruption):
    harness.index_entries([WEATHER, MAIL])
    CORRUPTIONS[corruption](harness.directory)
    assert not harness.run_query("weather").complete
    assert harness.builder.update_snapshot() == 2
    assert harness.search_names("weather") == ["a"]


def test_snapshot_of_another_database_is_not_used(create_harness):
    other, harness = create_harness(), create_harness()
    other.index_entries([WEATHER])
    store_entries(harness.index, [make_entry("a", "mail")])
    shutil.copytree(other.directory, harness.directory)
    assert harness.search_names("weather") == []
    harness.builder.update_snapshot()
    assert (harness.search_names("weather"), harness.search_names("mail")) == ([], ["a"])


async def test_an_index_without_entries_builds_nothing_and_finds_nothing(index, services):
    await services.search_indexer.update_snapshot()
    results = await services.search.search_entries(SearchQuery("weather"))
    assert (results.matches, results.complete, get_search_directory(index).exists()) == ([], True, False)


async def test_unwritable_directory_raises_unavailable(open_index):
    index = open_index(limits=Limits(search_wait=0.01))
    get_search_directory(index).write_text("not a directory")
    with pytest.raises(Unavailable, match="search index cannot be written"):
        await SearchIndexer(index).update_snapshot()


async def test_a_search_waits_for_new_entries(open_index):
    index = open_index(limits=Limits(search_wait=60))
    services = Services(index)
    service = services.search
    await service.search_entries(SearchQuery())
    store_entries(index, [WEATHER])
    search_task = asyncio.create_task(service.search_entries(SearchQuery("weather")))
    assert not (await asyncio.wait([search_task], timeout=0.3))[0]
    await services.search_indexer.update_snapshot()
    assert [match.name for match in (await search_task).matches] == ["a"]
    await services.aclose()


async def test_results_are_incomplete_after_search_wait_timeout(open_index):
    index = open_index(limits=Limits(search_wait=0.1))
    services = Services(index)
    store_entries(index, [WEATHER])
    assert not (await services.search.search_entries(SearchQuery("weather"))).complete
    await services.aclose()


def get_search_pid():
    """Return the PID of the newest child. A process killed by a previous test may not be reaped yet."""
    return max(multiprocessing.active_children(), key=lambda child: int(child.name.split("-")[-1])).pid


async def test_process_that_exits_while_idle_is_replaced_without_failing_a_query(open_index, caplog):
    index = open_index()
    service = CatalogueSearch(index)
    await service.search_entries(SearchQuery())
    pid = get_search_pid()
    os.kill(pid, signal.SIGKILL)
    await wait_until_async(lambda: not Path(f"/proc/{pid}").exists())
    assert (await service.search_entries(SearchQuery())).complete
    assert get_search_pid() != pid and "search process exited" in caplog.text
    await service.aclose()


async def test_unresponsive_process_is_killed_and_replaced(open_index, monkeypatch):
    service = CatalogueSearch(open_index())
    await service.search_entries(SearchQuery())
    os.kill(get_search_pid(), signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(query_process, "_QUERY_TIMEOUT_SECONDS", 0.1)
        queries = [service.search_entries(SearchQuery()) for _ in range(5)]
        results = await asyncio.gather(*queries, return_exceptions=True)
    assert [type(result) for result in results] == [Unavailable] * 5
    await wait_until_async(lambda: not multiprocessing.active_children())
    assert (await service.search_entries(SearchQuery())).complete
    await service.aclose()


async def test_concurrent_queries_get_own_results_and_killed_process_is_replaced(open_index):
    index = open_index(limits=Limits(searches_waiting=40))
    services = Services(index)
    service = services.search
    store_entries(index, [make_entry(f"t{n}", "x" * 100_000) for n in range(40)])
    await services.search_indexer.update_snapshot()

    def start_searches(count):
        return [
            asyncio.create_task(service.search_entries(SearchQuery(offset=n, limit=1))) for n in range(count)
        ]

    assert [results.matches[0].name for results in await asyncio.gather(*start_searches(40))] == [
        f"t{n}" for n in range(40)
    ]
    pid = get_search_pid()
    os.kill(pid, signal.SIGSTOP)
    abandoned, *waiting, over_limit = start_searches(41)
    with pytest.raises(Unavailable, match="busy"):
        await over_limit
    abandoned.cancel()
    os.kill(pid, signal.SIGKILL)
    assert {type(result) for result in await asyncio.gather(*waiting, return_exceptions=True)} == {
        Unavailable
    }
    assert (await service.search_entries(SearchQuery())).total == 40
    await services.aclose()


async def test_search_process_error_is_logged_without_values(open_index, caplog):
    index = open_index()
    services = Services(index)
    store_entries(index, [WEATHER])
    await services.search_indexer.update_snapshot()
    with index.db.write() as connection:
        connection.execute("UPDATE catalogue_entry_versions SET body = ?", (b'{"name": "secret"}',))
    with pytest.raises(Unavailable, match="search process failed"):
        await services.search.search_entries(SearchQuery("secret weather"))
    await services.aclose()
    [cause] = caplog.messages
    assert "ValidationError at" in cause and "matches.py" in cause and "secret" not in cause


async def test_get_entry_returns_match_until_origin_expires(index, services, clock):
    service = services.search
    store_entries(index, [WEATHER], PEER, lifetime=60)
    await services.search_indexer.update_snapshot()
    [match] = (await service.search_entries(SearchQuery())).matches
    assert await service.get_entry(match.source_hub, match.id) == match
    with pytest.raises(NotFound):
        await service.get_entry("local", match.id)
    clock.advance(60)
    with pytest.raises(NotFound):
        await service.get_entry(match.source_hub, match.id)
