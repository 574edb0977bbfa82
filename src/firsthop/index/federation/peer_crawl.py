"""One crawl of one peer: fetches and verifies its catalogue, then saves the result atomically."""

import asyncio
import logging
from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec

from firsthop.client.catalogue_fetch import CatalogueCacheMetadata, CatalogueFetcher, CatalogueFetchResult
from firsthop.client.discovery import CachedDocument
from firsthop.core.catalogue import Catalogue, SerializedEntry, serialize_entries
from firsthop.core.errors import MalformedRequest, Problem, Reason, Unverifiable
from firsthop.core.formatting import parse_time
from firsthop.core.limits import KB
from firsthop.core.urls import normalize_index_url
from firsthop.index.context import Index
from firsthop.index.federation.admission import MAX_PEER_URL_LENGTH, PeerAdmission
from firsthop.index.federation.models import InMemoryPinStore, PeerState, PreviewEntry
from firsthop.index.federation.peer_tokens import parse_peer_tokens
from firsthop.store import entry_store, peer_store
from firsthop.store.database import Connection
from firsthop.store.entry_writer import EntryWriter
from firsthop.store.peer_store import PeerRow
from firsthop.store.staged_write import open_staged_write

log = logging.getLogger(__name__)

# Limits on the untrusted data that is stored for each peer.
_MAX_NAME_LENGTH = 200
_MAX_DESCRIPTION_LENGTH = 1000
_MAX_LISTED_PEERS = 200
_MAX_DISCOVERY_BYTES = 64 * KB

_FIRST_RETRY_SECONDS = 5


class _PeerChangedError(Exception):
    """The peer's row changed during the crawl."""


