"""Federation between running servers: three indexes over TLS, and one index with aimarket-hub."""

import json

import pytest

from firsthop.demo.index_process import reserve_port
from tests.support.catalogue_simulator import create_entry
from tests.support.hub import Hub
from tests.support.system import wait_until

WEATHER = create_entry("forecast", description="Tells tomorrow's weather in a city.")


def add_entries(cli, data, *entries):
    (data / "entries.json").write_text(json.dumps(entries))
    cli("catalogue", "add", data / "entries.json", "--data", data)


def test_three_indexes_federate_over_tls(serve, new_data, sandbox, cli):
    ports = {name: reserve_port() for name in "abc"}
    for name, port in ports.items():
        sandbox.add_route(f"{name}.example", port)
    network, data = sandbox.client_arguments, {name: new_data() for name in ports}
    options = {
        "a": ["--peer", "https://b.example", "--open-admission"],
        "b": ["--peer", "c.example"],
        "c": [],
    }
    for name in "cba":
        add_entries(cli, data[name], create_entry(f"tool_{name}"))
        identity_arguments = [
            "--public-url",
            f"https://{name}.example",
            *sandbox.get_tls_arguments(f"{name}.example"),
        ]
        serve(
            *identity_arguments,
            *network,
            *options[name],
            "--limit",
            "crawl_interval=1",
            data=data[name],
            port=ports[name],
        )

    def search_origins(name):
        results = cli("search", "--index", f"https://{name}.example", "--json", *network, expect=None).json
        for match in results["matches"]:
            assert ("verified_at" in match) == (match["source_hub"] != "local")
        return {match["name"]: match["origin"] for match in results["matches"]}

    def run_peers_command(name, *arguments, **expected):
        return cli("peers", *arguments, "--data", data[name], "--json", *network, **expected).json

    def get_expected_origins(names):
        return {f"tool_{name}": f"https://{name}.example" for name in names}

    wait_until(
        lambda: (
            search_origins("a") == get_expected_origins("ab")
            and search_origins("b") == get_expected_origins("bc")
        )
    )
    wait_until(lambda: run_peers_command("a", "show", "https://c.example", expect=None).get("verifiedAt"))
    assert (search_origins("a"), search_origins("c")) == (
        get_expected_origins("ab"),
        get_expected_origins("c"),
    )
    assert run_peers_command("c", "announce", "https://a.example")["status"] == "known"
    assert run_peers_command("a", "announce", "https://c.example", expect=1)["code"] == "unauthorized"
    assert {reader["url"] for reader in run_peers_command("b", "list")["readers"]} == {"https://a.example"}

    run_peers_command("a", "admit", "https://c.example")
    wait_until(lambda: search_origins("a") == get_expected_origins("abc"))
    cli("catalogue", "remove", "tool_c", "--data", data["c"])
    wait_until(lambda: search_origins("a") == get_expected_origins("ab"))
    run_peers_command("a", "remove", "https://b.example")
    assert search_origins("a") == get_expected_origins("a")

    report = cli("check", "https://b.example", "--json", *network).json
    assert {finding["id"] for finding in report["findings"] if finding["result"] != "pass"} == {"rotation"}


@pytest.fixture(scope="module")
def live_hub(tmp_path_factory):
    with Hub(
        tmp_path_factory.mktemp("hub"), [create_entry("translate", description="Translates text.")]
    ) as hub:
        yield hub


@pytest.fixture(scope="module")
def local_server(serve_module, sandbox_module):
    return serve_module(*sandbox_module.client_arguments)


def test_index_crawls_and_searches_live_hub(live_hub, local_server, cli):
    cli("peers", "add", live_hub.url, "--admit", "--data", local_server.data)
    search_arguments = [
        "search",
        "translate some text",
        "--origin",
        live_hub.url,
        "--index",
        local_server.url,
        "--json",
    ]
    top_match = wait_until(lambda: cli(*search_arguments, expect=None).json["matches"])[0]
    assert (top_match["description"], top_match["origin"]) == ("Translates text.", live_hub.url)
    assert cli("peers", "crawl", "--data", local_server.data, "--json").json["peers"][0]["failure"] is None


def test_hub_parses_announcement_and_rejects_only_loopback_address(live_hub, local_server, cli):
    stderr = cli("peers", "announce", live_hub.url, "--data", local_server.data, expect=1).err
    assert "HTTP 400, URL resolves to restricted network" in stderr


def test_hub_doctor_accepts_documents(live_hub, local_server, cli):
    add_entries(cli, local_server.data, WEATHER)
    report = json.loads(
        live_hub.run_program("aimarket", "doctor", "--url", local_server.url, "--json").stdout
    )
    passed = {check["id"] for check in report["checks"] if check["ok"]}
    assert passed >= {
        "well_known_schema",
        "advertised_key",
        "manifest_schema",
        "manifest_signed",
        "manifest_fresh",
    }


def test_hub_agent_finds_local_entries(live_hub, local_server, cli):
    add_entries(cli, local_server.data, WEATHER)
    search_arguments = ["aimarket-agent", "search", "will it rain tomorrow", "--base-url", local_server.url]
    wait_until(
        lambda: (
            "forecast"
            in [m["name"] for m in json.loads(live_hub.run_program(*search_arguments, "--json").stdout)]
        )
    )
    assert "1. \x1b[1mforecast" in live_hub.run_program(*search_arguments).stdout


def test_check_passes_index_and_reports_hub_nonconformance(live_hub, local_server, cli):
    assert "Conforms" in cli("check", local_server.url).out
    findings = cli("check", live_hub.url, "--json", expect=1).json["findings"]
    failed, warned = (
        {finding["id"] for finding in findings if finding["result"] == result}
        for result in ("fail", "warning")
    )
    assert failed == {"well-known", "catalogue-url", "signature-profile", "capabilities"}
    assert warned == {"https", "conditional", "numbers"}
    assert [finding["result"] for finding in findings if finding["id"] == "signature"] == ["pass"]
