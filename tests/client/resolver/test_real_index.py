"""The resolver against a real index and the real publisher."""

import json
import subprocess
import sys
import time
import urllib.request
from datetime import UTC, datetime, timedelta

import pytest

from firsthop import NotFound, Policy, PrivateKey, Publisher, Resolver, Revoked, Suspended, Unauthorized
from tests.support.publishing import publish_domain_proof
from tests.support.registry_simulator import CARD, MCP, create_card, create_catalog, create_entry

CARD_URL, TOKEN = "https://cards.example/orders.json", "open-sesame-open-sesame"


@pytest.fixture(scope="module")
def sandbox(sandbox_module):
    sandbox_module.site.put(CARD_URL, create_card())
    return sandbox_module


@pytest.fixture(scope="module")
def server(serve_module, sandbox):
    return serve_module(*sandbox.server_arguments, "--resolve-token", TOKEN)


@pytest.fixture
def domain(request):
    return f"d{abs(hash(request.node.name))}.example"


@pytest.fixture
def publisher(server, sandbox, domain):
    with Publisher(server.url, PrivateKey.generate()) as client:
        publish_domain_proof(sandbox, domain, server.url, client.did)
        yield client


@pytest.fixture
def resolver(server, sandbox):
    with Resolver(server.url, index_token=TOKEN, network=sandbox.network) as client:
        yield client


def test_private_index_requires_token(server, publisher, resolver):
    publisher.publish(publisher.did, CARD_URL, CARD)
    assert resolver.resolve(publisher.did).signed
    with Resolver(server.url) as anonymous_resolver, pytest.raises(Unauthorized):
        anonymous_resolver.resolve(publisher.did)


def test_changes_invalidate_cache_within_one_second(publisher, resolver, domain):
    name, expires_at = f"orders@{domain}", datetime.now(UTC) + timedelta(days=30, microseconds=1)
    publisher.publish(
        name,
        CARD_URL,
        CARD,
        expires_at=expires_at,
        valid_from=expires_at - timedelta(days=31),
        successor=domain,
    )
    assert resolver.resolve(name).ends_at.date() == expires_at.date()
    time.sleep(1)
    assert resolver.resolve(name).cached
    publisher.suspend(name)
    time.sleep(1)
    with pytest.raises(Suspended):
        resolver.resolve(name)
    publisher.reactivate(name)
    publisher.renew(name)
    assert resolver.resolve(name, policy=Policy(recheck=True)).endpoint.protocol == "a2a"
    publisher.revoke(name)
    time.sleep(1)
    with pytest.raises(Revoked):
        resolver.resolve(name, policy=Policy(recheck=True))


def test_sibling_revocation_and_erasure_are_not_rollbacks(publisher, create_resolver, server, domain):
    def resolve_target_types():
        resolution = create_resolver(server.url, index_token=TOKEN, paths="registry-only").resolve(
            domain, fetch=False
        )
        return [pointer.target_type for pointer in (resolution.target, *resolution.alternatives)]

    publisher.publish(domain, CARD_URL, CARD)
    publisher.publish(domain, CARD_URL, MCP)
    assert resolve_target_types() == [MCP, CARD]
    publisher.revoke(domain, target_type=MCP)
    assert resolve_target_types() == [CARD]
    publisher.erase(domain)
    with pytest.raises((NotFound, Revoked)):
        resolve_target_types()
    publisher.publish(domain, CARD_URL, MCP)
    assert resolve_target_types() == [MCP]


def test_delegated_binding_passes_recheck(publisher, resolver, server, domain):
    with Publisher(server.url, PrivateKey.generate()) as delegate:
        publisher.delegate(f"orders@{domain}", delegate.did, datetime.now(UTC) + timedelta(days=1))
        delegate.publish(f"orders@{domain}", CARD_URL, CARD)
    checked = resolver.resolve(f"orders@{domain}", policy=Policy(recheck=True)).checked
    assert {finding.what: finding.by for finding in checked}["delegation"] == publisher.did


@pytest.mark.parametrize("spelling", [CARD_URL, "https://Cards.example:443/./%6Frders.json#top"])
def test_revocation_applies_to_direct_result_despite_other_active_target(
    publisher, resolver, sandbox, domain, spelling
):
    name = f"orders@{domain}"
    sandbox.site.put(
        f"https://{domain}/.well-known/ai-catalog.json", create_catalog(create_entry("orders", CARD_URL))
    )
    assert resolver.resolve(name).path == "direct"
    publisher.publish(name, spelling, CARD)
    publisher.revoke(name)
    publisher.publish(name, "https://cards.example/new.json", CARD)
    time.sleep(1)
    with pytest.raises(Revoked):
        resolver.resolve(name)


def test_subprocess_verifies_response_and_rejects_modified_relay(server, sandbox, cli, tmp_path):
    did = cli("key", "new", tmp_path / "key").out.strip()
    cli(
        "publish",
        did,
        "--no-fetch",
        "--target",
        CARD_URL,
        "--target-type",
        CARD,
        "--key",
        tmp_path / "key",
        "--index",
        server.url,
    )

    def resolve_in_subprocess(*options):
        command = [
            sys.executable,
            "-m",
            "firsthop",
            "resolve",
            did,
            "--json",
            *options,
            *sandbox.client_arguments,
        ]
        process = subprocess.run(command, capture_output=True)
        return process.returncode, json.loads(process.stdout)

    status, resolution = resolve_in_subprocess("--index", server.url, "--index-token", TOKEN)
    assert (status, resolution["signed"], resolution["endpoint"]["url"]) == (
        0,
        True,
        "https://agents.example/orders",
    )

    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
    request = urllib.request.Request(f"{server.url}/resolve", json.dumps({"identity": did}).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        sandbox.site.put(
            "https://relay.example/resolve", reply.read().replace(b"orders.json", b"orders.jsoN")
        )
    key = cli("pins", "list", "--json").json["pins"][0]["key"]
    status, problem = resolve_in_subprocess("--index", "https://relay.example", "--index-key", key)
    assert (status, problem["reason"]) == (1, "bad-signature")


def test_resolve_does_not_import_server_modules(server, publisher):
    publisher.publish(publisher.did, CARD_URL, CARD)
    arguments = ["resolve", publisher.did, "--no-fetch", "--index", server.url, "--index-token", TOKEN]
    code = f"""
import sys
from firsthop.cli.main import run_command
assert not run_command({arguments})
print(*sys.modules)
"""
    module_names = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "firsthop.client.resolver" in module_names
    assert not module_names & {
        "firsthop.index",
        "firsthop.store",
        "firsthop.web",
        "granian",
        "dns",
        "joserfc",
    }
