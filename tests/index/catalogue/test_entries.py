"""`firsthop catalogue add | list | remove | export`."""

import json

import pytest

from firsthop.core.formatting import parse_time
from firsthop.core.limits import DAY
from tests.support.catalogue_simulator import create_entry

TWO_ENTRIES = [create_entry("übersetzen"), create_entry("forecast", price_per_call_usd=0.5)]
JSON_LINES = "\n".join(map(json.dumps, TWO_ENTRIES))


@pytest.fixture
def catalogue(cli, new_data, tmp_path):
    """Run a subcommand on one index. The first argument of `add` is written to a temporary file."""
    data = new_data()

    def run_subcommand(command, *arguments, expect=0):
        if command == "add":
            content, *rest = arguments
            text = content if isinstance(content, str | bytes) else json.dumps(content)
            (tmp_path / "input").write_bytes(text if isinstance(text, bytes) else text.encode())
            arguments = (tmp_path / "input", *rest)
        return cli("catalogue", command, *arguments, "--data", data, "--json", expect=expect).json

    run_subcommand.data = data
    run_subcommand.entries = lambda: [
        listed_entry["entry"] for listed_entry in run_subcommand("list")["entries"]
    ]
    return run_subcommand


@pytest.mark.parametrize(
    "content",
    [
        JSON_LINES,
        "\ufeff\r\n" + JSON_LINES.replace("\n", "\r\n \r\n") + "\r\n\r\n",
        JSON_LINES.replace("\n", "\r"),
        JSON_LINES.replace('"name"', '" Name"').replace("input_schema", "inputSchema"),
        TWO_ENTRIES,
        "\ufeff" + json.dumps(TWO_ENTRIES, indent=2, ensure_ascii=False).replace("\n", "\r\n"),
        "[\n" + JSON_LINES.replace("\n", ",\n") + "\n]",
        {"Tools": TWO_ENTRIES},
        {"name": "Ours", "capabilities": TWO_ENTRIES},
        {"jsonrpc": "2.0", "id": 1, "result": {"tools": TWO_ENTRIES}},
        json.dumps([{"type": "function", "function": document} for document in TWO_ENTRIES]).replace(
            "input_schema", "parameters"
        ),
    ],
)
def test_all_input_formats_yield_same_entries(catalogue, content):
    assert catalogue("add", content)["added"] == 2
    assert catalogue.entries() == TWO_ENTRIES


def test_minimal_entry_gets_default_members(catalogue):
    catalogue("add", {"name": "ping", "description": None, "price_per_call_usd": None, "note": None})
    assert catalogue.entries() == [create_entry("ping", description="", note=None)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"description": "x"}', "name"),
        ('{"name": " "}', "name"),
        ('{"name": "a", "input_schema": "{}"}', "input_schema"),
        ('{"name": "a", "price_per_call_usd": "0,5"}', "price_per_call_usd"),
        ('{"name": "a", "trust_score": 2}', "trust_score"),
        ('{"name": "a", "p50_latency_ms": 0.5}', "p50_latency_ms"),
        ('{"name": "a", "source_hub": "https://other.example"}', "source_hub"),
        ('{"name": "a", "name": "b"}', "twice"),
        ('{"NAME": "a", "Name": "b"}', "both spellings of name"),
        ('{"name": "a", "n": NaN}', "malformed"),
        ('{"name": "a", "n": 1e999}', "range"),
        ('{"name": "\\ud800 lone one"}', "surrogate"),
        ('{"name": "a", "n": ' + "[" * 62 + "]" * 62 + "}", "nested"),
        ('{"name": "a", "n": "' + "x" * 2**20 + '"}', "limit"),
        ('{"name": "a"', "truncated"),
        ("42", "object"),
    ],
    ids=lambda value: value[:40],
)
def test_invalid_row_reports_line_number_and_adds_nothing(catalogue, row, cause):
    problem = catalogue("add", f"{JSON_LINES}\n\n{row}\n", expect=1)
    assert problem["detail"].startswith("line 4: ") and cause in problem["detail"]
    assert catalogue.entries() == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no entries"),
        ("My tools\n" + JSON_LINES, "line 1"),
        ('[\n{"name": "a"},\n]', "line 2, at ',"),
        ('{"name": "a", "n": NaN}\n' + JSON_LINES, "line 1, at 'NaN"),
        ('[\n{"name": "é"},\n{"name": "b", "n": -Infinity}]', "line 3, at '-Infinity"),
        ('[\n{"name": "NaN"},\n{"name": "b"', "line 3"),
        ([create_entry(), {}], "row 2"),
        (JSON_LINES.encode("utf-16"), "UTF-8"),
    ],
)
def test_invalid_file_is_rejected_with_cause(catalogue, content, cause):
    assert cause in catalogue("add", content, expect=1)["detail"]


def test_add_is_idempotent_and_updates_edited_entry(catalogue):
    catalogue("add", TWO_ENTRIES)
    assert catalogue("add", TWO_ENTRIES + TWO_ENTRIES) == {
        "added": 0,
        "updated": 0,
        "removed": 0,
        "total": 2,
        "warnings": [],
    }
    edited = TWO_ENTRIES[0] | {"description": "Better."}
    result = catalogue("add", [edited])
    assert result["updated"] == 1 and "replaced existing entries" in result["warnings"][0]
    assert catalogue.entries() == [edited, TWO_ENTRIES[1]]


