"""HTTP tests of the resolution plane's routes."""

import json
import re
import socket
import subprocess

import httpx
import jsonschema
import pytest

from firsthop.cli.main import run_command
from firsthop.client.publisher import Publisher
from firsthop.core.keys import PrivateKey
from tests.support.publishing import CARD, URL, publish_domain_proof
from tests.support.system import require_peer, require_shared_file, wait_until

CATALOG = "application/ai-catalog+json"
PARTIAL_BODIES = [b"Content-Length: 9\r\n\r\n{", b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n"]
ROWS = f"""subject,targetType,targetUrl
acme.example,{CATALOG},https://registry.acme.example
moon.example,{CARD},https://cards.example/moon.json
orders@moon.example,{CARD},https://cards.example/orders.json
gone@acme.example,{CARD},https://cards.example/gone.json
mailto:john@mail.example,{CARD},https://cards.example/john.json
refunds@acme.example,application/vnd.dns-aid+json,dns:refunds._agents.acme.example
"""


@pytest.fixture(scope="module")
def data_directory(new_data):
    data_directory = new_data()
    (data_directory.parent / "rows.csv").write_text(ROWS)
    assert (
        run_command(
            ["bindings", "import", str(data_directory.parent / "rows.csv"), "--data", str(data_directory)]
        )
        == 0
    )
    assert run_command(["bindings", "revoke", "gone@acme.example", "--data", str(data_directory)]) == 0
    return data_directory


@pytest.fixture(scope="module")
def server(serve_module, data_directory, sandbox_module):
    return serve_module(
        *sandbox_module.server_arguments, "--limit", "request_body_seconds=1", data=data_directory
    )


@pytest.fixture(scope="module")
def http_client(server):
    with httpx.Client(base_url=server.url) as client:
        yield client


def test_resolve_matches_specification_example(server, http_client, sandbox_module):
    with Publisher(server.url, PrivateKey.generate()) as publisher:
        publish_domain_proof(sandbox_module, "moon-bakery.example", server.url, publisher.did, by="file")
        publisher.publish("orders@moon-bakery.example", URL, CARD)
    request = {
        "identity": "orders@moon-bakery.example",
        "identityType": "agent-name",
        "maxResults": 10,
        "acceptedMethods": ["artifact", "gateway"],
    }
    response = http_client.post("/resolve", json=request, headers={"Accept": CATALOG})
    assert (response.headers["content-type"], response.headers["cache-control"]) == (CATALOG, "no-store")
    assert len(response.content) < 2200
    [entry] = response.json()["entries"]
    assert entry["type"] == "application/agent-resolution-target+json"
    target = entry["data"]
    assert (target["subject"], target["subjectType"], target["method"]) == (
        request["identity"],
        "agent-name",
        "artifact",
    )
    assert target["authority"] | {"expiresAt": ""} == {
        "type": "https-domain-challenge",
        "issuer": server.url,
        "evidenceUrl": "https://moon-bakery.example/.well-known/proof.json",
        "expiresAt": "",
    }
    status = http_client.get(target["revocationUrl"])
    assert status.json()["status"] == "active"
    for public_response in (
        status,
        http_client.get("/feed?since=1"),
        http_client.get("/.well-known/agent-marketplace"),
    ):
        assert "moon" not in public_response.text


def test_response_conforms_to_ai_catalog_schema(http_client):
    schema = json.loads(require_shared_file("data/schemas/ard-0.9-ai-catalog.schema.json").read_text())
    jsonschema.validate(http_client.post("/resolve", json={"identity": "acme.example"}).json(), schema)


def test_bindings_imported_before_first_start_use_server_url(server, http_client):
    [entry] = http_client.post("/resolve", json={"identity": "acme.example"}).json()["entries"]
    assert entry["data"]["revocationUrl"].startswith(server.url)
    assert entry["data"]["authority"]["issuer"] == server.url


def test_free_text_identity_is_rejected_with_search_hint(http_client):
    response = http_client.post("/resolve", json={"identity": "image generator"})
    assert response.status_code == 400
    assert "not an identity" in response.json()["detail"]
    assert "/ai-market/v2/search" in response.json()["detail"]


@pytest.mark.parametrize(
    ("body", "status", "code", "expected_detail"),
    [
        ('{"identity": "nobody.example"}', 404, "not-found", "nobody.example"),
        ('{"identity": "gone@acme.example"}', 410, "revoked", "revoked"),
        ("{}", 400, "malformed-request", "identity"),
        ("[]", 400, "malformed-request", "object"),
        ("", 400, "malformed-request", "request body"),
        ('{"identity": "a.example", "maxResults": 0}', 400, "malformed-request", "maxResults"),
        ('{"identity": "a.example", "maxResults": true}', 400, "malformed-request", "maxResults"),
        ('{"identity": "a.example", "identityType": "person"}', 400, "malformed-request", "identityType"),
        ('{"identity": "acme.example", "identityType": "email"}', 400, "malformed-request", "not email"),
        ('{"identity": "a.example", "acceptedMethods": ["x"]}', 400, "malformed-request", "acceptedMethods"),
        ('{"identity": "a\\u0000.example"}', 400, "malformed-request", "domain name"),
        ('{"identity": "\\ud800"}', 400, "malformed-request", "request body"),
        (b'{"identity": "\xff"}', 400, "malformed-request", "request body"),
        pytest.param('{"x": ' + "[" * 60_000, 400, "malformed-request", "request body", id="deep"),
        pytest.param(" " * 70_000, 413, "malformed-request", "limit", id="large"),
    ],
)
def test_errors_are_problem_documents(http_client, body, status, code, expected_detail):
    response = http_client.post(
        "/resolve", content=body, headers={"Content-Type": "application/json; charset=utf-8"}
    )
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json")
    assert (response.json()["code"], response.json()["status"]) == (code, status)
    assert expected_detail in response.json()["detail"]


def test_unsupported_method_media_type_or_path_is_rejected(http_client):
    assert http_client.post("/resolve", data={"identity": "acme.example"}).status_code == 415
    assert http_client.get("/resolve").headers["allow"] == "POST, OPTIONS"
    assert http_client.options("/resolve").headers["access-control-allow-origin"] == "*"
    for path in ("/api/v1/index", "/api/v1/search?q=acme", "/revocations/", "/revocations/%00"):
        assert http_client.get(path).json()["code"] == "not-found"


def test_chunked_body_is_read_up_to_size_limit(http_client):
    headers = {"Content-Type": "application/json"}
    assert (
        http_client.post(
            "/resolve", content=iter([b'{"identity":', b'"acme.example"}']), headers=headers
        ).status_code
        == 200
    )
    assert http_client.post("/resolve", content=iter([b" " * 40_000] * 2), headers=headers).status_code == 413


@pytest.mark.parametrize("path", [b"/resolve", b"/statements"])
@pytest.mark.parametrize("partial_body", PARTIAL_BODIES)
def test_incomplete_body_times_out(server, path, partial_body):
    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as connection:
        connection.sendall(b"POST %b HTTP/1.1\r\nHost: x\r\n%b" % (path, partial_body))
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize("partial_body", PARTIAL_BODIES)
def test_disconnect_during_body_is_not_a_server_error(server, http_client, partial_body):
    def count_client_errors():
        metrics = http_client.get("/metrics").text
        match = re.search(r'requests_total{route="/statements",status="400"} (\S+)', metrics)
        return float(match[1]) if match else 0

    previous_count = count_client_errors()
    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as connection:
        connection.sendall(b"POST /statements HTTP/1.1\r\nHost: x\r\n" + partial_body)
        assert count_client_errors() == previous_count
    wait_until(lambda: count_client_errors() == previous_count + 1)


def test_feed_supports_conditional_requests(server, http_client):
    first_response = http_client.get("/feed")
    url, conditional_headers = (
        f"/feed?since={first_response.json()['position']}",
        {"If-None-Match": first_response.headers["etag"]},
    )
    assert http_client.get(url, headers=conditional_headers).status_code == 304
    with Publisher(server.url, PrivateKey.generate()) as publisher:
        target = publisher.publish(publisher.did, URL, CARD)
    assert [
        change["id"] for change in http_client.get(url, headers=conditional_headers).json()["changes"]
    ] == [target.id]


def test_miss_limit_also_rejects_hits(serve, new_data, cli):
    server = serve("--limit", "misses_per_minute=3", "--limit", "refusals_per_minute=1")
    cli("bindings", "attest", "a.example", "--target", URL, "--target-type", CARD, "--data", server.data)

    def resolve_identity(identity):
        return httpx.post(server.url + "/resolve", json={"identity": identity})

    assert {resolve_identity("a.example").status_code for _ in range(10)} == {200}
    assert [resolve_identity("b.example").status_code for _ in range(4)] == [404, 404, 404, 429]
    assert int(resolve_identity("a.example").headers["retry-after"]) > 0
    assert httpx.get(server.url + "/api/v1/resolve?locator=urn:ai:domain:a.example").status_code == 429
    assert [httpx.post(server.url + "/statements", json={}).status_code for _ in range(2)] == [400, 429]


def test_private_index_requires_token(serve, cli):
    server = serve("--resolve-token", "sesame")
    cli("bindings", "attest", "a.example", "--target", URL, "--target-type", CARD, "--data", server.data)
    with httpx.Client(base_url=server.url, headers={"Authorization": "Bearer wrong"}) as http_client:
        existing_response, missing_response = (
            http_client.post("/resolve", json={"identity": name}) for name in ("a.example", "b.example")
        )
        assert (existing_response.status_code, existing_response.content) == (401, missing_response.content)
        for path in ("/feed", "/revocations/1", "/api/v1/resolve?locator=urn:ai:domain:a.example"):
            assert http_client.get(path).status_code == 401
        http_client.headers["Authorization"] = "Bearer sesame"
        assert http_client.post("/resolve", json={"identity": "a.example"}).status_code == 200


def test_each_plane_can_be_disabled(serve):
    without_resolution, without_catalogue = serve("--no-resolution"), serve("--no-catalogue")
    assert httpx.get(without_resolution.url + "/feed").status_code == 404
    assert httpx.get(without_catalogue.url + "/feed").status_code == 200
    assert httpx.get(without_catalogue.url + "/ai-market/v2/search").status_code == 404


@pytest.mark.parametrize(
    ("locator", "short_name", "match", "url"),
    [
        ("urn:ai:domain:acme.example", "acme.example", "exact", "https://registry.acme.example"),
        ("URN:AI:DOMAIN:Acme.example:AGENT:Flights", "Flights", "publisher", "https://registry.acme.example"),
        ("urn:ai:acme.example:flights", "flights", "publisher", "https://registry.acme.example"),
        ("urn:other:domain:acme.example", "acme.example", "exact", "https://registry.acme.example"),
        ("urn:air:acme.example:catalog:root", "root", "exact", "https://registry.acme.example"),
        ("urn:air:moon.example:agent:orders", "orders", "exact", "https://cards.example/orders.json"),
        (
            "urn:ai:email:john@mail.example",
            "urn:ai:email:john@mail.example",
            "exact",
            "https://cards.example/john.json",
        ),
        ("urn:ai:domain:acme.example:agent:refunds", "refunds", "exact", None),
    ],
)
def test_nanda_route_returns_index_records(http_client, locator, short_name, match, url):
    body = http_client.get("/api/v1/resolve", params={"locator": locator}).json()
    assert (body["identifier"], body["match"]) == (short_name, match)
    assert body["index_record"]["registry_url"] == body["entry"].get("url") == url


@pytest.mark.parametrize(
    ("locator", "status", "error"),
    [
        (
            "urn:ai:domain:moon.example:agent:payroll",
            404,
            "not_found",
        ),  # no fallback to the domain's own card
        ("urn:ai:domain:acme.example:agent:gone", 404, "not_found"),  # no fallback after a revocation
        ("acme.example", 400, "invalid_locator"),
    ],
)
def test_nanda_route_returns_nanda_error_names(http_client, locator, status, error):
    response = http_client.get("/api/v1/resolve", params={"locator": locator})
    assert (response.status_code, response.json()["error"]) == (status, error)


def test_nanda_record_has_all_required_members(http_client):
    recorded_bodies = [
        r["response"]["body"]
        for r in json.loads(require_shared_file("data/nanda-v2/resolve.json").read_text())
    ]
    required_members = set.intersection(
        *(set(body["index_record"]) for body in recorded_bodies if "index_record" in body)
    )
    record = http_client.get("/api/v1/resolve?locator=urn:ai:domain:acme.example").json()["index_record"]
    assert required_members - {"publisher", "metadata"} <= set(record)


SM_DIVERGENCE = """
import asyncio, sys, httpx
from sm_divergence import NandaIndexV2Resolver

class SecondHop(httpx.AsyncHTTPTransport):
    async def handle_async_request(self, request):
        if request.url.host == "127.0.0.1":
            return await super().handle_async_request(request)
        return httpx.Response(200, json={"endpoint": str(request.url)})

for locator in sys.argv[2:]:
    status, view = asyncio.run(NandaIndexV2Resolver(sys.argv[1], transport=SecondHop()).resolve(locator))
    print(status, view and view.endpoint)
"""


def test_sm_divergence_resolver_is_compatible(server):
    locators = ["urn:ai:domain:acme.example:agent:flights", "urn:ai:domain:nobody.example"]
    command = [require_peer("sm-divergence") / "python", "-c", SM_DIVERGENCE, server.url, *locators]
    assert subprocess.check_output(command, text=True).splitlines() == [
        "present https://registry.acme.example/agents/flights",
        "absent None",
    ]
