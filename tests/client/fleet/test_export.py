"""The exports, read from Knot and an HTTPS host by the direct paths and by the dns-aid package."""

import hashlib
import json
import os
import subprocess

import pytest
from msgspec.structs import replace

from firsthop import Manifest, NotFound, Publisher, Resolver, Unverifiable, export_ard, export_dns
from firsthop.client.state import create_key_file
from tests.support.knot import Knot
from tests.support.manifests import create_binding, write_manifest
from tests.support.publishing import CARD, MCP, publish_domain_proof
from tests.support.registry_simulator import create_card
from tests.support.system import require_peer

DOMAIN = "moon.example"
ARD_URL = f"https://{DOMAIN}/.well-known/ard.json"
ORDERS_URL, HIDDEN_URL = "https://cards.moon.example/orders.json?v=1;a=b", "https://moon.example/hidden.json"
TOOLS_URL = "https://moon.example/tools.json"
CARD_JSON = json.dumps(create_card())
DIGEST = "sha256:" + hashlib.sha256(CARD_JSON.encode()).hexdigest()
BINDINGS = [
    create_binding(f"orders@{DOMAIN}", ORDERS_URL, list=True, target_digest=DIGEST, ttl=60),
    create_binding(f"tools@{DOMAIN}", TOOLS_URL, MCP, list=True),
    create_binding(f"hidden@{DOMAIN}", HIDDEN_URL),
]
DISCOVER_SCRIPT = """
import asyncio, json, socket, sys
import dns.asyncresolver

dns_port, https_port = map(int, sys.argv[1:])
original_init, original_getaddrinfo = dns.asyncresolver.Resolver.__init__, socket.getaddrinfo

def init_resolver(resolver, *_, **__):
    original_init(resolver, configure=False)
    resolver.port, resolver.nameservers = dns_port, ["127.0.0.1"]

async def connect_to_sandbox(loop, factory, host, port, **options):
    return await original_connect(loop, factory, "127.0.0.1", https_port)

# dns-aid has no options for these, so send all its queries to Knot and all its requests to the sandbox.
dns.asyncresolver.Resolver.__init__ = init_resolver
socket.getaddrinfo = lambda host, *rest, **options: original_getaddrinfo("127.0.0.1", *rest, **options)
original_connect = asyncio.BaseEventLoop.create_connection
asyncio.BaseEventLoop.create_connection = connect_to_sandbox

from dns_aid.core.discoverer import discover

async def main():
    results = {
        "txt": await discover("moon.example"),
        "name": await discover("moon.example", protocol="a2a", name="hidden"),
        "ard": await discover("moon.example", use_http_index=True),
    }
    print(json.dumps({
        path: sorted([agent.name, agent.protocol.value, agent.cap_uri] for agent in result.agents)
        for path, result in results.items()
    }))

asyncio.run(main())
"""


@pytest.fixture
def run_export(cli, tmp_path, sandbox):
    sandbox.site.put(ORDERS_URL, CARD_JSON)
    sandbox.site.put(HIDDEN_URL, create_card("Hidden"))
    remote = {"type": "streamable-http", "url": "https://mcp.moon.example/mcp"}
    sandbox.site.put(TOOLS_URL, {"name": "example.moon/tools", "version": "1.0.0", "remotes": [remote]})

    def export_bindings(format_name, *options, bindings=BINDINGS, expect=0):
        path = write_manifest(tmp_path / "agents.toml", bindings)
        return cli("export", format_name, path, "--domain", DOMAIN, *options, expect=expect)

    return export_bindings


def test_direct_path_reads_ard_export(run_export, sandbox, tmp_path):
    output_path = tmp_path / "site" / ".well-known" / "ard.json"
    printed = run_export("ard", "--output", output_path)
    assert printed.out == ""
    assert f"Left out hidden@{DOMAIN}: it is not listed" in printed.err
    assert "hidden" not in output_path.read_text()
    sandbox.site.put(ARD_URL, output_path.read_bytes())
    with Resolver([], network=sandbox.network) as resolver:
        resolution = resolver.resolve(f"orders@{DOMAIN}")
        assert (resolution.source, resolution.descriptor.name) == (ARD_URL, "Orders")
        assert resolver.resolve(f"tools@{DOMAIN}").endpoint.url == "https://mcp.moon.example/mcp"
        with pytest.raises(NotFound):
            resolver.resolve(f"hidden@{DOMAIN}")
    sandbox.site.put(ARD_URL, run_export("ard", "--include-unlisted").out)
    sandbox.site.put(ORDERS_URL, create_card("Changed"))
    with Resolver([], network=sandbox.network) as resolver:
        assert resolver.resolve(f"hidden@{DOMAIN}").descriptor.name == "Hidden"
        with pytest.raises(Unverifiable):
            resolver.resolve(f"orders@{DOMAIN}")


def test_ard_instructions_cover_github_pages(run_export):
    instructions = run_export("ard").err
    assert ".nojekyll" in instructions
    assert "include-hidden-files: true" in instructions


