"""Runs the commands and Python blocks of each documentation page against a real https://index.example."""

import json
import re
import shlex
import shutil

import pytest

from firsthop import Searcher
from firsthop.cli.main import firsthop
from firsthop.client.state import read_key_file
from firsthop.demo.index_process import wait_for_listing
from firsthop.demo.sample_data import TOOLS, create_agent_card, create_ai_catalog
from firsthop.net.http import Fetcher
from tests.support.issuer import TrustDomain
from tests.support.publishing import CARD, get_mailed_code, publish_domain_proof
from tests.support.system import ROOT

INDEX_URL, ORDERS_SUBJECT, ORDERS_CARD_URL = (
    "https://index.example",
    "orders@moon-bakery.example",
    "https://cards.example/orders.json",
)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if re.search("```(console|python)", page.read_text())
]
# These commands name a private network or a port that may be in use, so they are parsed and not run.
PARSE_ONLY_PATTERN = re.compile(r"10\.\d+\.\d+\.\d+|:8420")
ERROR_OUTPUT_PATTERN = re.compile(r"(unauthorized|revoked|not-found): ")


class DocumentationSession:
    """A shell session that runs the examples of one page, with a running index and a publisher key."""

    def __init__(self, cli, serve, sandbox, directory, monkeypatch, request):
        self.cli, self.serve, self.sandbox, self.directory, self.request = (
            cli,
            serve,
            sandbox,
            directory,
            request,
        )
        self.setenv = monkeypatch.setenv
        monkeypatch.chdir(directory)
        self.server = self.start_index("index.example")
        self.substitutions = dict.fromkeys(["/var/lib/firsthop", "./index"], str(self.server.data))
        self.setenv("FIRSTHOP_DATA", str(self.server.data))
        sandbox.site.put(
            ORDERS_CARD_URL, create_agent_card("Orders", "https://run.example/orders", "Takes orders.")
        )
        self.did = cli("key", "new").out.strip()

    def start_index(self, name):
        arguments = *self.sandbox.server_arguments, *self.sandbox.get_tls_arguments(name)
        server = self.serve("--public-url", f"https://{name}", *arguments)
        self.sandbox.add_route(name, server.port)
        network = self.sandbox.network
        self.setenv("FIRSTHOP_CA_FILE", str(network.ca_file))
        self.setenv("FIRSTHOP_DNS", network.dns)
        self.setenv("FIRSTHOP_CONNECT_TO", " ".join(network.connect_to))
        (self.directory / "tools.jsonl").write_text(
            "\n".join(json.dumps(tool) for tools in TOOLS.values() for tool in tools)
        )
        self.cli("catalogue", "add", "tools.jsonl", "--data", server.data)
        return server

    def set_domain_proof(self, *dids):
        publish_domain_proof(self.sandbox, "moon-bakery.example", INDEX_URL, self.did, *dids)

    def publish_card(self, subject=ORDERS_SUBJECT, *options, expect=0):
        self.set_domain_proof()
        self.cli(
            "publish",
            subject,
            "--target",
            ORDERS_CARD_URL,
            "--target-type",
            CARD,
            "--index",
            INDEX_URL,
            *options,
            expect=expect,
        )

    def publish_listing(self):
        self.publish_card(ORDERS_SUBJECT, "--list")
        self.cli("listings", "approve", ORDERS_SUBJECT)
        self.wait_for_listing()

    def wait_for_listing(self):
        with Searcher(INDEX_URL, network=self.sandbox.network) as searcher:
            wait_for_listing(searcher, ORDERS_SUBJECT)

    def run_shell_line(self, line, documented_output):
        arguments = [self.substitutions.get(word, word) for word in shlex.split(line, comments=True)]
        if arguments[0] == "export":
            self.setenv(*arguments[1].split("="))
        elif arguments[1] == "serve":
            self.serve(*arguments[2:]).stop()
        else:
            documented_error = ERROR_OUTPUT_PATTERN.match(documented_output)
            result = self.cli(*arguments[1:], expect=1 if documented_error else 0)
            assert not documented_error or documented_error[0] in result.err

    def run_python_block(self, code, monkeypatch):
        # The examples use the default NetworkPolicy, so substitute the sandbox's.
        original_init = Fetcher.__init__
        with monkeypatch.context() as patch:
            patch.setattr(
                Fetcher,
                "__init__",
                lambda fetcher, _, limits: original_init(fetcher, self.sandbox.network, limits),
            )
            exec(
                code, {"body": json.dumps(create_agent_card("A", "https://run.example/a", "Does.")).encode()}
            )


def prepare_readme(session):
    session.publish_listing()
    return {"firsthop search": [session.wait_for_listing]}


def prepare_python_page(session):
    session.publish_card()
    return {}


def prepare_publishing_page(session):
    session.substitutions["$HOST_DID"] = session.cli("key", "new", "host.key").out.strip()

    def add_new_key_to_proof():
        session.publish_card()
        session.set_domain_proof(read_key_file(session.directory / "new.key").public.did)

    return {
        "firsthop publish": [lambda: None, session.set_domain_proof],
        "firsthop key migrate": [add_new_key_to_proof],
    }


