"""Catalogue builds: timestamps, caching, and identical output on all nodes."""

import asyncio
import gzip
import json
import os
from concurrent.futures import ThreadPoolExecutor

from firsthop.core.catalogue import serialize_entries, verify_catalogue
from firsthop.core.formatting import parse_time
from firsthop.core.limits import DAY, HOUR
from firsthop.index.catalogue import local_entries
from firsthop.index.catalogue.builds import publish_catalogue
from firsthop.index.catalogue.jobs import create_catalogue_jobs
from firsthop.index.catalogue.update import open_update
from firsthop.index.services import Services
from firsthop.store import entry_store
from tests.support.catalogue_simulator import create_entry
from tests.support.search import store_entries


def add_documents(index, *documents):
    return local_entries.add_entries(index, serialize_entries(documents))


async def fetch_served_catalogue(services):
    response = await services.catalogue_cache.get_response("capabilities", False)
    return verify_catalogue(response.body, services.index.identity.keys[0].public)


async def test_new_index_serves_an_empty_signed_catalogue(services):
    assert (await fetch_served_catalogue(services)).entries == []


async def test_timestamp_increases_on_every_change_even_if_clock_decreases(index, services, clock):
    timestamps = []
    for number, step in enumerate([0, 0, -HOUR, 0, 2 * HOUR]):
        clock.advance(step)
        add_documents(index, create_entry(str(number)))
        timestamps.append(parse_time((await fetch_served_catalogue(services)).generated_at))
    assert timestamps == sorted(set(timestamps))
    assert timestamps[-1] == int(clock())


async def test_catalogue_is_resigned_only_after_twelve_hours(index, services, clock):
    add_documents(index, create_entry())
    first = await fetch_served_catalogue(services)
    clock.advance(HOUR)
    add_documents(index, create_entry())
    assert await fetch_served_catalogue(services) == first
    clock.advance(DAY / 2)
    renewed = await fetch_served_catalogue(services)
    assert (parse_time(renewed.generated_at), renewed.entries) == (int(clock()), first.entries)


async def test_restored_index_renews_timestamp(index, services, clock):
    await fetch_served_catalogue(services)
    clock.advance(HOUR)
    with index.db.write() as connection:
        index.mark_recovery_pending(connection)
    assert parse_time((await fetch_served_catalogue(services)).generated_at) == int(clock())


async def test_nodes_serve_the_same_bytes(index, services, open_index, clock):
    other_node = Services(open_index(index.settings.data))
    add_documents(index, create_entry())
    for compressed in (False, True):
        response = await services.catalogue_cache.get_response("tools", compressed)
        clock.advance(5)
        assert await other_node.catalogue_cache.get_response("tools", compressed) == response
    await other_node.aclose()


async def test_job_publishes_entries_stored_by_crashed_command(index, services):
    add_documents(index, create_entry("first"))
    with open_update(index) as update:
        update.add_entries(serialize_entries([create_entry("second")]))
        with update.commit():
            pass
    assert len(await fetch_served_catalogue(services)) == 1
    await asyncio.gather(*(job.run() for job in create_catalogue_jobs(index, services.sources)))
    assert len(await fetch_served_catalogue(services)) == 2


async def test_concurrent_writers_lose_no_entries(index, services):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: add_documents(index, create_entry(str(number))), range(20)))
    assert len(await fetch_served_catalogue(services)) == publish_catalogue(index).entry_count == 20


async def test_local_catalogue_excludes_peer_entries(index, services):
    store_entries(index, [create_entry("remote")], "https://peer.example")
    add_documents(index, create_entry("local"))
    assert (await fetch_served_catalogue(services)).entries == [create_entry("local")]


async def test_large_catalogue_cache_files_are_recreated_and_evicted(index, services):
    add_documents(
        index, *(create_entry(str(number), description=f"{number} " * 200_000) for number in range(20))
    )
    catalogue = services.catalogue_cache
    plain_path, gzip_path = [
        (await catalogue.get_response("tools", compressed)).body for compressed in (False, True)
    ]
    body = plain_path.read_bytes()
    assert gzip.decompress(gzip_path.read_bytes()) == body
    assert len(verify_catalogue(body, index.identity.keys[0].public)) == 20
    plain_path.unlink()
    os.utime(gzip_path, (0, 0))
    assert (await catalogue.get_response("tools", False)).body.read_bytes() == body
    assert not gzip_path.exists()


async def test_version_changes_only_with_the_entries(index):
    def replace_documents(*documents):
        changes = store_entries(index, documents, "https://peer.example")
        with index.db.read() as connection:
            origin = entry_store.get_origin(connection, "https://peer.example")
            bodies = [entry.body for entry in entry_store.stream_entries(connection, origin.origin)]
        assert list(map(json.loads, bodies)) == list(documents)
        assert (origin.entry_count, origin.size) == (len(bodies), sum(map(len, bodies)))
        return changes, origin.version

    _, first = replace_documents(create_entry("a"), create_entry("b"))
    assert replace_documents(create_entry("a"), create_entry("b")) == ((0, 0, 0), first)
    changes, second = replace_documents(create_entry("a", price=1), create_entry("a", price=2))
    assert changes == (1, 1, 1) and second != first