def test_direct_path_reads_dns_export(run_export, sandbox):
    with (
        Knot({DOMAIN: run_export("dns").out}) as knot,
        Resolver([], network=replace(sandbox.network, dns=knot.address)) as resolver,
    ):
        resolution = resolver.resolve(f"orders@{DOMAIN}")
        assert (resolution.source, resolution.target.target_url) == (f"dns:orders.{DOMAIN}", ORDERS_URL)
        assert resolution.target.target_digest == DIGEST
        assert resolver.resolve(f"hidden@{DOMAIN}").descriptor.name == "Hidden"
        assert resolver.resolve(DOMAIN).agents == (f"orders@{DOMAIN}", f"tools@{DOMAIN}")


def test_dns_aid_reads_both_exports(run_export, sandbox):
    sandbox.site.put(ARD_URL, run_export("ard").out)
    with Knot({DOMAIN: run_export("dns").out}) as knot:
        output = subprocess.check_output(
            [
                require_peer("dns-aid") / "python",
                "-c",
                DISCOVER_SCRIPT,
                str(knot.port),
                str(sandbox.https_port),
            ],
            env={
                "PATH": os.environ["PATH"],
                "SSL_CERT_FILE": str(sandbox.authority.file),
                "DNS_AID_FETCH_ALLOWLIST": f"{DOMAIN},cards.{DOMAIN}",
            },
        )
    agents = json.loads(output.splitlines()[-1])
    assert agents["txt"] == [["orders", "a2a", ORDERS_URL], ["tools", "mcp", TOOLS_URL]]
    assert agents["name"] == [["hidden", "a2a", HIDDEN_URL]]
    assert [agent[:2] for agent in agents["ard"]] == [["orders", "a2a"], ["tools", "mcp"]]
    assert ARD_URL in [request.url for request in sandbox.site.requests]


def test_large_txt_index_is_split(sandbox):
    names = [f"agent-{number}@{DOMAIN}" for number in range(300)]
    export = export_dns(Manifest.from_bindings(map(create_binding, names)), DOMAIN, include_unlisted=True)
    assert ["DNSSEC" in warning for warning in export.warnings] == [False, True]
    with (
        Knot({DOMAIN: export.content}) as knot,
        Resolver([], network=replace(sandbox.network, dns=knot.address)) as resolver,
    ):
        assert sorted(resolver.resolve(DOMAIN).agents) == sorted(names)


@pytest.mark.parametrize("build_export", [export_ard, export_dns])
@pytest.mark.parametrize(
    ("binding", "expected"),
    [
        (create_binding("a@sun.example"), "another domain"),
        (create_binding(f"a@eu.{DOMAIN}"), "another domain"),
        (create_binding(f"mailto:a@{DOMAIN}"), "no direct path"),
        (create_binding(DOMAIN), "needs an agent name"),
        (create_binding(f"a/b@{DOMAIN}"), "needs an agent name"),
        (create_binding(f"a@{DOMAIN}", method="gateway"), "gateway"),
        (create_binding(f"a@{DOMAIN}", "dns:a.sun.example", "application/vnd.dns-aid+json"), "DNS name"),
        (create_binding(f"a@{DOMAIN}", valid_from="2090-01-01"), "future"),
        (create_binding(f"a@{DOMAIN}", expires_at="2020-01-01"), "passed"),
        (create_binding(f"tools@{DOMAIN}", target_type=CARD), "that is binding 1"),
    ],
)
def test_omitted_entry_is_reported(build_export, binding, expected):
    export = build_export(Manifest.from_bindings([BINDINGS[1], binding | {"list": True}]), DOMAIN)
    [omission] = export.omitted
    assert (export.subjects, omission.subject) == ([f"tools@{DOMAIN}"], binding["subject"])
    assert expected in omission.reason


def test_domain_outside_the_manifest_is_refused(run_export):
    assert "sun.example" in run_export("ard", bindings=[create_binding("a@sun.example")], expect=1).err


def test_empty_manifest_does_not_replace_an_export(run_export, tmp_path):
    output_path = tmp_path / "ard.json"
    run_export("ard", "--output", output_path)
    assert "no binding" in run_export("ard", "--output", output_path, bindings=[], expect=1).err
    assert ORDERS_URL in output_path.read_text()


def test_live_only_omits_what_the_index_does_not_resolve(run_export, serve, sandbox, home):
    server = serve(*sandbox.server_arguments)
    with Publisher(server.url, create_key_file(home / "publisher.key")) as publisher:
        publish_domain_proof(sandbox, DOMAIN, server.url, publisher.did)
        unlisted_bindings = [binding | {"list": False} for binding in BINDINGS[:2]]
        publisher.apply_plan(publisher.create_plan(Manifest.from_bindings(unlisted_bindings)))
        publisher.revoke(f"orders@{DOMAIN}")
    export = run_export("dns", "--live-only", "--index", server.url, "--json").json
    assert export["subjects"] == [f"tools@{DOMAIN}"]
    assert "orders" not in export["content"]
