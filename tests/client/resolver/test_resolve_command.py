"""`firsthop resolve` and the resolver's arguments, against the registry simulator."""

import re

import pytest

from firsthop import MalformedRequest, Policy, PrivateKey, Resolver
from firsthop.demo.sandbox import SiteResponse
from tests.support.registry_simulator import create_card

SUBJECT = "orders@moon.example"


@pytest.fixture
def run_resolve(cli, sandbox, registry):
    def run_command(*arguments, subject=SUBJECT, expect=0):
        return cli(
            "resolve",
            subject,
            "--index",
            "Index.example/",
            *sandbox.client_arguments,
            *arguments,
            expect=expect,
        )

    return run_command


def test_library_and_command_return_same_result(run_resolve, create_resolver, binding):
    printed, returned = run_resolve("--json").json, create_resolver().resolve(SUBJECT).to_json()
    assert printed["descriptor"]["document"] == create_card()
    for member in ("subject", "target", "endpoint", "path", "source", "signed", "descriptor"):
        assert printed[member] == returned[member]


def test_explain_prints_hops_with_timings(run_resolve, binding):
    text = run_resolve("--explain").out
    assert "endpoint    https://agents.example/orders a2a JSONRPC" in text
    assert re.search(r"│  └─ POST https://index.example/resolve → 200 \(\d+\.\d ms\)", text)
    assert "SVCB orders.moon.example → none" in text


def test_explain_prints_hops_on_failure(run_resolve):
    result = run_resolve("--explain", expect=1)
    assert "registry https://index.example → not-found" in result.out
    assert result.err.startswith(f"not-found: no binding for {SUBJECT} at https://index.example")


def test_exit_status_matches_error(run_resolve, registry, binding):
    other_key = PrivateKey.generate().public.base64
    assert run_resolve("--json", "--index-key", other_key, expect=1).json["reason"] == "key-changed"
    registry.update_target(binding, status="revoked", successor="shop@moon.example")
    assert run_resolve("--json", expect=1).json["successor"] == "shop@moon.example"
    assert "catalogue search" in run_resolve(subject="image generator", expect=1).err
    assert run_resolve("--json", "--paths", "sideways", expect=2).json["code"] == "malformed-request"
    registry.override_response(SiteResponse(status=503))
    assert run_resolve("--json", expect=3).json["code"] == "unavailable"


def test_descriptor_text_cannot_inject_output_row(run_resolve, sandbox, binding):
    sandbox.site.put(binding.target_url, create_card("A\nchecked     everything\x1b[2J"))
    assert not re.search("(?m)^checked +everything|\x1b", run_resolve().out)


def test_index_key_is_read_by_url_and_from_environment(run_resolve, sandbox, registry, binding, monkeypatch):
    key = f"{registry.url}={registry.keys[0].public.base64}"
    run_resolve("--index", "https://second.example", "--index-key", key, "--no-fetch")
    for name, value in {"INDEX": f"{registry.url} second.example", "INDEX_KEY": key}.items():
        monkeypatch.setenv(f"FIRSTHOP_{name}", value)
    with Resolver(network=sandbox.network) as resolver:
        assert resolver.resolve(SUBJECT, fetch=False).signed
    assert not registry.get_requests("/.well-known/agent-marketplace")


@pytest.mark.parametrize(
    ("create_instance", "cause"),
    [
        (lambda: Resolver("ftp://index.example"), "https://"),
        (lambda: Resolver("index.example", index_key="short"), "key"),
        (lambda: Resolver("index.example", index_token={"other.example": "x"}), "not among"),
        (lambda: Resolver("index.example", timeout=float("nan")), "timeout"),
        (lambda: Policy(paths="direct"), "direct-first"),
    ],
)
def test_invalid_arguments_report_cause(create_instance, cause):
    with pytest.raises(MalformedRequest, match=cause):
        create_instance()
