"""Withdrawals of a direct result, with the real client against the real index."""

import json
import urllib.request

import pytest

from firsthop import NotFound, PrivateKey, Publisher, RateLimited, Resolver, Revoked, Suspended
from tests.support.publishing import publish_domain_proof
from tests.support.registry_simulator import CARD, CATALOG, create_card, create_catalog, create_entry


@pytest.fixture(scope="module")
def sandbox(sandbox_module):
    return sandbox_module


@pytest.fixture(scope="module")
def server(serve_module, sandbox):
    return serve_module(*sandbox.server_arguments)


@pytest.fixture
def domain(request, sandbox):
    """A domain with a well-known card."""
    name = f"d{abs(hash(request.node.name))}.example"
    sandbox.site.put(get_card_url(name), create_card())
    return name


@pytest.fixture
def publisher(server, sandbox, domain):
    with Publisher(server.url, PrivateKey.generate()) as client:
        publish_own_card(client, server, sandbox, domain)
        yield client


@pytest.fixture
def resolve(server, sandbox, tmp_path_factory):
    """A function that resolves with a new resolver and an empty home directory."""

    def resolve_subject(subject, **options):
        with Resolver(server.url, network=sandbox.network, home=tmp_path_factory.mktemp("home")) as resolver:
            return resolver.resolve(subject, **options)

    return resolve_subject


def get_card_url(domain):
    return f"https://{domain}/.well-known/agent-card.json"


def publish_own_card(publisher, server, sandbox, domain):
    publish_domain_proof(sandbox, domain, server.url, publisher.did)
    publisher.publish(domain, get_card_url(domain), CARD)


def test_stopped_index_gives_stored_withdrawal_or_unavailable(serve, sandbox, domain, cli):
    server = serve(*sandbox.server_arguments)
    with Publisher(server.url, PrivateKey.generate()) as publisher:
        publish_own_card(publisher, server, sandbox, domain)
        publisher.revoke(domain, successor="next.example")
    command = ["resolve", domain, "--index", server.url, "--json", *sandbox.client_arguments]
    assert cli(*command, expect=1).json["code"] == "revoked"
    server.stop()
    for options in ([], ["--unsafe-fail-open"], ["--paths", "direct-only"]):
        problem = cli(*command, *options, expect=1).json
        assert (problem["code"], problem["successor"]) == ("revoked", "next.example")
        assert f"firsthop pins forget {server.url}" in problem["detail"]
    cli("pins", "forget", server.url)
    assert cli(*command, expect=3).json["code"] == "unavailable"
    assert cli(*command, "--unsafe-fail-open").json["unheard"][0]["index"] == server.url


@pytest.mark.parametrize("fetch", [True, False])
def test_miss_limit_is_independent_of_direct_results(serve, sandbox, domain, fetch):
    server = serve(*sandbox.server_arguments, "--workers", "1", "--limit", "misses_per_minute=4")
    with (
        Publisher(server.url, PrivateKey.generate()) as publisher,
        Resolver(server.url, network=sandbox.network) as resolver,
    ):
        publish_own_card(publisher, server, sandbox, domain)
        publisher.revoke(domain)
        publisher.publish(publisher.did, get_card_url(domain), CARD)
        publisher.publish(f"orders@{domain}", get_card_url(domain), CARD)
        for number in range(8):
            sandbox.site.put(get_card_url(f"unlisted{number}.example"), create_card())
            assert resolver.resolve(f"unlisted{number}.example", fetch=fetch).path == "direct"
        assert resolver.resolve(publisher.did).signed
        assert resolver.resolve(f"orders@{domain}").signed
        with pytest.raises(RateLimited):
            for number in range(20):
                with pytest.raises(NotFound):
                    resolver.resolve(f"mailto:user{number}@mail.example")
        with pytest.raises(Revoked):
            resolver.resolve(domain)


@pytest.mark.parametrize(("action", "error_type"), [("revoke", Revoked), ("suspend", Suspended)])
def test_withdrawal_survives_erasure_until_next_publish(publisher, resolve, domain, action, error_type):
    getattr(publisher, action)(domain)
    for _ in range(2):
        publisher.erase(domain)
        with pytest.raises(error_type):
            resolve(domain)
    publisher.publish(domain, get_card_url(domain), CARD)
    assert resolve(domain).path == "direct"
    publisher.erase(domain)
    assert resolve(domain).path == "direct"


def test_operator_suspension_survives_erasure_until_reinstated(publisher, resolve, domain, server, cli):
    cli("bindings", "suspend", domain, "--reason", "abuse", "--data", server.data)
    publisher.erase(domain)
    with pytest.raises(Suspended):
        resolve(domain)
    cli("bindings", "reinstate", domain, "--data", server.data)
    assert resolve(domain).path == "direct"


def test_publish_during_suspension_does_not_release_previous_url(publisher, resolve, domain):
    publisher.suspend(domain)
    publisher.publish(domain, "https://cards.example/new.json", CARD)
    with pytest.raises(Suspended):
        resolve(domain)


def test_domain_catalog_does_not_restore_erased_agent(publisher, resolve, sandbox, domain):
    agent, catalog_url = f"orders@{domain}", f"https://{domain}/catalog.json"
    sandbox.site.put(catalog_url, create_catalog(create_entry("orders", get_card_url(domain))))
    publisher.publish(domain, catalog_url, CATALOG)
    assert resolve(agent).path == "registry"
    publisher.publish(agent, get_card_url(domain), CARD)
    publisher.revoke(agent)
    publisher.erase(agent)
    with pytest.raises(Revoked):
        resolve(agent)


def test_readable_binding_is_preferred_to_newer_unknown_type(publisher, resolve, domain):
    agent = f"orders@{domain}"
    publisher.publish(agent, get_card_url(domain), CARD)
    publisher.publish(agent, get_card_url(domain), "application/x-unknown+json")
    assert resolve(agent).endpoint.protocol == "a2a"


def test_discovery_document_lists_check(server):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{server.url}/.well-known/agent-marketplace") as response:
        assert json.load(response)["revocation_check_url"] == f"{server.url}/revocation-check"


def test_unwritable_home_needs_only_index_key(publisher, server, sandbox, domain, cli, monkeypatch, tmp_path):
    cli("verify", server.url)
    key = cli("pins", "list", "--json").json["pins"][0]["key"]
    (tmp_path / "file").touch()
    monkeypatch.setenv("FIRSTHOP_HOME", str(tmp_path / "file" / "home"))
    resolve_command = ["resolve", domain, "--index", server.url, *sandbox.client_arguments]
    for command in (resolve_command, ["verify", server.url]):
        problem = cli(*command, "--json", expect=1).json
        assert (problem["code"], "--index-key" in problem["detail"]) == ("file-error", True)
        cli(*command, "--index-key", key)
    publisher.revoke(domain)
    assert cli(*resolve_command, "--index-key", key, "--json", expect=1).json["code"] == "revoked"
