"""Executes queries against the snapshot and the database. It runs in the search process."""

import time
from itertools import repeat
from pathlib import Path

import msgspec
import numpy as np

from firsthop.core.catalogue import SerializedEntry
from firsthop.core.limits import Limits
from firsthop.core.search import ANY_ORIGIN, SearchMatch, SearchQuery, SearchResults
from firsthop.index.listings.visibility import find_hidden_entry_ids
from firsthop.index.registry.transaction import Fingerprinter
from firsthop.index.search import snapshot
from firsthop.index.search.diversity import rank_with_diversity
from firsthop.index.search.matches import build_match, is_searchable
from firsthop.index.search.query_analysis import QueryAnalyser
from firsthop.index.search.ranking import QueryScope
from firsthop.index.search.snapshot import MANIFEST_FILE, Snapshot
from firsthop.index.search.vectors import RowIndexes
from firsthop.store import entry_store
from firsthop.store.database import Connection, Database
from firsthop.store.entry_store import LOCAL, Origin


class QueryExecutor:
    """Executes queries against the snapshot in `search_directory`, and loads the matches from `db`."""

    def __init__(
        self, db: Database, search_directory: Path, limits: Limits, fingerprinter: Fingerprinter
    ) -> None:
        self._fingerprinter = fingerprinter
        self._db, self._search_directory, self._limits = db, search_directory, limits
        self._manifest_path = search_directory / MANIFEST_FILE
        self._analyser = QueryAnalyser()
        self._snapshot: Snapshot | None = None
        self._fingerprint: object = None
        self._first_seen_by_version: dict[int, float] = {}

    def execute_query(self, query: SearchQuery, local_url: str, now: float, may_wait: bool) -> bytes | None:
        """Return the SearchResults of `query` as JSON.

        `local_url` is the URL of this index. If `may_wait` is set and the snapshot has been outdated for less
        than `search_wait`, return None so that the caller retries.
        """
        if (fingerprint := snapshot.get_file_fingerprint(self._manifest_path)) != self._fingerprint:
            self._snapshot, self._fingerprint = snapshot.load_snapshot(self._search_directory), fingerprint
            self._first_seen_by_version.clear()
        hub = LOCAL if query.hub == local_url else query.hub
        with self._db.read() as connection:
            origins = {
                origin.origin: origin
                for origin in entry_store.list_origins(connection)
                if hub in (ANY_ORIGIN, origin.origin) and is_searchable(origin, now)
            }
            lag_seconds = self._get_snapshot_lag(origins)
            if may_wait and lag_seconds is not None and lag_seconds < self._limits.search_wait:
                return None
            total, matches = (
                self._load_page(connection, origins, query, local_url, now) if self._snapshot else (0, [])
            )
        return msgspec.json.encode(
            SearchResults(
                query=query.intent,
                matches=matches,
                total=total,
                offset=query.offset,
                limit=query.limit,
                has_more=query.offset + query.limit < total,
                complete=lag_seconds is None and (not self._snapshot or self._snapshot.is_encoded),
            )
        )

    def _get_snapshot_lag(self, origins: dict[str, Origin]) -> float | None:
        """Return the seconds since the newest unindexed change was first seen, or None if there is none.

        Queries therefore wait once for a long build, and not once each.
        """
        spans = self._snapshot.spans if self._snapshot else {}
        now = time.monotonic()
        first_seen_times = [
            self._first_seen_by_version.setdefault(origin.version, now)
            for name, origin in origins.items()
            if name not in spans or spans[name].version != origin.version
        ]
        return now - max(first_seen_times) if first_seen_times else None

    def _load_page(
        self,
        connection: Connection,
        origins: dict[str, Origin],
        query: SearchQuery,
        local_url: str,
        now: float,
    ) -> tuple[int, list[SearchMatch]]:
        assert self._snapshot
        scope, depth = QueryScope(self._snapshot, origins.keys(), query), self._limits.search_depth
        if query.intent:
            analysed_query = self._analyser.analyse_query(self._snapshot, query.intent)
            rows, scores = rank_with_diversity(scope, analysed_query, depth, query.limit)
        else:
            rows, scores = np.flatnonzero(scope.allowed), None
        # Hidden entries are skipped, so earlier pages are read too. Deeper pages just omit theirs.
        is_deep = query.offset > depth
        start = stop = query.offset if is_deep else 0
        skip_count = query.offset - start
        found: list[tuple[str, SerializedEntry, float | None]] = []
        while (missing_count := skip_count + query.limit - len(found)) > 0 and stop < len(rows):
            # The batch doubles, so that a long run of hidden entries takes few queries.
            batch = slice(stop, stop + max(missing_count, stop - start))
            batch_scores = repeat(None) if scores is None else scores[batch].round(4).tolist()
            entries = self._load_visible_entries(connection, rows[batch], now)
            found += [(*entry, score) for entry, score in zip(entries, batch_scores, strict=False) if entry]
            stop += len(entries)
            if is_deep:
                break
        hidden_count = 0 if is_deep else stop - len(found)
        return len(rows) - hidden_count, [
            build_match(entry, origins[origin], local_url, score)
            for origin, entry, score in found[skip_count : skip_count + query.limit]
        ]

    def _load_visible_entries(
        self, connection: Connection, rows: RowIndexes, now: float
    ) -> list[tuple[str, SerializedEntry] | None]:
        """Return the origin and entry of each of `rows`, or None if it is hidden, edited or deleted."""
        assert self._snapshot
        entries_by_key = _load_stored_entries(connection, self._snapshot, rows)
        local_entries = [entry for origin, entry in entries_by_key.values() if origin == LOCAL]
        hidden_ids = find_hidden_entry_ids(connection, self._fingerprinter, local_entries, now)
        return [
            None if item and item[0] == LOCAL and item[1].entry_id in hidden_ids else item
            for item in map(entries_by_key.get, self._snapshot.rows["key"][rows].tolist())
        ]


def _load_stored_entries(
    connection: Connection, current_snapshot: Snapshot, rows: RowIndexes
) -> dict[int, tuple[str, SerializedEntry]]:
    """Load the entries at `rows`, by entry key, so that one edited since indexing does not match."""
    origin_names = list(current_snapshot.spans)
    span_indexes = np.searchsorted(
        [span.stop for span in current_snapshot.spans.values()], rows, side="right"
    )
    ids_by_origin: dict[str, list[str]] = {}
    for span_index, entry_id in zip(
        span_indexes.tolist(), current_snapshot.rows["id"][rows].tolist(), strict=True
    ):
        ids_by_origin.setdefault(origin_names[span_index], []).append(entry_id.decode())
    return {
        snapshot.compute_entry_key(origin, entry): (origin, entry)
        for origin, entry_ids in ids_by_origin.items()
        for entry in entry_store.get_entries(connection, origin, entry_ids)
    }
