"""Per-worker cache of encoded catalogues: small ones in memory, large ones in files shared by workers."""

import asyncio
import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from firsthop.core.errors import Unavailable
from firsthop.core.limits import MB
from firsthop.files import write_atomically
from firsthop.index.catalogue.builds import (
    encode_signed_prefix,
    iterate_gzip_document,
    iterate_plain_document,
    needs_resigning,
    publish_catalogue,
)
from firsthop.index.context import Index
from firsthop.store import build_store
from firsthop.store.build_store import CatalogueBuild
from firsthop.store.database import Connection
from firsthop.store.entry_store import LOCAL

_MAX_IN_MEMORY_BYTES = 8 * MB
_FILE_IDLE_TIMEOUT_SECONDS = 30


class CachedResponse(NamedTuple):
    """An encoded catalogue. `body` is the content, or the path of a file that contains it."""

    build: CatalogueBuild
    etag: str
    body: bytes | Path


class CatalogueResponseCache:
    """Caches the current catalogue of `index` for each array name and content encoding.

    It is read from `read_index`, which defaults to `index`.
    """

    def __init__(self, index: Index, read_index: Index | None = None) -> None:
        self._index, self._read_index = index, read_index or index
        self._cache_directory = index.settings.data.absolute() / "catalogue-cache"
        self._lookup_build = self._read_index.db.create_lookup(build_store.BUILD_QUERY)
        self._responses: dict[tuple[str, bool], CachedResponse] = {}
        self._encode_lock, self._publish_lock = asyncio.Lock(), asyncio.Lock()

    async def get_current_build(self) -> CatalogueBuild:
        """Return the current build, publishing it first if it is missing or must be signed again."""
        rows = await self._lookup_build(LOCAL)
        if rows and not needs_resigning(self._index, build := CatalogueBuild(*rows[0][1:])):
            return build
        async with self._publish_lock:
            try:
                return await asyncio.to_thread(publish_catalogue, self._index)
            except Unavailable:
                if not rows:
                    raise
                return build  # on a read-only database or a full disk, the stored build is still valid

    async def get_response(self, array_name: str, compressed: bool) -> CachedResponse:
        """Return the current document with its entries under `array_name`, in gzip if `compressed`."""
        build = await self.get_current_build()
        if response := self._get_cached_response(array_name, compressed, build):
            return response
        async with self._encode_lock:
            response = self._get_cached_response(
                array_name, compressed, build
            ) or await self._read_index.db.run_read_transaction(self._encode_response, array_name, compressed)
            self._responses[array_name, compressed] = response
            return response

    def _get_cached_response(
        self, array_name: str, compressed: bool, build: CatalogueBuild
    ) -> CachedResponse | None:
        response = self._responses.get((array_name, compressed))
        return response if response and response.build == build and _touch_body(response.body) else None

    def _encode_response(self, connection: Connection, array_name: str, compressed: bool) -> CachedResponse:
        build = build_store.require_build(connection)
        prefix = encode_signed_prefix(self._read_index.read_identity(connection), build, array_name)
        # The signature covers the entries, so a hash of the prefix identifies the whole document.
        digest = hashlib.sha256(prefix).hexdigest()[:32]
        chunks = (iterate_gzip_document if compressed else iterate_plain_document)(connection, prefix)
        self._evict_idle_files()
        if build.size <= _MAX_IN_MEMORY_BYTES:
            return CachedResponse(build, f'W/"{digest}"', b"".join(chunks))
        path = self._cache_directory / (digest + (".json.gz" if compressed else ".json"))
        if not _touch_body(path):
            with write_atomically(path) as file:
                file.writelines(chunks)
        return CachedResponse(build, f'W/"{digest}"', path)

    def _evict_idle_files(self) -> None:
        for path in self._cache_directory.glob("*"):
            with suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > _FILE_IDLE_TIMEOUT_SECONDS:
                    path.unlink()


def _touch_body(body: bytes | Path) -> bool:
    """Update a cache file's mtime so that no worker evicts it. Return False if it no longer exists."""
    try:
        if isinstance(body, Path):
            os.utime(body)
    except FileNotFoundError:
        return False
    return True
