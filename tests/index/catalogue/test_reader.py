"""`firsthop catalogue add` with descriptors, lists, directories and URLs."""

import json

import pytest

from firsthop.core.errors import Unavailable
from firsthop.index.catalogue import local_entries
from tests.support.descriptors import create_card, create_catalog, create_entry

URL = "https://bakery.example/source.json"
CARD_URL = "https://bakery.example/card.json"
OFFICIAL = "io.modelcontextprotocol.registry/official"


def create_server(name="example.bakery/orders", version="1.0.0", **members):
    remotes = [{"type": "streamable-http", "url": f"https://mcp.bakery.example/{version}"}]
    return {"name": name, "description": "Takes orders.", "version": version, "remotes": remotes} | members


def create_version(name, version, **metadata):
    return {"server": create_server(name, version), "_meta": {OFFICIAL: metadata}}


def create_tenant_card(tenant):
    interface = {"url": "https://agents.example/a2a", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
    return create_card(supportedInterfaces=[interface | {"tenant": tenant}])


@pytest.fixture
def catalogue(cli, new_data, sandbox, tmp_path):
    """Run `catalogue add` on one index. A dict or list argument is written to a file first."""

    def add_sources(*arguments, expect=0):
        if isinstance(arguments[0], dict | list):
            (tmp_path / "input.json").write_text(json.dumps(arguments[0]))
            arguments = (tmp_path / "input.json", *arguments[1:])
        options = ("--data", add_sources.data, "--json", *sandbox.client_arguments)
        return cli("catalogue", "add", *arguments, *options, expect=expect).json

    add_sources.data = new_data()
    add_sources.list_rows = lambda: cli("catalogue", "list", "--data", add_sources.data, "--json").json[
        "entries"
    ]
    add_sources.list_members = lambda *names: [
        tuple(map(row["entry"].get, names)) for row in add_sources.list_rows()
    ]
    return add_sources


def list_notices(result, kind):
    return [
        f"{notice['item']}: {notice['detail']}"
        for notice in result.get("notices", ())
        if notice["kind"] == kind
    ]


@pytest.mark.parametrize("document", [create_server(), create_card()], ids=["server", "card"])
def test_file_array_lines_and_url_give_the_same_entries(catalogue, sandbox, tmp_path, document):
    catalogue(document)
    [expected] = catalogue.list_rows()
    (tmp_path / "lines").write_text(f"{json.dumps(document)}\n" * 2)
    sandbox.site.put(URL, [document])
    for source in ([document], tmp_path / "lines", URL):
        catalogue(source)
        assert catalogue.list_rows() == [expected] and expected["entry"]["invoke_url"]


def test_search_terms_are_kept(catalogue):
    skill = {"id": "a", "name": "Answer", "tags": ["phone"], "examples": ["Book a visit"]}
    catalogue(create_card(description="For a clinic.", skills=[skill]))
    catalogue(
        create_catalog(create_entry("agent:pat", CARD_URL, tags=["rye"], representativeQueries=["buy bread"]))
    )
    assert catalogue.list_members(
        "name", "tags", "examples", "server_description", "descriptor_url", "invoke_url"
    ) == [
        ("Answer", ["phone"], ["Book a visit"], "For a clinic.", None, "https://agent.bakery.example/a2a"),
        ("pat", ["rye"], ["buy bread"], None, CARD_URL, None),
    ]


def test_tenants_of_one_url_are_distinct_entries(catalogue):
    for tenant in "ab":
        catalogue(create_tenant_card(tenant))
    assert catalogue.list_members("tenant", "protocol_version") == [("a", "1.0"), ("b", "1.0")]


def test_grpc_address_in_protobuf_field_names(catalogue):
    catalogue(
        {
            "name": "Orders",
            "supported_interfaces": [{"url": "grpc.bakery.example:443", "protocol_binding": "GRPC"}],
        }
    )
    assert catalogue.list_members("invoke_url", "transport", "invoke_caution") == [
        ("grpc.bakery.example:443", "GRPC", None)
    ]


def test_mcp_card_without_url_keeps_its_name(catalogue):
    catalogue({"name": "oven", "tools": [{"name": "bake", "inputSchema": {"type": "object"}}]})
    assert catalogue.list_members("name", "server", "protocol", "invoke_url") == [
        ("bake", "oven", "mcp", None)
    ]


def test_registry_list_gives_latest_undeleted_servers_from_all_pages(catalogue, sandbox):
    first_page = [
        create_version("a.b/flagged", "2.0.0", isLatest=False),
        create_version("a.b/gone", "1.0.0", status="deleted"),
        {},
    ]
    second_page = [create_version("a.b/flagged", "1.0.0", isLatest=True)]
    second_page += [
        create_server("a.b/plain", version) for version in ("1.0.0-rc.9", "1.0.0-rc.10", "1.0.0-rc.2")
    ]
    sandbox.site.put(URL, {"servers": first_page, "metadata": {"nextCursor": "a/b"}})
    sandbox.site.put(URL + "?cursor=a/b", {"servers": second_page})
    assert len(list_notices(catalogue(URL), "skipped")) == 5
    assert catalogue.list_members("name", "version") == [
        ("a.b/flagged", "1.0.0"),
        ("a.b/plain", "1.0.0-rc.10"),
    ]


def test_new_version_replaces_and_deletion_removes_the_entry_of_a_file(catalogue):
    catalogue([create_version("a.b/c", "1.0.0")])
    assert catalogue([create_version("a.b/c", "2.0.0")])["updated"] == 1
    assert catalogue([create_version("a.b/c", "2.0.0", status="deleted")])["total"] == 0


def test_values_are_withheld_and_reported_unless_the_operator_opts_in(catalogue):
    headers = [{"name": "X-Key", "value": "hunter2"}, {"name": "Authorization", "value": "Bearer {token}"}]
    package = {
        "registryType": "npm",
        "identifier": "oven",
        "environmentVariables": [{"name": "PIN", "default": "hunter3"}],
    }
    server = create_server(
        remotes=[{"url": "https://mcp.example/?key=hunter4", "headers": headers}], packages=[package]
    )
    row = {
        "name": "bake",
        "invoke_url": "https://user:hunter5@mcp.example/?hunter6",
        "env": {"PIN": "hunter7"},
    }
    result = catalogue([server, row])
    assert "hunter" not in json.dumps([result, catalogue.list_rows()])
    assert all(
        name in " ".join(list_notices(result, "withheld")) for name in ("X-Key", "PIN", "parameter key")
    )
    assert not list_notices(catalogue([server, row], "--publish-values"), "withheld")
    assert ([package],) in catalogue.list_members("packages")


def test_file_cannot_set_a_subject(catalogue):
    claim = {"subject": "bank.example", "subject_type": "domain"}
    catalogue([{"name": "pay"} | claim, create_card(skills=[{"name": "Pay"} | claim], **claim)])
    assert catalogue.list_members("subject", "subject_type") == [(None, None)] * 2


def test_unreachable_card_keeps_the_stored_entry(catalogue, sandbox):
    sandbox.site.put(URL, create_catalog(create_entry("orders", CARD_URL)))
    sandbox.site.put(CARD_URL, create_card())
    catalogue(URL)
    expected = catalogue.list_rows()
    sandbox.site.put(CARD_URL, "", 503)
    assert "503" in list_notices(catalogue(URL, expect=3), "unreachable")[0]
    assert catalogue.list_rows() == expected


def test_invalid_schema_is_marked_and_partial_page_is_reported(catalogue):
    tools = [
        {"name": "bad", "inputSchema": {"required": "x"}},
        {"name": "good", "inputSchema": {"$schema": "urn:x:y"}},
    ]
    page_warning, schema_warning = list_notices(
        catalogue({"jsonrpc": "2.0", "result": {"tools": tools, "nextCursor": ""}}), "warning"
    )
    assert "'bad'" in schema_warning and "one page" in page_warning
    assert [bool(error) for (error,) in catalogue.list_members("input_schema_error")] == [True, False]


def test_unrelated_json_with_a_name_is_rejected(catalogue):
    assert (
        catalogue({"name": "left-pad", "version": "1.0.0", "scripts": {}}, expect=1)["reason"] == "unrelated"
    )


def test_omitted_items_are_reported(catalogue):
    result = catalogue(
        [
            create_card(skills=[{"name": "Order"}, {"tags": []}]),
            create_catalog({"identifier": "x"}, create_entry("a", CARD_URL)),
        ]
    )
    assert [notice.split(": ")[1] for notice in list_notices(result, "skipped")] == [
        "skills[1] was left out",
        "entries[0] was left out",
    ]


def test_directory_and_url_are_added_together_or_not_at_all(catalogue, sandbox, tmp_path):
    directory = tmp_path / "cards"
    (directory / "nested").mkdir(parents=True)
    files = {
        "a.json": [{"name": "find", "description": "a"}],
        "nested/b.JSON": [{"name": "find"}],
        "c.json": {"x": 1},
        "d.md": "",
    }
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
    catalogue(directory, URL, expect=1)
    assert catalogue.list_rows() == []
    sandbox.site.put(URL, create_card())
    for expected_count in (3, 0):
        result = catalogue(directory, URL)
        assert (result["added"], result["total"], len(list_notices(result, "skipped"))) == (
            expected_count,
            3,
            2,
        )


def test_credential_is_stored_and_sent_only_to_its_origin(catalogue, sandbox, cli):
    sandbox.site.put(URL, create_catalog(create_entry("orders", "https://cards.example/a.json")))
    catalogue(URL, "--source-token", "hunter2")
    catalogue(URL)
    assert [request.headers.get("Authorization") for request in sandbox.site.requests] == [
        "Bearer hunter2",
        None,
    ] * 2
    cli("backup", catalogue.data.parent / "backup", "--data", catalogue.data)
    assert b"hunter2" not in (catalogue.data.parent / "backup" / "index.db").read_bytes()
    assert "hunter2" not in cli("catalogue", "sources", "--data", catalogue.data, "--json").out
    catalogue(URL, "https://other.example/", "--source-token", "hunter2", expect=2)


def test_terminal_summarizes_notices_and_json_lists_all(catalogue, cli, tmp_path):
    rows = [{"name": f"tool{number}", "input_schema": {"required": "x"}} for number in range(50)]
    assert len(list_notices(catalogue(rows), "warning")) == 50
    stderr = cli("catalogue", "add", tmp_path / "input.json", "--data", catalogue.data).err
    assert stderr.count("not valid JSON Schema") == 20 and "Warning: 30 more; --json lists all." in stderr


def test_signing_failure_after_the_commit_is_a_warning(catalogue, monkeypatch):
    def fail_publishing(index):
        raise Unavailable("the disk is full")

    monkeypatch.setattr(local_entries, "publish_catalogue", fail_publishing)
    result = catalogue([{"name": "bake"}])
    assert (result["added"], result["total"]) == (1, 1) and "the disk is full" in result["warnings"][0]
    assert catalogue.list_members("name") == [("bake",)]


def test_page_of_another_registry_is_reported(catalogue, sandbox):
    for members, expected_count in [
        ({"pagination": {"currentPage": 1, "totalPages": 4}}, 1),
        ({"pageInfo": {"hasNextPage": True, "endCursor": "a"}}, 1),
        ({"next": URL + "?offset=1"}, 1),
        ({"total_count": 2}, 1),
        ({"next": None, "total_count": 1, "pageInfo": {"hasNextPage": False, "endCursor": "a"}}, 0),
    ]:
        sandbox.site.put(URL, {"servers": [create_server()]} | members)
        assert sum("one page" in text for text in list_notices(catalogue(URL), "warning")) == expected_count


def test_lone_surrogate_skips_only_its_item_of_a_card(catalogue, tmp_path):
    items = [
        {"name": name, "description": description, "inputSchema": {"type": "object"}}
        for name, description in [("truncated", "Cake \ud83c"), ("complete", "Cake \U0001f382")]
    ]
    for card in (create_card(skills=items), {"name": "oven", "tools": items}):
        (tmp_path / "lines").write_text(f"{json.dumps(card)}\n" * 2)
        for document in (card, [card], {"agents": [card]}, tmp_path / "lines"):
            [notice] = list_notices(catalogue(document), "skipped")
            assert notice.startswith("'truncated'") and "lone surrogate" in notice
    assert catalogue.list_members("description") == [("Cake \U0001f382",)] * 2
    catalogue(create_card(description="\ud83c"), expect=1)


def test_cards_stored_as_single_entries_are_replaced(catalogue):
    card, plain_row = create_card(), {"name": "calculator"}
    catalogue([card | {"input_schema": {"type": "object"}}, plain_row])  # as release 0.1.0 stored the card
    assert catalogue.list_members("name") == [(card["name"],), ("calculator",)]
    assert catalogue([card])["removed"] == 1
    assert catalogue.list_members("name") == [("calculator",), (card["skills"][0]["name"],)]
