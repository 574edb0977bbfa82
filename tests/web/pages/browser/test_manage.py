"""Browser tests of the manage page: outdated and repeated actions, messages, buttons and listings."""

import pytest
from playwright.sync_api import expect

from firsthop import Publisher
from firsthop.evidence.domain import get_txt_name
from tests.support.browser import (
    assert_accessible,
    assert_confirmation,
    click_button,
    look_up_identity,
    open_manage_page,
)
from tests.support.descriptors import create_card
from tests.support.pages import resolve_identity, run_cli
from tests.support.publishing import CARD, MCP, URL
from tests.support.system import wait_until

NEW_URL = "https://cards.example/moved.json"


@pytest.fixture
def manage_domain(page, server, create_owner_key):
    """A function that publishes `domain`, opens the manage page, and returns a Publisher with its key."""
    publishers = []

    def publish_and_open(domain, target_types=(CARD,)):
        key_file = create_owner_key(domain)
        publishers.append(publisher := Publisher(server.url, key_file))
        for target_type in target_types:
            publisher.publish(domain, URL, target_type)
        open_manage_page(page, key_file)
        return publisher

    yield publish_and_open
    for publisher in publishers:
        publisher.close()


def test_discarding_an_unfinished_change_keeps_the_binding(page, server, sandbox, manage_domain):
    manage_domain("draft.example")
    sandbox.zone.set_failure(get_txt_name("draft.example"))
    page.wait_for_timeout(1000)  # the limit proof_reuse
    click_button(page, "Change")
    page.get_by_label("New address").fill(NEW_URL)
    click_button(page, "Save")
    expect(page.locator(".proof")).to_contain_text("Could not query TXT")
    click_button(page, "Cancel")
    claim = page.locator("article", has_text="Not proved yet")
    expect(claim.get_by_role("button")).to_have_text(["Finish publishing", "Discard"])
    assert_accessible(page)
    click_button(page, "Discard")
    assert_confirmation(page, "A lookup still finds its A2A agent card")
    expect(claim).to_have_count(0)
    assert resolve_identity(server, "draft.example")["targetUrl"] == URL


def test_messages_name_the_binding_and_agree_with_a_lookup(page, server, manage_domain):
    manage_domain("two.example", [MCP, CARD])
    page.locator("article", has_text="MCP server card").get_by_role("button", name="Pause").click()
    assert_confirmation(
        page, "two.example (MCP server card) is paused. A lookup still finds its A2A agent card."
    )
    page.locator("article", has_text="A2A agent card").get_by_role("button", name="Revoke").click()
    assert_accessible(page)
    click_button(page, "Yes, revoke it")
    expect(page.locator("#confirmation")).to_have_text("two.example (A2A agent card) is revoked.")
    click_button(page, "Renew")
    assert_confirmation(page, "(MCP server card) is renewed, but is still paused.")
    expect(page.locator("article .badge")).to_have_text(["Paused", "Revoked"])
    look_up_identity(page, "two.example")
    expect(page.locator("article .badge")).to_have_text(["Revoked", "Paused"])
    expect(page.locator("article strong")).to_have_text(["A2A agent card.", "MCP server card."])
    assert_accessible(page)


def test_failure_replaces_the_previous_success(page, manage_domain):
    manage_domain("cut.example")
    click_button(page, "Pause")
    assert_confirmation(page, "is paused")
    page.context.set_offline(True)
    click_button(page, "Resume")
    expect(page.get_by_role("alert")).to_contain_text("The index did not answer")
    expect(page.locator("#confirmation")).to_be_hidden()


def test_outdated_action_is_refused(page, server, manage_domain):
    publisher = manage_domain("tabs.example")
    publisher.publish("tabs.example", NEW_URL, CARD)
    click_button(page, "Revoke")
    click_button(page, "Yes, revoke it")
    assert_confirmation(page, "changed elsewhere")
    expect(page.locator("article .url")).to_have_text(NEW_URL)
    assert resolve_identity(server, "tabs.example")["targetUrl"] == NEW_URL

    publisher.revoke("tabs.example")
    click_button(page, "Change")
    click_button(page, "Save")
    expect(page.locator("article .badge")).to_have_text("Revoked")
    assert_confirmation(page, "changed elsewhere")
    assert resolve_identity(server, "tabs.example") == "revoked"


def test_action_is_safe_to_repeat_after_a_lost_response(page, server, manage_domain):
    def drop_response(route):
        route.fetch()
        route.abort()

    manage_domain("repeat.example")
    page.route("**/statements", drop_response, times=1)
    click_button(page, "Pause")
    expect(page.get_by_role("alert")).to_contain_text("The index did not answer")
    click_button(page, "Pause")
    assert_confirmation(page, "is paused")

    page.get_by_role("button", name="Resume").hover()
    page.mouse.down()
    page.mouse.up()
    assert_confirmation(page, "is resumed")
    page.get_by_role("button", name="Pause").dispatch_event("click", {"detail": 2})
    expect(page.locator("#confirmation")).to_be_visible()
    assert resolve_identity(server, "repeat.example")["status"] == "active"


def test_buttons_follow_the_transition_table(page, server, manage_domain):
    manage_domain("buttons.example")
    buttons = page.locator("article").get_by_role("button")
    expect(buttons).to_have_text(["Change", "Renew", "Pause", "Revoke", "List it"])
    click_button(page, "Pause")
    expect(buttons).to_have_text(["Change", "Renew", "Resume", "Revoke", "List it"])
    run_cli("bindings", "suspend", "buttons.example", "--reason", "Phishing", "--data", server.data)
    click_button(page, "Refresh")
    expect(page.locator("article .badge")).to_have_text("Suspended by the operator")
    expect(buttons).to_have_text(["Renew", "Revoke"])


def test_listing_status_and_reason_are_shown(page, server, sandbox, manage_domain):
    def is_status_shown(label):
        click_button(page, "Refresh")
        expect(page.locator("#key-details")).not_to_have_attribute("aria-busy", "true")
        return page.locator(".listing .badge").inner_text() == label

    sandbox.site.put(URL, create_card())
    manage_domain("listed.example")
    click_button(page, "List it")
    expect(page.locator(".panel")).to_contain_text("become public")
    click_button(page, "List this agent in the catalogue")
    expect(page.locator(".listing")).to_contain_text("Waiting It awaits the approval")
    run_cli("listings", "approve", "listed.example", "--data", server.data)
    wait_until(lambda: is_status_shown("Listed"))
    assert_accessible(page)
    run_cli("listings", "reject", "listed.example", "--reason", "Not an agent", "--data", server.data)
    assert is_status_shown("Rejected")
    expect(page.locator(".listing")).to_contain_text("Not an agent")
    click_button(page, "End listing")
    assert_confirmation(page, "is no longer listed")
    expect(page.locator(".listing")).to_have_count(0)
