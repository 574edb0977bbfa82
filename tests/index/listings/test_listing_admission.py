"""The listing statement, the operator's review and the quotas."""

import pytest

from firsthop.core.errors import MalformedRequest, NotFound, RateLimited, Unauthorized
from firsthop.core.listings import sign_listing_statement
from firsthop.core.statements import Submission
from firsthop.core.subjects import parse_subject
from tests.support.listings import CARD_URL
from tests.support.publishing import CARD

SUBJECT = "orders@bakery.example"
OTHER_URL = "https://cards.example/other.json"


def get_statuses(harness):
    harness.run_jobs()
    return {summary.subject: summary.status for summary in harness.run(harness.review.list_listings())}


@pytest.fixture
def reviewed(create_harness):
    """An index with `--listing review`, and the owner of bakery.example."""
    harness = create_harness("review")
    harness.host_card(OTHER_URL, "Order a birthday cake")
    return harness, harness.create_domain_owner("bakery.example")


def test_queued_listing_is_not_fetched_until_it_is_approved(reviewed):
    harness, owner = reviewed
    assert harness.publish(owner, SUBJECT).status == "queued"
    harness.run_jobs()
    assert (harness.search_subjects(), harness.list_requests()) == ([], [])
    harness.approve(SUBJECT)
    [match] = harness.search().matches
    assert (match.subject, match.subject_type, match.descriptor_url) == (SUBJECT, "agent-name", CARD_URL)
    report = owner.get_binding_report(SUBJECT).listing
    assert (report.status, report.entry_count) == ("live", 1)


def test_publish_without_a_listing_statement_keeps_the_choice(harness, owner):
    assert harness.publish(owner, SUBJECT, is_listed=None) is None
    harness.publish(owner, SUBJECT)
    harness.run_jobs()
    assert harness.publish(owner, SUBJECT, is_listed=None).status == "live"
    assert harness.search_subjects() == [SUBJECT]
    assert harness.publish(owner, SUBJECT, is_listed=False) is None
    assert harness.search_subjects() == []
    assert harness.publish(owner, SUBJECT, is_listed=None) is None


def test_listing_statement_is_valid_only_for_its_publish_and_key(harness, owner):
    def submit(token, listing):
        return harness.run(harness.services.registry.submit_statement(Submission(token, None, listing)))

    first, second = (
        owner.sign_statement("publish", SUBJECT, target_url=CARD_URL, target_type=CARD) for _ in range(2)
    )
    listing = sign_listing_statement(owner.key, first, True)
    for invalid in (
        listing,
        sign_listing_statement(harness.create_publisher().key, second, True),
        second,
        "",
    ):
        with pytest.raises(Unauthorized, match="listing"):
            submit(second, invalid)
    assert harness.resolve_urls(SUBJECT) == "not-found"
    with pytest.raises(MalformedRequest, match="only a publish"):
        submit(owner.sign_statement("revoke", SUBJECT), listing)
    assert submit(first, listing).listing == submit(first, listing).listing is not None
    assert submit(first, None).listing is None, "anyone can replay the statement in an answer"
    assert listing.split(".")[2] not in str(harness.resolve_targets(SUBJECT))


def test_delegate_cannot_list(harness, owner):
    delegate = harness.create_publisher()
    owner.delegate_subject(SUBJECT, delegate)
    with pytest.raises(Unauthorized, match="delegate"):
        harness.publish(delegate, SUBJECT)
    assert harness.resolve_urls(SUBJECT) == "not-found"
    harness.publish(owner, SUBJECT)
    harness.publish(delegate, SUBJECT, is_listed=None)
    assert get_statuses(harness) == {SUBJECT: "live"}


@pytest.mark.parametrize("settings", [{"listing": "closed"}, {"catalogue": False}])
def test_closed_index_refuses_the_whole_publish(create_harness, settings):
    harness = create_harness(**settings)
    owner = harness.create_domain_owner("bakery.example")
    with pytest.raises(Unauthorized) as error:
        harness.publish(owner, SUBJECT)
    assert (error.value.reason, harness.resolve_urls(SUBJECT)) == ("listing-closed", "not-found")
    assert harness.publish(owner, SUBJECT, is_listed=False) is None


@pytest.mark.parametrize("members", [{"method": "gateway"}, {"target_type": "text/html"}])
def test_target_without_a_descriptor_cannot_be_listed(harness, owner, members):
    with pytest.raises(MalformedRequest, match="can be listed"):
        harness.publish(owner, SUBJECT, **members)


def test_changed_target_is_reviewed_again(reviewed):
    harness, owner = reviewed
    harness.publish(owner, SUBJECT)
    harness.approve(SUBJECT)
    assert harness.publish(owner, SUBJECT, OTHER_URL, is_listed=None).status == "queued"
    assert harness.search_subjects() == []
    with pytest.raises(NotFound, match="with the target"):
        harness.run(harness.review.approve_subject(parse_subject(SUBJECT), CARD_URL))
    harness.approve(SUBJECT)
    assert [entry["descriptor_url"] for entry in harness.read_signed_entries()] == [OTHER_URL]


