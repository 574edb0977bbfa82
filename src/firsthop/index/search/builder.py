"""Builds the next snapshot from the previous one and the database, analysing only new and edited entries."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tantivy
from filelock import FileLock
from numpy.typing import NDArray

from firsthop.core.catalogue import SerializedEntry
from firsthop.files import write_atomically
from firsthop.index.search import snapshot
from firsthop.index.search.embeddings import StaticEmbeddings
from firsthop.index.search.entry_indexer import EntryIndexer
from firsthop.index.search.entry_text import decode_indexed_entry, extract_entry_text
from firsthop.index.search.sentence_encoder import SentenceEncoder
from firsthop.index.search.snapshot import (
    FORMAT_VERSION,
    MANIFEST_FILE,
    ROW_DTYPE,
    SCHEMA,
    Manifest,
    OriginSpan,
    Snapshot,
)
from firsthop.index.search.vectors import RowIndexes, get_vector_fields, pack_sign_bits, store_vectors
from firsthop.store import entry_store
from firsthop.store.database import Connection, Database

_WRITER_HEAP_BYTES = 50_000_000
_READ_BATCH_SIZE = 200
_ENCODING_SECONDS_PER_BUILD = 1.5
"""A sentence encoder needs minutes for a large catalogue, which must not delay other changes."""


class SnapshotBuilder:
    """Keeps the snapshot in `search_directory` consistent with the entries in `db`.

    With an `encoder`, each update also encodes some of the entries that have no sentence vector yet.
    """

    def __init__(self, db: Database, search_directory: Path, encoder: SentenceEncoder | None = None) -> None:
        self._db, self._search_directory, self._encoder = db, search_directory, encoder
        self._model = encoder.files if encoder else None
        self._embeddings = StaticEmbeddings()
        self._snapshot: Snapshot | None = None
        self._fingerprint: object = None

    def update_snapshot(self) -> int:
        """Build a new snapshot if the entries changed, and return the number of entries analysed.

        Raises OSError or ValueError if the snapshot cannot be written.
        """
        self._search_directory.mkdir(exist_ok=True)
        with FileLock(self._search_directory / "build.lock"), self._db.read() as connection:
            if self._fingerprint is None or self._fingerprint != self._get_fingerprint():
                self._reload_snapshot()
            origins = sorted(
                entry_store.list_origins(connection), key=lambda origin: origin.origin != entry_store.LOCAL
            )
            if self._is_snapshot_current(origins):
                return 0
            try:
                return self._write_snapshot(connection, origins)
            finally:
                self._reload_snapshot()

    def _is_snapshot_current(self, origins: list[entry_store.Origin]) -> bool:
        current = self._snapshot
        if not current or current.model != self._model or not current.is_encoded:
            return False
        indexed_versions = {name: span.version for name, span in current.spans.items()}
        return indexed_versions == {origin.origin: origin.version for origin in origins}

    def _reload_snapshot(self) -> None:
        """Load the current snapshot and delete all others. Existing memory maps of those remain valid."""
        self._snapshot = snapshot.load_snapshot(self._search_directory)
        self._fingerprint = self._get_fingerprint()
        for path in self._search_directory.iterdir():
            if path.is_dir() and path != (self._snapshot and self._snapshot.directory):
                shutil.rmtree(path, ignore_errors=True)

    def _get_fingerprint(self) -> object:
        files = sorted(self._snapshot.directory.glob("[!.]*")) if self._snapshot else []
        return snapshot.get_file_fingerprint(self._search_directory / MANIFEST_FILE, *files)

    def _write_snapshot(self, connection: Connection, origins: list[entry_store.Origin]) -> int:
        directory = Path(tempfile.mkdtemp(dir=self._search_directory, prefix="snapshot-"))
        row_count = sum(origin.entry_count for origin in origins)
        writer = _SnapshotWriter(directory, self._snapshot, self._embeddings, self._encoder, row_count)
        for origin in origins:
            writer.add_origin(connection, origin)
        writer.encode_sentences(connection)
        writer.write_files()
        checksums = snapshot.compute_checksums(directory)
        manifest = Manifest(FORMAT_VERSION, directory.name, writer.spans, checksums, self._model)
        with write_atomically(self._search_directory / MANIFEST_FILE) as file:
            file.write(msgspec.json.encode(manifest))
        return writer.analysed_count


class _SnapshotWriter:
    """Writes a snapshot of `row_count` entries to `directory`, reusing the data of `previous`."""

    def __init__(
        self,
        directory: Path,
        previous: Snapshot | None,
        embeddings: StaticEmbeddings,
        encoder: SentenceEncoder | None,
        row_count: int,
    ) -> None:
        self._directory, self._embeddings, self._encoder = directory, embeddings, encoder
        self._rows = np.zeros(row_count, ROW_DTYPE)
        self._sentences = np.zeros(row_count, get_vector_fields(encoder.dimensions if encoder else 0))
        self._previous_rows = previous.rows if previous else self._rows[:0]
        self._previous_sentences = (
            previous.sentences if previous and encoder and previous.model == encoder.files else None
        )
        self._previous_spans = dict(previous.spans) if previous else {}
        self._next_row_index = self.analysed_count = 0
        self.spans: dict[str, OriginSpan] = {}
        # tantivy never modifies a finished file, so two snapshots can share it by hard link.
        for path in previous.directory.iterdir() if previous else ():
            if path.suffix not in (".npy", ".lock"):
                (directory / path.name).hardlink_to(path)
        self._text_writer = snapshot.open_text_index(directory).writer(_WRITER_HEAP_BYTES, num_threads=1)

    def add_origin(self, connection: Connection, origin: entry_store.Origin) -> None:
        """Add the entries of `origin`, copying the rows of those that are unchanged."""
        start, self._next_row_index = self._next_row_index, self._next_row_index + origin.entry_count
        span = self.spans[origin.origin] = OriginSpan(origin.version, start, self._next_row_index)
        previous_span = self._previous_spans.pop(origin.origin, OriginSpan(0, 0, 0))
        if previous_span.version == origin.version:
            self._copy_rows(span.rows, previous_span.rows)
            return
        previous_keys = self._previous_rows["key"][previous_span.rows].tolist()
        unused_rows = {key: row_index for row_index, key in enumerate(previous_keys, previous_span.start)}
        copied_rows, new_rows = {}, {}
        for row_index, entry in enumerate(entry_store.stream_entry_digests(connection, origin.origin), start):
            if unused_rows and (key := snapshot.compute_entry_key(origin.origin, entry)) in unused_rows:
                copied_rows[row_index] = unused_rows.pop(key)
            else:
                new_rows[entry.entry_id] = row_index
        self._copy_rows(np.fromiter(copied_rows, np.intp), np.fromiter(copied_rows.values(), np.intp))
        for rows, entries in _read_batches(connection, origin.origin, new_rows):
            self._rows[rows] = self._indexer.index_entries(origin.origin, entries)
        self.analysed_count += len(new_rows)
        self._delete_documents("key", list(unused_rows))

    def encode_sentences(self, connection: Connection) -> None:
        """Encode rows that have no sentence vector, for at most `_ENCODING_SECONDS_PER_BUILD`."""
        if not self._encoder:
            return
        deadline = time.monotonic() + _ENCODING_SECONDS_PER_BUILD
        for origin, span in self.spans.items():
            pending_rows = span.start + np.flatnonzero(self._sentences["scale"][span.rows] == 0)
            entry_ids = self._rows["id"][pending_rows].astype(str).tolist()
            rows_by_id = dict(zip(entry_ids, pending_rows.tolist(), strict=True))
            for rows, entries in _read_batches(connection, origin, rows_by_id):
                for row_index, entry in zip(rows, entries, strict=True):
                    vector = self._encoder.encode_entry(extract_entry_text(decode_indexed_entry(entry.body)))
                    store_vectors(self._sentences, np.array([row_index]), vector[np.newaxis])
                    if time.monotonic() >= deadline:
                        return

    def write_files(self) -> None:
        """Commit the text index and write the arrays."""
        self._delete_documents("origin", list(self._previous_spans))
        self._text_writer.commit()
        self._text_writer.wait_merging_threads()
        rows = self._rows
        key_order = rows["key"].argsort()
        arrays: dict[str, NDArray[Any]] = {
            "rows": rows,
            "prices": rows["price"],
            "loose_names": rows["loose_name"],
            "server_names": rows["server_name"],
            "short_names": rows["short_name"],
            "sentences": self._sentences,
            "sentence_signs": pack_sign_bits(self._sentences["vector"]).T,
            "protocols": rows["protocol"],
            "parties": rows["party"],
            "signs": pack_sign_bits(rows["vector"]).T,
            "sorted_keys": rows["key"][key_order],
            "key_order": key_order,
        }
        for name, array in arrays.items():
            np.save(self._directory / f"{name}.npy", np.ascontiguousarray(array))

    @cached_property
    def _indexer(self) -> EntryIndexer:
        return EntryIndexer(self._embeddings, self._text_writer)

    def _copy_rows(self, rows: slice | RowIndexes, previous_rows: slice | RowIndexes) -> None:
        _copy_records(self._previous_rows, previous_rows, self._rows, rows)
        if self._previous_sentences is not None:
            _copy_records(self._previous_sentences, previous_rows, self._sentences, rows)

    def _delete_documents(self, field: str, values: list[Any]) -> None:
        if values:
            self._text_writer.delete_documents_by_query(tantivy.Query.term_set_query(SCHEMA, field, values))


def _copy_records(
    source: NDArray[Any],
    source_rows: slice | RowIndexes,
    target: NDArray[Any],
    target_rows: slice | RowIndexes,
) -> None:
    """Copy whole records as bytes, which is several times faster than NumPy's field-by-field copy."""
    record_type = np.dtype((np.void, target.itemsize))
    target.view(record_type)[target_rows] = source.view(record_type)[source_rows]


def _read_batches(
    connection: Connection, origin: str, rows_by_id: dict[str, int]
) -> Iterator[tuple[RowIndexes, list[SerializedEntry]]]:
    """Yield the row indexes and the entries of `rows_by_id` in batches, in row order."""
    for entry_ids in batched(rows_by_id, _READ_BATCH_SIZE, strict=False):
        entries = entry_store.get_entries(connection, origin, entry_ids)
        entries.sort(key=lambda entry: rows_by_id[entry.entry_id])
        yield np.array([rows_by_id[entry.entry_id] for entry in entries], np.intp), entries
