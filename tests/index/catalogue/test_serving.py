"""The discovery, catalogue and admin routes of a running index."""

import gzip
import json

import pytest

from firsthop.client.catalogue import CatalogueReader
from firsthop.core.catalogue import verify_catalogue
from firsthop.core.discovery import parse_discovery
from firsthop.core.formatting import parse_time
from firsthop.core.keys import PublicKey
from firsthop.demo.index_process import reserve_port
from tests.support.catalogue_simulator import create_entry
from tests.support.system import wait_until
from tests.support.workload import send_request

DISCOVERY = "/.well-known/agent-marketplace"
PATHS = [DISCOVERY, "/.well-known/ai-market.json", "/catalogue", "/ai-market/v2/manifest"]
PEER = "https://peer.example"


@pytest.fixture(scope="module")
def server(serve_module, sandbox_module):
    return serve_module("--peer", PEER, *sandbox_module.server_arguments)


@pytest.fixture
def send_admin_request(server, cli, request):
    token = cli("token", "new", request.node.name[:30], "--data", server.data).out.strip()
    headers = {"authorization": f"Bearer {token}"}
    return lambda method, path, body=None: send_request(
        f"{server.url}/admin/catalogue/{path}", body, headers, method
    )


def list_entry_names(server):
    return [document["name"] for document in send_request(server.url + "/catalogue").json["capabilities"]]


def test_discovery_is_served_over_https(serve, sandbox):
    port = reserve_port()
    sandbox.add_route("index.example", port)
    serve(
        "--public-url", "https://index.example/base", *sandbox.get_tls_arguments("index.example"), port=port
    )
    with CatalogueReader(network=sandbox.network) as reader:
        assert reader.read("https://index.example/base").protocol_version == "v2"


def test_discovery_has_the_required_and_recommended_members(server):
    document, catalogue = (send_request(server.url + path).json for path in (DISCOVERY, "/catalogue"))
    assert document["name"] == "firsthop index"
    assert document["protocol_versions"] == [catalogue["protocol_version"]] == ["v2"]
    assert document["catalogue_url"] == server.url + "/catalogue"
    assert document["signature_profile"] == "ed25519-pipe-2"
    assert PublicKey.parse(document["signer_public_key"]).base64 == document["signer_public_key"]
    assert type(document["capabilities_count"]) is int and parse_time(document["generated_at"])
    assert document["resolve_url"] == document["index_url"] + "/resolve"


def test_peers_use_format_of_each_naming(server):
    assert wait_until(lambda: send_request(server.url + DISCOVERY).json["peers"]) == [PEER + DISCOVERY]
    assert send_request(server.url + PATHS[1]).json["peers"] == [{"url": PEER, "name": "peer.example"}]


@pytest.mark.parametrize("path", PATHS)
def test_documents_support_head_and_conditional_requests(server, path):
    wait_until(lambda: send_request(server.url + DISCOVERY).json["peers"])
    response, head = send_request(server.url + path), send_request(server.url + path, method="HEAD")
    assert (response.status, head.status, head.body) == (200, 200, b"")
    assert (response.headers["content-type"], response.headers["access-control-allow-origin"]) == (
        "application/json",
        "*",
    )
    assert (head.headers["etag"], head.headers["content-length"]) == (
        response.headers["etag"],
        str(len(response.body)),
    )
    for method in ("GET", "HEAD"):
        not_modified = send_request(
            server.url + path, headers={"if-none-match": f'"x", {response.headers["etag"]}'}, method=method
        )
        assert (not_modified.status, not_modified.body, not_modified.headers["etag"]) == (
            304,
            b"",
            response.headers["etag"],
        )
    assert send_request(server.url + path, headers={"if-none-match": '"x"'}).status == 200


@pytest.mark.parametrize("path", PATHS)
def test_compression_follows_accept_encoding(server, path):
    plain = send_request(server.url + path).body
    for accept_encoding in ("gzip", "br, GZIP; q=0.5", "*"):
        compressed = send_request(server.url + path, headers={"accept-encoding": accept_encoding})
        assert (compressed.headers["content-encoding"], compressed.headers["vary"]) == (
            "gzip",
            "accept-encoding",
        )
        assert gzip.decompress(compressed.body) == plain
    for accept_encoding in ("br", "gzip;q=0", "*, gzip;q=0.0"):
        assert send_request(server.url + path, headers={"accept-encoding": accept_encoding}).body == plain