def test_open_index_queues_other_evidence_and_listings_over_quota(create_harness):
    harness = create_harness(limits={"listings_per_domain": 2})
    owner, person = harness.create_domain_owner("bakery.example"), harness.create_publisher()
    harness.prove_domain("eu.bakery.example", owner)
    for subject in ("a@bakery.example", "b@bakery.example", "c@eu.bakery.example"):
        report = harness.publish(owner, subject)
    assert "bakery.example has used its quota of 2" in report.explanation
    person.publish_by_mail("mailto:john@mail.example")
    harness.publish(person, "mailto:john@mail.example")
    harness.publish(person, person.did)
    live_subjects = {subject for subject, status in get_statuses(harness).items() if status == "live"}
    assert live_subjects == {"a@bakery.example", "b@bakery.example"}
    owner.submit_statement("revoke", "a@bakery.example")
    harness.publish(owner, "c@eu.bakery.example", is_listed=None)
    harness.publish(owner, "a@bakery.example", is_listed=None)
    statuses = get_statuses(harness)
    assert (statuses["a@bakery.example"], statuses["c@eu.bakery.example"]) == ("queued", "live")


def test_full_queue_refuses_only_new_listings(create_harness):
    harness = create_harness("review", limits={"queued_listings_per_domain": 1, "queued_listings": 2})
    owners = [harness.create_domain_owner(f"{name}.example") for name in "abc"]
    harness.publish(owners[0], "a.example")
    with pytest.raises(RateLimited, match=r"a\.example has 1 listings"):
        harness.publish(owners[0], "x@a.example")
    harness.publish(owners[1], "b.example")
    with pytest.raises(RateLimited, match="this index has 2"):
        harness.publish(owners[2], "c.example")
    assert harness.publish(owners[0], "a.example", OTHER_URL).status == "queued"


def test_rejection_removes_a_live_listing_and_cannot_be_evaded(harness, owner):
    harness.publish(owner, SUBJECT)
    harness.run_jobs()
    harness.run(harness.review.reject_subject(parse_subject(SUBJECT), "Misleading."))
    assert harness.search_subjects() == []
    report = harness.publish(owner, SUBJECT)
    assert report.status == "rejected" and "Misleading." in report.explanation
    owner.submit_statement("erase", SUBJECT)
    harness.publish(owner, SUBJECT)
    assert get_statuses(harness) == {SUBJECT: "queued"}
    harness.approve(SUBJECT)
    assert harness.search_subjects() == [SUBJECT]


def test_domain_decisions_apply_to_present_and_later_listings(reviewed):
    harness, owner = reviewed
    harness.publish(owner, "a@bakery.example")
    harness.run(harness.review.approve_domain("Bakery.example.", quota=2))
    for subject in ("b@bakery.example", "c@bakery.example"):
        harness.clock.advance(1)
        harness.publish(owner, subject)
    assert list(get_statuses(harness).values()) == ["live", "live", "queued"]
    harness.prove_domain("eu.bakery.example", owner)
    harness.run(harness.review.reject_domain("bakery.example", "Spam."))
    assert harness.search_subjects() == []
    assert harness.publish(owner, "eu.bakery.example").status == "rejected"
    with pytest.raises(MalformedRequest, match="rejected domain"):
        harness.run(harness.review.approve_domain("eu.bakery.example"))
    harness.run(harness.review.approve_domain("bakery.example"))
    assert list(get_statuses(harness).values()) == ["live", "live", "live", "queued"]
    with pytest.raises(NotFound, match="no key has proved"):
        harness.run(harness.review.approve_domain("unknown.example"))


@pytest.mark.parametrize("scope", ["subject", "domain"])
def test_listing_and_approval_do_not_pass_to_a_new_owner(reviewed, scope):
    harness, owner = reviewed
    harness.publish(owner, SUBJECT)
    if scope == "domain":
        harness.run(harness.review.approve_domain("bakery.example"))
    else:
        harness.approve(SUBJECT)
    assert get_statuses(harness) == {SUBJECT: "live"}
    new_owner = harness.create_publisher()
    harness.prove_domain("bakery.example", owner, new_owner)
    assert harness.publish(new_owner, SUBJECT, is_listed=None) is None
    assert harness.search_subjects() == []
    harness.publish(new_owner, SUBJECT)
    assert get_statuses(harness) == {SUBJECT: "queued"}


def test_barring_a_key_ends_the_listings_that_it_signed(harness, owner):
    successor = harness.create_publisher()
    harness.publish(owner, SUBJECT)
    harness.prove_domain("bakery.example", owner, successor)
    owner.submit_statement("endorse", SUBJECT, delegate=successor.did)
    harness.publish(successor, SUBJECT, is_listed=None)
    assert get_statuses(harness) == {SUBJECT: "live"}
    owner.submit_statement("bar")
    assert (harness.search_subjects(), get_statuses(harness)) == ([], {})
