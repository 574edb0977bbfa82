"""Browser tests of the operator console: sessions, peers, suspensions, listings and sources."""

import re

import pytest
from playwright.sync_api import expect

from firsthop.demo.sandbox import SiteResponse
from tests.support.browser import assert_accessible, click_button, sign_in
from tests.support.catalogue_simulator import CatalogueSimulator, create_entry
from tests.support.console import DomainOwner, search_subjects, submit_form_twice
from tests.support.descriptors import create_card
from tests.support.mcp_registry import RegistrySimulator, create_record
from tests.support.pages import HTML_MARKUP, create_token, import_bindings, resolve_identity, run_cli
from tests.support.system import wait_until

STATE_CHANGED = "changed elsewhere after the page showed it, so nothing was done"


@pytest.fixture(scope="module")
def token(server):
    return create_token(server, "console")


@pytest.fixture(scope="module")
def session_cookies():
    """Filled by the first sign-in, because sign-ins are rate-limited."""
    return []


@pytest.fixture
def console_page(page, token, session_cookies):
    if not session_cookies:
        sign_in(page, token)
        session_cookies += page.context.cookies()
    page.context.add_cookies(session_cookies)
    return page


def get_button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def expect_message(page, text):
    expect(page.get_by_role("status")).to_contain_text(text)


def open_second_tab(page):
    tab = page.context.new_page()
    tab.goto(page.url)
    return tab


def add_peer(page, url):
    page.goto("console/peers")
    page.get_by_label("Another index").fill(url)
    click_button(page, "Add")
    expect(page.get_by_role("heading", name="Checks")).to_be_visible()


def check_peer(page):
    with page.expect_navigation():
        click_button(page, "Check now")


def submit_subject_form(page, action, subject, reason=None, *, subject_type=None, include_names=False):
    page.goto("console/bindings")
    form = page.get_by_role("form", name=action)
    form.get_by_label("Subject").fill(subject)
    if reason:
        form.get_by_label("Reason").fill(reason)
    if subject_type:
        form.get_by_label("Type").select_option(label=subject_type)
    form.get_by_label("include the names").set_checked(include_names)
    with page.expect_navigation():
        get_button(form, action).click()


def test_link_opened_while_signed_out_leads_to_its_page_and_sign_out_repeats(page, token):
    page.goto("console/bindings/?days=30")
    expect(page.get_by_role("alert")).to_have_text("Sign in to open this page.")
    assert_accessible(page)
    for submitted_token in "wrong", token:
        page.get_by_label("Operator token").fill(submitted_token)
        with page.expect_navigation():
            click_button(page, "Sign in")
    expect(page.locator("main")).to_contain_text("Within 30 days")
    submit_form_twice(page, get_button(page, "Sign out"))
    expect_message(page, "You are signed out.")
    page.reload()
    expect(page.get_by_label("Operator token")).to_be_visible()
    expect(page.get_by_role("status")).to_have_count(0)


def test_trailing_slash_leads_to_the_page(console_page, server):
    for path in "publish", "manage", "capabilities", "console", "console/peers":
        assert console_page.goto(f"{path}/?q=a%20b").ok
        assert console_page.url == f"{server.url}/{path}?q=a%20b"
    assert console_page.goto("absent/").status == 404


@pytest.mark.parametrize(
    ("path", "expected_text"),
    [
        ("console/bindings?days=soon", "“days” cannot be 'soon'"),
        ("console/peers?offset=-1", "“offset” cannot be '-1'"),
        ("console/listings?review=x", "“review” cannot be 'x'"),
        ("console/listings?domain=co.uk", "Domain: Enter a domain such as"),
        ("console/peer?url=https://stranger.example", "This index is not a peer"),
        ("capabilities?offset=1.5", "“offset” cannot be '1.5'"),
        ("capabilities?q=%00", "address cannot be read"),
        ("capabilities/entry", "address has no “id”"),
    ],
)
def test_invalid_parameter_is_named(console_page, path, expected_text):
    assert console_page.goto(path).status in (400, 404)
    expect(console_page.locator("main")).to_contain_text(expected_text)


