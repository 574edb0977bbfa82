"""The job that keeps the catalogue's entries consistent with the listings.

It runs on every node and only reads while there is nothing to do. A node claims a fetch by postponing its
due time, and runs it in the background, so that a slow descriptor delays no other listing.
"""

import asyncio
import logging
from collections import Counter

from firsthop.core.errors import Problem, Unavailable
from firsthop.core.subjects import parse_subject
from firsthop.core.targets import Target
from firsthop.index import transparency_log
from firsthop.index.context import Index
from firsthop.index.listings.admission import check_listable
from firsthop.index.listings.descriptor_reader import DescriptorReader
from firsthop.index.listings.fetch_results import FetchResult, create_failure, create_success, store_results
from firsthop.index.scheduler import Job
from firsthop.store import binding_store, entry_store, listing_fetch_store
from firsthop.store.database import Connection
from firsthop.store.listing_fetch_store import FetchState
from firsthop.store.listing_store import Listing

log = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 0.2
_SCAN_INTERVAL_SECONDS = 5
_MAX_CONCURRENCY, _MAX_CONCURRENCY_PER_PARTY = 128, 16
_MAX_CHANGES_PER_WRITE = 200

type _Claim = tuple[Listing, Target, FetchState]


class ListingUpdater:
    """Fetches the due listings of `index` through `reader`, and removes the entries of hidden ones."""

    def __init__(self, index: Index, reader: DescriptorReader) -> None:
        self._index, self._reader = index, reader
        self._max_delay = 2 * max(index.limits.listing_refresh, index.limits.listing_retry)
        self._scan_marker: object = None
        self._due_listings: list[Listing] = []
        self._hidden_ids: list[str] = []
        self._parties_by_task: dict[asyncio.Task[None], str] = {}
        self._results: list[FetchResult] = []

    def create_job(self) -> Job:
        """Return the job that calls `update_entries`."""
        return Job("listings", _POLL_INTERVAL_SECONDS, self.update_entries, per_node=True)

    async def update_entries(self) -> None:
        """Start the due fetches, and store the finished ones. Raises Unavailable if the database fails."""
        await self._index.db.run_read_transaction(self._scan_listings)
        if listings := self._select_listings():
            claims = await self._index.db.run_write_transaction(
                entry_store.LOCK, self._claim_fetches, listings
            )
            for claim in claims:
                task = asyncio.create_task(self._fetch_listing(*claim))
                self._parties_by_task[task] = claim[0].party
                task.add_done_callback(self._parties_by_task.pop)
        results, hidden_ids = (
            self._results[:_MAX_CHANGES_PER_WRITE],
            self._hidden_ids[:_MAX_CHANGES_PER_WRITE],
        )
        if results or hidden_ids:
            await asyncio.to_thread(store_results, self._index, results, hidden_ids)
            del self._results[: len(results)], self._hidden_ids[: len(hidden_ids)]

    async def update_until_idle(self) -> None:
        """Call `update_entries` until no fetch is due or running, and all results are stored."""
        self._scan_marker = None
        await self.update_entries()
        while self._due_listings or self._parties_by_task or self._results or self._hidden_ids:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS / 20)
            await self.update_entries()

    async def aclose(self) -> None:
        """Cancel the running fetches. They are retried when their claims expire."""
        for task in (tasks := list(self._parties_by_task)):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _scan_listings(self, connection: Connection) -> None:
        # Every change of a listing or of a binding's status is logged; only due times pass without an event.
        now = self._index.clock()
        marker = transparency_log.get_tree_size(connection), now // _SCAN_INTERVAL_SECONDS
        if marker != self._scan_marker:
            settings = self._index.settings
            if settings.resolution and settings.catalogue:
                self._due_listings = listing_fetch_store.list_due(connection, now, self._max_delay)
            if settings.resolution:
                self._hidden_ids = listing_fetch_store.list_hidden_ids(connection, now)
            else:  # No subject can be resolved or revoked.
                self._hidden_ids = listing_fetch_store.list_stored_ids(connection)
            self._scan_marker = marker

    def _select_listings(self) -> list[Listing]:
        """Take the listings that may start now. Parties alternate, so that none can exhaust a shared host."""
        running_counts = Counter(self._parties_by_task.values())
        ranked_listings = []
        for listing in self._due_listings:
            running_counts[listing.party] += 1
            if running_counts[listing.party] <= _MAX_CONCURRENCY_PER_PARTY:
                ranked_listings.append((running_counts[listing.party], listing))
        selected: dict[str, Listing] = {}
        for _, listing in sorted(ranked_listings, key=lambda pair: pair[0]):
            has_capacity = len(selected) + len(self._parties_by_task) < _MAX_CONCURRENCY
            if has_capacity and self._reader.reserve_request(listing.target_url):
                selected[listing.id] = listing
        self._due_listings = [listing for listing in self._due_listings if listing.id not in selected]
        return list(selected.values())

    def _claim_fetches(self, connection: Connection, listings: list[Listing]) -> list[_Claim]:
        now, claims = self._index.clock(), []
        for scanned_listing in listings:
            for listing in listing_fetch_store.list_due(connection, now, self._max_delay, scanned_listing.id):
                state = listing_fetch_store.get_state(connection, listing.id) or FetchState(listing.id, "", 0)
                state = state._replace(
                    binding_id=listing.binding_id, due_at=now + self._index.limits.listing_retry
                )
                listing_fetch_store.save_state(connection, state)
                claims += [
                    (listing, binding.target, state)
                    for binding in binding_store.list_current(connection, parse_subject(listing.subject))
                    if binding.target.id == listing.binding_id
                ]
        return claims

    async def _fetch_listing(self, listing: Listing, target: Target, claim: FetchState) -> None:
        clock, limits = self._index.clock, self._index.limits
        try:
            check_listable(target)
            fetched = await self._reader.fetch_descriptor(
                parse_subject(listing.subject),
                target.target_url,
                target.target_type,
                target.target_digest,
                claim,
            )
            result = await asyncio.to_thread(create_success, claim, fetched, clock(), limits)
        except Problem as problem:
            result = create_failure(claim, problem, clock(), limits)
        except Exception as error:  # noqa: BLE001 - no caller awaits this task
            log.error("reading a listed descriptor raised %s", type(error).__name__)
            result = create_failure(claim, Unavailable("the index failed to read it"), clock(), limits)
        self._results.append(result)
