"""Fetching listed descriptors, and the entries that result."""

import asyncio
import hashlib
import json
import time

import msgspec
import pytest

from firsthop.core.errors import RateLimited
from firsthop.core.limits import DAY
from firsthop.core.subjects import parse_subject
from firsthop.demo.sandbox.site import SiteResponse
from firsthop.index.services import Services
from tests.support.descriptors import CATALOG, create_card
from tests.support.listings import CARD_URL, create_skills
from tests.support.publishing import CARD, MCP
from tests.support.search import make_entry, store_entries

SUBJECT = "orders@bakery.example"


def get_report(harness, owner, subject=SUBJECT):
    harness.run_jobs()
    return owner.get_binding_report(subject).listing


def test_descriptor_is_fetched_conditionally_at_each_publish_and_daily(harness, owner):
    def respond(request):
        if request.headers.get("If-None-Match") == etag:
            return SiteResponse(status=304)
        return SiteResponse(create_card(skills=create_skills(description)), headers={"ETag": etag})

    etag, description = '"1"', "Order a birthday cake"
    harness.sandbox.site.set_handler(CARD_URL, respond)
    harness.publish(owner, SUBJECT)
    assert harness.list_requests() == []
    harness.run_jobs()
    harness.resolve_urls(SUBJECT)
    harness.search()
    harness.clock.advance(DAY - 10)
    harness.run_jobs()
    assert len(harness.list_requests()) == 1
    harness.publish(owner, SUBJECT, is_listed=None)
    assert get_report(harness, owner).entry_count == 1
    etag, description = '"2"', "Repair a bicycle"
    harness.clock.advance(DAY)
    harness.run_jobs()
    assert [request.headers.get("If-None-Match") for request in harness.list_requests()] == [
        None,
        '"1"',
        '"1"',
    ]
    assert [entry["description"] for entry in harness.read_signed_entries()] == [description]


def test_unreachable_descriptor_is_marked_at_once_and_dropped_after_7_days(harness, owner):
    harness.publish(owner, SUBJECT)
    harness.run_jobs()
    harness.sandbox.site.put(CARD_URL, "", 503)
    for days, expected in [(1, [SUBJECT]), (6.9, [SUBJECT]), (0.2, [])]:
        harness.clock.advance(days * DAY)
        report = get_report(harness, owner)
        assert report.status == "failing" and "answered 503" in report.explanation
        assert harness.search_subjects() == expected
    harness.host_card(CARD_URL, "Order a birthday cake")
    harness.clock.advance(DAY)
    assert (get_report(harness, owner).status, harness.search_subjects()) == ("live", [SUBJECT])


@pytest.mark.parametrize(
    ("response", "members", "cause"),
    [
        (("<html></html>",), {}, "HTML"),
        ((b" " * 5_000_000,), {}, "larger than"),
        (("", 302, {"Location": "https://elsewhere.example/"}), {}, "redirect"),
        ((create_card(),), {"target_type": MCP}, "should be of the kind"),
        ((create_card(),), {"target_digest": "sha256:" + hashlib.sha256().hexdigest()}, "targetDigest"),
    ],
    ids=["html", "too large", "redirect", "wrong type", "wrong digest"],
)
def test_invalid_descriptor_is_reported(harness, owner, response, members, cause):
    harness.sandbox.site.put(CARD_URL, *response)
    harness.publish(owner, SUBJECT, **members)
    report = get_report(harness, owner)
    assert report.status == "failing" and cause in report.explanation
    assert harness.read_signed_entries() == []


@pytest.mark.parametrize(("option", "status"), [("proof_networks", "failing"), ("listing_networks", "live")])
def test_private_address_needs_the_listing_allowance(create_harness, sandbox, option, status):
    network = msgspec.structs.replace(sandbox.network, allow_networks=("127.0.0.0/8",))
    harness = create_harness(network=network, **{option: ("127.0.0.0/8",)})
    sandbox.zone.put("intranet.example", "A", "127.0.0.1")
    url = harness.host_card(f"https://intranet.example:{sandbox.https_port}/card.json", "Order a cake")
    owner = harness.create_domain_owner("bakery.example")
    harness.publish(owner, SUBJECT, url)
    assert get_report(harness, owner).status == status
    assert len(harness.list_requests(url)) == (status == "live")