def test_operator_previews_admits_and_removes_peer(console_page, sandbox):
    page, schema = console_page, {"properties": {HTML_MARKUP: {"type": "string"}}}
    hub = CatalogueSimulator(
        sandbox, entries=[create_entry("bake_" + "x" * 90, description=HTML_MARKUP, input_schema=schema)]
    )
    hub.discovery |= {"name": HTML_MARKUP, "peers": ["https://far.example"]}
    add_peer(page, hub.url)
    preview = page.locator("section", has_text="Preview")
    expect(preview).to_contain_text("Not admitted")
    expect(preview).to_contain_text(HTML_MARKUP)
    expect(page.locator("button.primary")).to_have_text("Admit")
    assert_accessible(page)
    peer_page_url = page.url
    page.goto("capabilities?origin=hub.example")
    expect(page.locator("main")).to_contain_text("no entries from hub.example: it is not an admitted peer")

    page.goto(peer_page_url)
    submit_form_twice(page, get_button(page, "Admit"))
    expect_message(page, "Admitted.")
    page.get_by_role("link", name="browse").click()
    expect(page.locator(".results")).to_contain_text("From hub.example · verified")
    page.get_by_role("link", name="bake_").click()
    expect(page.get_by_role("rowheader")).to_have_text(HTML_MARKUP)

    page.goto("console")
    expect(page.locator("svg")).to_contain_text("far.example")
    assert_accessible(page)
    page.locator("svg a", has_text="hub.example").click()
    page.get_by_text("Remove this peer").click()
    submit_form_twice(page, get_button(page, "Remove"))
    expect_message(page, "Removed")
    page.goto("capabilities?origin=hub.example")
    expect(page.locator("main")).to_contain_text("no entries from hub.example")


def test_accept_key_pins_the_displayed_key(console_page, sandbox):
    page, hub = console_page, CatalogueSimulator(sandbox, "https://rotating.example")
    add_peer(page, hub.url)
    old_key = hub.key.public.base64
    hub.rotate_key()
    new_key = hub.key.public.base64
    check_peer(page)
    expect(page.locator(".key-comparison code")).to_have_text([old_key, new_key])
    expect(page.locator("section.warning")).to_contain_text("It is not known whether the old key announced")
    assert_accessible(page)
    hub.rotate_key()
    click_button(page, "Accept the new key")
    expect(page.locator(".key-comparison code")).to_have_text([new_key, hub.key.public.base64])
    submit_form_twice(page, get_button(page, "Accept the new key"))
    expect(page.get_by_role("status")).to_have_text("The new key is pinned.")
    expect(page.locator(".key-comparison")).to_have_count(0)


def test_old_tab_cannot_pin_a_retired_key(console_page, sandbox):
    page, hub = console_page, CatalogueSimulator(sandbox, "https://tabs.example")
    add_peer(page, hub.url)
    hub.rotate_key()
    check_peer(page)
    old_tab = open_second_tab(page)
    click_button(page, "Accept the new key")
    expect_message(page, "The new key is pinned.")
    hub.rotate_key()
    check_peer(page)
    click_button(page, "Accept the new key")
    expect_message(page, "The new key is pinned.")
    click_button(old_tab, "Accept the new key")
    expect_message(old_tab, STATE_CHANGED)
    expect(old_tab.locator("dt:text('Pinned key') + dd")).to_have_text(hub.key.public.base64)


def test_key_change_remains_while_the_peer_is_down(console_page, sandbox):
    page, hub = console_page, CatalogueSimulator(sandbox, "https://outage.example")
    add_peer(page, hub.url)
    old_key = hub.key.public.base64
    hub.rotate_key()
    check_peer(page)
    hub.discovery = SiteResponse(b"", 503)
    for _ in range(2):
        check_peer(page)
        expect(page.get_by_role("row", name="Fetch")).to_contain_text("Failed")
        expect(page.get_by_role("heading", name="Its key has changed")).to_be_visible()
        expect(page.locator(".key-comparison code")).to_have_text([old_key, hub.key.public.base64])
    click_button(page, "Accept the new key")
    expect_message(page, "The new key is pinned.")
    expect(page.locator(".key-comparison")).to_have_count(0)


def test_blocked_peer_names_the_remedy_and_is_counted_once(console_page, sandbox):
    page = console_page
    add_peer(page, f"https://127.0.0.1:{sandbox.https_port}")
    expect(page.locator(".notice")).to_contain_text("--allow-network")
    expect(page.locator("button.primary")).to_have_text("Check now")
    page.goto("console/peers")
    assert_accessible(page)
    failing_count = page.get_by_role("row").filter(has_text=re.compile("Failed|Key changed")).count()
    expect(page.locator("#peer-counts")).to_contain_text(f". {failing_count} failing")
    page.goto("console")
    expect(page.get_by_role("link", name="Failing peers").locator("strong")).to_have_text(str(failing_count))
    assert failing_count > 0


