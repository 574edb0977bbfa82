"""Crawls of admitted peers that change, fail verification, return errors or stall."""

import asyncio
import gzip
import threading

import pytest

from firsthop.core.errors import MalformedRequest, NotFound, Unavailable
from firsthop.core.limits import DAY, HOUR
from firsthop.demo.sandbox import SiteResponse
from firsthop.store import peer_store
from firsthop.store.entry_writer import EntryWriter
from tests.support.catalogue_simulator import CatalogueSimulator, create_entry
from tests.support.federation import wait_until_async


def get_failed_check(peer):
    [check] = [check.name for check in peer.checks if check.passed is False]
    return check, peer.condition


@pytest.mark.parametrize("array", ["capabilities", "tools"])
async def test_each_verified_catalogue_replaces_the_peers_entries(local_index, sandbox, array):
    hub = CatalogueSimulator(
        sandbox, "https://shared.example/hub", [create_entry("old"), create_entry("kept")], array=array
    )
    assert (await local_index.admit_peer(hub)).searchable
    hub.entries = [create_entry("kept"), create_entry("new")]
    hub.sign_documents()
    assert (await local_index.peers.crawl_peer(hub.url)).entry_count == 2
    assert local_index.list_entry_names(hub) == ["kept", "new"]


async def test_reexported_entries_are_skipped(local_index, hub):
    sources = {"local": "local", "spelled": "https://HUB.example/", "other": "https://b.example", "odd": [1]}
    hub.entries = [
        create_entry("plain"),
        *(create_entry(name, source_hub=source) for name, source in sources.items()),
    ]
    hub.sign_documents()
    await local_index.admit_peer(hub)
    assert local_index.list_entry_names(hub) == ["local", "plain", "spelled"]


async def test_crawler_header_is_sent_in_both_namings(local_index, hub, sandbox):
    await local_index.admit_peer(hub)
    headers = sandbox.site.requests[0].headers
    assert headers["Agent-Marketplace-Crawler"] == headers["X-AIMarket-Crawler"] == "https://index.example"


async def test_scheduled_crawl_runs_once_per_interval_with_conditional_requests(local_index, hub, clock):
    await local_index.admit_peer(hub)
    before = local_index.get_origin(hub)
    await local_index.run_jobs()
    clock.advance(HOUR)
    await local_index.run_jobs()
    assert hub.statuses[2:] == [("discovery", 304), ("catalogue", 304)]
    assert local_index.get_origin(hub) == before._replace(verified_at=clock(), expires_at=clock() + 48 * HOUR)


async def test_resigned_catalogue_does_not_rewrite_entries(local_index, hub, clock, monkeypatch):
    await local_index.admit_peer(hub)
    version = local_index.get_origin(hub).version
    monkeypatch.delattr(EntryWriter, "replace_entries")
    hub.sign_documents(clock() + 60)
    peer = await local_index.peers.crawl_peer(hub.url)
    assert (peer.condition, peer.pin.newest) == ("ok", hub.catalogue["generated_at"])
    assert (local_index.get_origin(hub).version, peer.entry_count) == (version, 1)


FAULTS = {
    ("signature", "bad-signature"): lambda hub, now: hub.catalogue["capabilities"].append(
        create_entry("forged")
    ),
    ("signature", "unsigned"): lambda hub, now: hub.catalogue.update(signature="c2ln"),
    ("signature", "bad-catalogue"): lambda hub, now: setattr(hub, "catalogue", b"[" * 100_000),
    ("freshness", "rollback"): lambda hub, now: hub.sign_documents(now - HOUR),
    ("freshness", "ahead"): lambda hub, now: hub.sign_documents(now + DAY),
    ("key", "key-changed"): lambda hub, now: hub.rotate_key(),
    ("discovery", "bad-discovery"): lambda hub, now: setattr(hub, "discovery", b"<html>"),
    ("discovery", "unknown-version"): lambda hub, now: hub.discovery.update(protocol_versions=["v9"]),
    ("fetch", "http-status"): lambda hub, now: setattr(
        hub, "catalogue", SiteResponse("", 302, {"Location": "/"})
    ),
    ("address", "blocked-address"): lambda hub, now: hub.discovery.update(catalogue_url="https://[::1]/c"),
}


