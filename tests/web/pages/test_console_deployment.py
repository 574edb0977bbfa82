"""The console as deployed: two PostgreSQL nodes behind a TLS proxy, with a standby, a witness and a peer."""

import re
import select
import socket
import socketserver
import ssl
import threading
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import httpx
import pytest

from firsthop.demo.index_process import IndexProcess
from tests.support.catalogue_simulator import create_entry
from tests.support.pages import ParsedPage, add_catalogue_entries, create_token, import_bindings, run_cli
from tests.support.postgres import PostgresCluster
from tests.support.system import wait_until
from tests.support.witnesses import WitnessProcess


class TlsProxy(socketserver.ThreadingTCPServer):
    """Terminates TLS, and forwards each connection to the next of `backend_ports` in turn."""

    daemon_threads = True

    def __init__(self, context):
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.url = f"https://127.0.0.1:{self.server_address[1]}"
        self.backend_ports, self._context = [], context

    def finish_request(self, request, _):
        self.backend_ports.append(port := self.backend_ports.pop(0))
        with (
            suppress(OSError),
            self._context.wrap_socket(request, server_side=True) as client,
            socket.create_connection(("127.0.0.1", port)) as backend,
        ):
            while data := (source := select.select([client, backend], [], [])[0][0]).recv(65536):
                (backend if source is client else client).sendall(data)


@pytest.fixture(scope="module")
def deployment(cluster, sandbox_module, tmp_path_factory):
    sandbox, directory = sandbox_module, tmp_path_factory.mktemp("deployment")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*sandbox.authority.write_certificate("proxy.example"))
    with ExitStack() as stack:
        proxy = stack.enter_context(TlsProxy(context))
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        stack.callback(proxy.shutdown)
        peer_arguments = ["--public-url", "https://peer.example", *sandbox.get_tls_arguments("peer.example")]
        peer = stack.enter_context(IndexProcess(directory / "peer", *peer_arguments))
        sandbox.add_route("peer.example", peer.port)
        witness = WitnessProcess(directory / "witness", "witness.example")
        stack.callback(witness.stop)
        database = cluster.create_database()
        standby = stack.enter_context(PostgresCluster(standby_of=cluster))
        arguments = [
            *("--database", database, "--public-url", proxy.url, "--trusted-proxy", "127.0.0.1"),
            *("--witness", witness.setting, *sandbox.client_arguments),
        ]
        first_node = stack.enter_context(IndexProcess(directory / "first", *arguments))
        (directory / "second").mkdir()
        (directory / "second/index.key").write_bytes((first_node.data / "index.key").read_bytes())
        (directory / "second/index.key").chmod(0o600)
        standby_url = standby.get_url(database.rpartition("/")[2])
        second_node = stack.enter_context(
            IndexProcess(directory / "second", *arguments, "--replica-database", standby_url)
        )
        proxy.backend_ports += [first_node.port, second_node.port]
        yield SimpleNamespace(
            proxy=proxy,
            nodes=[first_node, second_node],
            peer=peer,
            witness=witness,
            token=create_token(first_node),
        )


@pytest.fixture
def client(deployment, sandbox_module):
    """A signed-in client with a cookie jar. Consecutive requests go to different nodes."""
    with httpx.Client(
        base_url=deployment.proxy.url,
        verify=ssl.create_default_context(cafile=sandbox_module.authority.file),
        headers={"origin": deployment.proxy.url, "connection": "close"},
        follow_redirects=True,
        timeout=60,
    ) as http_client:
        assert "Sign out" in http_client.post("/console", data={"token": deployment.token}).text
        yield http_client


def submit_form(client, page, path, **fields):
    """Post `fields` to `path`, together with the hidden fields of `page`."""
    hidden_fields = {
        attrs["name"]: attrs["value"] for _, attrs in page.elements if attrs.get("type") == "hidden"
    }
    return ParsedPage(client.post(path, data=hidden_fields | fields))


def test_secure_cookie_is_sent_through_the_proxy_but_not_over_http(client, deployment):
    [cookie] = client.cookies.jar
    assert cookie.secure and cookie.name.startswith("__Secure-")
    assert "Sign out" in client.get("/console").text
    assert client.get(deployment.nodes[0].url + "/console/peers").status_code == 401


def test_session_message_and_sign_out_span_both_nodes(client, deployment):
    import_bindings(deployment.nodes[0], "shared.example")
    page = ParsedPage(client.get("/console/bindings"))
    page = submit_form(
        client, page, "/console/bindings", action="suspend", subject="shared.example", reason="Spam"
    )
    assert "shared.example is suspended." in page.text
    for _ in deployment.nodes:
        text = ParsedPage(client.get("/console/bindings")).text
        assert "shared.example Spam" in text and "is suspended." not in text
    [cookie] = client.cookies.jar
    headers = {"cookie": f"{cookie.name}={cookie.value}"}

    def get_statuses():
        return [
            httpx.get(node.url + "/console/peers", headers=headers).status_code for node in deployment.nodes
        ]

    assert get_statuses() == [200, 200]
    assert "You are signed out." in submit_form(client, page, "/console/sign-out").text
    assert get_statuses() == [401, 401]


def test_https_peer_is_admitted_and_its_announced_rotation_is_recognized(client, deployment):
    peer = deployment.peer
    add_catalogue_entries(peer, [create_entry("remote_tool")])
    page = submit_form(client, ParsedPage(client.get("/console/peers")), "/console/peers", url="peer.example")
    assert "remote_tool" in page.text and "Failed" not in page.text
    page = submit_form(client, page, "/console/peer", action="admit")
    assert "Admitted." in page.text
    wait_until(lambda: "remote_tool" in client.get("/capabilities?origin=peer.example").text)
    for step, heading in ("announce", "It has announced a new key"), ("finish", "Its key has changed"):
        run_cli("rotate", step, "--data", peer.data)
        wait_until(lambda: heading in submit_form(client, page, "/console/peer", action="check").text)  # noqa: B023
    page = submit_form(client, page, "/console/peer", action="check")
    assert "The old key announced this one" in page.text and "not known" not in page.text
    page = submit_form(client, page, "/console/peer", action="accept-key")
    assert "The new key is pinned." in page.text and "Failed" not in page.text


def test_overview_shows_witness_age_and_replica_lag(client, deployment):
    page = ParsedPage(client.get("/console"))
    assert "has not cosigned yet" in page.text
    deployment.witness.add_log(re.search(r"Verifier key\s*(\S+?)\s", page.text)[1])
    deployment.witness.start()
    import_bindings(deployment.nodes[0], "witnessed.example")
    wait_until(lambda: re.search(r"cosigned size \d+, \d+ seconds? ago", client.get("/console").text))
    wait_until(lambda: re.search(r"Replica lag\s*\d\.\d\d s", ParsedPage(client.get("/console")).text))
