"""Operator actions on peers, shared by the command line and the console."""

import asyncio
from collections.abc import Callable
from functools import partial

import msgspec

from firsthop.client.discovery import locate_index
from firsthop.core.errors import MalformedRequest, NotFound, Reason
from firsthop.core.formatting import format_time
from firsthop.core.keys import PublicKey
from firsthop.core.urls import normalize_index_url
from firsthop.index.context import Index
from firsthop.index.federation.admission import PeerAdmission
from firsthop.index.federation.crawler import Crawler
from firsthop.index.federation.models import (
    FederationOverview,
    InboundCrawler,
    InMemoryPinStore,
    Peer,
    PeerPreview,
    PeerState,
    PreviewEntry,
)
from firsthop.index.identity import require_recovery_complete
from firsthop.index.operator_actions import require_shown_state
from firsthop.store import peer_store
from firsthop.store.database import Connection
from firsthop.store.entry_store import LOCK
from firsthop.store.peer_store import PeerRow


class PeerManager:
    """Adds, admits, crawls and removes the peers of `index`.

    A `name` parameter is a peer's URL in any spelling, or its domain. An unknown peer raises NotFound. Each
    change is followed by a crawl, whose error is not raised but returned in `Peer.failure`. A change with
    a `shown_state` raises Stale if that is no longer the `Peer.state_digest`, unless it is already applied.
    """

    def __init__(
        self, index: Index, admission: PeerAdmission, crawler: Crawler, *, any_size: bool = False
    ) -> None:
        """Unless `any_size` is set, large catalogues are deferred to the jobs, as an HTTP worker requires."""
        self._crawl_url = partial(crawler.crawl_peer, any_size=any_size)
        self._index, self._db, self._admission = index, index.db, admission

    async def get_overview(self) -> FederationOverview:
        """Return all peers, peer candidates and inbound crawlers."""
        return await self._db.run_read_transaction(self._read_overview)

    async def get_peer(self, name: str) -> Peer:
        """Return the peer `name`."""
        return Peer.from_row(
            await self._db.run_read_transaction(_require_peer, await self._resolve_url(name)),
            self._index.clock(),
        )

    async def add_peer(
        self, name: str, *, trusted: bool, admit: bool = False, key: PublicKey | None = None
    ) -> Peer:
        """Add the peer `name` as pending, or as admitted if `admit` is set.

        `key` is pinned instead of the first key seen. `trusted` permits a private address: set it for a
        command argument, never for a form field. Raises MalformedRequest for an invalid URL.
        """
        url = self._admission.normalize_peer_url(await locate_index(self._admission.fetcher.dns, name))
        trusted = trusted and url == normalize_index_url(name)
        await self._run_write(lambda connection: self._insert_peer(connection, url, trusted, admit, key))
        return await self.crawl_peer(url)

    async def admit_peer(self, name: str, *, shown_state: str | None = None) -> Peer:
        """Admit the peer `name`, which makes its entries searchable."""
        url = await self._resolve_url(name)

        def mark_admitted(connection: Connection) -> None:
            row = _require_peer(connection, url)
            if row.admission_status == "pending":
                self._require_state(row, shown_state)
            _mark_admitted(connection, row)

        await self._run_write(mark_admitted)
        return await self.crawl_peer(url)

    async def remove_peer(self, name: str, *, shown_state: str | None = None) -> str:
        """Remove the peer `name` with its entries and its pin, and return its URL."""
        url = await self._resolve_url(name)

        def mark_removed(connection: Connection) -> None:
            row = _require_peer(connection, url)
            self._require_state(row, shown_state)
            peer_store.save_peer_and_clear_entries(
                connection, PeerRow(url, "removed", row.source, self._index.clock())
            )

        await self._run_write(mark_removed)
        return url

    async def crawl_peer(self, name: str) -> Peer:
        """Crawl the peer `name` immediately, and return its new state."""
        url = await self._resolve_url(name)
        await self._crawl_url(url)
        return await self.get_peer(url)

    async def crawl_admitted_peers(self, advance: Callable[[float], None] = lambda _: None) -> list[Peer]:
        """Crawl all admitted peers immediately, calling `advance(1)` after each."""

        async def crawl_and_report(url: str) -> None:
            await self._crawl_url(url)
            advance(1)

        await asyncio.gather(
            *map(crawl_and_report, await self._db.run_read_transaction(peer_store.list_admitted_urls))
        )
        await self._admission.add_discovered_peers()
        rows, now = await self._db.run_read_transaction(peer_store.list_peers), self._index.clock()
        return [Peer.from_row(row, now) for row in rows if row.admission_status == "admitted"]

    async def get_preview(self, name: str) -> PeerPreview:
        """Return the first entries of a pending peer. Raises MalformedRequest if it is admitted."""
        return await self._db.run_read_transaction(self._read_preview, await self._resolve_url(name))

    async def accept_key(
        self, name: str, key: PublicKey | None = None, *, shown_state: str | None = None
    ) -> Peer:
        """Pin `key`, or by default the only other key that the peer has presented.

        Raises MalformedRequest if `key` is None and there is not exactly one such key.
        """
        return await self._update_pin(
            name,
            lambda pin_store, url: pin_store.accept_key(url, key),
            shown_state,
            is_applied=lambda peer: bool(key and peer.pin and peer.pin.key == key.base64),
        )

    async def reset_time(self, name: str, *, shown_state: str | None = None) -> Peer:
        """Accept a catalogue older than the newest one seen, for example after the peer restored a backup."""
        return await self._update_pin(
            name, InMemoryPinStore.reset_newest_time, shown_state, is_applied=lambda peer: not peer.failure
        )

    def _require_state(self, row: PeerRow, shown_state: str | None) -> None:
        require_shown_state(shown_state, Peer.from_row(row, self._index.clock()).state_digest, row.url)

    async def _update_pin(
        self,
        name: str,
        change: Callable[[InMemoryPinStore, str], object],
        shown_state: str | None,
        is_applied: Callable[[Peer], bool],
    ) -> Peer:
        url = await self._resolve_url(name)

        def save_pin(connection: Connection) -> None:
            row = _require_peer(connection, url)
            if shown_state is not None and is_applied(Peer.from_row(row, self._index.clock())):
                return
            self._require_state(row, shown_state)
            state = PeerState.from_row(row)
            pin_store = InMemoryPinStore(state.pin, self._index.clock)
            change(pin_store, url)
            new_state = state.encode_json(pin=pin_store.pin, failure=None, presented_key=state.undecided_key)
            peer_store.save_peer(connection, row._replace(state=new_state, attempted_at=0))

        await self._run_write(save_pin)
        return await self.crawl_peer(url)

    async def _run_write(self, change: Callable[[Connection], None]) -> None:
        def apply_change(connection: Connection) -> None:
            require_recovery_complete(self._index.read_identity(connection))
            change(connection)

        await self._db.run_write_transaction(LOCK, apply_change)

    async def _resolve_url(self, name: str) -> str:
        url = normalize_index_url(name)
        if "://" in name or url in await self._db.run_read_transaction(peer_store.get_all_urls):
            return url
        return await locate_index(self._admission.fetcher.dns, name)

    def _insert_peer(
        self, connection: Connection, url: str, trusted: bool, admit: bool, key: PublicKey | None
    ) -> None:
        row = peer_store.get_peer(connection, url)
        if row is None or row.admission_status == "removed":
            row = PeerRow(url, "pending", "operator", self._index.clock())
        row = row._replace(source="operator", depth=0, trusted=int(trusted or row.trusted))
        if key:
            state = PeerState.from_row(row)
            row = row._replace(
                state=state.encode_json(
                    pin=InMemoryPinStore(state.pin, self._index.clock).accept_key(url, key)
                )
            )
        peer_store.save_peer(connection, row)
        if admit:
            _mark_admitted(connection, row)

    def _read_overview(self, connection: Connection) -> FederationOverview:
        now = self._index.clock()
        return FederationOverview(
            self._index.read_identity(connection).url,
            [Peer.from_row(row, now) for row in peer_store.list_peers(connection)],
            self._admission.list_candidates(connection),
            [
                InboundCrawler(url, *map(format_time, timestamps))
                for url, *timestamps in peer_store.list_crawlers(connection)
            ],
        )

    def _read_preview(self, connection: Connection, url: str) -> PeerPreview:
        row = _require_peer(connection, url)
        if row.admission_status == "admitted":
            raise MalformedRequest(f"{url} is admitted, so it has no preview: search finds its entries")
        preview_entries = msgspec.json.decode(
            peer_store.get_preview(connection, url) or b"[]", type=list[PreviewEntry]
        )
        return PeerPreview(Peer.from_row(row, self._index.clock()), preview_entries)


def _require_peer(connection: Connection, url: str) -> PeerRow:
    row = peer_store.get_peer(connection, url)
    if row is None or row.admission_status == "removed":
        raise NotFound(f"{url} is not a peer; add it with `firsthop peers add`", reason=Reason.UNKNOWN_PEER)
    return row


def _mark_admitted(connection: Connection, row: PeerRow) -> None:
    if row.admission_status == "pending":
        # An explicit admission must persist after the peer is removed from the configuration.
        source = "operator" if row.source == "configuration" else row.source
        peer_store.save_peer_and_clear_entries(
            connection,
            row._replace(admission_status="admitted", source=source, attempted_at=0, retry_after=None),
        )
