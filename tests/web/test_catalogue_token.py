"""A private catalogue: every route requires the token, and each client can send it."""

import re

import httpx
import pytest

from firsthop import CatalogueReader, Unavailable
from firsthop.web.app import create_routes
from firsthop.web.services import WebServices
from tests.support.served_catalogue import TRANSLATOR_COUNT, add_sample_documents, publish_agent
from tests.support.system import wait_until

TOKEN = "catalogue-secret"
HEADERS = {"authorization": f"Bearer {TOKEN}"}
PUBLIC_PATHS = {
    # The discovery documents, which have no counts or peers.
    "/.well-known/agent-marketplace", "/.well-known/ai-market.json",
    # The resolution plane.
    "/resolve", "/feed", "/revocations/{id}", "/revocation-check", "/statements", "/api/v1/resolve",
    "/log/checkpoint", "/log/cosigned", "/log/tile/{tile:path}", "/", "/publish", "/manage", "/renew/{token}",
    "/recover", "/publish/check",
    # Neither plane.
    "/health", "/ready", "/metrics", "/openapi.json", "/static/{version}/{name}", "/console",
    "/console/sign-out",
}  # fmt: skip


@pytest.fixture(scope="module")
def server(serve_module, sandbox_module):
    server = serve_module(
        *sandbox_module.server_arguments,
        *("--catalogue-token", TOKEN, "--resolve-token", "lookup", "--open-admission"),
        *("--listing", "open", "--allow-listing-network", "127.0.0.0/8"),
        *("--peer", "http://127.0.0.1:" + str(serve_module().port)),
    )
    add_sample_documents(server)
    publish_agent(server, sandbox_module, "tuner@piano.example", "Tunes pianos", is_listed=True)
    wait_until(
        lambda: "tuner" in httpx.get(server.url + "/ai-market/v2/search?intent=piano", headers=HEADERS).text
    )
    return server


def test_every_route_outside_the_public_set_requires_a_token(server, open_index):
    routes = [route for route in create_routes(WebServices(open_index())) if route.path not in PUBLIC_PATHS]
    assert {"/mcp", "/search", "/v0.1/servers", "/catalogue", "/capabilities"} <= {
        route.path for route in routes
    }

    with httpx.Client(base_url=server.url) as client:
        statuses = {
            (route.method, route.path, token): client.request(
                route.method,
                re.sub(r"{.*?}", "a", route.path),
                headers={"authorization": f"Bearer {token}"} if token else {},
            ).status_code
            for route in routes
            for token in (None, "lookup")
        }

    assert {key: status for key, status in statuses.items() if status != 401} == {}


@pytest.mark.parametrize("path", ["/catalogue", "/agents", "/v0.1/servers", "/capabilities"])
def test_token_opens_the_catalogue(server, path):
    assert "com.acme/weather" in httpx.get(server.url + path, headers=HEADERS).text


def test_browser_is_prompted_for_the_token_on_pages_only(server):
    assert httpx.get(server.url + "/capabilities").headers["www-authenticate"].startswith("Basic ")
    assert httpx.get(server.url + "/capabilities", auth=("", TOKEN)).status_code == 200
    # Browsers also attach Basic credentials to requests that other sites start.
    assert httpx.get(server.url + "/agents", auth=("", TOKEN)).json()["errorCode"] == "UNAUTHENTICATED"


@pytest.mark.parametrize("name", ["agent-marketplace", "ai-market.json"])
def test_discovery_document_has_no_counts_or_peers(server, name):
    document = httpx.get(f"{server.url}/.well-known/{name}").json()

    assert document["peers"] == []
    assert not document.keys() & {"capabilities_count", "generated_at"}


def test_empty_token_is_rejected(cli, tmp_path):
    assert "not empty" in cli("serve", "--data", tmp_path / "data", "--catalogue-token", "", expect=1).err


def test_commands_send_the_token(server, cli, sandbox_module):
    assert "--catalogue-token" in cli("verify", server.url, expect=1).err
    assert cli("verify", server.url, "--catalogue-token", TOKEN, "--json").json["entries"] > TRANSLATOR_COUNT
    search = ["search", "piano", "--index", server.url, "--index-token", "lookup", "--json"]
    assert cli(*search, expect=1).json["code"] == "unauthorized"
    for options in ([], ["--resolve", *sandbox_module.client_arguments]):
        matches = cli(*search, *options, "--catalogue-token", TOKEN).json["matches"]
        assert matches[0]["subject"] == "tuner@piano.example"


def test_environment_token_is_sent_only_to_the_configured_index(server, cli, monkeypatch):
    monkeypatch.setenv("FIRSTHOP_INDEX_CATALOGUE_TOKEN", TOKEN)
    monkeypatch.setenv("FIRSTHOP_INDEX", "https://index.example")
    assert "requires a token" in cli("verify", server.url, expect=1).err

    monkeypatch.setenv("FIRSTHOP_INDEX", server.url)
    cli("verify", server.url)


def test_token_is_not_sent_to_a_catalogue_at_another_origin(server, sandbox_module):
    document = httpx.get(server.url + "/.well-known/agent-marketplace").json()
    document["catalogue_url"] = "https://other.example/catalogue"
    sandbox_module.site.put("https://front.example/.well-known/agent-marketplace", document)

    with (
        CatalogueReader(network=sandbox_module.network) as reader,
        pytest.raises(Unavailable, match="404"),
    ):
        reader.read("https://front.example", token=TOKEN)

    [request] = [item for item in sandbox_module.site.requests if item.url == document["catalogue_url"]]
    assert TOKEN not in str(request.headers)


def test_crawler_and_mirror_send_the_token(server, serve, cli):
    # The peer is crawled once, and a listing reaches the signed catalogue later than search.
    wait_until(lambda: "tuner" in httpx.get(server.url + "/catalogue", headers=HEADERS).text)
    other = serve("--peer", server.url, "--peer-token", f"{server.url}={TOKEN}")
    wait_until(lambda: "tuner" in httpx.get(other.url + "/agents").text)

    cli("mirrors", "add", server.url, "--registry-token", TOKEN, "--data", other.data)
    wait_until(lambda: "firsthopMirror" in httpx.get(other.url + "/agents").text)


@pytest.mark.parametrize(("scope", "expected_status"), [("source", 403), ("operator", 200)])
def test_only_an_operator_token_lists_entries(server, cli, scope, expected_status):
    token = cli("token", "new", scope, "--scope", scope, "--data", server.data).out.strip()
    response = httpx.get(
        server.url + "/admin/catalogue/entries", headers={"authorization": f"Bearer {token}"}
    )
    assert response.status_code == expected_status
