"""Computes a listing's next fetch state, and writes that and its entries. These functions block."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from firsthop.core.catalogue import SerializedEntry
from firsthop.core.errors import MalformedRequest, Problem
from firsthop.core.limits import Limits
from firsthop.index.catalogue import entry_parser
from firsthop.index.catalogue.update import open_update
from firsthop.index.context import Index
from firsthop.index.listings.descriptor_reader import FetchedDescriptor
from firsthop.index.registry.lifecycle import sanitize_for_storage
from firsthop.store import listing_fetch_store, listing_store
from firsthop.store.listing_fetch_store import SOURCE_PREFIX, FetchState

_MAX_ERROR_LENGTH = 500


class FetchResult(NamedTuple):
    """The outcome of one fetch. It is stored only while `claim` is still the stored state."""

    claim: FetchState
    state: FetchState
    entries: list[SerializedEntry] | None
    """None leaves the stored entries unchanged."""


def create_success(
    claim: FetchState, fetched: FetchedDescriptor | None, now: float, limits: Limits
) -> FetchResult:
    """Return the result for `fetched`, which is None if it is unchanged. Raises MalformedRequest."""
    state = claim._replace(
        due_at=now + limits.listing_refresh, fetched_at=now, failing_since=None, error=None
    )
    if fetched is None:
        return FetchResult(claim, state, None)
    state = state._replace(etag=fetched.etag, last_modified=fetched.last_modified)
    # The product_id is part of an entry's ID, so no descriptor can replace another source's entry.
    rows = (
        entry_parser.Row("row", number, entry | {"product_id": SOURCE_PREFIX + claim.listing_id})
        for number, entry in enumerate(fetched.content.entries, 1)
    )
    entries = entry_parser.parse_entries(rows, limits)
    state = state._replace(
        body_digest=fetched.body_digest, entry_count=len(entries), omitted_count=fetched.content.omitted_count
    )
    return FetchResult(claim, state, entries)


def create_failure(claim: FetchState, problem: Problem, now: float, limits: Limits) -> FetchResult:
    """Return the result for a fetch that raised `problem`. The retry delay doubles with each failure."""
    failing_since = min(claim.failing_since or now, now)
    delay = min(max(now - failing_since, limits.listing_retry), limits.listing_refresh)
    error = sanitize_for_storage(problem.detail)[:_MAX_ERROR_LENGTH]
    state = claim._replace(due_at=now + delay, failing_since=failing_since, error=error)
    if (drop_at := failing_since + limits.listing_lifetime) > now:
        return FetchResult(claim, state._replace(due_at=min(state.due_at, drop_at)), None)
    return FetchResult(claim, state._replace(entry_count=0, omitted_count=0, body_digest=None), [])


def store_results(index: Index, results: Sequence[FetchResult], hidden_ids: Collection[str]) -> None:
    """Store `results`, and delete the entries of those `hidden_ids` that are still hidden, atomically.

    Raises Unavailable if the database fails or the catalogue is busy.
    """
    try:
        _write_changes(index, results, hidden_ids)
    except MalformedRequest as problem:  # the catalogue is full
        failures = [
            create_failure(result.claim, problem, index.clock(), index.limits) if result.entries else result
            for result in results
        ]
        _write_changes(index, failures, hidden_ids)


def _write_changes(index: Index, results: Sequence[FetchResult], hidden_ids: Collection[str]) -> None:
    with open_update(index) as update:
        with index.db.read() as connection:
            listing_ids = {*hidden_ids, *(result.claim.listing_id for result in results)}
            visible_listings = listing_store.list_visible(connection, listing_ids, index.clock())
            removed_ids = listing_ids - {
                listing.id for listing in visible_listings if index.settings.resolution
            }
            current_results = [
                result
                for result in results
                if result.claim.listing_id not in removed_ids
                and listing_fetch_store.get_state(connection, result.claim.listing_id) == result.claim
            ]
        for listing_id in removed_ids:
            update.replace_source((), SOURCE_PREFIX + listing_id)
        for result in current_results:
            if result.entries is not None:
                update.replace_source(result.entries, SOURCE_PREFIX + result.claim.listing_id)
        with update.commit() as connection:
            for listing_id in removed_ids:
                listing_fetch_store.delete_state(connection, listing_id)
            for result in current_results:
                listing_fetch_store.save_state(connection, result.state)
