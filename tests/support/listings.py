"""An in-process index with listings: publishers, the fetch job and search, all on the fake clock."""

import msgspec

from firsthop.core.listings import sign_listing_statement
from firsthop.core.search import SearchQuery, SearchResults
from firsthop.core.statements import Submission
from firsthop.core.subjects import parse_subject
from firsthop.index.catalogue.builds import iterate_plain_document, publish_catalogue
from firsthop.index.registry.transaction import Fingerprinter
from firsthop.index.search.builder import SnapshotBuilder
from firsthop.index.search.query_executor import QueryExecutor
from firsthop.index.search.service import get_search_directory
from tests.support.descriptors import create_card
from tests.support.publishing import CARD, RegistryHarness

CARD_URL = "https://cards.example/orders.json"


def create_skills(*descriptions):
    return [
        {"id": f"skill-{number}", "name": f"Skill {number}", "description": description, "tags": ["food"]}
        for number, description in enumerate(descriptions)
    ]


class ListingHarness(RegistryHarness):
    def __init__(self, index, sandbox, clock):
        super().__init__(index, sandbox, clock)
        self.review = self.services.listing_review
        self._builder = SnapshotBuilder(index.db, get_search_directory(index))
        self._executor = QueryExecutor(
            index.db, get_search_directory(index), index.limits, Fingerprinter(index)
        )
        self.host_card(CARD_URL, "Order a birthday cake")

    def host_card(self, url, *descriptions, **members):
        self.sandbox.site.put(url, create_card(skills=create_skills(*descriptions), **members))
        return url

    def publish(self, publisher, subject, url=CARD_URL, is_listed=True, target_type=CARD, **members):
        """Publish with the listing choice `is_listed`, and return the ListingReport or None."""
        token = publisher.sign_statement(
            "publish", subject, target_url=url, target_type=target_type, **members
        )
        listing = None if is_listed is None else sign_listing_statement(publisher.key, token, is_listed)
        return self.run(self.services.registry.submit_statement(Submission(token, None, listing))).listing

    def approve(self, subject):
        self.run(self.review.approve_subject(parse_subject(subject)))
        self.run_jobs()

    def run_jobs(self):
        self.run(self.services.listing_updater.update_until_idle())
        self.update_search_index()

    def update_search_index(self):
        self._builder.update_snapshot()

    def search(self, intent="birthday cake", **fields):
        query = SearchQuery(intent, **fields).to_normalized(self.index.limits)
        body = self._executor.execute_query(query, self.index.identity.url, self.clock(), False)
        return msgspec.json.decode(body, type=SearchResults)

    def search_subjects(self, intent="birthday cake", **fields):
        return [match.subject for match in self.search(intent, **fields).matches]

    def read_signed_entries(self):
        publish_catalogue(self.index)
        with self.index.db.read() as connection:
            return msgspec.json.decode(b"".join(iterate_plain_document(connection, b'{"entries":')))[
                "entries"
            ]

    def list_requests(self, url=CARD_URL):
        return [request for request in self.sandbox.site.requests if request.url == url]