@pytest.mark.parametrize("fault", FAULTS, ids="-".join)
async def test_failed_crawl_reports_check_and_keeps_previous_state(local_index, hub, clock, fault):
    verified_peer, origin = await local_index.admit_peer(hub), local_index.get_origin(hub)
    clock.advance(60)
    hub.entries = [create_entry("changed")]
    hub.sign_documents()
    FAULTS[fault](hub, clock())
    peer = await local_index.peers.crawl_peer(hub.url)
    assert get_failed_check(peer) == fault
    assert (peer.verified_at, peer.pin.key) == (verified_peer.verified_at, verified_peer.pin.key)
    assert (local_index.get_origin(hub), local_index.list_entry_names(hub)) == (origin, ["translate"])


async def test_changed_key_is_recorded_and_requires_acceptance(local_index, hub):
    old_key = (await local_index.admit_peer(hub)).pin.key
    hub.entries = [create_entry("new")]
    hub.rotate_key()
    peer = await local_index.peers.crawl_peer(hub.url)
    assert (peer.pin.key, peer.offered_key) == (old_key, hub.key.public.base64)
    assert peer.offered_key in peer.pin.refused[0].document
    peer = await local_index.peers.accept_key(hub.url)
    assert (peer.condition, peer.pin.key, local_index.list_entry_names(hub)) == (
        "ok",
        hub.key.public.base64,
        ["new"],
    )


async def test_accepting_one_key_does_not_accept_later_key(local_index, hub):
    await local_index.admit_peer(hub)
    hub.rotate_key()
    presented_key = hub.key.public
    await local_index.peers.crawl_peer(hub.url)
    hub.rotate_key()
    await local_index.peers.crawl_peer(hub.url)
    with pytest.raises(MalformedRequest, match="several keys"):
        await local_index.peers.accept_key(hub.url)
    peer = await local_index.peers.accept_key(hub.url, presented_key)
    assert (peer.pin.key, peer.condition) == (presented_key.base64, "key-changed")


async def test_reset_time_accepts_rollback(local_index, hub, clock):
    await local_index.admit_peer(hub)
    hub.sign_documents(clock() - HOUR)
    assert (await local_index.peers.crawl_peer(hub.url)).condition == "rollback"
    assert (await local_index.peers.reset_time(hub.url)).condition == "ok"


async def test_304_response_does_not_extend_expired_catalogue(local_index, hub, clock):
    hub.sign_documents(clock() - 7 * DAY + 2 * HOUR)
    await local_index.admit_peer(hub)
    clock.advance(3 * HOUR)
    peer = await local_index.peers.crawl_peer(hub.url)
    assert hub.statuses[-1] == ("catalogue", 304)
    assert (peer.condition, peer.searchable) == ("too-old", False)
    assert local_index.get_origin(hub).expires_at < clock()


async def test_entries_of_failing_peer_expire_and_return_on_recovery(local_index, hub, clock):
    await local_index.admit_peer(hub)
    catalogue, hub.catalogue = hub.catalogue, SiteResponse("", 500)
    clock.advance(47 * HOUR)
    await local_index.run_jobs()
    assert local_index.list_entry_names(hub) == ["translate"]
    clock.advance(HOUR)
    await local_index.run_jobs()
    assert (local_index.list_entry_names(hub), local_index.get_origin(hub)) == ([], None)
    hub.catalogue = catalogue
    clock.advance(60)
    await local_index.run_jobs()
    assert local_index.list_entry_names(hub) == ["translate"]


