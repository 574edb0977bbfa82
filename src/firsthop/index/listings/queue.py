"""Reads listings with the evidence of their bindings, for the console and the catalogue pages."""

from typing import Literal, NamedTuple

from firsthop.core.listings import ListingReport
from firsthop.core.subjects import parse_subject
from firsthop.core.targets import Target
from firsthop.index.listings.reports import build_listing_report
from firsthop.index.listings.review import get_subject_state
from firsthop.store import binding_store, entry_store, listing_store
from firsthop.store.database import Connection
from firsthop.store.listing_fetch_store import SOURCE_PREFIX
from firsthop.store.listing_store import Listing

type ReviewFilter = Literal["queued", "approved", "rejected"]


class QueueItem(NamedTuple):
    """A listing as the operator reviews it."""

    listing: Listing
    report: ListingReport
    target: Target | None
    """The listed binding, or None if another binding has replaced it."""
    state: str
    """The `shown_state` of a decision on its subject."""


def load_queue_items(connection: Connection, listings: list[Listing], now: float) -> list[QueueItem]:
    """Return each of `listings` with its status at `now` and its binding."""
    return [
        QueueItem(
            listing,
            build_listing_report(connection, listing, now),
            _find_target(connection, listing),
            get_subject_state(connection, listing.subject),
        )
        for listing in listings
    ]


def group_by_review(connection: Connection, domain: str | None) -> dict[ReviewFilter, list[Listing]]:
    """Return the listings under `domain`, or all for None, by review and oldest first."""
    groups: dict[ReviewFilter, list[Listing]] = {"queued": [], "approved": [], "rejected": []}
    for listing in listing_store.list_by_domain(connection, domain):
        groups["approved" if listing.review == "admitted" else listing.review].append(listing)
    return groups


def find_entry_target(connection: Connection, entry_id: str, now: float) -> Target | None:
    """Return the binding whose visible listing produced the local entry `entry_id`, or None."""
    state = entry_store.get_entry_states(connection, entry_store.LOCAL, [entry_id]).get(entry_id)
    if state and state.source and state.source.startswith(SOURCE_PREFIX):
        for listing in listing_store.list_visible(
            connection, [state.source.removeprefix(SOURCE_PREFIX)], now
        ):
            return _find_target(connection, listing)
    return None


def _find_target(connection: Connection, listing: Listing) -> Target | None:
    targets = (
        binding.target for binding in binding_store.list_current(connection, parse_subject(listing.subject))
    )
    return next((target for target in targets if target.id == listing.binding_id), None)