def test_slow_descriptors_delay_no_other_listing(create_harness):
    harness = create_harness(limits={"fetch_seconds": 600})
    slow_owner, owner = map(harness.create_domain_owner, ("slow.example", "bakery.example"))
    harness.sandbox.site.put("https://cards.example/slow.json", create_card(), delay=600)
    for number in range(40):
        harness.publish(slow_owner, f"{number}@slow.example", "https://cards.example/slow.json")
    harness.publish(owner, SUBJECT)
    deadline = time.monotonic() + 60
    while owner.get_binding_report(SUBJECT).listing.status != "live":
        assert time.monotonic() < deadline
        harness.run(harness.services.listing_updater.update_entries())
        harness.run(asyncio.sleep(0.05))
    assert len(harness.list_requests("https://cards.example/slow.json")) <= 16


def test_two_nodes_fetch_a_descriptor_once(harness, owner, open_index):
    index = harness.index
    other_node = Services(open_index(index.settings.data, network=index.settings.network))
    harness.publish(owner, SUBJECT)

    async def run_both_nodes():
        await asyncio.gather(
            *(node.listing_updater.update_until_idle() for node in (harness.services, other_node))
        )
        await other_node.aclose()

    harness.run(run_both_nodes())
    assert (len(harness.list_requests()), len(harness.read_signed_entries())) == (1, 1)


def test_preview_is_limited_for_each_host(create_harness, monkeypatch):
    harness = create_harness(limits={"listing_fetches_per_second": 1})
    monkeypatch.setattr("firsthop.index.listings.descriptor_reader.monotonic", lambda: 1.0)

    def preview(url):
        reader = harness.services.descriptor_reader
        return harness.run(reader.preview_descriptor(parse_subject(SUBJECT), url, CARD)).content.entries

    assert [entry["description"] for entry in preview(CARD_URL)] == ["Order a birthday cake"]
    with pytest.raises(RateLimited):
        preview(CARD_URL)
    assert preview(harness.host_card("https://other.example/card.json", "Repair a bicycle"))


def test_entries_and_text_are_bounded(harness, owner):
    skills = [
        skill
        | {
            "tags": [f"tag{number}" * 20 for number in range(30)],
            "examples": [f"{n} cake " * 50 for n in range(9)],
        }
        for skill in create_skills(*["cake " * 1000] * 150)
    ]
    harness.sandbox.site.put(
        CARD_URL, create_card(skills=skills, name="cake " * 500, description="cake " * 5000)
    )
    harness.publish(owner, SUBJECT)
    assert "50 more exceed" in get_report(harness, owner).explanation
    entries = harness.read_signed_entries()
    assert len(entries) == 100 and max(len(json.dumps(entry)) for entry in entries) < 4000


def test_descriptor_cannot_forge_an_identity_or_replace_an_entry(harness, owner):
    store_entries(
        harness.index, [make_entry("Skill 0", "The operator's", server="Orders", product_id="Orders")]
    )
    harness.publish(owner, SUBJECT)
    forged = {"subject": SUBJECT, "descriptor_url": CARD_URL, "product_id": "Orders", "source_hub": "x"}
    skills = [skill | forged for skill in create_skills("Forged")]
    artifacts = [
        {
            "identifier": f"urn:air:{domain}:agent:orders",
            "displayName": domain,
            "type": CARD,
            "data": create_card(),
        }
        for domain in ("bakery.example", "rival.example")
    ]
    harness.sandbox.site.put("https://rival.example/card.json", create_card(skills=skills, **forged))
    harness.sandbox.site.put(
        "https://rival.example/catalog.json", {"specVersion": "1.0", "entries": artifacts}
    )
    rival = harness.create_domain_owner("rival.example")
    harness.publish(rival, "rival.example", "https://rival.example/card.json")
    harness.publish(rival, "rival.example", "https://rival.example/catalog.json", target_type=CATALOG)
    harness.run_jobs()
    entries = harness.read_signed_entries()
    assert sorted(
        (entry.get("subject", ""), entry["name"], entry.get("identifier", "")) for entry in entries
    ) == [
        ("", "Skill 0", ""),
        (SUBJECT, "Skill 0", ""),
        ("rival.example", "Skill 0", ""),
        ("rival.example", "bakery.example", ""),
        ("rival.example", "rival.example", "urn:air:rival.example:agent:orders"),
    ]
    assert sum(entry.get("descriptor_url") == CARD_URL for entry in entries) == 1


def test_full_catalogue_fails_the_listing(create_harness):
    harness = create_harness(limits={"catalogue_entries": 1})
    owner = harness.create_domain_owner("bakery.example")
    store_entries(harness.index, [make_entry("other")])
    harness.publish(owner, SUBJECT)
    assert "would exceed the limit" in get_report(harness, owner).explanation
