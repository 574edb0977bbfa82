"""Peer admission, and the restrictions on pending peers."""

import asyncio

import pytest

from firsthop.core.errors import MalformedRequest, NotFound, RateLimited, Unavailable, Unverifiable
from firsthop.core.limits import HOUR
from firsthop.demo.sandbox import SiteResponse
from firsthop.store import peer_store
from firsthop.store.peer_store import PeerRow
from tests.support.catalogue_simulator import CatalogueSimulator, create_entry
from tests.support.federation import create_dns_only_policy, wait_until_async


def list_admitted_urls(local_index):
    with local_index.index.db.read() as connection:
        return peer_store.list_admitted_urls(connection)


def list_crawler_urls(local_index):
    with local_index.index.db.read() as connection:
        return sorted(url for url, *_ in peer_store.list_crawlers(connection))


def propose_url(local_index, url):
    return local_index.services.admission.propose_peer(
        PeerRow(url, "pending", "announcement", local_index.index.clock())
    )


async def test_pending_peer_is_verified_and_previewed_but_not_searchable(create_harness, hub):
    local_index = create_harness(open_admission=True)
    hub.entries = [create_entry(f"n{n}") for n in range(30)]
    hub.sign_documents()
    hub.discovery["peers"] = ["https://third.example"]
    await propose_url(local_index, hub.url)
    await local_index.run_jobs()
    preview = await local_index.peers.get_preview(hub.url)
    assert [check.passed for check in preview.peer.checks] == [True] * 6
    assert (len(preview.entries), preview.peer.entry_count, preview.admitted) == (25, 30, False)
    assert (
        local_index.get_origin(hub),
        list_admitted_urls(local_index),
        await local_index.get_admission_statuses(),
    ) == (
        None,
        [],
        {hub.url: "pending"},
    )
    assert (await local_index.peers.admit_peer(hub.url)).searchable
    assert (len(local_index.list_entry_names(hub)), list_admitted_urls(local_index)) == (30, [hub.url])


async def test_preview_requires_valid_signature(local_index, hub):
    hub.catalogue["capabilities"].append(create_entry("forged"))
    await local_index.peers.add_peer(hub.url, trusted=True)
    preview = await local_index.peers.get_preview(hub.url)
    assert (preview.entries, preview.peer.condition, preview.peer.pin) == ([], "bad-signature", None)


async def test_admission_keeps_the_key_that_was_previewed(local_index, hub):
    await local_index.peers.add_peer(hub.url, trusted=True)
    hub.rotate_key()
    assert ((await local_index.peers.admit_peer(hub.url)).condition, local_index.list_entry_names(hub)) == (
        "key-changed",
        [],
    )


async def test_supplied_key_is_pinned(local_index, hub):
    expected = hub.key.public
    hub.rotate_key()
    assert (await local_index.peers.add_peer(hub.url, trusted=True, key=expected)).condition == "key-changed"


async def test_closed_admission_lists_candidates_without_contacting_them(local_index, hub, sandbox):
    hub.discovery["peers"] = ["https://third.example/.well-known/agent-marketplace", "https://index.example"]
    await local_index.admit_peer(hub)
    await local_index.run_jobs()
    overview = await local_index.peers.get_overview()
    assert [(candidate.url, candidate.listed_by) for candidate in overview.leads] == [
        ("https://third.example", hub.url)
    ]
    assert [peer.url for peer in overview.peers] == [hub.url]
    assert not [request for request in sandbox.site.requests if "third" in request.url]


async def test_open_admission_adds_candidates_up_to_crawl_depth(create_harness, sandbox):
    local_index = create_harness({"crawl_depth": 2}, open_admission=True)
    chain = [CatalogueSimulator(sandbox, f"https://h{n}.example") for n in range(4)]
    for n, hub in enumerate(chain[:-1]):
        hub.discovery["peers"] = [{"url": chain[n + 1].url}, chain[0].url, "HTTPS://Index.example:443/"]
    await local_index.admit_peer(chain[0])
    for parent, child in (chain[0:2], chain[1:3]):
        await local_index.run_jobs()
        peer = await local_index.peers.get_peer(child.url)
        assert (peer.standing, peer.introduced_by) == ("pending", parent.url)
        await local_index.peers.admit_peer(child.url)
    await local_index.run_jobs()
    assert await local_index.get_admission_statuses() == {hub.url: "admitted" for hub in chain[:3]}


