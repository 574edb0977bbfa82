"""Fixtures for browser tests: a server under a path prefix, and a Chromium page."""

import pytest

from firsthop.client.state import create_key_file
from firsthop.demo.index_process import reserve_port
from tests.support import browser as browser_support
from tests.support.publishing import publish_domain_proof


@pytest.fixture(scope="module")
def sandbox(sandbox_module):
    return sandbox_module


@pytest.fixture(scope="module")
def server(serve_module, sandbox):
    port = reserve_port()
    url = f"http://127.0.0.1:{port}/agents"
    limits = ["--limit", "proof_reuse=1", "--limit", "previews_per_minute=1000"]
    index_process = serve_module("--public-url", url, *limits, *sandbox.server_arguments, port=port)
    index_process.url = url
    return index_process


@pytest.fixture(scope="module")
def browser():
    with browser_support.launch_chromium() as chromium:
        yield chromium


@pytest.fixture
def page(browser, server):
    with browser_support.open_monitored_page(
        browser, server.url, permissions=["clipboard-read", "clipboard-write"]
    ) as monitored_page:
        yield monitored_page


@pytest.fixture
def create_owner_key(server, sandbox, tmp_path):
    """A function that creates a key file, publishes a proof of `domain` for it, and returns its path."""

    def create_key(domain):
        path = tmp_path / "key.jwk"
        publish_domain_proof(sandbox, domain, server.url, create_key_file(path).public.did)
        return path

    return create_key
