"""`publish` after a lost key, over a suspension, and with a mistyped media type."""

import io
import itertools
import sys

import pytest

from firsthop.descriptors.media_types import suggest_media_type
from firsthop.evidence.domain import get_txt_name
from tests.support.publishing import CARD, MCP, URL, publish_domain_proof

_domain_numbers = itertools.count()


@pytest.fixture(scope="module")
def sandbox(sandbox_module):
    return sandbox_module


@pytest.fixture(scope="module")
def server(serve_module, sandbox):
    return serve_module(*sandbox.server_arguments)


class Domain:
    """A domain whose key `lost` has published the domain itself and the agent name `orders`."""

    def __init__(self, cli, server, sandbox, directory):
        self.cli, self.server, self.sandbox, self.directory = cli, server, sandbox, directory
        self.name = f"d{next(_domain_numbers)}.example"
        self.orders = f"orders@{self.name}"
        self.lost, self.new = (cli("key", "new", directory / name).out.strip() for name in ("lost", "new"))
        publish_domain_proof(sandbox, self.name, server.url, self.lost)
        self.publish_subject("lost", self.name)
        self.publish_subject("lost", self.orders)

    def run_command(self, key, *arguments, expect=0):
        return self.cli(*arguments, "--key", self.directory / key, "--index", self.server.url, expect=expect)

    def publish_subject(self, key, subject, *options, target_type=CARD, expect=0):
        arguments = (
            "publish",
            subject,
            "--target",
            URL,
            "--target-type",
            target_type,
            "--no-fetch",
            *options,
        )
        return self.run_command(key, *arguments, expect=expect)

    def resolve_publisher(self, subject):
        """Return the key that published `subject`, or the error code."""
        arguments = ("--index", self.server.url, "--no-fetch", "--json", *self.sandbox.client_arguments)
        result = self.cli("resolve", subject, *arguments, expect=None).json
        return result.get("code") or result["binding"]["publisher"]["identifier"]


@pytest.fixture
def domain(cli, server, sandbox, tmp_path):
    return Domain(cli, server, sandbox, tmp_path)


def test_replacement_leaves_the_lost_key_powerless(domain, sandbox):
    refusal = domain.publish_subject("new", domain.name, "--earlier-keys", "replace", "--json", expect=1)
    [step] = refusal.json["steps"]
    assert refusal.json["otherKeys"] == [domain.lost]
    assert domain.lost not in step["content"] and "orders" not in refusal.out
    sandbox.zone.put(get_txt_name(domain.name), "TXT", step["content"])

    result = domain.publish_subject("new", domain.name, "--earlier-keys", "replace")
    assert f"{domain.orders} → {URL}: unverifiable" in result.err and "--take-over" in result.err
    assert domain.resolve_publisher(domain.orders) == "unverifiable"
    domain.publish_subject("new", domain.name, "--take-over")
    for subject in (domain.name, domain.orders):
        domain.publish_subject("lost", subject, expect=1)
        domain.run_command("lost", "revoke", subject, expect=1)
    domain.run_command("lost", "key", "bar")
    assert {domain.resolve_publisher(subject) for subject in (domain.name, domain.orders)} == {domain.new}


def test_replacement_waits_until_the_other_key_is_removed(domain, sandbox, server):
    publish_domain_proof(sandbox, domain.name, server.url, domain.lost, domain.new)
    output = domain.publish_subject("new", domain.name, "--earlier-keys", "replace", expect=1).out
    assert domain.lost in output and f"{domain.orders} → {URL}: active" in output
    assert domain.resolve_publisher(domain.name) == domain.lost
    assert domain.publish_subject("new", domain.name, "--earlier-keys", "keep", "--json").json[
        "otherKeys"
    ] == [domain.lost]
    assert domain.resolve_publisher(domain.orders) == domain.lost


def test_take_over_does_not_end_a_suspension(domain, sandbox, server):
    domain.run_command("lost", "suspend", domain.orders)
    publish_domain_proof(sandbox, domain.name, server.url, domain.new)
    assert domain.publish_subject("new", domain.name, "--take-over", "--json").json["takenOver"] == []
    assert domain.resolve_publisher(domain.orders) == "suspended"


def test_both_proofs_are_shown_without_a_terminal(domain):
    output = domain.publish_subject("new", domain.name, expect=1).out
    replacement, addition = output.split("--earlier-keys replace")[1].split("--earlier-keys keep")
    assert (domain.lost in replacement, domain.new in replacement) == (False, True)
    assert domain.lost in addition and domain.new in addition
    assert "orders" not in output


@pytest.mark.parametrize("answer", ["replace", "keep"])
def test_terminal_user_is_asked(domain, monkeypatch, answer):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stdin", Terminal(answer + "\n"))
    output = domain.publish_subject("new", domain.name, expect=1).out
    assert f"key={domain.new}" in output
    assert (f"key={domain.lost}" in output) == (answer == "keep")


def test_publish_reports_that_the_binding_is_still_suspended(domain):
    domain.run_command("lost", "suspend", domain.orders)
    assert "still suspended" in domain.publish_subject("lost", domain.orders).out
    assert domain.resolve_publisher(domain.orders) == "suspended"


def test_publish_names_the_likely_media_type(domain):
    result = domain.publish_subject("lost", domain.orders, target_type="application/a2a-agentcard+json")
    assert f"Did you mean {CARD}?" in result.err


@pytest.mark.parametrize(
    ("media_type", "expected"),
    [
        ("application/a2a-agent-card", CARD),
        ("application/agent-card+json", CARD),
        ("aplication/a2a-agent-card+json", CARD),
        ("application/mcp-servercard+json", MCP),
        ("application/ai-catalogue+json", "application/ai-catalog+json"),
        ("application/mcp-server+json", None),
        ("application/agent-skills+md", None),
        ("application/openapi+json", None),
        ("application/json", None),
        (CARD, None),
    ],
)
def test_media_type_suggestions(media_type, expected):
    assert suggest_media_type(media_type) == expected