async def test_only_operator_can_restore_removed_peer(create_harness, sandbox, hub):
    local_index, third = (
        create_harness(open_admission=True),
        CatalogueSimulator(sandbox, "https://third.example"),
    )
    hub.discovery["peers"] = [third.url]
    await local_index.admit_peer(hub)
    await local_index.admit_peer(third)
    await local_index.peers.remove_peer(third.url)
    await local_index.run_jobs()
    assert not await propose_url(local_index, third.url)
    assert await local_index.get_admission_statuses() == {hub.url: "admitted"}
    await local_index.admit_peer(third)
    assert local_index.list_entry_names(third) == ["translate"]


async def test_proposal_does_not_modify_known_peer(local_index, hub):
    before = await local_index.admit_peer(hub)
    assert not await propose_url(local_index, hub.url)
    assert await local_index.peers.get_peer(hub.url) == before


async def test_pending_peer_limit_holds_under_concurrency_and_pending_peers_expire(create_harness, clock):
    local_index = create_harness({"pending_peers": 2})
    proposals = (propose_url(local_index, f"https://h{n}.example") for n in range(6))
    results = await asyncio.gather(*proposals, return_exceptions=True)
    assert sorted(type(outcome).__name__ for outcome in results) == ["RateLimited"] * 4 + ["bool"] * 2
    with pytest.raises(RateLimited):
        await propose_url(local_index, "https://late.example")
    await local_index.peers.add_peer("https://ours.example", trusted=True)
    clock.advance(49 * HOUR)
    await local_index.run_jobs()
    assert await local_index.get_admission_statuses() == {"https://ours.example": "pending"}


@pytest.mark.parametrize(
    "spelling", ["https://INDEX.example:443/hub/", "http://index.example/a/../hub/.well-known/ai-market.json"]
)
async def test_index_cannot_be_its_own_peer(create_harness, sandbox, spelling):
    local_index = create_harness(public_url="https://index.example/hub", peers=(spelling,))
    with pytest.raises(MalformedRequest, match="is never its own peer"):
        await local_index.peers.add_peer(spelling, trusted=True)
    await local_index.run_jobs()
    assert (await local_index.get_admission_statuses(), sandbox.site.requests) == ({}, [])


async def test_local_catalogue_at_another_url_is_rejected(local_index, hub):
    hub.key = local_index.index.identity.keys[0]
    hub.sign_documents()
    peer = await local_index.peers.add_peer(hub.url, trusted=True, admit=True)
    assert (peer.condition, peer.pin, local_index.list_entry_names(hub)) == ("self", None, [])


async def test_a_proposal_passes_the_address_checks_before_it_is_stored(create_harness, sandbox):
    local_index = create_harness(network=create_dns_only_policy(sandbox))
    sandbox.zone.put("inner.example", "A", "127.0.0.1")
    # A public address that is never connected to: a proposal only resolves host names.
    sandbox.zone.put("index.example", "A", "192.31.196.1")
    sandbox.zone.put("neighbour.example", "A", "192.31.196.1")
    for host, reason in {
        "inner.example": "blocked-address",
        "[::ffff:127.0.0.1]": "blocked-address",
        "nowhere.example": "nxdomain",
        "neighbour.example": "own-host",
    }.items():
        with pytest.raises(MalformedRequest) as error:
            await propose_url(local_index, f"https://{host}")
        assert error.value.reason == reason
    assert await local_index.get_admission_statuses() == {}


async def test_private_address_requires_trusted_url(create_harness, sandbox):
    local_index = create_harness(network=create_dns_only_policy(sandbox))
    sandbox.zone.put("inner.example", "A", "127.0.0.1")
    hub = CatalogueSimulator(sandbox, f"https://inner.example:{sandbox.https_port}")
    await local_index.peers.add_peer(hub.url, trusted=False)
    assert ((await local_index.peers.admit_peer(hub.url)).condition, hub.statuses) == ("blocked-address", [])
    assert (await local_index.peers.add_peer(hub.url, trusted=True)).condition == "ok"


async def test_large_catalogue_of_proposed_peer_requires_manual_crawl(create_harness, hub):
    local_index = create_harness({"peer_catalogue_bytes": 80_000})
    hub.entries = [create_entry(f"n{n}") for n in range(300)]
    hub.sign_documents()
    await propose_url(local_index, hub.url)
    await local_index.run_jobs()
    assert (await local_index.peers.get_peer(hub.url)).condition == "too-large"
    assert (await local_index.peers.crawl_peer(hub.url)).condition == "ok"