def test_added_entry_is_served_immediately_in_both_namings(server, cli, tmp_path):
    previous_etag = send_request(server.url + "/catalogue").headers["etag"]
    (tmp_path / "new.json").write_text(json.dumps(create_entry("fresh")))
    total = cli("catalogue", "add", tmp_path / "new.json", "--data", server.data, "--json").json["total"]
    draft, deployed = (
        send_request(server.url + path, headers={"if-none-match": previous_etag}) for path in PATHS[2:]
    )
    assert draft.json["capabilities"] == deployed.json["tools"] and "fresh" in list_entry_names(server)
    assert draft.json["signature"] == deployed.json["signature"]
    key = parse_discovery(send_request(server.url + DISCOVERY).body).key
    assert len(verify_catalogue(draft.body, key)) == total
    wait_until(lambda: send_request(server.url + DISCOVERY).json["capabilities_count"] == total)


def test_announced_rotation_requires_explicit_acceptance(server, cli, tmp_path, monkeypatch):
    def verify_index(home, expect=0):
        monkeypatch.setenv("FIRSTHOP_HOME", str(tmp_path / home))
        return cli("verify", server.url, "--json", expect=expect).json

    old_key = verify_index("idle")["key"]
    new_key = cli("rotate", "announce", "--data", server.data, "--json").json["successor"]
    wait_until(lambda: send_request(server.url + DISCOVERY).json.get("successor_public_key") == new_key)
    for home in ("idle", "updated"):
        assert (verify_index(home)["key"], verify_index(home)["successor"]) == (old_key, new_key)
    cli("pins", "accept", server.url)
    assert verify_index("updated")["key"] == new_key
    cli("rotate", "finish", "--data", server.data)
    wait_until(lambda: send_request(server.url + DISCOVERY).json["signer_public_key"] == new_key)
    assert verify_index("updated")["key"] == new_key
    assert verify_index("idle", expect=1)["reason"] == "key-changed"
    cli("pins", "accept", server.url)
    assert verify_index("idle")["key"] == new_key


def test_index_without_catalogue_publishes_its_key(serve, cli):
    server = serve("--no-catalogue")
    assert parse_discovery(send_request(server.url + DISCOVERY).body).key
    assert send_request(server.url + "/catalogue").status == 404
    assert "no catalogue" in cli("verify", server.url, expect=1).err


@pytest.mark.parametrize("method", ["GET", "POST", "DELETE"])
def test_admin_api_requires_token(server, method):
    for path in ("entries/x" if method == "DELETE" else "entries", "sources"):
        assert send_request(f"{server.url}/admin/catalogue/{path}", method=method).status == 401


def test_admin_api_adds_lists_and_removes_entries(server, send_admin_request):
    assert (
        send_admin_request("POST", "entries?server=s", b'\xef\xbb\xbf{"name": "a"}\r\n{"name": "b"}').json[
            "added"
        ]
        == 2
    )
    error_response = send_admin_request("POST", "entries", [create_entry("c"), {"name": 1}])
    assert (error_response.status, error_response.json["row"]) == (400, 2)
    for body in (b"\xff", b"", b"[" * 100_000, b'{"name": "\xff"}', b"null"):
        assert send_admin_request("POST", "entries", body).status == 400
    total = send_admin_request("GET", "entries").json["total"]
    [last] = send_admin_request("GET", f"entries?offset={total - 1}&limit=1").json["entries"]
    assert send_admin_request("DELETE", "entries/" + last["id"]).json["removed"] == 1
    assert send_admin_request("DELETE", "entries/b").status == 404
    assert {"a", "b", "c"} & set(list_entry_names(server)) == {"a"}


def test_admin_api_adds_refreshes_and_removes_sources(server, send_admin_request, sandbox_module):
    url = "https://tools.example/list.json"
    sandbox_module.site.put(url, [create_entry("early")])
    assert send_admin_request("POST", "sources", {"url": url, "refreshSeconds": 0.1}).json["added"] == 1
    sandbox_module.site.put(url, [create_entry("late")])
    wait_until(lambda: {"early", "late"} & set(list_entry_names(server)) == {"late"})
    assert [source["url"] for source in send_admin_request("GET", "sources").json["sources"]] == [url]
    assert send_admin_request("DELETE", f"sources?url={url}").json["removed"] == 1


def test_url_from_the_admin_api_is_not_a_trusted_origin(serve, cli):
    server = serve()
    headers = {"authorization": "Bearer " + cli("token", "new", "--data", server.data).out.strip()}
    error_response = send_request(
        server.url + "/admin/catalogue/sources", {"url": server.url + "/catalogue"}, headers
    )
    assert error_response.json["reason"] == "blocked-address"
    cli("catalogue", "add", server.url + "/catalogue", "--data", server.data)
