"""Queries on peers, their previews, and inbound crawlers. Writers must hold `entry_store.LOCK`."""

import secrets
from collections.abc import Iterable
from typing import Literal, NamedTuple

from firsthop.store import entry_store
from firsthop.store.database import Connection
from firsthop.store.table import Table

AdmissionStatus = Literal["pending", "admitted", "removed"]
"""A removed peer keeps a tombstone row, so that only the operator can add it again."""
PeerSource = Literal["operator", "configuration", "announcement", "crawler", "peer"]


class PeerRow(NamedTuple):
    """One row of the `peers` table."""

    url: str
    admission_status: AdmissionStatus
    source: PeerSource
    added_at: float
    trusted: int = 0
    """1 if the operator entered this exact URL, which permits a private address."""
    introduced_by: str | None = None
    depth: int = 0
    revision: str = ""
    """Regenerated on every write, for optimistic concurrency control of crawls."""
    attempted_at: float = 0
    retry_after: float | None = None
    """Seconds until the next attempt. None unless the last crawl failed."""
    verified_at: float | None = None
    expires_at: float | None = None
    """None unless entries or a preview are stored."""
    state: bytes = b"{}"
    cache_metadata: bytes | None = None
    """Cache validators for the next conditional request. Cleared together with the entries."""


_COLUMNS_WITHOUT_CACHE = """url standing source added_at trusted introduced_by depth revision attempted_at
retry_after verified_at expires_at state"""
_PEERS = Table("peers", _COLUMNS_WITHOUT_CACHE + " memo")
_PEERS_WITHOUT_CACHE = Table("peers", _COLUMNS_WITHOUT_CACHE)
_CRAWLERS = Table("crawlers", "url first_seen_at last_seen_at")
_SAVE_PEER = _PEERS.build_upsert("url")
_SAVE_PREVIEW = Table("peer_previews", "url entries").build_upsert("url")
_SAVE_CRAWLER = _CRAWLERS.build_upsert("url", update_columns=["last_seen_at"])


def list_admitted_urls(connection: Connection) -> list[str]:
    return sorted(url for (url,) in connection.fetch_all("SELECT url FROM peers WHERE standing = 'admitted'"))


def get_all_urls(connection: Connection) -> set[str]:
    """Return the URLs of all peers, including removed ones."""
    return {url for (url,) in connection.fetch_all("SELECT url FROM peers")}


def get_peer(connection: Connection, url: str) -> PeerRow | None:
    row = connection.fetch_one(f"{_PEERS.select} WHERE url = ?", (url,))
    return PeerRow(*row) if row else None


def list_peers(connection: Connection) -> list[PeerRow]:
    """Return admitted peers and then pending ones, without their cache validators."""
    rows = connection.fetch_all(f"{_PEERS_WITHOUT_CACHE.select} WHERE standing != 'removed'")
    return sorted((PeerRow(*row) for row in rows), key=lambda peer: (peer.admission_status, peer.url))


def count_pending(connection: Connection) -> int:
    return int(connection.fetch_scalar("SELECT count(*) FROM peers WHERE standing = 'pending'"))


def list_due_urls(
    connection: Connection, admission_status: AdmissionStatus, now: float, interval: float
) -> list[str]:
    """Return the URLs due for a crawl: healthy peers first, then least recently attempted first.

    Time differences are absolute, so that setting the clock back does not stall crawls.
    """
    query = (
        "SELECT url FROM peers WHERE standing = ? AND (abs(? - attempted_at) >= ? "
        "OR abs(? - attempted_at) >= retry_after) ORDER BY retry_after IS NOT NULL, attempted_at"
    )
    return [url for (url,) in connection.fetch_all(query, (admission_status, now, interval, now))]


def save_peer(connection: Connection, peer: PeerRow) -> None:
    connection.execute(_SAVE_PEER, peer._replace(revision=secrets.token_hex(8)))


def is_current(connection: Connection, peer: PeerRow) -> bool:
    """Return whether the stored row is unchanged since `peer` was read."""
    return bool(
        connection.fetch_scalar("SELECT revision FROM peers WHERE url = ?", (peer.url,)) == peer.revision
    )


def save_peer_and_clear_entries(connection: Connection, peer: PeerRow) -> None:
    """Save `peer`, and delete its entries, its preview and its cache validators."""
    entry_store.delete_origin(connection, peer.url)
    connection.execute("DELETE FROM peer_previews WHERE url = ?", (peer.url,))
    save_peer(connection, peer._replace(cache_metadata=None, expires_at=None))


def list_expired(connection: Connection, now: float) -> list[PeerRow]:
    return [PeerRow(*row) for row in connection.fetch_all(f"{_PEERS.select} WHERE expires_at <= ?", (now,))]


def delete_unverified_peers(connection: Connection, added_before: float) -> None:
    """Delete discovered peers that never passed verification, to free capacity for pending peers."""
    connection.execute(
        "DELETE FROM peers WHERE standing = 'pending' AND source NOT IN ('operator', 'configuration') "
        "AND verified_at IS NULL AND added_at < ?",
        (added_before,),
    )


def get_preview(connection: Connection, url: str) -> bytes | None:
    preview: bytes | None = connection.fetch_scalar("SELECT entries FROM peer_previews WHERE url = ?", (url,))
    return preview


def save_preview(connection: Connection, url: str, body: bytes) -> None:
    connection.execute(_SAVE_PREVIEW, (url, body))


def record_crawlers(connection: Connection, urls: Iterable[str], now: float, max_count: int) -> None:
    """Record that `urls` crawled this index, and retain the `max_count` most recent crawlers."""
    connection.execute_many(_SAVE_CRAWLER, ((url, now, now) for url in urls))
    latest = "SELECT url FROM crawlers ORDER BY last_seen_at DESC, url LIMIT ?"
    connection.execute(f"DELETE FROM crawlers WHERE url NOT IN ({latest})", (max_count,))


def list_crawlers(connection: Connection) -> list[tuple[str, float, float]]:
    """Return the URL, first-seen time and last-seen time of each inbound crawler."""
    return connection.fetch_all(f"{_CRAWLERS.select} ORDER BY last_seen_at DESC, url")