async def test_configured_peers_are_admitted_only_while_configured(create_harness, hub):
    first = create_harness(peers=("HUB.example",))
    await first.run_jobs()
    assert first.list_entry_names(hub) == ["translate"]
    second = create_harness(data=first.index.settings.data)
    hub.discovery = SiteResponse("", 503)
    await second.run_jobs()
    peer = await second.peers.get_peer(hub.url)
    assert (peer.standing, peer.pin.key, second.list_entry_names(hub)) == (
        "pending",
        hub.key.public.base64,
        [],
    )


async def test_a_dns_failure_demotes_no_configured_peer(create_harness, sandbox, hub):
    first = create_harness(peers=("hub.example",))
    await first.run_jobs()
    sandbox.zone.set_failure("_index._agents.hub.example")
    await create_harness(data=first.index.settings.data, peers=("hub.example",)).run_jobs()
    assert first.list_entry_names(hub) == ["translate"]


@pytest.mark.parametrize("open_admission", [False, True])
async def test_crawler_header_is_validated_and_never_admits_peer(create_harness, open_admission):
    local_index = create_harness(open_admission=open_admission)
    invalid_values = [
        "a.example",
        "http://a.example",
        "https://",
        "https://a.example/" + "x" * 2000,
        "https://u@a.b",
    ]
    for value in (*invalid_values, "https://index.example/", "https://A.example/", "https://a.example"):
        local_index.services.crawler_recorder.enqueue_header(value)
    assert list_crawler_urls(local_index) == []
    await wait_until_async(lambda: list_crawler_urls(local_index))
    await local_index.services.crawler_recorder._flush_task
    assert list_crawler_urls(local_index) == ["https://a.example"]
    assert await local_index.get_admission_statuses() == (
        {"https://a.example": "pending"} if open_admission else {}
    )


async def test_recorded_crawler_count_is_limited(create_harness):
    local_index = create_harness({"crawlers_recorded": 3})
    for n in range(1000):
        local_index.services.crawler_recorder.enqueue_header(f"https://r{n}.example")
    await wait_until_async(lambda: list_crawler_urls(local_index))
    assert len(list_crawler_urls(local_index)) == 3


INDEX_RECORD_NAME = "_index._agents.corp.example"


@pytest.mark.parametrize(
    ("records", "url"),
    [
        ([], "https://corp.example"),
        (["1 hub.corp.example. key65409=agent-marketplace"], "https://hub.corp.example"),
        (["1 corp.example. key65409=/hub/.well-known/agent-marketplace"], "https://corp.example/hub"),
        (
            ["1 a.corp.example. alpn=mcp", "2 b.corp.example. key65409=agent-marketplace"],
            "https://b.corp.example",
        ),
        (
            ["1 a.corp.example. mandatory=key65500 key65409=agent-marketplace key65500=x"],
            "https://corp.example",
        ),
        (["0 alias.corp.example."], "https://aliased.corp.example"),
        (["0 _index._agents.corp.example."], "https://corp.example"),
    ],
)
async def test_a_bare_domain_is_looked_up_in_dns(local_index, sandbox, records, url):
    sandbox.zone.put(INDEX_RECORD_NAME, "SVCB", *records)
    sandbox.zone.put("alias.corp.example", "SVCB", "1 aliased.corp.example. key65409=agent-marketplace")
    assert (await local_index.peers.add_peer(" Corp.example. ", trusted=True)).url == url
    assert await local_index.peers.remove_peer("corp.example") == url


async def test_svcb_target_outside_domain_requires_dnssec(create_harness, sandbox):
    sandbox.zone.put(
        INDEX_RECORD_NAME, "SVCB", f"1 evilcorp.example. port={sandbox.https_port} key65409=agent-marketplace"
    )
    sandbox.zone.put("evilcorp.example", "A", "127.0.0.1")
    sandbox.zone.authenticated = True
    with pytest.raises(Unverifiable, match="points outside corp"):
        await create_harness().peers.add_peer("corp.example", trusted=True)
    validating = create_harness(network=create_dns_only_policy(sandbox, dns_validates=True))
    peer = await validating.peers.add_peer("corp.example", trusted=True)
    assert (peer.url, peer.condition) == (f"https://evilcorp.example:{sandbox.https_port}", "blocked-address")


async def test_nothing_is_added_when_dns_fails(local_index, sandbox):
    sandbox.zone.set_failure(INDEX_RECORD_NAME)
    with pytest.raises(Unavailable):
        await local_index.peers.add_peer("corp.example", trusted=True)
    with pytest.raises(NotFound):
        await local_index.peers.get_peer("https://corp.example")