def test_colliding_names_get_distinct_identities(catalogue):
    colliding_entries = [
        create_entry(server="a"),
        create_entry(server="b"),
        create_entry(server="b", invoke_url="https://one.example/mcp"),
        create_entry(server="b", invoke_url="https://two.example/mcp"),
        create_entry(provider="c"),
        create_entry(provider="d"),
    ]
    for _ in range(2):
        catalogue("add", colliding_entries)
    catalogue("add", [create_entry()], "--server", "e")
    stored = catalogue.entries()
    assert (
        len(stored)
        == len(
            {
                (document.get("product_id", ""), document.get("capability_id", document["name"]))
                for document in stored
            }
        )
        == 7
    )


def test_colliding_names_without_server_are_updated_per_file(catalogue, cli, tmp_path):
    def add_file(file, *descriptions):
        rows = [create_entry("search", description=text, price_per_call_usd=1e-5) for text in descriptions]
        (tmp_path / file).write_text(json.dumps(rows))
        return cli("catalogue", "add", tmp_path / file, "--data", catalogue.data, "--json").json

    add_file("web.json", "web", "images")
    assert "got a suffix" in add_file("code.json", "code", "issues", "commits")["warnings"][0]
    assert add_file("code.json", "code", "issues", "commits")["warnings"] == []
    add_file("code.json", "CODE", "issues", "COMMITS")
    add_file("web.json", "WEB", "images", "news")
    stored = sorted(document["description"] for document in catalogue.entries())
    assert stored == ["CODE", "COMMITS", "WEB", "images", "issues", "news"]
    site = catalogue("export", tmp_path / "site", "--url", "https://static.example")
    cli("verify", tmp_path / "site" / "tools.json", "--key", site["key"])


def test_suffix_cannot_exceed_entry_size_limit(catalogue):
    rows = [create_entry(description=letter * 100) for letter in "ab"]
    assert "limit" in catalogue("add", rows, "--limit", "entry_bytes=180", expect=1)["detail"]
    assert catalogue("add", rows[:1], "--limit", "entry_bytes=180")["total"] == 1


def test_rows_with_duplicate_identity_are_rejected(catalogue):
    duplicates = [create_entry("a", capability_id="x"), create_entry("b", capability_id="x")]
    assert "row 2" in catalogue("add", duplicates, expect=1)["detail"]


def test_remove_by_name_server_or_id_is_atomic(catalogue):
    catalogue("add", [create_entry(name, server=server) for name in "xyz" for server in "ab"])
    assert "2 entries are named" in catalogue("remove", "x", expect=1)["detail"]
    assert catalogue("remove", "x", "missing", "--server", "a", expect=1)["code"] == "not-found"
    assert catalogue("remove", "x", "--server", "a")["total"] == 5
    assert catalogue("remove", "x", catalogue("list")["entries"][-1]["id"])["total"] == 3
    assert catalogue("remove", "--server", "a")["removed"] == 2
    assert [(document["name"], document["server"]) for document in catalogue.entries()] == [("y", "b")]
    catalogue("remove", expect=2)


def test_add_warns_above_limits_of_deployed_hubs(catalogue):
    assert catalogue("add", [create_entry(str(number)) for number in range(1000)])["warnings"] == []
    [warning] = catalogue("add", [create_entry("one more")])["warnings"]
    assert "1,000" in warning
    assert (
        "2 MB"
        in catalogue("add", [create_entry(name, description="x" * 10**6) for name in "ab"])["warnings"][0]
    )


@pytest.mark.parametrize("limit", ["catalogue_entries=2", "catalogue_bytes=1250"])
def test_catalogue_cannot_exceed_reader_limits(catalogue, limit):
    catalogue("add", TWO_ENTRIES, "--limit", limit)
    assert "limit" in catalogue("add", [create_entry("third")], "--limit", limit, expect=1)["detail"]
    assert catalogue.entries() == TWO_ENTRIES


def test_list_escapes_control_characters(catalogue, cli):
    catalogue("add", [create_entry("a\x1b[2J", description="nul\0 and\nmore")])
    _, row = cli("catalogue", "list", "--data", catalogue.data).out.splitlines()
    assert "a\\x1b[2J" in row and "nul\\x00 and more" in row


def test_exported_site_verifies_from_a_plain_web_host(catalogue, cli, sandbox, tmp_path):
    nested = json.loads("[" * 61 + "]" * 61)
    catalogue("add", [create_entry(numbers=[1.0, 0.00001, 1e21, 2**70, -0.0], deep=nested)])
    catalogue("export", tmp_path / "site", expect=2)
    site = catalogue("export", tmp_path / "site", "--url", "https://static.example/tools/")
    assert parse_time(site["tooOldAt"]) == int(parse_time(site["generatedAt"])) + 7 * DAY
    for name in site["files"]:
        path = tmp_path / "site" / name
        assert path.stat().st_mode & 0o444 == 0o444
        sandbox.site.put(f"{site['url']}/{name}", path.read_bytes())
    assert cli("verify", site["url"], *sandbox.client_arguments, "--json").json["key"] == site["key"]
    cli("verify", tmp_path / "site" / "tools.json", "--key", site["key"])
    exported_text = (tmp_path / "site" / "catalogue.json").read_text()
    assert "[1,1e-05,1000000000000000000000,1180591620717411303424,0]" in exported_text