class PeerCrawl:
    """A crawl of the peer in `row`. Call `fetch_catalogue`, then `save_result` or `defer_crawl`."""

    def __init__(self, index: Index, admission: PeerAdmission, row: PeerRow) -> None:
        self._admission = admission
        self._index, self._row, self._state = index, row, PeerState.from_row(row)
        self._pin_store = InMemoryPinStore(self._state.pin, index.clock)
        self._entries: list[SerializedEntry] | None = None
        self.problem: Problem | None = None

    async def fetch_catalogue(self, max_bytes: int) -> None:
        """Fetch and verify a catalogue of at most `max_bytes`.

        An error is stored in `problem`, not raised.
        """
        self.problem = None
        try:
            await self._fetch_and_verify(max_bytes)
        except Problem as problem:
            self.problem = problem
        except Exception:
            log.exception("the crawl of %s raised an internal error", self._row.url)
            self.problem = Problem("the crawl raised an internal error; see the server log for the cause")

    def save_result(self) -> bool:
        """Save the result. Return False, and write nothing, if the peer's row changed during the crawl."""
        if not self.problem and self._entries is not None and self._row.admission_status == "admitted":
            return self._save_entries(self._entries)
        with self._index.db.write(entry_store.LOCK) as connection:
            if not peer_store.is_current(connection, self._row):
                return False
            now = self._index.clock()
            if self.problem:
                peer_store.save_peer(connection, self._build_failed_row(self.problem, now))
                return True
            row = self._verified_row
            if self._entries is not None:
                peer_store.save_preview(connection, row.url, self._encode_preview(self._entries))
            elif row.admission_status == "admitted":
                entry_store.mark_verified(connection, row.url, now, row.expires_at)
            peer_store.save_peer(connection, row._replace(attempted_at=now, verified_at=now))
        return True

    def defer_crawl(self) -> bool:
        """Mark the peer as due without saving the result.

        Return False if its row changed during the crawl.
        """
        with self._index.db.write(entry_store.LOCK) as connection:
            if is_current := peer_store.is_current(connection, self._row):
                peer_store.save_peer(
                    connection,
                    self._row._replace(
                        attempted_at=0,
                        state=self._state.encode_json(failure=None, presented_key=self._state.undecided_key),
                    ),
                )
        return is_current

    def _save_entries(self, entries: list[SerializedEntry]) -> bool:
        row, now = self._verified_row, self._index.clock()
        try:
            with open_staged_write(self._index.db) as write:
                with self._index.db.read() as connection:
                    self._require_current_row(connection)
                entry_writer = EntryWriter(write, row.url)
                entry_writer.replace_entries(entries)
                with write.commit() as connection:
                    self._require_current_row(connection)
                    entry_writer.save_origin(connection, now, row.expires_at)
                    peer_store.save_peer(connection, row._replace(attempted_at=now, verified_at=now))
        except _PeerChangedError:
            return False
        return True

    def _require_current_row(self, connection: Connection) -> None:
        if not peer_store.is_current(connection, self._row):
            raise _PeerChangedError

    async def _fetch_and_verify(self, max_bytes: int) -> None:
        index, row, limits = self._index, self._row, self._index.limits
        admission, identity = self._admission, index.identity
        admission.normalize_peer_url(
            row.url
        )  # the local public URL may have changed since the peer was added
        catalogue_fetcher = CatalogueFetcher(
            fetcher=admission.fetcher,
            pins=self._pin_store,
            limits=msgspec.structs.replace(limits, catalogue_entries=limits.peer_catalogue_entries),
            max_age=limits.catalogue_max_age,
            max_bytes=max_bytes,
            headers={"Agent-Marketplace-Crawler": identity.url, "X-AIMarket-Crawler": identity.url},
        )
        cached_metadata = (
            msgspec.json.decode(row.cache_metadata, type=CatalogueCacheMetadata)
            if row.cache_metadata
            else None
        )
        token = parse_peer_tokens(index.settings.peer_tokens).get(row.url)
        result = await catalogue_fetcher.fetch_catalogue(
            row.url, cached_metadata, trusted=bool(row.trusted), token=token
        )
        if any(key.public.base64 == result.pin.key for key in identity.keys):
            self._pin_store.pin = self._state.pin
            raise Unverifiable(f"{row.url} serves this index's own catalogue", reason=Reason.SELF)
        if result.changed and result.catalogue:
            self._entries = await asyncio.to_thread(
                serialize_entries, _iterate_original_entries(result.catalogue, row.url)
            )
        self._verified_row = self._build_verified_row(result)

    def _build_verified_row(self, result: CatalogueFetchResult) -> PeerRow:
        limits, metadata = self._index.limits, result.metadata
        if not metadata.discovery.etag or len(metadata.discovery.body) > _MAX_DISCOVERY_BYTES:
            metadata = msgspec.structs.replace(
                metadata, discovery=CachedDocument(metadata.discovery.url, None, b"")
            )
        listed_urls = (url for url in result.discovery.peers if len(url) <= MAX_PEER_URL_LENGTH)
        state = PeerState(
            pin=result.pin,
            name=result.discovery.name[:_MAX_NAME_LENGTH],
            entry_count=self._state.entry_count if self._entries is None else len(self._entries),
            lists=tuple(islice(listed_urls, _MAX_LISTED_PEERS)),
        )
        expires_at = min(
            self._index.clock() + limits.peer_entry_lifetime,
            parse_time(metadata.generated_at) + limits.catalogue_max_age,
        )
        return self._row._replace(
            state=state.encode_json(),
            cache_metadata=msgspec.json.encode(metadata),
            expires_at=expires_at,
            retry_after=None,
        )

    def _build_failed_row(self, problem: Problem, now: float) -> PeerRow:
        row, interval = self._row, self._index.limits.crawl_interval
        # Pending peers get no early retry, which anyone could use to direct requests at a third party.
        backoff_seconds = 2 * row.retry_after if row.retry_after else _FIRST_RETRY_SECONDS
        return row._replace(
            attempted_at=now,
            retry_after=min(backoff_seconds, interval) if row.admission_status == "admitted" else interval,
            state=self._state.encode_json(
                pin=self._pin_store.pin, failure=problem.document(), presented_key=self._state.undecided_key
            ),
        )

    def _encode_preview(self, peer_entries: list[SerializedEntry]) -> bytes:
        documents = (entry.document for entry in peer_entries[: self._index.limits.preview_entries])
        return msgspec.json.encode(
            [
                PreviewEntry(entry["name"][:_MAX_NAME_LENGTH], entry["description"][:_MAX_DESCRIPTION_LENGTH])
                for entry in documents
            ]
        )


def _iterate_original_entries(catalogue: Catalogue, url: str) -> Iterator[dict[str, Any]]:
    """Skip re-exported entries: they have no signature from their origin and would bypass admission."""
    for entry in catalogue:
        source = entry.get("source_hub")
        if source in (None, "local", url) or _is_same_index(source, url):
            yield entry


def _is_same_index(source: object, url: str) -> bool:
    try:
        return isinstance(source, str) and normalize_index_url(source) == url
    except MalformedRequest:
        return False
