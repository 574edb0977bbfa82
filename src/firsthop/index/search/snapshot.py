"""The search index on a node's disk: a cache of the database, memory-mapped by each process that reads it.

A snapshot is an immutable directory with tantivy's files and arrays that have one row per entry. The manifest
names the current snapshot, and is replaced atomically.
"""

import hashlib
import zlib
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tantivy
from numpy.typing import NDArray

from firsthop.core.catalogue import SerializedEntry
from firsthop.index.search.embeddings import DIMENSIONS
from firsthop.index.search.model_files import ModelFiles
from firsthop.index.search.vectors import get_vector_fields

MANIFEST_FILE = "manifest.json"
FORMAT_VERSION = 3
"""Increment it when the files, the tokenizer or the embeddings change, so that every node rebuilds."""

NO_PARTY = 0
"""The `party` of an entry without a subject."""
NO_NAME = 0
"""The `server_name` and `short_name` of an entry that is not ranked by them."""

ROW_DTYPE = np.dtype(
    [
        ("key", "i8"),
        ("id", "S24"),
        ("price", "f8"),
        ("name", "i8"),
        ("loose_name", "i8"),
        ("server_name", "i8"),
        ("short_name", "i8"),
        ("protocol", "i8"),
        ("party", "i8"),
        *get_vector_fields(DIMENSIONS),
    ],
    align=True,
)
SCHEMA = (
    tantivy.SchemaBuilder()
    .add_integer_field("key", indexed=True, fast=True)
    .add_text_field("origin", tokenizer_name="raw", index_option="basic")
    .add_integer_field("protocol", indexed=True)
    .add_integer_field("party", indexed=True)
    .add_float_field("price", fast=True)
    .add_text_field("words", tokenizer_name="whitespace", index_option="freq")
    .add_text_field("namespace", tokenizer_name="whitespace", index_option="freq")
    .build()
)


class OriginSpan(msgspec.Struct, frozen=True):
    """The row range of one origin, and the version of its entries that was indexed."""

    version: int
    start: int
    stop: int

    @property
    def rows(self) -> slice:
        """The row range as a slice."""
        return slice(self.start, self.stop)


class Manifest(msgspec.Struct):
    """The name, origin spans, file checksums and sentence encoder of the current snapshot."""

    format: int
    directory_name: str
    spans: dict[str, OriginSpan]
    checksums: dict[str, int]
    model: ModelFiles | None


class Snapshot:
    """The memory-mapped arrays and the text index in `directory`."""

    def __init__(self, directory: Path, manifest: Manifest) -> None:
        self.directory, self.spans, self.model = directory, manifest.spans, manifest.model
        self.rows = self._map_array("rows")
        # Columns that every query scans are stored as separate contiguous arrays.
        self.prices, self.loose_names = self._map_array("prices"), self._map_array("loose_names")
        self.protocols, self.parties = self._map_array("protocols"), self._map_array("parties")
        self.server_names, self.short_names = self._map_array("server_names"), self._map_array("short_names")
        self.signs = self._map_array("signs")
        # Without a model, these vectors have no dimensions.
        self.sentences, self.sentence_signs = self._map_array("sentences"), self._map_array("sentence_signs")
        self.is_encoded = not self.model or bool(self.sentences["scale"].all())
        self.sorted_keys, self.key_order = self._map_array("sorted_keys"), self._map_array("key_order")
        self.text = open_text_index(directory).searcher()

    def _map_array(self, name: str) -> NDArray[Any]:
        return np.asarray(np.load(self.directory / f"{name}.npy", mmap_mode="r"))


def load_snapshot(search_directory: Path) -> Snapshot | None:
    """Return the current snapshot, or None if it is missing, corrupt or in another format version."""
    try:
        manifest = msgspec.json.decode((search_directory / MANIFEST_FILE).read_bytes(), type=Manifest)
        directory = search_directory / manifest.directory_name
        if manifest.format == FORMAT_VERSION and manifest.checksums == compute_checksums(directory):
            return Snapshot(directory, manifest)
    except OSError, ValueError:
        pass
    return None


def open_text_index(directory: Path) -> tantivy.Index:
    """Open or create the tantivy index in `directory`."""
    text_index = tantivy.Index(SCHEMA, str(directory))
    text_index.config_reader("manual")
    return text_index


def compute_checksums(directory: Path) -> dict[str, int]:
    """Return the CRC-32 of each file in `directory` except lock files, by file name."""
    return {path.name: _compute_checksum(path) for path in directory.iterdir() if path.suffix != ".lock"}


def _compute_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 18):
            checksum = zlib.crc32(block, checksum)
    return checksum


def get_file_fingerprint(*paths: Path) -> object:
    """Return a value that changes when any of `paths` is modified, replaced or deleted."""
    try:
        return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, paths)]
    except OSError:
        return None


def compute_entry_key(origin: str, entry: SerializedEntry) -> int:
    """Return a 64-bit key that identifies this version of `entry` in `origin`."""
    return hash_to_int64(f"{origin} {entry.entry_id} {entry.digest.hex()}")


def hash_to_int64(text: str) -> int:
    """Return a signed 64-bit hash of `text`."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)
