"""Failover between an index and its replicas."""

import threading

import pytest

from firsthop import Limits, MalformedRequest, Resolver, Unavailable
from firsthop.client.pins import PinStore
from firsthop.client.resolver.config import create_index_configs, parse_replica_arguments
from firsthop.core.keys import PrivateKey
from firsthop.demo.sandbox import SiteResponse
from tests.support.registry_simulator import RegistrySimulator, create_card

SUBJECT, REPLICA_URL = "orders@moon.example", "https://replica.example"
PATHS = ("/resolve", "/feed", "/revocation-check", "/.well-known/agent-marketplace")


@pytest.fixture
def replica(sandbox, clock, registry, binding):
    simulator = RegistrySimulator(sandbox, clock, REPLICA_URL)
    replicate_state(registry, simulator)
    return simulator


@pytest.fixture
def resolver(create_resolver, replica):
    return create_resolver(paths="registry-only", index_replicas=[replica.url], index_token="secret")


def replicate_state(registry, replica):
    replica.keys, replica.targets, replica.position = registry.keys, dict(registry.targets), registry.position


def fail_requests(simulator, status=503):
    for path in PATHS:
        simulator.override_response(SiteResponse(status=status), path)


def test_replica_is_not_contacted_while_the_index_responds(resolver, replica):
    resolver.resolve(SUBJECT)
    assert [request for path in PATHS for request in replica.get_requests(path)] == []


@pytest.mark.parametrize("status", [500, 502, 503])
def test_first_contact_through_a_replica_pins_the_key_for_the_index(resolver, registry, replica, status):
    fail_requests(registry, status)
    assert resolver.resolve(SUBJECT).source == registry.url
    assert [(pin.index, pin.public_key) for pin in PinStore().list_pins()] == [
        (registry.url, registry.keys[0].public)
    ]
    assert replica.get_requests("/resolve")[0].headers["Authorization"] == "Bearer secret"
    assert registry.get_requests("/resolve") == []


def test_cache_is_revalidated_and_invalidated_by_a_replica(
    resolver, registry, replica, binding, clock, get_resolve_error
):
    resolver.resolve(SUBJECT)
    fail_requests(registry)
    clock.advance(2)
    assert resolver.resolve(SUBJECT).cached
    replica.update_target(binding, status="revoked")
    clock.advance(2)
    assert get_resolve_error(resolver) == "revoked"


def test_hanging_index_is_bypassed_within_the_timeout(create_resolver, registry, replica):
    release_event = threading.Event()
    for path in PATHS:
        registry.response_overrides[path] = lambda response: release_event.wait(60) and response
    resolver = create_resolver(paths="registry-only", index_replicas=replica.url, limits=Limits())
    try:
        assert resolver.resolve(SUBJECT).signed
    finally:
        release_event.set()


def test_revocation_check_fails_over(create_resolver, sandbox, registry, replica, get_resolve_error):
    card_url = "https://moon.example/.well-known/agent-card.json"
    sandbox.site.put(card_url, create_card())
    target = registry.publish_binding("moon.example", card_url)
    replicate_state(registry, replica)
    fail_requests(registry)
    assert create_resolver(index_replicas=[replica.url]).resolve("moon.example").path == "direct"
    replica.update_target(target, status="revoked")
    assert get_resolve_error(create_resolver(index_replicas=[replica.url]), "moon.example") == "revoked"


def test_lagging_replica_is_unavailable_not_a_rollback(create_resolver, resolver, registry, replica, binding):
    registry.update_target(binding)
    create_resolver(paths="registry-only").resolve(SUBJECT)
    fail_requests(registry)
    with pytest.raises(Unavailable, match=f"HTTP 503; replica {REPLICA_URL}: it is behind"):
        resolver.resolve(SUBJECT)
    registry.response_overrides.clear()
    assert resolver.resolve(SUBJECT).signed


def test_rollback_of_the_index_itself_is_reported(
    create_resolver, resolver, registry, binding, get_resolve_error
):
    registry.update_target(binding)
    create_resolver(paths="registry-only").resolve(SUBJECT)
    registry.override_response(registry.create_lookup_response(binding))
    assert get_resolve_error(resolver) == "stale/rollback"


def test_replica_with_another_key_is_rejected(
    create_resolver, resolver, registry, replica, get_resolve_error
):
    create_resolver(paths="registry-only").resolve(SUBJECT)
    replica.keys = [PrivateKey.generate()]
    fail_requests(registry)
    assert get_resolve_error(resolver) == "unverifiable/key-changed"


def test_refusal_is_not_retried_at_a_replica(resolver, registry, replica, binding, get_resolve_error):
    registry.update_target(binding, status="revoked")
    assert get_resolve_error(resolver) == "revoked"
    assert replica.get_requests("/resolve") == []


def test_command_takes_replicas(cli, sandbox, registry, replica):
    fail_requests(registry)
    arguments = ("--index", registry.url, "--index-replica", replica.url, *sandbox.client_arguments)
    assert cli("resolve", SUBJECT, "--no-fetch", "--json", *arguments).json["source"] == registry.url


def test_replicas_are_read_from_the_environment(monkeypatch):
    monkeypatch.setenv("FIRSTHOP_INDEX", "a.example b.example")
    monkeypatch.setenv("FIRSTHOP_INDEX_REPLICA", "b.example=c.example https://b.example/=d.example")
    assert [index.replicas for index in create_index_configs(None, None, None)] == [
        (),
        ("https://c.example", "https://d.example"),
    ]


@pytest.mark.parametrize(
    ("replicas", "expected_message"),
    [
        (["c.example"], "specify their index"),
        (["c.example=d.example"], "not among the configured indexes"),
        (["a.example=c.example", "d.example"], "like the others"),
    ],
)
def test_replicas_without_an_index_are_rejected(replicas, expected_message):
    with pytest.raises(MalformedRequest, match=expected_message):
        Resolver(["a.example", "b.example"], index_replicas=parse_replica_arguments(replicas))
