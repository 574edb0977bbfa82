"""Listings: the delay until one is searchable, and until it is gone, on two PostgreSQL nodes."""

import asyncio
import shutil
import time
from contextlib import ExitStack, closing

from benchmarks.harness import SHARED_DIRECTORY
from benchmarks.search import generate_distinct_tools
from firsthop import Publisher, Searcher
from firsthop.core.keys import PrivateKey
from firsthop.core.subjects import parse_subject
from firsthop.demo.index_process import IndexProcess
from firsthop.demo.sample_data import CARD_TYPE, create_agent_card
from firsthop.demo.sandbox import Sandbox
from firsthop.index.catalogue.builds import publish_catalogue
from firsthop.index.context import SECRET_FILE, Index
from firsthop.index.search.jobs import SearchIndexer
from firsthop.index.servers.derivation import update_servers
from firsthop.index.services import Services
from firsthop.index.settings import Settings
from firsthop.store import build_store
from firsthop.store.engines import open_database
from tests.support.postgres import PostgresCluster
from tests.support.publishing import publish_domain_proof
from tests.support.search import store_entries
from tests.support.system import wait_until

ENTRY_COUNT = 100_000
INDEX_URL = "https://index.example"


def run_benchmarks(bench):
    if not SHARED_DIRECTORY.exists():
        print("  skipped: needs the public test data in ../shared")
        return
    with PostgresCluster() as cluster:
        measure_delays(bench, create_nodes(bench, cluster.create_database()))


def create_nodes(bench, database):
    """Return the settings of two nodes that share `database`, each with a complete search index."""
    first, second = (bench.create_scratch_directory() / "data" for _ in range(2))
    index = Index(Settings(data=first, database=database, public_url=INDEX_URL))
    with closing(index.db):
        store_entries(index, list(generate_distinct_tools(ENTRY_COUNT)))
        publish_catalogue(index)
        update_servers(index)
        asyncio.run(SearchIndexer(index).update_snapshot())
    shutil.copytree(first / "search", second / "search")
    shutil.copy(first / SECRET_FILE, second)
    return [Settings(data=directory, database=database) for directory in (first, second)]


def measure_delays(bench, node_settings):
    with ExitStack() as stack:
        sandbox, key = stack.enter_context(Sandbox(bench.create_scratch_directory())), PrivateKey.generate()
        options = ["--database", node_settings[0].database, *sandbox.client_arguments]
        nodes = [stack.enter_context(IndexProcess(settings.data, *options)) for settings in node_settings]
        searchers = [stack.enter_context(Searcher(node.url)) for node in nodes]
        publisher = stack.enter_context(Publisher(nodes[0].url, key))
        publish_domain_proof(sandbox, "bakery.example", INDEX_URL, key.public.did)
        wait_for_search(searchers, "", is_expected=False)  # starts the search processes
        delays = {"approval": [], "publish": [], "revocation": [], "catalogue": []}
        for round_number in range(bench.round_count):
            subject = f"orders{round_number}@bakery.example"
            url = f"https://cards.example/{round_number}.json"
            sandbox.site.put(
                url, create_agent_card("Orders", "https://agents.example/", "Orders birthday cakes.")
            )
            publisher.publish(subject, url, CARD_TYPE, subject_type="agent-name", list=True)
            asyncio.run(approve_listing(node_settings[0], subject))
            delays["approval"].append(wait_for_search(searchers, subject, is_expected=True))
            wait_for_catalogue(node_settings[0], ENTRY_COUNT + 1)
            publisher.revoke(subject)
            revoked_at = time.perf_counter()
            delays["revocation"].append(wait_for_search(searchers, subject, is_expected=False))
            wait_for_catalogue(node_settings[0], ENTRY_COUNT)
            delays["catalogue"].append(time.perf_counter() - revoked_at)
            publisher.publish(subject, url, CARD_TYPE, subject_type="agent-name")
            delays["publish"].append(wait_for_search(searchers, subject, is_expected=True))
            publisher.revoke(subject)
            wait_for_search(searchers, subject, is_expected=False)
    for name, event, max_seconds in [
        ("approval", "from approval to search on both nodes", 5),
        ("publish", "from publish to search on both nodes", 5),
        ("revocation", "from revocation to absence on both nodes", 1),
        ("catalogue", "from revocation to the signed catalogue", 60),
    ]:
        bench.report_figure(
            f"{event}, {ENTRY_COUNT:,} entries, worst", max(delays[name]), "s", at_most=max_seconds
        )


async def approve_listing(settings, subject):
    services = Services(Index(settings))
    try:
        await services.listing_review.approve_subject(parse_subject(subject, "agent-name"))
    finally:
        await services.aclose()


def wait_for_search(searchers, subject, *, is_expected):
    """Return the seconds until each of `searchers` has answered with `subject`, or without it."""
    start_time = time.perf_counter()
    for searcher in searchers:
        wait_until(
            lambda searcher=searcher: (
                is_expected
                == any(match.subject == subject for match in searcher.search("birthday cakes").matches)
            )
        )
    return time.perf_counter() - start_time


def wait_for_catalogue(settings, entry_count):
    with closing(open_database(settings.database, settings.limits)) as database:

        def has_entry_count():
            with database.read() as connection:
                return build_store.require_build(connection).entry_count == entry_count

        wait_until(has_entry_count)