def prepare_fleets_page(session):
    session.set_domain_proof()
    shutil.copy(session.directory / "home" / "publisher.key", "publisher.key")
    (session.directory / "agents.toml").write_text(
        re.search(r"```toml\n(.*?)```", (ROOT / "docs/fleets.md").read_text(), re.S)[1]
    )
    return {}


def prepare_resolving_page(session):
    session.publish_listing()
    session.publish_card("mailto:john@example.net", expect=1)
    session.publish_card("mailto:john@example.net", "--code", get_mailed_code(session.sandbox))
    catalog = create_ai_catalog("urn:air:moon-bakery.example:agent:orders", "Orders", ORDERS_CARD_URL)
    session.sandbox.site.put("https://moon-bakery.example/.well-known/ai-catalog.json", catalog)
    return {}


def prepare_pages_page(session):
    session.publish_card("moon-bakery.example")
    shutil.copy(session.directory / "home" / "publisher.key", "firsthop-key.jwk")
    return {}


def prepare_bindings_page(session):
    (session.directory / "agents.csv").write_text(
        re.search(r"```csv\n(.*?)```", (ROOT / "docs/bindings.md").read_text(), re.S)[1]
    )
    return {}


def prepare_catalogue_page(session):
    session.cli("catalogue", "export", "copy")
    shutil.copy("copy/catalogue.json", "catalogue.json")
    session.substitutions["11qYAYKxCrfVS/7TyWQHOg7hcvPapiMlrwIaaPcHURo="] = session.cli(
        "rotate", "show", "--json"
    ).json["key"]
    (session.directory / "tools.jsonl").write_text(
        re.search(r"```json\n(.*?)```", (ROOT / "docs/catalogue.md").read_text(), re.S)[1]
    )
    (session.directory / "cards").mkdir()
    (session.directory / "cards" / "orders.json").write_text(
        json.dumps(create_agent_card("Orders", "https://run.example/a", "Orders."))
    )
    session.sandbox.site.put("https://tools.example/mcp", TOOLS["harbour"])
    return {}


def prepare_descriptors_page(session):
    (session.directory / "card.json").write_text(
        json.dumps(create_agent_card("Orders", "https://run.example/a", "Orders."))
    )
    return {}


def prepare_search_page(session):
    (session.directory / "more.json").write_text(
        json.dumps([{"name": f"tool_{number}"} for number in range(60)])
    )
    session.cli("catalogue", "add", "more.json")
    return {}


def prepare_evidence_page(session):
    session.substitutions["prod.example=bundle.json"] = TrustDomain(session.directory).setting
    return {}


def prepare_federation_page(session):
    session.start_index("other.example")
    return {}


def prepare_operating_page(session):
    session.server.stop()
    data_directory, old_data_directory = session.directory / "data", session.directory / "old"
    session.substitutions |= {
        "/var/lib/firsthop": str(data_directory),
        "/mnt/old-disk/firsthop": str(old_data_directory),
        "/backups/2027-01-31": str(session.directory / "backup"),
        "postgresql://firsthop@db.internal/firsthop": (
            url := session.request.getfixturevalue("cluster").create_database()
        ),
    }
    return {
        "firsthop backup": [lambda: (data_directory / "firsthop.toml").write_text(f'database = "{url}"')],
        "firsthop restore": [lambda: data_directory.rename(old_data_directory)],
    }


# By page name. Each function performs the steps that the page describes in prose. It returns, for a command
# prefix, the actions to perform before successive commands with that prefix.
PAGE_SETUP = {
    "README": prepare_readme,
    "python": prepare_python_page,
    "publishing": prepare_publishing_page,
    "fleets": prepare_fleets_page,
    "resolving": prepare_resolving_page,
    "pages": prepare_pages_page,
    "bindings": prepare_bindings_page,
    "catalogue": prepare_catalogue_page,
    "descriptors": prepare_descriptors_page,
    "search": prepare_search_page,
    "evidence": prepare_evidence_page,
    "federation": prepare_federation_page,
    "operating": prepare_operating_page,
}


def iterate_page_steps(page):
    """Yield ("python", code, "") or ("command", line, documented output) for each example of `page`."""
    for kind, block in re.findall(r"```(console|python)\n(.*?)```", page.read_text(), re.S):
        if kind == "python":
            yield kind, block, ""
        for step in (
            re.split(r"^\$ ", block.replace("\\\n", " "), flags=re.M)[1:] if kind == "console" else ()
        ):
            yield "command", *step.partition("\n")[::2]


def require_known_options(line):
    _, name, *arguments = shlex.split(line)
    known_options = {
        option for parameter in firsthop.get_command(None, name).params for option in parameter.opts
    }
    assert {word for word in arguments if word.startswith("--")} <= known_options


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page_examples_run(page, cli, serve, sandbox, tmp_path, monkeypatch, request):
    session = DocumentationSession(cli, serve, sandbox, tmp_path, monkeypatch, request)
    prepare = PAGE_SETUP.get(page.stem)
    actions_by_prefix = prepare(session) if prepare else {}
    for kind, text, documented_output in iterate_page_steps(page):
        if kind == "python":
            session.run_python_block(text, monkeypatch)
        elif PARSE_ONLY_PATTERN.search(text):
            require_known_options(text)
        else:
            for prefix, actions in actions_by_prefix.items():
                if text.startswith(prefix) and actions:
                    actions.pop(0)()
            session.run_shell_line(text, documented_output)