async def test_failing_peer_is_retried_with_exponential_backoff(local_index, hub, clock):
    hub.discovery = SiteResponse("", 503)
    await local_index.peers.add_peer(hub.url, trusted=True, admit=True)
    request_counts = []
    for _ in range(7):
        clock.advance(5)
        await local_index.run_jobs()
        request_counts.append(len(hub.statuses))
    assert request_counts == [2, 2, 3, 3, 3, 3, 4]


async def test_error_during_save_keeps_previous_entries(local_index, hub, monkeypatch):
    before = await local_index.admit_peer(hub)
    hub.entries = [create_entry("new")]
    hub.sign_documents()

    def raise_disk_error(*_):
        raise Unavailable("the disk is full")

    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(peer_store, "save_peer", raise_disk_error)
        await local_index.peers.crawl_peer(hub.url)
    assert (local_index.list_entry_names(hub), await local_index.peers.get_peer(hub.url)) == (
        ["translate"],
        before,
    )
    await local_index.peers.crawl_peer(hub.url)
    assert local_index.list_entry_names(hub) == ["new"]


@pytest.fixture
def stall_peer(sandbox):
    """Return a function that blocks a peer's catalogue responses until `stall_peer.release()`."""
    released, blocked_urls = threading.Event(), []

    def block_responses(hub):
        def handle_request(_):
            blocked_urls.append(hub.url)
            released.wait(30)
            return SiteResponse(hub.catalogue)

        sandbox.site.set_handler(hub.url + "/catalogue", handle_request)

    block_responses.release, block_responses.blocked_urls = released.set, blocked_urls
    yield block_responses
    released.set()


async def test_a_peer_removed_during_its_crawl_stays_removed(local_index, hub, clock, stall_peer):
    await local_index.admit_peer(hub)
    hub.entries = [create_entry("late")]
    hub.sign_documents()
    stall_peer(hub)
    clock.advance(HOUR)
    cycle = asyncio.create_task(local_index.run_jobs())
    await wait_until_async(lambda: stall_peer.blocked_urls)
    await local_index.peers.remove_peer(hub.url)
    assert local_index.get_origin(hub) is None
    stall_peer.release()
    await cycle
    assert (local_index.get_origin(hub), await local_index.get_admission_statuses()) == (None, {})
    with pytest.raises(NotFound):
        await local_index.peers.crawl_peer(hub.url)


async def test_stalled_peer_does_not_delay_others_across_cycles(
    create_harness, sandbox, hub, clock, stall_peer
):
    local_index, slow = (
        create_harness({"crawl_interval": 0.05}),
        CatalogueSimulator(sandbox, "https://a-slow.example"),
    )
    await local_index.admit_peer(slow)
    await local_index.admit_peer(hub)
    stall_peer(slow)
    clock.advance(1)
    cycle = asyncio.create_task(local_index.run_jobs())
    await wait_until_async(
        lambda: stall_peer.blocked_urls and local_index.get_origin(hub).verified_at == clock()
    )
    hub.entries = [create_entry("next")]
    hub.sign_documents()
    clock.advance(1)
    await wait_until_async(lambda: local_index.list_entry_names(hub) == ["next"])
    assert not cycle.done()
    stall_peer.release()
    await cycle


async def test_failing_peers_do_not_use_concurrency_of_healthy_peers(
    create_harness, sandbox, hub, clock, stall_peer
):
    local_index = create_harness({"crawl_concurrency": 1, "crawl_interval": 0.05})
    slow = CatalogueSimulator(sandbox, "https://slow.example")
    slow.catalogue = b""
    await local_index.peers.add_peer(slow.url, trusted=True, admit=True)
    stall_peer(slow)
    clock.advance(60)
    await local_index.admit_peer(hub)
    cycle = asyncio.create_task(local_index.jobs["crawl-admitted-peers"]())
    await wait_until_async(lambda: stall_peer.blocked_urls)
    clock.advance(HOUR)
    await wait_until_async(lambda: local_index.get_origin(hub).verified_at == clock())
    stall_peer.release()
    await cycle