def test_suspension_retains_all_reasons_and_messages_show_once(console_page, server):
    page, joined_text = console_page, "می\u200cخواهم 👩\u200d💻"
    import_bindings(server, "shady.example")
    submit_subject_form(page, "Suspend", "Shady.example", HTML_MARKUP)
    expect_message(page, "shady.example is suspended.")
    assert resolve_identity(server, "shady.example") == "suspended"
    assert_accessible(page)
    page.get_by_role("link", name="Overview").click()
    for navigate in page.go_back, page.reload:
        navigate()
        expect(page.get_by_role("heading", name="Bindings")).to_be_visible()
        expect(page.get_by_role("status")).to_have_count(0)

    old_tab = open_second_tab(page)
    for _ in range(2):
        submit_subject_form(page, "Suspend", "shady.example", joined_text)
    expect(page.get_by_role("row", name="shady.example").locator("bdi")).to_have_text(
        f"{HTML_MARKUP}; {joined_text}"
    )
    click_button(old_tab, "Reinstate shady.example")
    expect_message(old_tab, STATE_CHANGED)
    assert resolve_identity(server, "shady.example") == "suspended"
    submit_form_twice(page, get_button(page, "Reinstate shady.example"))
    expect(page.get_by_role("status")).to_have_text("You now have no suspension on shady.example.")
    assert resolve_identity(server, "shady.example")["status"] == "active"


def test_form_error_marks_its_field_and_shows_once(console_page):
    page = console_page
    for subject, reason, label in [("co.uk", "Spam", "Subject"), ("a.example", "a\u202eb", "Reason")]:
        submit_subject_form(page, "Suspend", subject, reason)
        expect(page.locator("[aria-invalid]")).to_have_accessible_name(label)
        expect(page.get_by_role("alert")).to_contain_text(f"{label}:")
    assert_accessible(page)
    page.reload()
    expect(page.get_by_role("alert")).to_have_count(0)


def test_type_selects_the_email_binding_of_a_plain_address(console_page, server):
    page = console_page
    import_bindings(server, "post.example", "mailto:ann@post.example")
    submit_subject_form(page, "Suspend", "ann@post.example", "Spam")
    expect(page.get_by_role("alert")).to_contain_text("choose whether its type is Email or Agent name")
    submit_subject_form(page, "Suspend", "ann@post.example", "Spam", subject_type="Email")
    assert resolve_identity(server, "mailto:ann@post.example") == "suspended"


def test_domain_suspension_includes_names_on_request_and_each_can_be_lifted(console_page, server, sandbox):
    page, names = console_page, [f"urn:ai:fleet.example:agent{number:03}" for number in range(205)]
    import_bindings(server, "fleet.example", "other-fleet.example", *names)
    page.goto("console/bindings")
    expect(page.get_by_role("form", name="Suspend")).to_contain_text("keep resolving unless you include them")
    submit_subject_form(page, "Suspend", "fleet.example", "Abuse")
    expect_message(page, "That does not include 205 names under it.")
    assert resolve_identity(server, names[0])["status"] == "active"
    submit_subject_form(page, "Suspend", "fleet.example", "Abuse", include_names=True)
    assert {resolve_identity(server, name) for name in (names[0], names[-1])} == {"suspended"}
    assert resolve_identity(server, "other-fleet.example")["status"] == "active"

    for _ in range(4):
        with page.expect_navigation():
            page.get_by_role("link", name="Next").click()
    click_button(page, f"Reinstate {names[-1]}")
    expect(page.locator(".pager")).to_contain_text("201–")
    assert resolve_identity(server, names[-1])["status"] == "active"
    submit_subject_form(page, "Reinstate", "fleet.example", include_names=True)
    expect(page.get_by_role("row", name="fleet.example")).to_have_count(0)
    assert resolve_identity(server, names[0])["status"] == "active"


def test_erased_subject_is_reinstated_by_name(console_page, server):
    page = console_page
    import_bindings(server, "erased.example")
    submit_subject_form(page, "Suspend", "erased.example", "Abuse")
    run_cli("bindings", "erase", "erased.example", "--data", server.data)
    submit_subject_form(page, "Reinstate", "erasde.example")
    expect(page.get_by_role("alert")).to_contain_text("Nothing is suspended under this name")
    expect(page.get_by_role("row", name="An erased subject")).to_be_visible()
    submit_subject_form(page, "Reinstate", "erased.example")
    expect_message(page, "no suspension on erased.example")
    expect(page.get_by_role("row", name="An erased subject")).to_have_count(0)


