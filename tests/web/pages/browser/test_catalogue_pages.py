"""Browser tests of the catalogue's results and of an entry's page."""

import json
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.support.browser import assert_accessible, click_button
from tests.support.catalogue_simulator import CatalogueSimulator, create_entry
from tests.support.console import DomainOwner, search_subjects
from tests.support.pages import add_catalogue_entries, run_cli
from tests.support.system import wait_until

SUBJECT = "a$x`y`'@kiln.example"
MCP_MEMBERS = {"server": "atlas", "protocol": "mcp", "invoke_url": "https://atlas.example/mcp"}
ROUTE_SCHEMA = {
    "properties": {
        **{f"option{number}": {"type": "boolean"} for number in range(9)},
        "mode": {
            "anyOf": [{"type": "string", "enum": ["walk", "cycle"]}, {"type": "null"}],
            "default": "walk",
        },
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}},
    },
    "required": ["stops"],
    "$defs": {"stop": {"type": "object", "properties": {"city": {"type": ["string", "null"]}}}},
}


@pytest.fixture(scope="module", autouse=True)
def catalogue(server, sandbox):
    add_catalogue_entries(
        server,
        [
            create_entry("atlas_route", input_schema=ROUTE_SCHEMA, price_per_call_usd=1e-5, **MCP_MEMBERS),
            create_entry("atlas_geocode", **MCP_MEMBERS),
            *(create_entry(f"ledger_{number}", description="Reconcile a ledger.") for number in range(1010)),
        ],
    )
    DomainOwner(server, sandbox, "kiln.example").publish_listing(SUBJECT, "Fire pottery", "Glaze pottery")
    run_cli("listings", "approve", SUBJECT, "--data", server.data)
    claim = {"subject": "kiln.example", "subject_type": "domain", "protocol": "a2a"}
    hub = CatalogueSimulator(sandbox, "https://crafts.example", [create_entry("pottery", **claim)])
    run_cli("peers", "add", hub.url, "--admit", "--data", server.data, *sandbox.client_arguments)
    wait_until(lambda: {SUBJECT, "kiln.example"} <= search_subjects(server, "pottery"))


def open_entry(page, text, name):
    page.goto(f"capabilities?q={text}")
    page.get_by_role("link", name=name, exact=True).first.click()
    expect(page.get_by_role("heading", level=1)).to_have_text(name)


def copy_snippet(page, label):
    snippet = page.get_by_role("region", name=label)
    snippet.get_by_role("button", name="Copy").click()
    expect(snippet.get_by_role("button")).to_have_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def test_results_are_grouped_and_filtered_by_protocol_and_origin(page):
    page.goto("capabilities?q=atlas+pottery")
    groups = page.locator(".results > li")
    expect(groups.filter(has_text="atlas_route").get_by_role("heading", level=3)).to_have_count(2)
    expect(groups.filter(has_text="Fire pottery")).to_contain_text("Glaze pottery")
    expect(groups.filter(has_text="atlas_route").locator(".inputs")).to_contain_text(
        "Requires stops Optional"
    )
    assert_accessible(page)
    page.get_by_label("Protocol").select_option(label="A2A")
    click_button(page, "Search")
    expect(groups.filter(has_text="atlas_route")).to_have_count(0)
    expect(groups.filter(has_text="Fire pottery")).to_contain_text(f"Listed by {SUBJECT}")
    page.get_by_label("Origin").select_option(label="crafts.example")
    click_button(page, "Search")
    expect(groups).to_have_count(1)
    expect(groups).to_contain_text("Claims to be kiln.example")
    expect(page.get_by_label("Protocol")).to_have_value("a2a")


def test_back_link_retains_the_search_and_the_cap_is_marked(page):
    page.goto("capabilities?q=reconcile+a+ledger&origin=local")
    page.get_by_role("link", name="Next").click()
    expect(page.locator("#result-count")).to_contain_text("21–40 of 1,000+")
    results_url = page.url
    page.locator(".results h2 a").first.click()
    expect(page.locator("main")).to_contain_text("gives no address to call and no package to install")
    expect(page.locator("main")).to_contain_text("It names no inputs.")
    expect(page.locator("pre")).to_be_hidden()
    page.get_by_role("link", name="Results").click()
    expect(page.locator("#result-count")).to_contain_text("21–40")
    assert set(page.url.partition("?")[2].split("&")) == set(results_url.partition("?")[2].split("&"))


@pytest.mark.parametrize(
    ("origin", "expected_text"),
    [("nowhere.example", "it is not an admitted peer"), ("https://[", "is not an index’s address")],
)
def test_unknown_origin_is_explained(page, origin, expected_text):
    page.goto(f"capabilities?q=pottery&origin={origin}")
    expect(page.get_by_role("alert")).to_contain_text(expected_text)
    page.get_by_role("link", name="Search every origin").click()
    expect(page.locator(".results")).to_contain_text("Fire pottery")


def test_entry_shows_inputs_price_client_configuration_and_siblings(page):
    open_entry(page, "atlas_route", "atlas_route")
    rows = page.locator("tbody tr")
    expect(rows.nth(0)).to_have_text("stops array of object required", use_inner_text=True)
    expect(rows.nth(1)).to_have_text("stops[].city string or null", use_inner_text=True)
    expect(rows.filter(has_text="mode")).to_have_text(
        'mode string or null Values "walk" "cycle" Default "walk"', use_inner_text=True
    )
    expect(page.get_by_role("region", name="only claims")).to_contain_text("0.00001 USD")
    expect(page.get_by_role("region", name="is proved")).to_contain_text(
        "Nobody has proved to be its publisher"
    )
    assert json.loads(copy_snippet(page, "Add it to an MCP client")) == {
        "mcpServers": {"atlas": {"type": "http", "url": "https://atlas.example/mcp"}}
    }
    assert_accessible(page)
    page.get_by_role("link", name="atlas_geocode").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("atlas_geocode")


def test_listed_entry_shows_its_proof_and_its_command_resolves_it(page, sandbox, tmp_path):
    open_entry(page, "fire+pottery", "Skill 0")
    proved = page.get_by_role("region", name="is proved")
    expect(proved).to_contain_text("A file on the domain’s own website")
    expect(page.get_by_role("region", name="only claims")).to_contain_text("agent.bakery.example")
    assert_accessible(page)
    definition = f'firsthop() {{ "{sys.executable}" -m firsthop "$@" --json --no-fetch; }}\n'
    output = subprocess.run(
        ["bash"], input=definition + copy_snippet(page, "Resolve it in a shell"), cwd=tmp_path,
        capture_output=True, text=True, check=True,
    )  # fmt: skip
    assert (json.loads(output.stdout)["subject"], output.stderr) == (SUBJECT, "")
    click_button(proved, "Look it up")
    expect(page.locator(".hop")).to_contain_text("https://kiln.example/")


def test_subject_of_a_peer_entry_is_shown_as_a_claim(page):
    open_entry(page, "pottery", "pottery")
    expect(page.get_by_role("region", name="is proved")).not_to_contain_text("kiln.example")
    expect(page.get_by_role("region", name="only claims")).to_contain_text("kiln.example")
    assert copy_snippet(page, "Resolve it in a shell") == (
        "firsthop resolve --index https://crafts.example --subject-type domain --recheck kiln.example"
    )
