"""Browser tests of the publish, manage, lookup and renewal pages."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from playwright.sync_api import expect

from firsthop import Publisher
from firsthop.core.limits import DAY
from firsthop.index.registry.email_renewal import send_due_reminders
from tests.support.browser import (
    INSECURE_HOST,
    assert_accessible,
    assert_confirmation,
    click_button,
    fill_binding_form,
    generate_key,
    look_up_identity,
    open_manage_page,
    open_monitored_page,
    read_proof_instructions,
    submit_name_form,
)
from tests.support.descriptors import create_card, create_server_card
from tests.support.pages import CARD, HTML_MARKUP, import_bindings, resolve_identity, run_cli
from tests.support.publishing import MCP, RegistryHarness, get_mailed_code

TARGET, NEW_TARGET = "https://cards.example/a.json", "https://cards.example/moved.json"


def run_in_thread(function):
    """Call `function` in another thread, because Playwright owns this thread's event loop."""
    with ThreadPoolExecutor() as pool:
        return pool.submit(function).result()


def test_publisher_publishes_looks_up_changes_and_revokes(page, server, sandbox, tmp_path):
    request_bodies = []
    page.on("request", lambda request: request_bodies.append(request.post_data or ""))
    page.goto("publish")
    assert_accessible(page)
    fill_binding_form(page, "A domain", " https://Moon-Bakery.example/ ", TARGET)
    assert_accessible(page)
    key_file = generate_key(page, tmp_path)
    proof_url, content = read_proof_instructions(page, "file on your website")
    assert proof_url == "https://moon-bakery.example/.well-known/proof.json"
    click_button(page, "Copy the file’s content")
    expect(page.get_by_text("Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == content

    sandbox.site.put(proof_url, "<html>Welcome</html>")
    click_button(page, "Check now")
    expect(page.get_by_role("status")).to_contain_text("found an HTML page")
    expect(page.locator(".proof li")).to_have_text([re.compile("^TXT at "), re.compile("^File at ")])
    expect(page.get_by_role("status")).not_to_contain_text("Expected")
    assert_accessible(page)
    assert resolve_identity(server, "moon-bakery.example") == "not-found"

    with page.expect_download() as download_info:
        click_button(page, "Download proof.json")
    sandbox.site.put(proof_url, download_info.value.path().read_bytes())
    click_button(page, "Check now")
    click_button(page, "Look it up")
    expect(page.locator(".hop").get_by_role("link")).to_have_attribute("href", TARGET)
    expect(page.locator("main")).to_contain_text("A file on the domain’s own website")
    assert_accessible(page)

    open_manage_page(page, key_file)
    click_button(page, "Change")
    page.get_by_label("New address").fill(NEW_TARGET)
    assert_accessible(page)
    click_button(page, "Save")
    assert_confirmation(page, "is published")
    assert resolve_identity(server, "moon-bakery.example")["targetUrl"] == NEW_TARGET
    click_button(page, "Pause")
    assert_confirmation(page, "is paused")
    assert resolve_identity(server, "moon-bakery.example") == "suspended"
    click_button(page, "Resume")
    assert_confirmation(page, "is resumed")
    click_button(page, "Renew")
    assert_confirmation(page, "is renewed")
    click_button(page, "Revoke")
    click_button(page, "Yes, revoke it")
    assert_confirmation(page, "is revoked")
    events = ["Published", "Replaced", "Published", "Paused", "Resumed", "Renewed", "Revoked"]
    expect(page.locator("#history strong")).to_have_text(events)
    expect(look_up_identity(page, "moon-bakery.example")).to_contain_text("This was withdrawn")
    assert_accessible(page)

    secret = json.loads(key_file.read_text())["d"]
    assert any("statement" in body for body in request_bodies) and not any(
        secret in body for body in request_bodies
    )
    assert page.context.storage_state() == {"cookies": [], "origins": []}


def test_cli_and_browser_manage_the_same_binding(page, server, sandbox, tmp_path):
    subject = "orders@bücher.example"
    fill_binding_form(page, "An agent name", subject, "https://bücher.example/a.json")
    key_file = generate_key(page, tmp_path)
    name, value = read_proof_instructions(page, "TXT record")

    open_manage_page(page, key_file)  # resume the pending publish in a new page
    expect(page.locator(".badge")).to_have_text("Not proved yet")
    click_button(page, "Finish publishing")
    expect(page.locator(".proof")).to_contain_text("NXDOMAIN")
    sandbox.zone.put(name, "TXT", value)
    click_button(page, "Check now")
    assert_confirmation(page, "is published")
    assert resolve_identity(server, subject)["targetUrl"] == "https://xn--bcher-kva.example/a.json"

    owner_arguments = ["--key", key_file, "--index", server.url]
    run_cli("publish", subject, "--target", NEW_TARGET, "--target-type", CARD, "--no-fetch", *owner_arguments)
    assert resolve_identity(server, subject)["targetUrl"] == NEW_TARGET
    run_cli("revoke", subject, *owner_arguments)
    open_manage_page(page, key_file)
    expect(page.locator(".badge")).to_have_text("Revoked")
    click_button(page, "Publish again")
    click_button(page, "Save")
    assert_confirmation(page, "is published")
    assert resolve_identity(server, subject)["targetUrl"] == NEW_TARGET


def test_email_verification_works_by_keyboard_only(page, server, sandbox):
    keyboard = page.keyboard
    page.goto("publish")
    expect(page.locator("#signing")).to_be_visible()
    page.get_by_role("radio", name="A domain").focus()
    for key in "ArrowRight", "ArrowRight", "Tab":
        keyboard.press(key)
    keyboard.type("John@example.net")
    keyboard.press("Tab")
    keyboard.type(TARGET + "\n")
    expect(page.get_by_role("heading", name="Your card")).to_be_focused()
    for key in "Tab", "Tab", "Tab", "Enter":
        keyboard.press(key)
    keyboard.press("Tab")
    with page.expect_download():
        keyboard.press("Enter")
    expect(page.get_by_role("button", name="I have saved it")).to_be_focused()
    keyboard.press("Enter")
    expect(page.get_by_text("on its way to john@example.net")).to_be_visible()
    keyboard.press("Tab")
    keyboard.type("WRONG\n")
    expect(page.get_by_role("alert")).to_contain_text("That code is wrong")
    expect(page.get_by_role("alert")).to_contain_text("choose “Send another code”")
    assert_accessible(page)
    keyboard.press("ControlOrMeta+A")
    keyboard.type(get_mailed_code(sandbox).lower() + "\n")
    expect(page.get_by_role("heading", name="Published")).to_be_focused()
    assert_accessible(page)
    assert resolve_identity(server, "mailto:john@example.net")["authority"]["type"] == "email-challenge"


def test_invalid_subject_or_key_file_shows_error_and_allows_retry(page, create_owner_key, tmp_path):
    submit_name_form(page, "A domain", "orders@slip.example", TARGET)
    expect(page.locator("#subject + [role=alert]")).to_contain_text("For a name with an @")
    expect(page.locator("#subject")).to_be_focused()
    expect(page.get_by_role("button", name="Make and download a key")).to_be_hidden()
    assert_accessible(page)
    page.get_by_role("radio", name="An agent name").check()
    click_button(page, "Read the card")
    click_button(page, "Continue")
    (tmp_path / "proof.json").write_text('{"firsthop": []}')
    page.locator("#key-file").set_input_files(tmp_path / "proof.json")
    expect(page.get_by_role("alert")).to_contain_text("proof.json is not a key file")
    key_file = create_owner_key("slip.example")
    key_file.write_bytes(b"\xef\xbb\xbf" + key_file.read_bytes().replace(b"\n", b"\r\n"))
    page.locator("#key-file").set_input_files(key_file)
    expect(page.locator("#done-subject")).to_have_text("orders@slip.example")


def test_url_change_retains_other_claims_despite_clock_skew(page, server, create_owner_key):
    key_file = create_owner_key("terms.example")

    def publish_bindings():
        with Publisher(server.url, key_file) as publisher:
            digest = "sha256:" + "0" * 64
            publisher.publish("terms.example", TARGET, CARD, method="gateway", ttl=5, target_digest=digest)

    run_in_thread(publish_bindings)
    page.clock.set_fixed_time(time.time() - 3 * DAY)
    open_manage_page(page, key_file)
    click_button(page, "Change")
    page.get_by_label("New address").fill(NEW_TARGET)
    click_button(page, "Save")
    assert_confirmation(page, "is published")
    target = resolve_identity(server, "terms.example")
    assert (target["method"], target["ttl"], target.get("targetDigest")) == ("gateway", 5, None)


def test_bindings_and_history_are_paginated(page, server, create_owner_key):
    key_file = create_owner_key("many.example")

    def publish_bindings():
        with Publisher(server.url, key_file) as publisher:
            for number in range(201):
                publisher.publish(f"a{number}@many.example", TARGET, CARD, subject_type="agent-name")

    run_in_thread(publish_bindings)
    open_manage_page(page, key_file)
    for button, rows in ("Show more names", "#bindings > *"), ("Show later changes", "#history > *"):
        expect(page.locator(rows)).to_have_count(200)
        page.get_by_text(button).click()
        expect(page.locator(rows)).to_have_count(201)
        expect(page.get_by_text(button)).to_be_hidden()


@pytest.mark.parametrize("is_paused", [False, True])
def test_renewal_requires_confirmation_and_is_repeatable(page, server, sandbox, open_index, clock, is_paused):
    subject = "mailto:paused@example.net" if is_paused else "mailto:ann@example.net"

    def publish_and_send_reminder():
        mail_settings = {"network": sandbox.network, "smtp": sandbox.smtp, "mail_from": sandbox.mail_from}
        with closing(RegistryHarness(open_index(server.data, **mail_settings), sandbox, clock)) as harness:
            clock.advance(-350 * DAY)
            publisher = harness.create_publisher()
            publisher.publish_by_mail(subject)
            if is_paused:
                publisher.submit_statement("suspend", subject)
            clock.advance(350 * DAY)
            harness.run(send_due_reminders(harness.index, harness.services.evidence))

    run_in_thread(publish_and_send_reminder)
    link = re.search(r"\S+/renew/\S+", sandbox.mailbox.messages[-1].text)[0]
    page.goto(link)
    assert_accessible(page)
    previous_expiry = page.locator("time").get_attribute("datetime")
    page.reload()
    expect(page.locator("time")).to_have_attribute("datetime", previous_expiry)
    page.get_by_role("button", name="Renew").dblclick()
    heading = "Renewed, but still paused" if is_paused else "Renewed"
    expect(page.locator("h1")).to_have_text(heading)
    expiry = page.locator("time").get_attribute("datetime")
    assert expiry > previous_expiry
    assert page.request.post(link).ok
    page.reload()
    expect(page.locator("h1")).to_have_text(heading)
    expect(page.locator("time")).to_have_attribute("datetime", expiry)
    expect(page.get_by_text("nothing more to do")).to_have_count(0 if is_paused else 1)
    assert_accessible(page)
    target = resolve_identity(server, subject)
    assert target == "suspended" if is_paused else target["expiresAt"] == expiry


def test_network_error_shows_message_and_preserves_form(page, create_owner_key):
    fill_binding_form(page, "A domain", "offline.example", TARGET)
    page.context.set_offline(True)
    page.locator("#key-file").set_input_files(create_owner_key("offline.example"))
    expect(page.get_by_role("alert")).to_contain_text("The index did not answer")
    page.context.set_offline(False)
    click_button(page, "Read the card")
    click_button(page, "Continue")
    expect(page.locator("#done-subject")).to_have_text("offline.example")


def test_missing_ed25519_support_shows_notice(page):
    page.add_init_script("crypto.subtle.generateKey = () => Promise.reject(new DOMException())")
    page.goto("publish")
    expect(page.get_by_text("This browser cannot make Ed25519 keys")).to_be_visible()


def test_insecure_context_shows_notice(browser, server):
    with open_monitored_page(browser, server.url.replace("127.0.0.1", INSECURE_HOST)) as page:
        page.goto("publish")
        expect(page.get_by_text("Browsers handle keys only on secure pages")).to_be_visible()
        expect(page.get_by_role("button")).to_have_count(0)
        # Over plain http the browser omits Sec-Fetch-Site, so the server checks Origin.
        expect(look_up_identity(page, "nobody.example")).to_contain_text("Nothing is published here")


@pytest.mark.parametrize("path", ["", "manage", "recover", "no/such/page"])
def test_remaining_pages_are_accessible(page, path):
    page.goto(path)
    expect(page.get_by_role("link", name="Operator console")).to_be_visible()
    assert_accessible(page)


def test_card_is_previewed_before_a_key_is_made(page, server, sandbox, create_owner_key):
    sandbox.site.put(
        "https://cards.example/bakery.json", create_card("http://agent.example/a2a", name=HTML_MARKUP)
    )
    sandbox.site.put("https://cards.example/tools.json", create_server_card())
    submit_name_form(page, "A domain", "https://preview.example/about", "<cards.example/bakery.json>")
    for text in HTML_MARKUP, "A2A agent card", "Order", "http://agent.example/a2a", "is not https":
        expect(page.locator("#card")).to_contain_text(text)
    expect(page.get_by_role("checkbox", name="become public")).not_to_be_checked()
    assert_accessible(page)

    click_button(page, "Change the address")
    page.get_by_label("Address of your agent’s card").fill("https://cards.example/tools.json")
    click_button(page, "Read the card")
    expect(page.locator("#card")).to_contain_text("MCP server card")
    page.get_by_role("checkbox", name="List this agent in the catalogue").check()
    click_button(page, "Continue")
    page.locator("#key-file").set_input_files(create_owner_key("preview.example"))
    expect(page.locator("#done-listing")).to_contain_text("awaits the approval")
    assert resolve_identity(server, "preview.example")["targetType"] == MCP
    assert [item["subject"] for item in run_cli("listings", "list", "--data", server.data)["listings"]] == [
        "preview.example"
    ]


def test_unreadable_card_gets_a_remedy(page, sandbox):
    sandbox.site.put("https://cards.example/home", "<html>Welcome</html>")
    submit_name_form(page, "A domain", "unread.example", "https://cards.example/home")
    expect(page.locator("#card-unread")).to_contain_text("a web page, not a card")
    assert_accessible(page)


@pytest.mark.parametrize(
    ("subject_type", "subject", "url", "field_id", "remedy"),
    [
        ("A domain", "co.uk", TARGET, "subject", "a domain that you own"),
        ("An agent name", "shop.example", TARGET, "subject", "name@domain"),
        ("An email", "john", TARGET, "subject", "one email address"),
        ("A domain", "shop.example", "http://cards.example/a.json", "target", "starting with https://"),
    ],
)
def test_error_is_shown_at_its_field(page, subject_type, subject, url, field_id, remedy):
    submit_name_form(page, subject_type, subject, url)
    expect(page.locator(f"#{field_id}[aria-invalid] + [role=alert]")).to_contain_text(remedy)


def test_rejected_recipient_is_reported_at_the_address(page, sandbox, tmp_path, monkeypatch):
    monkeypatch.setattr(type(sandbox.mailbox), "handle_DATA", lambda *_: reject_message())

    async def reject_message():
        return "550 no such user"

    fill_binding_form(page, "An email", "Jo Doe <nobody@example.net>", TARGET)
    generate_key(page, tmp_path)
    expect(page.locator("#subject + [role=alert]")).to_contain_text("could not be mailed")
    expect(page.locator("main")).not_to_contain_text("550")


def test_editing_a_mistyped_name_discards_its_claim(page, tmp_path):
    fill_binding_form(page, "A domain", "tpyo.example", TARGET)
    key_file = generate_key(page, tmp_path)
    expect(page.locator(".proof")).to_contain_text("tpyo.example")
    click_button(page, "Edit")
    page.locator("#subject").fill("typo.example")
    click_button(page, "Read the card")
    click_button(page, "Continue")
    expect(page.locator(".proof")).to_contain_text("typo.example")
    open_manage_page(page, key_file)
    expect(page.locator("#bindings h3")).to_have_text(["typo.example"])


def test_last_code_can_be_entered_at_the_mail_limit(page, server, sandbox, tmp_path):
    fill_binding_form(page, "An email", "<limit@example.net>", TARGET)
    key_file = generate_key(page, tmp_path)
    for _ in range(4):
        with page.expect_response("**/statements", timeout=30_000):
            click_button(page, "Send another code")
        expect(page.get_by_text("Another code was sent")).to_be_visible()
    open_manage_page(page, key_file)
    click_button(page, "Finish publishing")
    expect(page.get_by_role("alert")).to_contain_text(re.compile(r"Enter the last one.* in \d+ min"))
    page.get_by_label("Code from the email").fill(get_mailed_code(sandbox))
    click_button(page, "Confirm")
    assert_confirmation(page, "is published")
    assert resolve_identity(server, "mailto:limit@example.net")["targetUrl"] == TARGET


def test_lookup_suggests_a_spelling_and_survives_back(browser, server):
    import_bindings(server, "spelling.example")
    with open_monitored_page(browser, server.url, timezone_id="Asia/Tokyo", locale="en-US") as page:
        expect(look_up_identity(page, "www.spelling.example")).to_contain_text("Not found")
        assert_accessible(page)
        click_button(page, "Look up spelling.example")
        expect(page.locator("time").first).to_contain_text("GMT+9")
        assert page.url == server.url + "/"
        page.get_by_role("link", name="Manage").click()
        expect(page.locator("h1")).to_have_text("Manage")
        page.go_back()
        expect(page.locator("h1")).to_have_text("Where is this agent?")


def test_private_index_asks_for_its_token_after_publishing(browser, serve, sandbox, tmp_path):
    server = serve("--resolve-token", "sesame", "--no-catalogue", *sandbox.server_arguments)
    with open_monitored_page(browser, server.url) as page:
        fill_binding_form(page, "An email", "private@example.net", TARGET)
        generate_key(page, tmp_path)
        expect(page.get_by_text("on its way")).to_be_visible()
        page.get_by_label("Code from the email").fill(get_mailed_code(sandbox))
        click_button(page, "Confirm")
        click_button(page, "Look it up")
        expect(page.get_by_label("Access token")).to_be_focused()
        expect(page.get_by_role("alert")).to_have_count(0)
        assert_accessible(page)
        page.keyboard.type("sesame\n")
        expect(page.locator(".hop")).to_contain_text(TARGET)
