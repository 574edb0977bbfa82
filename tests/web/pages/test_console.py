"""HTTP tests of console authentication and forms, and unit tests of the federation graph layout."""

import base64

import httpx
import msgspec
import pytest

from firsthop.core import transparency_log
from firsthop.index.federation.models import Peer, PeerCandidate
from firsthop.store.peer_store import PeerRow
from firsthop.web.app import create_routes
from firsthop.web.pages.federation_graph import compute_graph_layout
from firsthop.web.services import WebServices
from tests.support.catalogue_simulator import CatalogueSimulator
from tests.support.pages import ParsedPage, create_token, import_bindings, run_cli
from tests.support.system import wait_until


@pytest.fixture(scope="module")
def server(serve_module, sandbox_module):
    limits = ["--limit", "sign_ins_per_minute=1000"]
    return serve_module(
        "--public-url", "https://index.example/hop", *limits, *sandbox_module.server_arguments
    )


@pytest.fixture(scope="module")
def token(server):
    return create_token(server)


class ConsoleClient:
    """A signed-in HTTP client. It sends the Secure cookie itself, as a browser would through a TLS proxy."""

    def __init__(self, server, token):
        self._url = server.url + "/hop"
        self.set_cookie = httpx.post(self._url + "/console", data={"token": f" {token}\n"}).headers[
            "set-cookie"
        ]
        self.cookie = self.set_cookie.partition(";")[0]
        self.csrf = self.get_page("/console").get_attribute_values("value", name="csrf")[0]

    def get_page(self, path, url=None):
        return ParsedPage(httpx.get((url or self._url) + path, headers={"cookie": f"other=1; {self.cookie}"}))

    def post_form(self, path, headers=None, **fields):
        headers = {"cookie": self.cookie, **(headers or {})}
        return httpx.post(self._url + path, data={"csrf": self.csrf, **fields}, headers=headers, timeout=60)

    def is_signed_in(self, url=None):
        return "Sign out" in self.get_page("/console", url).text


@pytest.fixture
def console_client(server, token):
    return ConsoleClient(server, token)


def test_console_requires_a_token_and_rate_limits_sign_in(serve):
    server = serve("--limit", "sign_ins_per_minute=3")
    page = ParsedPage(httpx.get(server.url + "/console"))
    assert "console is closed" in page.text and not page.get_attribute_values("name", type="password")
    token = create_token(server)
    responses = [
        httpx.post(server.url + "/console", data={"token": submitted_token})
        for submitted_token in ("", "a", "b", token)
    ]
    assert [response.status_code for response in responses] == [401, 401, 401, 429]
    assert not any("set-cookie" in response.headers for response in responses)


def test_console_routes_require_session_and_csrf_token(server, console_client, open_index):
    protected_routes = [
        route for route in create_routes(WebServices(open_index())) if route.path.startswith("/console/")
    ]
    assert len(protected_routes) > 5
    for route in protected_routes:
        expected_status = 303 if route.path == "/console/sign-out" else 401
        assert httpx.request(route.method, server.url + route.path).status_code == expected_status
        if route.method == "POST":
            assert {
                console_client.post_form(route.path, csrf=csrf).status_code for csrf in ("", "wröng")
            } == {403}
    assert console_client.is_signed_in()


@pytest.mark.parametrize(
    "headers",
    [
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
        {"origin": "https://other.example"},
        {"origin": "null"},
    ],
)
def test_cross_origin_form_is_rejected(console_client, token, headers):
    assert console_client.post_form("/console/sign-out", headers).status_code == 403
    assert console_client.post_form("/console", headers, token=token).status_code == 403
    assert console_client.is_signed_in()


def test_cookie_has_security_attributes_and_detects_tampering(console_client, token):
    attributes = set(console_client.set_cookie.split("; "))
    assert {"HttpOnly", "Secure", "SameSite=Strict", "Path=/hop/console"} <= attributes
    assert console_client.cookie.startswith("__Secure-") and token not in console_client.cookie
    name, _, value = console_client.cookie.partition("=")
    for modified_value in value[::-1], value[:8], "", "%":
        console_client.cookie = f"{name}={modified_value}"
        assert not console_client.is_signed_in()


def test_sign_out_revokes_only_the_current_session(server, console_client, token):
    other_client = ConsoleClient(server, token)
    assert "Max-Age=0" in console_client.post_form("/console/sign-out").headers["set-cookie"]
    assert not console_client.is_signed_in() and other_client.is_signed_in()


