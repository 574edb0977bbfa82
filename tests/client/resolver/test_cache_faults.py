"""The cache under faults and races that only the registry simulator can produce."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from firsthop import AsyncResolver, Policy, PrivateKey, Revoked
from firsthop.demo.sandbox import SiteResponse
from tests.support.registry_simulator import create_card
from tests.support.system import wait_until

SUBJECT, CARD_URL = "orders@moon.example", "https://cards.example/orders.json"


def block_next_response(registry, path):
    """Block the next response for `path`. Return the events `reached` and `release`."""
    reached, release = threading.Event(), threading.Event()

    def delay_response(response):
        del registry.response_overrides[path]
        reached.set()
        release.wait(60)
        return response

    registry.response_overrides[path] = delay_response
    return reached, release


def test_feed_gap_invalidates_cache(resolver, registry, binding, clock):
    resolver.resolve(SUBJECT)
    registry.override_response(registry.create_feed_response(since=registry.position, gap=True), "/feed")
    clock.advance(1)
    assert not resolver.resolve(SUBJECT).cached


def test_cached_entry_is_not_used_while_index_is_down(resolver, registry, binding, clock, get_resolve_error):
    resolver.resolve(SUBJECT)
    for path in ("/feed", "/resolve"):
        registry.override_response(SiteResponse(status=503), path)
    clock.advance(1)
    assert get_resolve_error(resolver) == "unavailable/http-status"
    registry.response_overrides.clear()
    assert resolver.resolve(SUBJECT).cached


@pytest.mark.parametrize("fault", ["another key", "replayed", "backwards", "malformed"])
def test_invalid_feed_does_not_revalidate_cache(resolver, registry, binding, clock, get_resolve_error, fault):
    resolver.resolve(SUBJECT)
    since, keys = registry.position, registry.keys
    registry.keys = [PrivateKey.generate()] if fault == "another key" else keys
    members = {"replayed": {"since": None}, "backwards": {"position": 0}}.get(fault, {})
    registry.override_response(
        SiteResponse(b"{}")
        if fault == "malformed"
        else registry.create_feed_response(**{"since": since} | members),
        "/feed",
    )
    registry.keys = keys
    registry.update_target(binding, status="revoked")
    clock.advance(1)
    assert get_resolve_error(resolver) == "revoked"
    registry.override_response(SiteResponse(status=304), "/feed")
    assert get_resolve_error(resolver) == "revoked"


def test_registry_without_feed_is_queried_each_time_but_descriptor_is_cached(
    resolver, sandbox, registry, binding
):
    registry.override_response(SiteResponse(status=404), "/feed")
    assert [resolver.resolve(SUBJECT).cached for _ in range(3)] == [False] * 3
    assert (len(registry.get_requests("/resolve")), len(registry.get_requests("/feed"))) == (3, 1)
    assert sum(request.url == CARD_URL for request in sandbox.site.requests) == 1


def test_feed_age_is_measured_from_request_time(resolver, registry, binding, clock, get_resolve_error):
    resolver.resolve(SUBJECT)

    def delay_feed(response):
        del registry.response_overrides["/feed"]
        registry.update_target(binding, status="revoked")
        clock.advance(1.5)
        return response

    registry.response_overrides["/feed"] = delay_feed
    clock.advance(1)
    assert get_resolve_error(resolver) == "revoked"


def test_feed_change_invalidates_in_flight_response(resolver, registry, binding, clock):
    other_subject = registry.publish_binding("payroll@moon.example", CARD_URL).subject
    resolver.resolve(other_subject)
    clock.advance(0.6)
    reached, release = block_next_response(registry, "/resolve")
    with ThreadPoolExecutor(1) as pool:
        in_flight = pool.submit(resolver.resolve, SUBJECT)
        reached.wait(60)
        registry.update_target(binding, status="revoked")
        clock.advance(0.6)
        assert resolver.resolve(other_subject).cached
        release.set()
        assert isinstance(in_flight.exception(), Revoked)


@pytest.mark.parametrize("has_feed", [True, False])
def test_revocation_during_slow_fetch_is_detected(
    resolver, sandbox, registry, binding, clock, get_resolve_error, has_feed
):
    def delay_response(_):
        registry.update_target(binding, status="revoked")
        clock.advance(3)
        return SiteResponse(create_card())

    if not has_feed:
        registry.override_response(SiteResponse(status=404), "/feed")
    sandbox.site.set_handler(CARD_URL, delay_response)
    assert get_resolve_error(resolver) == "revoked"


def test_slow_index_without_feed_resolves(resolver, registry, binding, clock):
    registry.override_response(SiteResponse(status=404), "/feed")
    registry.response_overrides["/resolve"] = lambda response: clock.advance(2) or response
    assert resolver.resolve(SUBJECT).signed


def test_invalid_response_is_not_cached(resolver, registry, binding, clock, get_resolve_error):
    resolver.resolve(SUBJECT)
    renewed = registry.update_target(binding)
    registry.override_response(
        SiteResponse(registry.create_lookup_response(renewed).body.replace(b"orders.json", b"evil.json"))
    )
    clock.advance(1)
    assert [get_resolve_error(resolver), get_resolve_error(resolver)] == ["unverifiable/bad-signature"] * 2
    registry.response_overrides.clear()
    assert resolver.resolve(SUBJECT).target.target_url == CARD_URL


@pytest.fixture
async def async_resolver(sandbox, registry, clock):
    options = {"network": sandbox.network, "clock": clock, "policy": Policy(paths="registry-only")}
    async with AsyncResolver(registry.url, **options) as resolver:
        yield resolver


async def test_coalesced_request_survives_first_caller_cancellation(async_resolver, registry, binding):
    reached, release = block_next_response(registry, "/resolve")
    first, *others = [asyncio.create_task(async_resolver.resolve(SUBJECT)) for _ in range(10)]
    await asyncio.to_thread(reached.wait, 60)
    first.cancel()
    await asyncio.sleep(0)
    release.set()
    assert all(resolution.signed for resolution in await asyncio.gather(*others))
    assert (first.cancelled(), len(registry.get_requests("/resolve"))) == (True, 1)


async def test_last_caller_cancellation_cancels_all_tasks(async_resolver, registry, binding):
    previous_tasks = asyncio.all_tasks()
    reached, release = block_next_response(registry, "/resolve")
    resolve_task = asyncio.create_task(async_resolver.resolve(SUBJECT))
    await asyncio.to_thread(reached.wait, 60)
    new_tasks = asyncio.all_tasks() - previous_tasks
    resolve_task.cancel()
    await asyncio.to_thread(wait_until, lambda: all(task.done() for task in new_tasks), 5)
    release.set()
    assert (await async_resolver.resolve(SUBJECT)).signed
