"""The cache against a real index. The resolver has a fake clock, and its requests pass through a proxy."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from msgspec.structs import replace

from firsthop import Limits, Policy, PrivateKey, Publisher, Revoked
from firsthop.client.pins import PinStore
from firsthop.demo.sandbox import SiteResponse
from tests.support.publishing import publish_domain_proof
from tests.support.registry_simulator import CARD, MCP, create_card

PROXY_URL, CARD_URL = "https://index.example", "https://cards.example/orders.json"
DOMAIN_NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def sandbox(sandbox_module):
    return sandbox_module


@pytest.fixture(scope="module")
def server(serve_module, sandbox):
    """A real index, to which the sandbox forwards the requests for PROXY_URL, recording them."""
    server = serve_module(*sandbox.server_arguments)

    def forward_request(request):
        connection = HTTPConnection(urlsplit(server.url).netloc, timeout=60)
        names = ("Content-Type", "Accept", "If-None-Match")
        headers = {name: request.headers[name] for name in names if name in request.headers}
        try:
            connection.request(request.method, request.url.removeprefix(PROXY_URL), request.body, headers)
            response = connection.getresponse()
            return SiteResponse(response.read(), response.status)
        finally:
            connection.close()

    for path in ("/resolve", "/feed"):
        sandbox.site.set_handler(PROXY_URL + path, forward_request)
    return server


@pytest.fixture
def domain():
    return f"domain{next(DOMAIN_NUMBERS)}.example"


@pytest.fixture
def publisher(server, sandbox, domain):
    with Publisher(server.url, PrivateKey.generate()) as publisher:
        publish_domain_proof(sandbox, domain, server.url, publisher.did)
        yield publisher


@pytest.fixture
def subject(sandbox, publisher, domain):
    """An agent name that is bound to CARD_URL."""
    sandbox.site.put(CARD_URL, create_card())
    sandbox.site.requests.clear()
    return publisher.publish(f"orders@{domain}", CARD_URL, CARD).subject


@pytest.fixture
def create_resolver(create_resolver, server, subject):
    index_key = PinStore().get_key(server.url).base64
    return partial(create_resolver, PROXY_URL, index_key=index_key)


def test_cache_hit_within_one_second_sends_no_request(resolver, sandbox, subject, clock):
    assert not resolver.resolve(subject).cached
    request_count = len(sandbox.site.requests)
    clock.advance(0.9)
    assert resolver.resolve(f"{subject.upper()}.").cached
    assert len(sandbox.site.requests) == request_count


def test_one_conditional_request_revalidates_all_entries(resolver, sandbox, publisher, domain, clock):
    targets = [publisher.publish(f"a{number}@{domain}", CARD_URL, CARD) for number in range(5)]
    for target in targets:
        resolver.resolve(target.subject, fetch=False)
    request_count = len(sandbox.site.requests)
    clock.advance(30)
    assert all(resolver.resolve(target.subject, fetch=False).cached for target in targets)
    [feed_request] = sandbox.site.requests[request_count:]
    assert feed_request.headers["If-None-Match"] == f'"{targets[-1].revision}"'


def test_revocation_invalidates_only_its_entry(resolver, publisher, domain, subject, clock):
    other_subject = publisher.publish(f"payroll@{domain}", CARD_URL, CARD).subject
    resolver.resolve(subject)
    resolver.resolve(other_subject)
    publisher.revoke(subject, successor="shop@moon.example")
    clock.advance(1)
    with pytest.raises(Revoked) as error_info:
        resolver.resolve(subject)
    assert error_info.value.successor == "shop@moon.example"
    assert resolver.resolve(other_subject).cached


def test_supersession_and_new_sibling_invalidate_entry(resolver, publisher, subject, clock):
    resolver.resolve(subject, fetch=False)
    for url, target_type in [("https://cards.example/2.json", CARD), ("https://cards.example/3", MCP)]:
        publisher.publish(subject, url, target_type)
        clock.advance(1)
        assert resolver.resolve(subject, fetch=False).target.target_url == url


def test_ttl_expires_entry_and_descriptor(resolver, sandbox, publisher, subject, clock):
    publisher.publish(subject, CARD_URL, CARD, ttl=100)
    resolver.resolve(subject)
    sandbox.site.put(CARD_URL, create_card("Renamed"))
    clock.advance(99)
    assert resolver.resolve(subject).descriptor.name == "Orders"
    clock.advance(1)
    assert resolver.resolve(subject).descriptor.name == "Renamed"


def test_backward_clock_step_forces_revalidation(resolver, publisher, subject, clock, get_resolve_error):
    resolver.resolve(subject)
    publisher.revoke(subject)
    clock.advance(-30)
    assert get_resolve_error(resolver, subject) == "revoked"


def test_caller_cannot_mutate_cached_resolution(resolver, subject):
    resolution = resolver.resolve(subject)
    resolution.descriptor.document["name"] = "Modified"
    resolution.to_json()["descriptor"]["document"].clear()
    with pytest.raises(AttributeError):
        resolution.target.target_url = "https://evil.example"
    cached_resolution = resolver.resolve(subject)
    assert (cached_resolution.cached, cached_resolution.descriptor.document) == (True, create_card())
    # Hashing fails if any nested value is mutable.
    assert hash(replace(cached_resolution, cached=False)) == hash(resolution)


def test_cache_key_includes_policy(resolver, sandbox, server, domain, subject, get_resolve_error):
    resolver.resolve(subject)
    publish_domain_proof(sandbox, domain, server.url, PrivateKey.generate().public.did)
    policy = Policy(paths="registry-only", recheck=True)
    assert get_resolve_error(resolver, subject, policy=policy) == "unverifiable/not-admitted"


def test_cache_is_bounded_in_entries_and_bytes(create_resolver, sandbox, publisher, domain, subject):
    resolver = create_resolver(paths="registry-only", limits=Limits(cache_entries=3))
    names = [publisher.publish(f"a{number}@{domain}", CARD_URL, CARD).subject for number in range(4)]
    for name in names:
        resolver.resolve(name)
    assert [resolver.resolve(name).cached for name in reversed(names)] == [True, True, True, False]
    sandbox.site.put(CARD_URL, create_card() | {"padding": "x" * 100_000})
    assert [resolver.resolve(subject).cached for _ in range(2)] == [False, False]


def test_concurrent_threads_share_one_request(resolver, sandbox, subject):
    with ThreadPoolExecutor(16) as pool:
        resolutions = list(pool.map(resolver.resolve, [subject] * 200))
    assert {resolution.endpoint.url for resolution in resolutions} == {"https://agents.example/orders"}
    assert sum(request.url == f"{PROXY_URL}/resolve" for request in sandbox.site.requests) == 1
