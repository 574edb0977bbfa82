"""`/v0.1/servers` of a running index: its reads, other people's clients, and mirrors between indexes."""

import json
import os
import subprocess
import urllib.error
import urllib.request

import pytest

from firsthop.cli.main import run_command
from tests.support.mcp_registry import OFFICIAL, create_record, generate_records
from tests.support.system import require_peer, wait_until

WEATHER = "com.acme/forecast"
RECORDS = [
    create_record(WEATHER, "1.0.0+build/7", is_latest=False, repository={}),
    create_record(WEATHER, "2.0.0", day=2, title="Forecast", unknownMember=[1.5]),
    *generate_records(60, 130),
]
SDK_SCRIPT = """
import asyncio, mcpreg

async def count_versions():
    async with mcpreg.RegistryClient() as client:
        print(len([entry async for entry in client.iter_servers()]))

asyncio.run(count_versions())
"""


def send_request(url, method="GET", body=None, **headers):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers, method=method)
    try:
        response = urllib.request.urlopen(request)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.headers, json.loads(response.read() or "null")


def get_document(server, path):
    return send_request(f"{server.url}/v0.1/servers{path}")[2]


def list_names(server, query=""):
    return [record["server"]["name"] for record in get_document(server, "?" + query)["servers"]]


def add_records(data, path, records):
    path.write_text(json.dumps({"servers": records}))
    assert run_command(["catalogue", "add", str(path), "--data", str(data)]) == 0


@pytest.fixture(scope="module")
def server(serve_module, tmp_path_factory):
    server = serve_module()
    add_records(server.data, tmp_path_factory.mktemp("records") / "servers.json", RECORDS)
    return server


def test_pages_return_every_record_unchanged(server):
    page, records = get_document(server, ""), []
    assert page["metadata"]["count"] == 30
    while cursor := page["metadata"].get("nextCursor"):
        records += page["servers"]
        page = get_document(server, f"?cursor={cursor}&limit=7")
    records += page["servers"]

    for record in records:
        record["server"] |= record["_meta"].pop("io.firsthop/index").get("original", {})
    assert records == sorted(
        RECORDS, key=lambda record: (record["server"]["name"], record["server"]["version"])
    )


def test_cursor_keeps_the_filters(server):
    first_page = get_document(server, "?search=WEATHER&version=latest&limit=5")

    names = list_names(server, f"cursor={first_page['metadata']['nextCursor']}")

    assert [name.partition("/")[2] for name in names] == ["weather"] * 4


def test_versions_are_addressed_by_encoded_name_and_version(server):
    path = "/com.acme%2Fforecast/versions"
    assert [record["server"]["version"] for record in get_document(server, path)["servers"]] == [
        "2.0.0",
        "1.0.0+build/7",
    ]
    assert get_document(server, path + "/latest")["server"] == RECORDS[1]["server"]
    assert "repository" not in get_document(server, path + "/1.0.0%2Bbuild%2F7")["server"]
    for missing_path in (path + "/3", "/com.acme%2Fother/versions", "/other/versions/latest"):
        status, _, document = send_request(f"{server.url}/v0.1/servers{missing_path}")
        assert (status, bool(document["error"])) == (404, True)


@pytest.mark.parametrize(
    "query", ["limit=0", "limit=x", "cursor=abc", "cursor=%C3%A9", "updated_since=yesterday"]
)
def test_invalid_parameter_is_named(server, query):
    status, _, document = send_request(f"{server.url}/v0.1/servers?{query}")
    assert status == 400
    assert query.partition("=")[0] in document["detail"]


def test_any_origin_may_read(server):
    url = f"{server.url}/v0.1/servers/com.acme%2Fforecast/versions/latest"
    _, headers, _ = send_request(url, "OPTIONS")
    assert "authorization" in headers["access-control-allow-headers"]
    assert (
        send_request(url)[1]["access-control-allow-origin"] == headers["access-control-allow-origin"] == "*"
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [(["search", "forecast"], "forecast"), (["show", WEATHER], "2.0.0"), (["list"], "team0")],
)
def test_apm_reads_the_index(server, tmp_path, arguments, expected):
    # APM_E2E_TESTS disables apm's update check.
    variables = {"MCP_REGISTRY_URL": server.url, "MCP_REGISTRY_ALLOW_HTTP": "1", "APM_E2E_TESTS": "1"}
    environment = variables | {"HOME": str(tmp_path), "PATH": os.environ["PATH"], "COLUMNS": "200"}
    command = [require_peer("apm-cli") / "apm", "mcp", *arguments]
    output = subprocess.check_output(command, env=environment, cwd=tmp_path, text=True, timeout=120)
    assert expected in output
    assert "Tools of com.acme" in output


def test_sdk_validates_every_page(server, tmp_path):
    command = [require_peer("mcp-registry-sdk") / "python", "-c", SDK_SCRIPT]
    environment = {"MCP_REGISTRY_BASE_URL": server.url}
    assert int(subprocess.check_output(command, env=environment, cwd=tmp_path, timeout=120)) == len(RECORDS)


def test_indexes_mirror_each_other_without_a_cycle(server, serve, cli, tmp_path):
    second = serve()
    add_records(second.data, tmp_path / "own.json", [create_record("org.second/tides")])

    def run_mirrors(command, index, upstream):
        return cli("mirrors", command, upstream.url, "--data", index.data, "--json").json

    assert run_mirrors("add", second, server)["lastRun"]["changed"] == len(RECORDS)
    assert run_mirrors("refresh", second, server)["lastRun"]["read"] == 0
    record = get_document(second, "/com.acme%2Fforecast/versions/1.0.0%2Bbuild%2F7")
    provenance = record["_meta"]["io.firsthop/index"]
    assert (provenance["sources"], provenance["original"]) == ([server.url], {"repository": {}})
    try:
        assert run_mirrors("add", server, second)["entries"] == 1
        wait_until(lambda: "tides" in cli("search", "tides", "--index", server.url).out)
        since = get_document(second, "")["metadata"]["lastChangedAt"]
        cli("catalogue", "remove", "org.second/tides", "--data", second.data)
        [deletion] = get_document(second, f"?updated_since={since}")["servers"]
        assert deletion["_meta"][OFFICIAL]["status"] == "deleted"
        run_mirrors("refresh", second, server)
        assert run_mirrors("refresh", server, second)["entries"] == 0
        assert list_names(server, "search=tides") == list_names(second, "search=tides") == []
    finally:
        run_mirrors("remove", server, second)


def test_admin_api_schedules_a_mirror(serve, cli, sandbox):
    upstream = {"servers": [create_record("com.acme/own"), create_record("com.acme/peer")]}
    upstream["servers"][1]["_meta"]["io.firsthop/index"] = {"thirdParty": True}
    sandbox.site.put("https://registry.example/v0.1/servers", upstream)
    server = serve(*sandbox.server_arguments)
    url, body = server.url + "/admin/catalogue/mirrors", {"url": "https://registry.example"}
    token = cli("token", "new", "admin", "--data", server.data).out.strip()
    headers = {"authorization": f"Bearer {token}", "content-type": "application/json"}

    assert send_request(url, "POST", body)[0] == 401
    assert send_request(url, "POST", body, **headers)[0] == 202

    assert wait_until(lambda: list_names(server)) == ["com.acme/own"]
    assert send_request(url, **headers)[2]["mirrors"][0]["lastRun"]["skipped"] == 1
    assert send_request(f"{url}?url={body['url']}", "DELETE", **headers)[2]["removed"] == 1
    assert list_names(server) == []
