"""Validates peer URLs that third parties supply. Such a URL can only become a pending peer."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

from cachetools import TTLCache

from firsthop.core.errors import MalformedRequest, Problem, RateLimited, Reason, Unavailable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.limits import HOUR
from firsthop.core.urls import normalize_index_url
from firsthop.index.context import Index
from firsthop.index.federation.models import PeerCandidate, PeerState
from firsthop.net.http import Fetcher
from firsthop.net.policy import get_blocked_range_name
from firsthop.store import peer_store
from firsthop.store.database import Connection
from firsthop.store.entry_store import LOCK
from firsthop.store.peer_store import PeerRow

MAX_PEER_URL_LENGTH = 1024


class PeerAdmission:
    """Validates proposed peers of `index`, and stores them as pending."""

    def __init__(self, index: Index) -> None:
        self._index, limits = index, index.limits
        self._recently_proposed: TTLCache[str, bool, float] = TTLCache(
            limits.peers_per_cycle, limits.crawl_interval, index.clock
        )

    @cached_property
    def fetcher(self) -> Fetcher:
        """The HTTP client for all federation requests."""
        return Fetcher(self._index.settings.network, self._index.limits)

    def normalize_peer_url(self, text: str) -> str:
        """Return the canonical form of the peer URL `text`.

        Raises MalformedRequest if it is invalid, too long or the URL of this index.
        """
        url = normalize_index_url(text)
        if len(url) > MAX_PEER_URL_LENGTH:
            raise MalformedRequest(
                f"{format_truncated_repr(url)} is more than {MAX_PEER_URL_LENGTH} characters long"
            )
        if self._is_local_url(url):
            hint = "" if self._index.identity.url_is_configured else "; if it is not, set --public-url"
            raise MalformedRequest(
                f"{url} is this index, which is never its own peer{hint}", reason=Reason.SELF
            )
        return url

    def _is_local_url(self, url: str) -> bool:
        return url.partition(":")[2] == self._index.identity.url.partition(":")[2]

    def list_candidates(self, connection: Connection) -> list[PeerCandidate]:
        """Return unknown indexes that admitted peers list, by depth, up to `peers_per_cycle`."""
        limits, known_urls = self._index.limits, peer_store.get_all_urls(connection)
        candidates: dict[str, PeerCandidate] = {}
        for row in sorted(peer_store.list_peers(connection), key=lambda row: row.depth):
            if row.admission_status == "admitted" and row.expires_at and row.depth < limits.crawl_depth:
                for url in PeerState.from_row(row).lists:
                    if url not in known_urls and not self._is_local_url(url):
                        candidates.setdefault(url, PeerCandidate(url, row.url, row.depth + 1))
        return list(candidates.values())[: limits.peers_per_cycle]

    async def add_discovered_peers(self) -> None:
        """Under open admission, propose each candidate at most once per `crawl_interval`."""
        if self._index.settings.open_admission:
            now, candidates = (
                self._index.clock(),
                await self._index.db.run_read_transaction(self.list_candidates),
            )
            new_candidates = [
                candidate for candidate in candidates if candidate.url not in self._recently_proposed
            ]
            self._recently_proposed.update((candidate.url, True) for candidate in new_candidates)
            await self.propose_peers(
                PeerRow(
                    candidate.url,
                    "pending",
                    "peer",
                    now,
                    introduced_by=candidate.listed_by,
                    depth=candidate.depth,
                )
                for candidate in new_candidates
            )

    async def propose_peer(self, row: PeerRow) -> bool:
        """Store `row` as a pending peer. Return False, and change nothing, if its URL is already known.

        Raises MalformedRequest if its address is not permitted, and RateLimited at the `pending_peers` limit.
        """
        db = self._index.db
        if not await db.run_read_transaction(self._is_new, row):
            return False
        await self._check_address(row.url)
        return await db.run_write_transaction(LOCK, self._insert_if_new, row)

    async def propose_peers(self, rows: Iterable[PeerRow]) -> None:
        """Propose `rows` concurrently, skipping those that are rejected."""
        queue = iter(rows)

        async def propose_queued_peers() -> None:
            for row in queue:
                with suppress(Problem):
                    await self.propose_peer(row)

        await asyncio.gather(*(propose_queued_peers() for _ in range(self._index.limits.crawl_concurrency)))

    async def aclose(self) -> None:
        """Close the HTTP connections."""
        await self.fetcher.aclose()

    def _is_new(self, connection: Connection, row: PeerRow) -> bool:
        if peer_store.get_peer(connection, row.url):
            return False
        if peer_store.count_pending(connection) >= self._index.limits.pending_peers:
            raise RateLimited("this index has reached its pending_peers limit", retryAfter=HOUR)
        return True

    def _insert_if_new(self, connection: Connection, row: PeerRow) -> bool:
        if is_new := self._is_new(connection, row):
            peer_store.save_peer(connection, row)
        return is_new

    async def _check_address(self, url: str) -> None:
        try:
            addresses = await self.fetcher.check_address(url)
        except Unavailable as problem:
            raise MalformedRequest(problem.detail, reason=problem.reason) from None
        # A non-public address passes check_address only if the operator allowed its network.
        if public_addresses := {address for address in addresses if not get_blocked_range_name(address)}:
            with suppress(Unavailable):
                if public_addresses & set(await self.fetcher.check_address(self._index.identity.url)):
                    raise MalformedRequest(
                        f"{url} is on the same host as this index, so only the operator can add it",
                        reason=Reason.OWN_HOST,
                    )
