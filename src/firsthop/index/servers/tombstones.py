"""The retention of tombstones: 30 days, or until the subject of a listing is erased."""

import asyncio
from collections.abc import Collection

import msgspec

from firsthop.core.limits import DAY, HOUR
from firsthop.core.subjects import parse_subject
from firsthop.index.context import Index
from firsthop.index.registry.repairs import ERASURE_KEY
from firsthop.index.registry.transaction import Fingerprinter
from firsthop.index.scheduler import Job
from firsthop.index.servers.releases import FIRSTHOP_META, create_tombstone
from firsthop.store import meta_store, ownership_store, release_store
from firsthop.store.database import Connection
from firsthop.store.release_store import ReleaseRow
from firsthop.store.server_store import Precedence
from firsthop.store.staged_write import open_staged_write
from firsthop.store.versioned_tables import RELEASES

_LIFETIME_SECONDS = 30 * DAY
_POLL_INTERVAL_SECONDS = 0.5


def create_tombstones(index: Index, rows: Collection[ReleaseRow], now_ms: int) -> list[ReleaseRow]:
    """Return a tombstone for each of `rows` whose subject is not erased. Call it within a staged write."""
    fingerprinter, tombstones = Fingerprinter(index), []
    for row in rows:
        tombstone = create_tombstone(row, now_ms)
        if row.precedence == Precedence.LISTING:
            provenance = msgspec.json.decode(row.body)["_meta"][FIRSTHOP_META]
            subject = parse_subject(provenance["subject"], provenance["subjectType"])
            tombstone = tombstone._replace(digest=fingerprinter.hash_subject(subject))
        tombstones.append(tombstone)
    with index.db.read() as connection:
        return [row for row in tombstones if not _is_subject_erased(connection, row.digest)]


class TombstonePurger:
    """Deletes the tombstones of `index` that have expired, or whose subject has been erased."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._purge_marker: object = None

    def create_job(self) -> Job:
        """Return the job that calls `purge_if_due`."""
        return Job("catalogue-tombstones", _POLL_INTERVAL_SECONDS, self.purge_if_due, per_node=True)

    async def purge_if_due(self) -> None:
        """Scan the tombstones after each erasure, and once an hour. Raises Unavailable."""
        read = self._index.db.run_read_transaction
        marker = await read(meta_store.get_value, ERASURE_KEY), self._index.clock() // HOUR
        if marker != self._purge_marker and await read(release_store.get_last_change_ms) > 0:
            await asyncio.to_thread(self._delete_tombstones)
        self._purge_marker = marker

    def _delete_tombstones(self) -> None:
        expiry_ms = (self._index.clock() - _LIFETIME_SECONDS) * 1000
        # Scanning under the lease includes a tombstone that was being staged during the erasure.
        with open_staged_write(self._index.db) as write:
            with self._index.db.read() as connection:
                keys = [
                    tuple(key)
                    for *key, changed_ms, fingerprint in release_store.list_tombstones(connection)
                    if changed_ms < expiry_ms or _is_subject_erased(connection, fingerprint)
                ]
            if keys:
                write.delete_rows(RELEASES, keys)
                with write.commit():
                    pass


def _is_subject_erased(connection: Connection, fingerprint: bytes) -> bool:
    return bool(fingerprint) and ownership_store.is_erased(connection, fingerprint)
