"""The demo's script. Each step runs a real command, and an unexpected exit status stops it."""

import json
import re
from typing import Protocol

from firsthop.client.search import Searcher
from firsthop.demo.environment import DemoEnvironment
from firsthop.demo.index_process import wait_for_listing
from firsthop.demo.sample_data import CARD_TYPE, TOOLS, create_agent_card, create_ai_catalog

ORDERS = "orders@moon-bakery.example"
_FIND_ARGUMENTS = "search", "I need a cake for a party", "--resolve", "--protocol", "a2a"


class Presenter(Protocol):
    """Runs the script's commands, and prints them with their output."""

    def print_heading(self, title: str) -> None:
        """Start a section."""

    def print_text(self, text: str) -> None:
        """Print an explanation."""

    def run_command(self, *arguments: str, expect: int = 0, show: bool = True) -> str:
        """Run `firsthop ARGUMENTS`, and return its stdout. Raises unless it exits with `expect`."""


def run_tour(environment: DemoEnvironment, presenter: Presenter) -> None:
    """Run each section of the demo in `environment`."""
    for show_section in (
        _show_small_business,
        _show_listing,
        _show_enterprise,
        _show_individual,
        _show_catalogue,
        _show_federation,
        _show_revocation,
    ):
        show_section(environment, presenter)


def _build_publish_arguments(subject: str, url: str, key: str) -> tuple[str, ...]:
    return "publish", subject, "--target", url, "--target-type", CARD_TYPE, "--key", key


def _show_small_business(environment: DemoEnvironment, presenter: Presenter) -> None:
    presenter.print_heading("A small business: its own domain, and a card at somebody else's host")
    card = "https://cards.agenthost.example/moon-bakery/orders.json"
    skill = "Takes orders for bread and birthday cakes."
    environment.sandbox.site.put(
        card, create_agent_card("Moon Bakery", "https://run.agenthost.example/moon", skill)
    )
    publish = (
        *_build_publish_arguments(ORDERS, card, "bakery.key"),
        "--subject-type",
        "agent-name",
        "--list",
    )
    presenter.run_command("key", "new", "bakery.key")
    presenter.print_text("With no proof yet, the index refuses, and says what to put where.")
    presenter.run_command(*publish, expect=1)
    proof_file = json.loads(presenter.run_command(*publish, "--json", expect=1, show=False))["steps"][0]
    environment.sandbox.site.put(proof_file["where"], proof_file["content"])
    presenter.print_text("The baker uploads that file, and tries again.")
    presenter.run_command(*publish)
    presenter.print_text(
        "Anyone can now go from the name to a checked card. --recheck reads the bakery's proof too."
    )
    presenter.run_command("resolve", ORDERS, "--recheck")


def _show_listing(environment: DemoEnvironment, presenter: Presenter) -> None:
    presenter.print_heading("From a task to a verified agent")
    presenter.print_text("With --list, the baker asked to appear in search. The index's operator decides.")
    presenter.run_command("listings", "approve", ORDERS)
    with Searcher(environment.urls["index"], network=environment.sandbox.network) as searcher:
        wait_for_listing(searcher, ORDERS)
    presenter.print_text(
        "Nobody needs the name now. Each match is resolved, and its card gives the endpoint."
    )
    presenter.run_command(*_FIND_ARGUMENTS)


def _show_enterprise(environment: DemoEnvironment, presenter: Presenter) -> None:
    presenter.print_heading("An enterprise: its own catalog, found directly, with the index as a fallback")
    card, catalog = (
        "https://acme.example/agents/billing.json",
        "https://acme.example/.well-known/ai-catalog.json",
    )
    environment.sandbox.site.put(
        card, create_agent_card("Acme Billing", "https://agents.acme.example/billing", "Invoices.")
    )
    environment.sandbox.site.put(
        catalog, create_ai_catalog("urn:air:acme.example:agent:billing", "Acme Billing", card)
    )
    publish = (
        *_build_publish_arguments("billing@acme.example", card, "acme.key"),
        "--subject-type",
        "agent-name",
    )
    record = json.loads(presenter.run_command(*publish, "--json", expect=1, show=False))["steps"][1]
    environment.sandbox.zone.put(record["where"], "TXT", record["content"])
    presenter.print_text(f"Acme proves its domain by a TXT record at {record['where']}.")
    presenter.run_command(*publish)
    presenter.run_command("resolve", "billing@acme.example", "--explain")


def _show_individual(environment: DemoEnvironment, presenter: Presenter) -> None:
    presenter.print_heading("An individual: only a mailbox")
    email, card = "mailto:john@mail.example", "https://cards.agenthost.example/john.json"
    environment.sandbox.site.put(
        card, create_agent_card("John's assistant", "https://run.agenthost.example/john", "Diary.")
    )
    presenter.run_command(*_build_publish_arguments(email, card, "john.key"), "--json", expect=1, show=False)
    code = re.findall(r"Your code: (\S+)", environment.sandbox.mailbox.messages[-1].text)[0]
    presenter.print_text("John asked to publish, and the index mailed him a code.")
    presenter.run_command(*_build_publish_arguments(email, card, "john.key"), "--code", code)
    presenter.run_command("resolve", "john@mail.example")


def _show_catalogue(environment: DemoEnvironment, presenter: Presenter) -> None:
    presenter.print_heading("The signed catalogue")
    for name, tools in TOOLS.items():
        (environment.directory / f"{name}.json").write_text(json.dumps(tools, indent=2))
        presenter.run_command("catalogue", "add", f"{name}.json", "--data", name, show=name == "index")
    presenter.run_command("verify", environment.urls["index"])
    key = json.loads(presenter.run_command("rotate", "show", "--json", show=False))["key"]
    presenter.run_command("catalogue", "export", "site", "--url", "https://mirror.example", show=False)
    original = next((environment.directory / "site").rglob("catalogue*")).read_text()
    (environment.directory / "tampered.json").write_text(original.replace("0.02", "0.2"))
    presenter.print_text("Somebody raises a price in a copy.")
    presenter.run_command("verify", "tampered.json", "--key", key, expect=1)


def _show_federation(environment: DemoEnvironment, presenter: Presenter) -> None:
    presenter.print_heading("Three indexes federate, over TLS")
    for name in ("harbour", "observatory"):
        presenter.run_command("peers", "add", environment.urls[name], show=False)
        presenter.run_command("peers", "admit", environment.urls[name], show=name == "harbour")
    presenter.run_command("peers", "list")
    presenter.run_command("search", "will I need an umbrella tomorrow?", "--limit", "2")


def _show_revocation(environment: DemoEnvironment, presenter: Presenter) -> None:
    presenter.print_heading("Taking it back")
    presenter.run_command("revoke", ORDERS, "--key", "bakery.key")
    presenter.run_command("resolve", ORDERS, expect=1)
    presenter.run_command(*_FIND_ARGUMENTS, expect=1)
    presenter.print_text("Every change is in a log that can only grow, and that names nobody.")
    presenter.run_command("history", "--key", "bakery.key")
    presenter.run_command("audit")
