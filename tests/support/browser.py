"""Runs Debian's Chromium under Playwright, and provides user actions for browser tests."""

import json
from contextlib import contextmanager

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from tests.support.system import require_program

INSECURE_HOST = "plain.example"
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    # Disable DNS: every host name except INSECURE_HOST fails to resolve.
    f"--host-resolver-rules=MAP {INSECURE_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
DESKTOP_VIEWPORT, MOBILE_VIEWPORT = {"width": 1100, "height": 800}, {"width": 360, "height": 740}

expect.set_options(timeout=30_000)


@contextmanager
def launch_chromium():
    path = require_program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_FLAGS)


@contextmanager
def open_monitored_page(browser, url, **options):
    """Yield a page. Fail on a script error, a CSP violation, or a request to a URL outside `url`."""
    errors = []
    with browser.new_context(base_url=url + "/", viewport=DESKTOP_VIEWPORT, **options) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on(
            "console",
            lambda message: "Content Security Policy" in message.text and errors.append(message.text),
        )
        page.on("request", lambda request: request.url.startswith(url) or errors.append(request.url))
        yield page
    assert errors == []


def assert_accessible(page):
    """Assert no axe violations or horizontal overflow, in dark mobile and light desktop mode."""
    for viewport, scheme in (MOBILE_VIEWPORT, "dark"), (DESKTOP_VIEWPORT, "light"):
        page.set_viewport_size(viewport)
        page.emulate_media(color_scheme=scheme)
        results = Axe().run(page)
        assert not results.violations_count, results.generate_report()
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def submit_name_form(page, subject_type_label, subject, target):
    page.goto("publish")
    page.get_by_role("radio", name=subject_type_label).check()
    page.locator("#subject").fill(subject)
    page.get_by_label("Address of your agent’s card").fill(target)
    click_button(page, "Read the card")


def fill_binding_form(page, subject_type_label, subject, target):
    submit_name_form(page, subject_type_label, subject, target)
    click_button(page, "Continue")


def generate_key(page, output_directory):
    """Generate a key on the publish page, and return the path of the downloaded key file."""
    with page.expect_download() as download_info:
        click_button(page, "Make and download a key")
    path = output_directory / download_info.value.suggested_filename
    download_info.value.save_as(path)
    assert set(json.loads(path.read_text())) == {"kty", "crv", "x", "d"}
    click_button(page, "I have saved it")
    return path


def read_proof_instructions(page, method_heading):
    """Return the location and content displayed for the proof method under `method_heading`."""
    fields = page.locator(".proof-method", has_text=method_heading).locator(".copyable code")
    expect(fields).to_have_count(2)
    return fields.all_inner_texts()


def look_up_identity(page, identity):
    page.goto("")
    page.get_by_label("identity").fill(identity)
    with page.expect_navigation():
        page.keyboard.press("Enter")
    return page.locator("main")


def open_manage_page(page, key_file):
    page.goto("manage")
    page.get_by_label("Your key file").set_input_files(key_file)
    expect(page.locator("#key-details")).to_be_visible()


def assert_confirmation(page, expected_text):
    expect(page.locator("#confirmation")).to_contain_text(expected_text)
    expect(page.locator("#confirmation")).to_be_visible()


def sign_in(page, token):
    page.goto("console")
    page.get_by_label("Operator token").fill(token)
    click_button(page, "Sign in")
    expect(page.get_by_role("heading", name="Overview")).to_be_visible()
