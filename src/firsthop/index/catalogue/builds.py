"""Builds the catalogue when its entries change, and signs it again when its timestamp is due for renewal.

The entry array is digested and compressed once. Signing needs only that digest, and Ed25519 is deterministic,
so each node assembles identical documents in either naming and either encoding.
"""

import struct
import zlib
from collections.abc import Iterator
from datetime import timedelta

import msgspec

from firsthop.core.catalogue_signature import ArrayDigest, iterate_batches, sign_catalogue_header
from firsthop.core.formatting import to_utc_datetime
from firsthop.core.limits import MB
from firsthop.index.context import Index
from firsthop.index.identity import Identity
from firsthop.store import build_store, entry_store
from firsthop.store.build_store import CatalogueBuild
from firsthop.store.database import Connection
from firsthop.store.entry_store import LOCAL
from firsthop.store.spool import Spool
from firsthop.store.staged_write import open_staged_write

DATED_AHEAD_WARNING = (
    "The catalogue's timestamp is ahead of this host's clock. "
    "If the clock is correct, readers reject the catalogue: run `firsthop catalogue resign`."
)
_RAW_DEFLATE = -zlib.MAX_WBITS
_GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"


def format_generated_at(build: CatalogueBuild) -> str:
    """Return the RFC 3339 timestamp of `build`, with milliseconds only if they are not zero."""
    seconds, milliseconds = divmod(build.generated_ms, 1000)
    timestamp = to_utc_datetime(seconds) + timedelta(milliseconds=milliseconds)
    return timestamp.isoformat(timespec="milliseconds" if milliseconds else "seconds").replace("+00:00", "Z")


def needs_resigning(index: Index, build: CatalogueBuild) -> bool:
    """Return whether `build` is older than `catalogue_resign` or predates an identity change."""
    is_expired = index.clock() - build.generated_ms / 1000 >= index.limits.catalogue_resign
    return is_expired or build.identity_stamp != _get_identity_stamp(index.identity)


def is_dated_ahead(index: Index, build: CatalogueBuild) -> bool:
    """Return whether readers that share this node's clock reject `build` as being from the future."""
    return build.generated_ms / 1000 - index.clock() > index.limits.catalogue_max_ahead


def reset_timestamp(index: Index) -> CatalogueBuild:
    """Sign the catalogue at the current time, even if that is earlier than a timestamp that readers reject.

    Only the operator can decide this: the index cannot tell a clock that was ahead from one that is behind.
    """
    with open_staged_write(index.db) as write, write.commit() as connection:
        if (build := build_store.get_build(connection)) and is_dated_ahead(index, build):
            build_store.save_build(connection, build._replace(generated_ms=int(index.clock()) * 1000))
    return publish_catalogue(index, force_resign=True)


def publish_catalogue(index: Index, *, force_resign: bool = False) -> CatalogueBuild:
    """Update the stored build if it is outdated, and return it.

    `force_resign` renews the timestamp even if nothing changed. Compression blocks, but holds no lock.
    """
    blocks: Spool[bytes] | None
    while True:
        with index.db.read() as connection:
            index.read_identity(connection)
            stored_build, version = build_store.get_build(connection), _get_entries_version(connection)
            if stored_build is None or stored_build.version != version:
                build, blocks = _build_entry_array(connection, version)
            elif force_resign or needs_resigning(index, stored_build):
                build, blocks = stored_build, None
            else:
                return stored_build
        if saved_build := _save_build(index, stored_build, build, blocks):
            return saved_build


def _save_build(
    index: Index, previous_build: CatalogueBuild | None, build: CatalogueBuild, blocks: Spool[bytes] | None
) -> CatalogueBuild | None:
    """Store `build` with a new timestamp. Return None if the stored one is no longer `previous_build`."""
    with open_staged_write(index.db) as write:
        with index.db.read() as connection:
            if build_store.get_build(connection) != previous_build:
                return None
        if blocks:
            build_store.stage_blocks(write, blocks)
        with write.commit() as connection:
            # Readers reject a timestamp that decreases, and cannot order two equal ones.
            generated_ms = max(
                int(index.clock()) * 1000, previous_build.generated_ms + 1 if previous_build else 0
            )
            identity_stamp = _get_identity_stamp(index.read_identity(connection))
            build = build._replace(generated_ms=generated_ms, identity_stamp=identity_stamp)
            build_store.save_build(connection, build)
    return build


def encode_signed_prefix(identity: Identity, build: CatalogueBuild, array_name: str) -> bytes:
    """Return the signed header of the document, up to the value of the member `array_name`."""
    header = sign_catalogue_header(identity.keys, build.entry_count, format_generated_at(build), build.digest)
    return b'%b,"%b":' % (msgspec.json.encode(header)[:-1], array_name.encode())


def iterate_plain_document(connection: Connection, prefix: bytes) -> Iterator[bytes]:
    """Yield the uncompressed document that starts with `prefix`, in chunks."""
    yield prefix
    yield from map(zlib.decompressobj(_RAW_DEFLATE).decompress, build_store.iterate_blocks(connection))
    yield b"}"


def iterate_gzip_document(connection: Connection, prefix: bytes) -> Iterator[bytes]:
    """Yield the gzip-compressed document that starts with `prefix`, in chunks.

    Deflate streams that end in a flush can be concatenated, so the stored blocks are not recompressed.
    """
    checksum = size = 0
    for chunk in iterate_plain_document(connection, prefix):
        checksum, size = zlib.crc32(chunk, checksum), size + len(chunk)
    compressor = zlib.compressobj(wbits=_RAW_DEFLATE)
    yield _GZIP_HEADER + compressor.compress(prefix) + compressor.flush(zlib.Z_SYNC_FLUSH)
    yield from build_store.iterate_blocks(connection)
    yield zlib.compress(b"}", wbits=_RAW_DEFLATE) + struct.pack("<II", checksum, size % 2**32)


def _build_entry_array(connection: Connection, version: int) -> tuple[CatalogueBuild, Spool[bytes]]:
    digest, deflater = ArrayDigest(), zlib.compressobj(level=4, wbits=_RAW_DEFLATE)
    blocks, size = Spool(bytes), 0

    def append_block(chunk: bytes) -> int:
        blocks.append(deflater.compress(chunk) + deflater.flush(zlib.Z_SYNC_FLUSH))
        return len(chunk)

    for batch in iterate_batches((entry.body for entry in entry_store.stream_entries(connection, LOCAL)), MB):
        digest.add_batch(batch)
        size += append_block((b"," if size else b"[") + batch[1:-1])
    size += append_block(b"]" if size else b"[]")
    origin = entry_store.get_origin(connection, LOCAL)
    return CatalogueBuild(
        version, origin.entry_count if origin else 0, size, digest.finalize_digest(), "", 0
    ), blocks


def _get_entries_version(connection: Connection) -> int:
    origin = entry_store.get_origin(connection, LOCAL)
    return origin.version if origin else 0


def _get_identity_stamp(identity: Identity) -> str:
    """Return a value that changes with the keys and on restore, when readers may have a later timestamp."""
    return f"{identity.epoch} {identity.recovery_pending} {identity.feed_start}"
