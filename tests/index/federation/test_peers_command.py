"""The `firsthop peers` commands."""

import pytest

from firsthop.demo.sandbox import SiteResponse
from tests.support.catalogue_simulator import CatalogueSimulator, create_entry


@pytest.fixture
def run_peers_command(cli, new_data, sandbox):
    options = ["--data", new_data(), *sandbox.client_arguments]
    return lambda *arguments, expect=0: cli("peers", *arguments, *options, expect=expect)


def test_add_preview_admit_and_remove_peer(run_peers_command, hub):
    hub.entries = [create_entry("paint\x1b[31m\nred")]
    hub.sign_documents()
    assert f"firsthop peers admit {hub.url}" in run_peers_command("add", " HTTPS://Hub.example/ ").out
    title, _, row = run_peers_command("preview", hub.url).out.splitlines()
    assert (title.startswith("NOT ADMITTED"), row.startswith(r"paint\x1b[31m red")) == (True, True)
    assert run_peers_command("preview", hub.url, "--json").json["admitted"] is False
    assert run_peers_command("admit", "hub.example", "--json").json["searchable"]
    assert "has no preview" in run_peers_command("preview", hub.url, expect=1).err
    assert run_peers_command("list").out.splitlines()[1].split()[:4] == [hub.url, "admitted", "ok", "1"]
    run_peers_command("remove", hub.url)
    assert run_peers_command("show", hub.url, "--json", expect=1).json["code"] == "not-found"


def test_show_prints_pinned_and_rejected_keys(run_peers_command, hub):
    old_key = run_peers_command("add", hub.url, "--admit", "--json").json["pin"]["key"]
    hub.rotate_key()
    new_key = hub.key.public.base64
    assert "key-changed" in run_peers_command("crawl", expect=1).out
    output = " ".join(run_peers_command("show", hub.url).out.split())
    assert f"Pinned key {old_key}" in output
    assert f"Refused key {new_key}" in output
    assert run_peers_command("accept-key", hub.url, new_key, "--json").json["pin"]["key"] == new_key


def test_exit_status_distinguishes_unreachable_from_unverifiable(run_peers_command, hub, sandbox):
    tampered_hub = CatalogueSimulator(sandbox, "https://tampered.example")
    for simulator in (hub, tampered_hub):
        run_peers_command("add", simulator.url, "--admit")
    hub.discovery = SiteResponse("", 503)
    run_peers_command("crawl", expect=3)
    tampered_hub.catalogue["capabilities"] = []
    problem = run_peers_command("crawl", "--json", expect=1).json
    assert (problem["code"], problem["reason"], len(problem["peers"])) == ("unverifiable", "bad-signature", 2)