def test_removing_token_permanently_revokes_its_sessions(server):
    client = ConsoleClient(server, create_token(server, "laptop"))
    run_cli("token", "remove", "laptop", "--data", server.data)
    create_token(server, "laptop")
    assert not client.is_signed_in()


def test_session_is_valid_on_another_node_and_expires(server, serve, console_client, token):
    second_server = serve("--limit", "session_lifetime=3", data=server.data)
    assert console_client.is_signed_in(second_server.url)
    short_lived_client = ConsoleClient(second_server, token)
    assert wait_until(lambda: not short_lived_client.is_signed_in(server.url))


@pytest.mark.parametrize(
    ("destination", "expected_location"),
    [
        ("/console/bindings?days=30", "/hop/console/bindings?days=30"),
        ("/console/peers?url=a\r\nb: é", "/hop/console/peers?url=a%0D%0Ab%3A+%C3%A9"),
        ("//other.example/console", "/hop/console"),
        ("https://other.example", "/hop/console"),
        ("/console/../publish", "/hop/console"),
    ],
)
def test_sign_in_redirects_only_to_console_pages(server, token, destination, expected_location):
    response = httpx.post(server.url + "/console", data={"token": token, "destination": destination})
    assert response.headers["location"] == expected_location


def test_overview_shows_current_log_root(server, console_client):
    import_bindings(server, "logged.example")
    checkpoint = transparency_log.parse_unverified_checkpoint(httpx.get(server.url + "/log/checkpoint").text)
    assert (
        checkpoint.size
        and base64.b64encode(checkpoint.root).decode() in console_client.get_page("/console").text
    )


def test_expiring_bindings_are_filtered_by_days(server, console_client):
    import_bindings(server, "yearly.example")
    assert "yearly.example" not in console_client.get_page("/console/bindings").text
    assert "yearly.example" in console_client.get_page("/console/bindings?days=365").text


def test_invalid_form_preserves_input(console_client):
    page = ParsedPage(console_client.post_form("/console/bindings", subject="typo.example", reason="Spam"))
    assert (page.status, page.get_attribute_values("value", name="reason")) == (404, ["Spam"])
    page = ParsedPage(console_client.post_form("/console/peers", url="https://index.example/hop"))
    assert "never its own peer" in page.text and page.get_attribute_values("value", id="url") == [
        "https://index.example/hop"
    ]


def test_peer_url_with_loopback_address_fails_address_check(console_client, sandbox_module):
    loopback_url = f"https://127.0.0.1:{sandbox_module.https_port}"
    location = console_client.post_form("/console/peers", url=loopback_url).headers["location"]
    assert "AddressFailed" in console_client.get_page(location.removeprefix("/hop")).text.replace(" ", "")


def test_catalogue_rollback_requires_operator_reset(console_client, sandbox_module, clock):
    hub = CatalogueSimulator(sandbox_module, "https://restored.example")
    page = console_client.post_form("/console/peers", url=hub.url).headers["location"].removeprefix("/hop")
    hub.sign_documents(timestamp=clock() - 3600)
    console_client.post_form("/console/peer", action="check", url=hub.url)
    assert "Accept the older catalogue" in console_client.get_page(page).text
    state = console_client.get_page(page).get_attribute_values("value", name="state")[0]
    console_client.post_form("/console/peer", action="reset-time", url=hub.url, state="outdated")
    assert "Failed" in console_client.get_page(page).text
    console_client.post_form("/console/peer", action="reset-time", url=hub.url, state=state)
    assert "Failed" not in console_client.get_page(page).text


def create_peer(name, standing="admitted", lists=()):
    return msgspec.structs.replace(Peer.from_row(PeerRow(name, standing, "operator", 1), 1), lists=lists)


def test_graph_has_edges_only_from_admitted_peers():
    peers = [
        create_peer("a", lists=("a", "b", "far")),
        create_peer("b", lists=("a",)),
        create_peer("c", "pending", ("a", "far")),
    ]
    graph = compute_graph_layout(peers, [PeerCandidate("far", "a", 1)])
    (_, a), (_, b), _ = graph.peers
    assert (graph.peer_edges, graph.candidate_edges) == ([(a, b)], [(a, graph.candidates[0][1])])


def test_large_graph_reports_omitted_count():
    graph = compute_graph_layout(
        [create_peer(f"p{n}") for n in range(500)], [PeerCandidate(f"l{n}", "p0", 1) for n in range(500)]
    )
    nodes = graph.peers + graph.candidates
    assert graph.omitted_count == 1000 - len(nodes) > 900
    assert all(0 < center_y < graph.height for _, center_y in nodes)
