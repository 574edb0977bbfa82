"""Visibility of entries, the search filters, and diversity."""

import pytest

from firsthop.core.errors import NotFound
from firsthop.core.formatting import to_utc_datetime
from firsthop.core.subjects import parse_subject
from firsthop.store.schema import get_table_columns
from tests.support.listings import CARD_URL
from tests.support.search import make_entry, store_entries

SUBJECT = "orders@bakery.example"
PEER = "https://peer.example"


def remove_proof(harness, owner):
    harness.prove_domain("bakery.example")
    harness.advance_days_and_recheck(2)


WITHDRAWALS = {
    "revoke": lambda harness, owner: owner.submit_statement("revoke", SUBJECT),
    "suspend": lambda harness, owner: owner.submit_statement("suspend", SUBJECT),
    "erase": lambda harness, owner: owner.submit_statement("erase", SUBJECT),
    "bar": lambda harness, owner: owner.submit_statement("bar"),
    "operator": lambda harness, owner: harness.run(
        harness.operator.suspend_subject(parse_subject(SUBJECT), "Abuse")
    ),
    "expiry": lambda harness, owner: harness.clock.advance(5 * 86400),
    "proof removed": remove_proof,
}


@pytest.mark.parametrize("withdraw", WITHDRAWALS.values(), ids=WITHDRAWALS)
def test_withdrawal_hides_entries_before_any_job_runs(harness, owner, withdraw):
    harness.publish(owner, SUBJECT, expires_at=to_utc_datetime(harness.clock() + 5 * 86400))
    harness.run_jobs()
    [match] = harness.search().matches
    assert harness.run(harness.services.search.get_entry("local", match.id)).subject == SUBJECT
    withdraw(harness, owner)
    for intent in ("birthday cake", ""):
        results = harness.search(intent)
        assert (results.matches, results.total) == ([], 0)
    with pytest.raises(NotFound):
        harness.run(harness.services.search.get_entry("local", match.id))
    assert len(harness.read_signed_entries()) == 1
    harness.run_jobs()
    assert harness.read_signed_entries() == []


def test_listing_returns_with_its_binding(harness, owner):
    harness.publish(owner, SUBJECT, valid_from=to_utc_datetime(harness.clock() + 100))
    for change, expected in [
        (lambda: None, "inactive"),
        (lambda: harness.clock.advance(100), "live"),
        (lambda: owner.submit_statement("suspend", SUBJECT), "inactive"),
        (lambda: owner.submit_statement("reactivate", SUBJECT), "live"),
    ]:
        change()
        harness.run_jobs()
        assert owner.get_binding_report(SUBJECT).listing.status == expected
        assert harness.search_subjects() == [SUBJECT] * (expected == "live")


def test_erasure_leaves_no_trace_of_a_listing(harness, owner):
    harness.publish(owner, SUBJECT)
    harness.run_jobs()
    harness.run(harness.review.reject_subject(parse_subject(SUBJECT), f"{SUBJECT} is misleading"))
    harness.approve(SUBJECT)
    owner.submit_statement("erase", SUBJECT)
    harness.run_jobs()
    with harness.index.db.read() as connection:
        rows = str([connection.fetch_all(f"SELECT * FROM {table}") for table in get_table_columns()])
    assert SUBJECT not in rows and CARD_URL not in rows


@pytest.mark.parametrize("subject", ["bakery.example", SUBJECT])
def test_operator_entry_is_hidden_only_by_its_own_domain(harness, owner, subject):
    url = "https://agents.bakery.example/card.json"
    entries = [make_entry(f"cake{n}", "Order a birthday cake", descriptor_url=url) for n in range(30)]
    store_entries(harness.index, [*entries, *(make_entry(f"other{n}", "Eat a cake") for n in range(3))])
    harness.update_search_index()
    rival = harness.create_domain_owner("rival.example")
    for publisher, name, expected_total in [(rival, "rival.example", 33), (owner, subject, 3)]:
        harness.publish(publisher, name, url, is_listed=None)
        publisher.submit_statement("revoke", name)
        assert harness.search(limit=100).total == expected_total
    pages = [harness.search(limit=2, offset=offset) for offset in (0, 2)]
    assert sorted(match.name for page in pages for match in page.matches) == ["other0", "other1", "other2"]
    assert [page.has_more for page in pages] == [True, False]
    harness.publish(owner, subject, url, is_listed=None)
    assert harness.search(limit=100).total == 33


@pytest.mark.parametrize("subject", ["bakery.example", SUBJECT])
@pytest.mark.parametrize("action", ["revoke", "suspend"])
def test_operator_entry_stays_hidden_after_erasure(harness, owner, subject, action):
    url = "https://agents.bakery.example/card.json"
    store_entries(harness.index, [make_entry("cake", "Order a birthday cake", descriptor_url=url)])
    harness.update_search_index()
    harness.publish(owner, subject, url, is_listed=None)
    owner.submit_statement(action, subject)
    owner.submit_statement("erase", subject)
    assert harness.search().total == 0
    harness.publish(owner, subject, url, is_listed=None)
    assert harness.search().total == 1
    owner.submit_statement("erase", subject)
    assert harness.search().total == 1


def test_filters_apply_before_ranking(create_harness):
    harness = create_harness(limits={"search_depth": 10})
    unlisted = [make_entry(f"cake{n}", "birthday cake", protocol="a2a") for n in range(50)]
    description = "Order bread, rolls, pies or a cake from the shop"
    listed = [
        make_entry(
            protocol, description, protocol=protocol, subject=f"{protocol}.example", subject_type="domain"
        )
        for protocol in ("a2a", "mcp")
    ]
    invalid = [
        make_entry("cake", subject=value, subject_type=kind) for value, kind in [(1, "domain"), ("x", [])]
    ]
    store_entries(harness.index, [*unlisted, *listed, *invalid], PEER)
    harness.update_search_index()
    assert set(harness.search_subjects()) == {None}
    for intent in ("birthday cake", ""):
        assert sorted(harness.search_subjects(intent, listed=True)) == ["a2a.example", "mcp.example"]
        assert harness.search_subjects(intent, listed=True, protocol="A2A") == ["a2a.example"]
        assert harness.search_subjects(intent, protocol="mcp") == ["mcp.example"]
        assert harness.search_subjects(intent, protocol="unknown") == []


@pytest.mark.parametrize("limit", [2, 5, 10])
def test_one_domain_cannot_fill_a_page_or_the_candidates(create_harness, limit):
    harness = create_harness(limits={"search_depth": 40})
    stuffed = [
        make_entry(f"cake{n}", "birthday cake", subject=f"s{n}.spam.example", subject_type="domain")
        for n in range(200)
    ]
    others = [
        make_entry(f"shop{n}", "Order bread or a cake", subject=f"shop{n}.example", subject_type="domain")
        for n in range(8)
    ]
    store_entries(harness.index, [*stuffed, *others], PEER)
    harness.update_search_index()
    pages = [harness.search_subjects(limit=limit, offset=offset) for offset in range(0, 40, limit)]
    assert sum(subject.endswith(".spam.example") for subject in pages[0]) == limit // 2
    subjects = {subject for page in pages for subject in page}
    assert len(subjects) == 40 and {entry["subject"] for entry in others} <= subjects
