"""--ca-file with a CA certificate as `openssl req -x509` creates it, without keyUsage."""

import ssl
import subprocess
from contextlib import aclosing

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from firsthop.core.errors import Unavailable
from firsthop.net.http import Fetcher
from firsthop.net.policy import NetworkPolicy
from tests.support.system import require_program

NEW_KEY = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"


@pytest.fixture
def tls_context(tmp_path):
    (tmp_path / "extensions").write_text("subjectAltName=DNS:shop.example")
    for arguments in (
        f"req -x509 {NEW_KEY} -keyout ca.key -out ca.pem -subj /CN=ca",
        f"req {NEW_KEY} -keyout leaf.key -out leaf.csr -subj /CN=shop.example",
        "x509 -req -in leaf.csr -CA ca.pem -CAkey ca.key -set_serial 1 -extfile extensions -out leaf.pem",
    ):
        subprocess.run([require_program("openssl"), *arguments.split()], cwd=tmp_path, check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "leaf.pem", tmp_path / "leaf.key")
    return context


async def test_ca_without_key_usage_is_accepted_and_host_name_is_still_checked(tmp_path, tls_context):
    async def handle_request(_):
        return web.Response(text="ok")

    server = RawTestServer(handle_request)
    await server.start_server(ssl=tls_context)
    policy = NetworkPolicy(ca_file=tmp_path / "ca.pem", connect_to=(f":443:127.0.0.1:{server.port}",))
    async with server, aclosing(Fetcher(policy)) as fetcher:
        assert (await fetcher.request("https://shop.example/", max_bytes=10)).body == b"ok"
        with pytest.raises(Unavailable, match="Hostname mismatch"):
            await fetcher.request("https://other.example/", max_bytes=10)
