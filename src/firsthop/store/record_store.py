"""The sources' own documents, by record ID, source and version. They are written in a staged write."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import NamedTuple

from firsthop.store.database import Connection
from firsthop.store.staged_write import StagedWrite
from firsthop.store.table import format_placeholders
from firsthop.store.versioned_tables import RECORDS

MAX_IDS_PER_QUERY = 500


class RecordKey(NamedTuple):
    """Identifies one version of a record. `source` is "" if its entries have no source."""

    record_id: str
    source: str
    version_id: str


def compute_id(*parts: str) -> str:
    """Return a fixed-length ID for `parts`, which may be too long for an index or contain NUL."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()


def compute_digest(content: bytes) -> bytes:
    """Return a hash that detects a change of `content`."""
    return hashlib.blake2b(content, digest_size=16).digest()


def stream_digests(connection: Connection) -> Iterator[tuple[str, str, str, bytes]]:
    """Iterate over the key columns and the digest of every record."""
    return connection.stream_rows("SELECT record_id, source, version_id, digest FROM catalogue_records")


def list_source_keys(connection: Connection, source: str) -> set[RecordKey]:
    """Return the keys of all records of `source`."""
    query = "SELECT record_id, source, version_id FROM catalogue_records WHERE source = ?"
    return set(map(RecordKey._make, connection.stream_rows(query, (source,))))


def get_bodies(connection: Connection, record_ids: Iterable[str]) -> dict[RecordKey, bytes]:
    """Return all versions of the records in `record_ids`, from all sources."""
    return _select_column(connection, "body", record_ids)


def upsert_records(write: StagedWrite, bodies: dict[RecordKey, bytes]) -> Sequence[RecordKey]:
    """Stage `bodies`, and return the keys of those that are new or differ from the stored ones."""
    with write.database.read() as connection:
        digests = _select_column(connection, "digest", {key.record_id for key in bodies})
    rows = {
        key: (*key, digest, body)
        for key, body in bodies.items()
        if (digest := compute_digest(body)) != digests.get(key)
    }
    write.delete_rows(RECORDS, rows.keys() & digests.keys())
    write.insert_rows(RECORDS, rows.values())
    return list(rows)


def _select_column(connection: Connection, column: str, record_ids: Iterable[str]) -> dict[RecordKey, bytes]:
    query = f"SELECT record_id, source, version_id, {column} FROM catalogue_records WHERE record_id IN "
    return {
        RecordKey(*row[:3]): row[3]
        for batch in batched(record_ids, MAX_IDS_PER_QUERY, strict=False)
        for row in connection.fetch_all(f"{query}({format_placeholders(len(batch))})", batch)
    }
