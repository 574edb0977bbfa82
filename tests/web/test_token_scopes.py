"""Each token scope grants its own access and no other."""

import pytest

from firsthop import Policy, RateLimited, Resolver
from tests.support.system import wait_until
from tests.support.workload import CARD_MEDIA_TYPE, resolve_subject, send_request

ENTRIES_PATH = "/admin/catalogue/entries"


@pytest.fixture(scope="module")
def server(serve_module):
    return serve_module("--limit", "misses_per_minute=4")


@pytest.fixture
def create_headers(server, cli):
    def create_token(*arguments, data=server.data):
        return {"authorization": "Bearer " + cli("token", "new", *arguments, "--data", data).out.strip()}

    return create_token


def test_source_token_changes_only_its_own_entries(server, create_headers, cli):
    operator, billing = create_headers("laptop"), create_headers("ci", "--source", "billing")
    successor, other = (
        create_headers("ci2", "--source", "billing"),
        create_headers("web", "--scope", "source"),
    )

    def add_entry(headers, name, description="text"):
        entry = {"name": name, "server": "tools", "description": description}
        return send_request(server.url + ENTRIES_PATH, [entry], headers).status

    def remove_entry(headers, name):
        return send_request(f"{server.url}{ENTRIES_PATH}/{name}", None, headers, "DELETE").status

    assert [add_entry(operator, "forecast"), add_entry(billing, "invoice")] == [200, 200]
    for headers, name in (billing, "forecast"), (other, "invoice"):
        statuses = add_entry(headers, name), add_entry(headers, name, "changed"), remove_entry(headers, name)
        assert statuses == (403, 403, 403)
    entries = send_request(server.url + "/catalogue").json["capabilities"]
    assert [entry["description"] for entry in entries] == ["text", "text"]
    assert [add_entry(successor, "invoice", "changed"), remove_entry(billing, "invoice")] == [200, 200]
    listed = {
        token["name"]: token for token in cli("token", "list", "--data", server.data, "--json").json["tokens"]
    }
    assert (listed["web"]["source"], listed["laptop"]["scope"]) == ("web", "operator")


@pytest.mark.parametrize(("scope", "entries_status"), [("source", 200), ("lookup", 403)])
def test_scoped_token_has_no_operator_access(server, create_headers, scope, entries_status):
    headers = create_headers(scope, "--scope", scope)
    assert send_request(server.url + ENTRIES_PATH, None, headers).status == entries_status
    assert send_request(server.url + "/admin/catalogue/sources", None, headers).status == 403
    form = b"token=" + headers["authorization"].split()[1].encode()
    response = send_request(server.url + "/console", form, {"origin": server.url})
    assert (response.status, b"scope operator" in response.body) == (403, True)


def test_lookup_token_has_its_own_miss_limit(server, create_headers, cli):
    target = ("--target", "https://cards.example/a", "--target-type", CARD_MEDIA_TYPE)
    cli("bindings", "attest", "a.example", *target, "--data", server.data)
    headers = create_headers("fleet", "--scope", "lookup")
    assert [resolve_subject(server.url, "b.example").status for _ in range(5)] == [404] * 4 + [429]
    policy, token = Policy(paths="registry-only"), headers["authorization"].split()[1]
    with Resolver(server.url, policy=policy) as resolver, pytest.raises(RateLimited):
        resolver.resolve("a.example", fetch=False)
    with Resolver(server.url, policy=policy, index_token=token) as resolver:
        assert resolver.resolve("a.example", fetch=False).target.target_url == "https://cards.example/a"
    assert [resolve_subject(server.url, "b.example", headers).status for _ in range(5)] == [404] * 4 + [429]
    assert resolve_subject(server.url, "a.example", headers).status == 429


def test_lookup_token_opens_private_index_until_removed(serve, create_headers, cli):
    server = serve("--resolve-token", "open-sesame")
    operator, lookup = (
        create_headers(data=server.data),
        create_headers("fleet", "--scope", "lookup", data=server.data),
    )
    assert resolve_subject(server.url, "a.example", lookup).status == 404
    assert resolve_subject(server.url, "a.example", operator).status == 401
    cli("token", "remove", "fleet", "--data", server.data)
    wait_until(lambda: resolve_subject(server.url, "a.example", lookup).status == 401)


def test_unconfigured_loopback_proxy_is_logged(server):
    assert "X-Forwarded-For" not in server.log.read_text()
    send_request(server.url + "/health", headers={"x-forwarded-for": "203.0.113.7"})
    wait_until(lambda: "--trusted-proxy 127.0.0.1" in server.log.read_text())


def test_metrics_require_a_token_through_a_proxy(server, create_headers):
    url, forwarded = server.url + "/metrics", {"x-forwarded-for": "192.0.2.1"}
    assert send_request(url).status == 200
    assert send_request(url, None, forwarded).status == 401
    assert send_request(url, None, forwarded | create_headers("scraper", "--scope", "lookup")).status == 200
