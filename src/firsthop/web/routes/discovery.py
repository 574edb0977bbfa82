"""Routes of the discovery document and of peer announcements."""

import asyncio
import gzip
import hashlib
import time
from functools import partial
from typing import Any

from firsthop.core import discovery
from firsthop.core.discovery import CATALOGUE_PATH, DEPLOYED_CATALOGUE_PATH, Acknowledgement, Announcement
from firsthop.core.errors import Reason, Unauthorized
from firsthop.core.targets import REVOCATION_CHECK_PATH
from firsthop.core.urls import DEPLOYED_DISCOVERY_PATH, DISCOVERY_PATH
from firsthop.index.catalogue.discovery import build_catalogue_members, build_discovery_documents
from firsthop.index.catalogue.response_cache import CatalogueResponseCache
from firsthop.index.context import Index
from firsthop.index.federation.inbound_crawlers import InboundCrawlerRecorder
from firsthop.store import peer_store
from firsthop.store.build_store import CatalogueBuild
from firsthop.store.database import Connection
from firsthop.store.peer_store import PeerRow
from firsthop.web.http import (
    Request,
    Response,
    Route,
    accepts_gzip,
    build_document_response,
    build_json_response,
)
from firsthop.web.rate_limit import RateLimiter
from firsthop.web.services import WebServices

_CACHE_TTL_SECONDS = 0.2


class _DiscoveryCache:
    """Caches the ETag, body and gzipped body of each discovery document by path."""

    def __init__(
        self, index: Index, catalogue_cache: CatalogueResponseCache, crawler_recorder: InboundCrawlerRecorder
    ) -> None:
        self._index, self._catalogue_cache, self._crawler_recorder = index, catalogue_cache, crawler_recorder
        self._documents: dict[str, tuple[str, bytes, bytes]] = {}
        self._expires_at = 0.0
        self._refresh_lock = asyncio.Lock()

    async def get_document(self, path: str, request: Request) -> Response:
        if time.monotonic() > self._expires_at:
            await self._refresh_documents()
        crawler = request.get_header("x-aimarket-crawler") or request.get_header("agent-marketplace-crawler")
        if crawler and self._index.settings.catalogue:
            self._crawler_recorder.enqueue_header(crawler)
        etag, body, gzipped_body = self._documents[path]
        compressed = accepts_gzip(request)
        return build_document_response(request, etag, gzipped_body if compressed else body, compressed)

    async def _refresh_documents(self) -> None:
        index = self._index
        async with self._refresh_lock:
            if time.monotonic() > self._expires_at:
                build = await self._catalogue_cache.get_current_build() if index.settings.catalogue else None
                self._documents = await index.db.run_read_transaction(self._encode_documents, build)
                self._expires_at = time.monotonic() + _CACHE_TTL_SECONDS

    def _encode_documents(
        self, connection: Connection, build: CatalogueBuild | None
    ) -> dict[str, tuple[str, bytes, bytes]]:
        settings, identity = self._index.settings, self._index.read_identity(connection)
        url = identity.url
        members: dict[str, Any] = {"index_url": url}
        if build:
            members |= build_catalogue_members(build, url + CATALOGUE_PATH, url + DEPLOYED_CATALOGUE_PATH)
            members["ard_url"] = url
        if build and settings.catalogue_token:
            del members["capabilities_count"], members["generated_at"]
        if settings.resolution:
            members |= {f"{name}_url": f"{url}/{name}" for name in ("resolve", "feed", "log")}
            members["revocation_check_url"] = url + REVOCATION_CHECK_PATH
        peer_urls = (
            peer_store.list_admitted_urls(connection) if build and not settings.catalogue_token else []
        )
        return {
            path: (f'W/"{hashlib.sha256(body).hexdigest()[:32]}"', body, gzip.compress(body, mtime=0))
            for path, body in build_discovery_documents(settings.name, identity, members, peer_urls).items()
        }


def create_discovery_routes(services: WebServices) -> list[Route]:
    """Return the discovery routes. Both planes need them, because the document contains the index's key."""
    cache = _DiscoveryCache(services.index, services.catalogue_cache, services.crawler_recorder)
    summaries = {
        DISCOVERY_PATH: "The discovery document",
        DEPLOYED_DISCOVERY_PATH: "The discovery document, as deployed hubs name it",
    }
    return [
        Route("GET", path, partial(cache.get_document, path), summary, response=dict[str, Any])
        for path, summary in summaries.items()
    ]


def create_announcement_routes(services: WebServices) -> list[Route]:
    """Return the route at which another index proposes itself as a peer."""
    index = services.index
    rate_limiter = RateLimiter(index.limits.announcements_per_minute, "announcements")

    async def receive_announcement(request: Request) -> Response:
        rate_limiter.consume_token(request.client)
        if not index.settings.open_admission:
            if not request.bearer_token:
                raise Unauthorized(
                    "admission to this index is closed: ask its operator to add yours",
                    reason=Reason.CLOSED_ADMISSION,
                )
            await services.operator_tokens.authorize_token(request.bearer_token)
        admission = services.admission
        url = admission.normalize_peer_url(
            discovery.verify_announcement(request.parse_json(Announcement)).url
        )
        added = await admission.propose_peer(PeerRow(url, "pending", "announcement", index.clock()))
        return build_json_response(Acknowledgement(True, added, "pending" if added else "known"))

    summary = "Propose an index as a pending peer. Under closed admission, this requires an operator token."
    return [
        Route(
            "POST",
            discovery.ANNOUNCE_PATH,
            receive_announcement,
            summary,
            body=Announcement,
            response=Acknowledgement,
        )
    ]