async def test_slow_peer_times_out(create_harness, hub):
    hub.catalogue = SiteResponse(hub.catalogue, delay=30)
    peer = await create_harness({"catalogue_fetch_seconds": 0.1}).peers.add_peer(hub.url, trusted=True)
    assert get_failed_check(peer) == ("fetch", "timeout")


async def test_oversized_catalogues_are_rejected_without_affecting_others(
    create_harness, sandbox, hub, clock
):
    local_index = create_harness({"peer_catalogue_bytes": 80_000, "peer_catalogue_entries": 300})
    large = CatalogueSimulator(sandbox, "https://large.example", [create_entry(f"n{n}") for n in range(300)])
    many = CatalogueSimulator(sandbox, "https://many.example", [create_entry(f"n{n}") for n in range(301)])
    bomb = CatalogueSimulator(sandbox, "https://bomb.example")
    bomb.catalogue = SiteResponse(gzip.compress(b" " * 10_000_000), headers={"Content-Encoding": "gzip"})
    for simulator in (bomb, many, large, hub):
        await local_index.peers.add_peer(simulator.url, trusted=True, admit=True)
    crawled = {
        peer.url: (peer.condition, peer.entry_count)
        for peer in await local_index.peers.crawl_admitted_peers()
    }
    assert crawled == {
        bomb.url: ("too-large", 0),
        many.url: ("bad-catalogue", 0),
        large.url: ("ok", 300),
        hub.url: ("ok", 1),
    }


async def test_http_worker_defers_large_catalogue_to_jobs(create_harness, sandbox):
    local_index = create_harness({"peer_catalogue_bytes": 80_000})
    hub = CatalogueSimulator(sandbox, entries=[create_entry(f"n{n}") for n in range(300)])
    peer = await local_index.services.create_peer_manager().add_peer(hub.url, trusted=False, admit=True)
    assert (peer.condition, local_index.list_entry_names(hub)) == ("unchecked", [])
    await local_index.run_jobs()
    assert len(local_index.list_entry_names(hub)) == 300


async def test_large_catalogues_are_downloaded_serially(create_harness, sandbox, clock, monkeypatch):
    local_index = create_harness({"peer_catalogue_bytes": 80_000})
    hubs = [CatalogueSimulator(sandbox, f"https://h{n}.example") for n in range(4)]
    for hub in hubs:
        await local_index.admit_peer(hub)
        hub.entries = [create_entry(f"n{n}") for n in range(300)]
        hub.sign_documents()
    replace_entries, downloads = EntryWriter.replace_entries, []

    def count_downloads(*arguments):
        downloads.append(sum(hub.statuses.count(("catalogue", 200)) == 3 for hub in hubs))
        return replace_entries(*arguments)

    monkeypatch.setattr(EntryWriter, "replace_entries", count_downloads)
    clock.advance(HOUR)
    await local_index.run_jobs()
    assert downloads == [1, 2, 3, 4]


async def test_peers_over_cycle_limit_are_crawled_in_next_cycle(create_harness, sandbox, clock):
    local_index = create_harness({"peers_per_cycle": 2})
    hubs = [CatalogueSimulator(sandbox, f"https://h{n}.example") for n in range(3)]
    for hub in hubs:
        await local_index.admit_peer(hub)
    clock.advance(HOUR)
    for expected in (2, 3):
        await local_index.run_jobs()
        assert sum(local_index.get_origin(hub).verified_at == clock() for hub in hubs) == expected


async def test_peer_text_with_nul_and_wrong_types_is_stored(local_index, hub):
    hub.entries = [
        create_entry("nul\0", product_id={"a": 1}, capability_id=[2**70], price_per_call_usd="free")
    ]
    hub.sign_documents()
    hub.discovery["name"] = "\0" + "x" * 5000
    assert len((await local_index.admit_peer(hub)).name) == 200
    assert local_index.list_entry_names(hub) == ["nul\0"]