def test_listing_is_shown_with_evidence_and_entries_then_approved_and_rejected(console_page, server, sandbox):
    page, owner = console_page, DomainOwner(server, sandbox, "florist.example")
    owner.publish_listing("tulips@florist.example", "Deliver tulips", HTML_MARKUP)
    owner.publish_listing("absent@florist.example")
    page.goto("console/listings?domain=florist.example")
    card = page.locator(".queue-item", has_text="tulips@florist.example")
    for text in (
        "A file on the domain’s own website",
        owner.key.public.did,
        "would add 2 entries",
        HTML_MARKUP,
    ):
        expect(card).to_contain_text(text)
    expect(page.locator(".queue-item", has_text="absent@")).to_contain_text("Its entries could not be read")
    assert_accessible(page)
    assert "tulips@florist.example" not in search_subjects(server, "Deliver tulips")

    old_tab = open_second_tab(page)
    submit_form_twice(page, get_button(page, "Approve tulips@florist.example"))
    expect_message(page, "The listing of tulips@florist.example is approved.")
    wait_until(lambda: "tulips@florist.example" in search_subjects(server, "Deliver tulips"))
    page.get_by_role("link", name="Approved (1)").click()
    card.get_by_label("Reason").fill("Not a florist")
    submit_form_twice(page, get_button(page, "Reject tulips@florist.example"))
    expect_message(page, "is rejected.")
    assert "tulips@florist.example" not in search_subjects(server, "Deliver tulips")
    click_button(old_tab, "Approve tulips@florist.example")
    expect_message(old_tab, STATE_CHANGED)
    old_tab.get_by_role("link", name="Rejected (1)").click()
    expect(old_tab.locator(".queue-item", has_text="tulips@")).to_contain_text("Not a florist")


def test_approval_is_refused_after_the_publisher_changes_the_url(console_page, server, sandbox):
    page, owner = console_page, DomainOwner(server, sandbox, "switch.example")
    owner.publish_listing("switch.example", "Harmless")
    page.goto("console/listings?domain=switch.example")
    owner.publish_listing("switch.example", "Unreviewed", path="other.json")
    click_button(page, "Approve switch.example")
    expect_message(page, STATE_CHANGED)
    expect(page.locator(".queue-item", has_text="Queued")).to_contain_text("Unreviewed")


def test_listings_are_approved_and_rejected_by_domain(console_page, server, sandbox):
    page, owner = console_page, DomainOwner(server, sandbox, "grocer.example")
    subjects = {"apples@grocer.example", "pears@grocer.example"}
    for subject in subjects:
        owner.publish_listing(subject, "Deliver ripe fruit")
    page.goto("console/listings")
    page.get_by_role("link", name="Decide for all of grocer.example").first.click()
    expect(page.get_by_role("link", name="Queued (2)")).to_be_visible()
    old_tab = open_second_tab(page)
    submit_form_twice(page, get_button(page, "Approve all of grocer.example"))
    expect_message(page, "are approved, now and in future")
    wait_until(lambda: subjects <= search_subjects(server, "Deliver ripe fruit"))
    click_button(page, "Reject all of grocer.example")
    expect(page.get_by_role("link", name="Rejected (2)")).to_be_visible()
    click_button(old_tab, "Approve all of grocer.example")
    expect_message(old_tab, STATE_CHANGED)
    assert not subjects & search_subjects(server, "Deliver ripe fruit")
    page.goto("console/listings")
    expect(page.get_by_role("row", name="grocer.example")).to_contain_text("Rejected")
    assert_accessible(page)


def test_sources_and_mirrors_show_their_last_result(console_page, server, sandbox):
    page, options = console_page, ["--data", server.data, *sandbox.client_arguments]
    sandbox.site.put("https://source.example/card.json", create_card())
    run_cli("catalogue", "add", "https://source.example/card.json", *options)
    registry = RegistrySimulator(sandbox, [create_record("example.team/notes")])
    run_cli("mirrors", "add", registry.url, *options)
    page.goto("console/sources")
    expect(page.get_by_role("row", name="source.example")).to_contain_text(re.compile(r"1 entry\s+Read"))
    expect(page.get_by_role("row", name="registry.example")).to_contain_text("1 version read, 1 changed")
    sandbox.site.set_handler(registry.url + "/v0.1/servers", lambda _: SiteResponse(b"", 403))
    run_cli("mirrors", "refresh", registry.url, *options, expect=3)
    page.goto("console")
    page.get_by_role("link", name="1 Failing sources").click()
    expect(page.get_by_role("row", name="registry.example")).to_contain_text(re.compile("Failed .*403"))
    assert_accessible(page)
