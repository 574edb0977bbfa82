"""Scheduled federation jobs: apply the configuration, crawl peers, add candidates and delete expired data."""

import logging
from functools import partial

from firsthop.client.discovery import locate_index
from firsthop.core.errors import Problem, Unavailable
from firsthop.core.limits import MINUTE
from firsthop.core.urls import normalize_index_url
from firsthop.index.context import Index
from firsthop.index.federation.admission import PeerAdmission
from firsthop.index.federation.crawler import Crawler
from firsthop.index.scheduler import Job
from firsthop.store import peer_store
from firsthop.store.database import Connection
from firsthop.store.entry_store import LOCK
from firsthop.store.peer_store import PeerRow

log = logging.getLogger(__name__)


def create_federation_jobs(index: Index, admission: PeerAdmission, crawler: Crawler) -> list[Job]:
    """Return the federation jobs of `index`."""
    interval_seconds = min(MINUTE, index.limits.crawl_interval)
    return [
        Job(
            "configure-peers",
            interval_seconds,
            _PeerConfigurator(index, admission).apply_configuration,
            per_node=True,
        ),
        # Separate jobs, so that pending peers cannot delay the crawl of an admitted peer.
        Job("crawl-admitted-peers", crawler.poll_interval, partial(crawler.crawl_due_peers, "admitted")),
        Job("check-pending-peers", crawler.poll_interval, partial(crawler.crawl_due_peers, "pending")),
        Job("follow-leads", interval_seconds, admission.add_discovered_peers),
        Job(
            "expire-peers",
            interval_seconds,
            partial(index.db.run_write_transaction, LOCK, _delete_expired_data, index),
        ),
    ]


def _delete_expired_data(connection: Connection, index: Index) -> None:
    now = index.clock()
    for row in peer_store.list_expired(connection, now):
        peer_store.save_peer_and_clear_entries(connection, row)
    peer_store.delete_unverified_peers(connection, now - index.limits.peer_entry_lifetime)


class _PeerConfigurator:
    """Admits `settings.peers` once. A peer that is no longer configured becomes pending and keeps its pin."""

    def __init__(self, index: Index, admission: PeerAdmission) -> None:
        self._index, self._admission, self._is_applied = index, admission, False

    async def apply_configuration(self) -> None:
        if self._is_applied:
            return
        admission, trusted_by_url, is_complete = self._admission, dict[str, bool](), True
        for name in self._index.settings.peers:
            try:
                url = admission.normalize_peer_url(await locate_index(admission.fetcher.dns, name))
            except Problem as problem:
                log.warning("the configured peer %s was skipped: %s", name, problem)
                is_complete &= not isinstance(problem, Unavailable)
            else:
                trusted_by_url[url] = url == normalize_index_url(name)
        await self._index.db.run_write_transaction(
            LOCK, self._save_configured_peers, trusted_by_url, is_complete
        )
        self._is_applied = is_complete

    def _save_configured_peers(
        self, connection: Connection, trusted_by_url: dict[str, bool], is_complete: bool
    ) -> None:
        for url, trusted in trusted_by_url.items():
            row = peer_store.get_peer(connection, url) or PeerRow(
                url, "pending", "configuration", self._index.clock()
            )
            if row.admission_status == "removed":
                log.warning("the configured peer %s was removed; `firsthop peers add` restores it", url)
            elif row.admission_status == "pending":
                row = row._replace(source="configuration", trusted=int(trusted), depth=0, attempted_at=0)
                peer_store.save_peer_and_clear_entries(connection, row._replace(admission_status="admitted"))
        for row in peer_store.list_peers(connection) if is_complete else ():
            if (row.admission_status, row.source) == (
                "admitted",
                "configuration",
            ) and row.url not in trusted_by_url:
                peer_store.save_peer_and_clear_entries(
                    connection, row._replace(admission_status="pending", attempted_at=0)
                )
