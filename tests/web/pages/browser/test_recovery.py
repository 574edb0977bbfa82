"""Browser tests of recovery from a lost key, and of publishing over a suspension."""

import pytest
from playwright.sync_api import expect

from firsthop import Publisher
from firsthop.client.state import create_key_file
from firsthop.evidence.domain import get_txt_name
from tests.support.browser import (
    assert_accessible,
    click_button,
    fill_binding_form,
    generate_key,
    open_manage_page,
    read_proof_instructions,
)
from tests.support.pages import resolve_identity
from tests.support.publishing import CARD, MCP, URL, get_mailed_code, publish_domain_proof


@pytest.fixture
def domain(tmp_path):
    """A domain that no other test uses."""
    return f"{tmp_path.name.replace('_', '-')}.example"


@pytest.fixture
def old_key(server, sandbox, tmp_path, domain):
    """The did:key of old.jwk, which has published `domain`, and two cards of `orders@domain`."""
    did = create_key_file(tmp_path / "old.jwk").public.did
    publish_domain_proof(sandbox, domain, server.url, did)
    with Publisher(server.url, tmp_path / "old.jwk") as publisher:
        publisher.publish(domain, URL, CARD)
        for target_type in CARD, MCP:
            publisher.publish(f"orders@{domain}", URL, target_type)
    return did


def deploy_txt_proof(page, sandbox):
    name, record = read_proof_instructions(page, "TXT record")
    sandbox.zone.put(name, "TXT", record)
    click_button(page, "Check now")
    return record


def test_guided_recovery_takes_over_every_name(page, server, sandbox, tmp_path, domain, old_key):
    page.goto("manage")
    page.get_by_role("link", name="I lost my key").click()
    page.get_by_label("Your domain").fill(f"orders@{domain}")
    click_button(page, "Continue")
    generate_key(page, tmp_path)
    expect(page.get_by_role("radio", name="Replace them")).to_be_checked()
    assert_accessible(page)
    record = deploy_txt_proof(page, sandbox)
    assert old_key not in record
    expect(page.locator("[data-slot=stopped] li")).to_have_count(3)
    assert_accessible(page)
    click_button(page, "Take these over")
    expect(page.locator("[data-slot=takenOver] li")).to_have_count(3)
    expect(page.locator("[data-slot=stopped]")).to_be_hidden()
    for subject in domain, f"orders@{domain}":
        assert resolve_identity(server, subject)["publisher"]["identifier"] in record

    open_manage_page(page, tmp_path / "old.jwk")
    expect(page.locator("article .badge")).to_have_text(["Taken over"] * 3)
    expect(page.locator("article").first).to_contain_text("another key")
    expect(page.locator("article").get_by_role("button")).to_have_count(0)
    assert_accessible(page)


def test_email_recovery_locks_out_the_lost_key(page, server, sandbox, tmp_path, domain):
    def publish_with_new_key(output_directory):
        expect(page.get_by_role("radio", name="An email")).to_be_checked()
        page.locator("#subject").fill(f"jo@{domain}")
        page.locator("#target").fill(URL)
        click_button(page, "Read the card")
        click_button(page, "Continue")
        key_file = generate_key(page, output_directory)
        expect(page.get_by_text("on its way")).to_be_visible()
        page.get_by_label("Code from the email").fill(get_mailed_code(sandbox))
        click_button(page, "Confirm")
        expect(page.locator("#done-active")).to_be_visible()
        return key_file

    page.goto("publish#email")
    lost_key_file = publish_with_new_key(tmp_path / "lost")
    page.goto("recover")
    page.get_by_role("link", name="publish that address again").click()
    publish_with_new_key(tmp_path)
    open_manage_page(page, lost_key_file)
    expect(page.locator("article .badge")).to_have_text("Taken over")


def test_publish_page_asks_about_earlier_keys(page, server, sandbox, tmp_path, domain, old_key):
    fill_binding_form(page, "A domain", domain, URL)
    generate_key(page, tmp_path)
    expect(page.locator(".proof")).to_contain_text(old_key)
    expect(page.locator(".proof-method")).to_have_count(0)
    page.get_by_role("radio", name="Keep them").check()
    expect(page.locator(".proof-method")).to_contain_text(old_key)
    page.get_by_role("radio", name="Replace them").check()
    assert f"orders@{domain}" not in page.content()
    assert get_txt_name(domain) == read_proof_instructions(page, "TXT record")[0]
    record = deploy_txt_proof(page, sandbox)
    expect(page.locator("#done-control")).to_contain_text(f"orders@{domain} (A2A agent card) → {URL}")
    assert resolve_identity(server, f"orders@{domain}") == "unverifiable"
    click_button(page, "Take these over")
    expect(page.locator("[data-slot=takenOver]")).to_be_visible()
    assert resolve_identity(server, f"orders@{domain}")["publisher"]["identifier"] in record


def test_publishing_over_a_suspension_says_so(page, server, tmp_path, domain, old_key):
    with Publisher(server.url, tmp_path / "old.jwk") as publisher:
        publisher.suspend(domain)
    fill_binding_form(page, "A domain", domain, URL)
    page.get_by_label("Or use a key file that you have").set_input_files(tmp_path / "old.jwk")
    expect(page.get_by_text("It is still paused")).to_be_visible()
    expect(page.get_by_text("now points to")).to_be_hidden()
    assert resolve_identity(server, domain) == "suspended"
