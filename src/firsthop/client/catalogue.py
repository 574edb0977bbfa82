"""Reads and verifies catalogues, and caches the last verified copy of each."""

import asyncio
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal, Self

import msgspec

from firsthop.client.catalogue_fetch import CatalogueCacheMetadata, CatalogueFetcher, CatalogueFetchResult
from firsthop.client.home_database import READ_ONLY_ERRNOS, HomeDatabase
from firsthop.client.pins import PinStore, create_not_pinned_error
from firsthop.client.state import get_file_stem, get_home_directory
from firsthop.client.sync import SyncClient, create_sync_method
from firsthop.client.withdrawals import WithdrawalStore
from firsthop.core.catalogue import Catalogue, check_catalogue_age, verify_catalogue
from firsthop.core.errors import FileError, NotFound, Unverifiable
from firsthop.core.formatting import Clock
from firsthop.core.keys import PublicKey
from firsthop.core.limits import DEFAULT_LIMITS, Limits
from firsthop.core.urls import normalize_index_url
from firsthop.files import write_atomically
from firsthop.net.http import Fetcher
from firsthop.net.policy import NetworkPolicy

Key = PublicKey | str
"""A public key, or its base64 or did:key encoding."""


class AsyncCatalogueReader:
    """Fetches catalogues and verifies them against pinned keys.

    Verification proves key continuity. It proves neither the signer's identity nor any entry's
    accuracy.

    Args:
        max_age: Maximum catalogue age in seconds, by default `limits.catalogue_max_age`. None accepts any.
        network: DNS, TLS and private-address settings.
        home: The client state directory, used instead of FIRSTHOP_HOME.
        limits: Size limits and timeouts.
        clock: Returns the current Unix time.
    """

    def __init__(
        self,
        *,
        max_age: float | Literal["default"] | None = "default",
        network: NetworkPolicy | None = None,
        home: Path | None = None,
        limits: Limits = DEFAULT_LIMITS,
        clock: Clock = time.time,
    ) -> None:
        self.pins = PinStore(home, clock)
        self._home = get_home_directory(home)
        self._cache_directory = self._home / "catalogues"
        self._catalogue_fetcher = CatalogueFetcher(
            fetcher=Fetcher(network or NetworkPolicy(), limits),
            pins=self.pins,
            limits=limits,
            max_age=limits.catalogue_max_age if max_age == "default" else max_age,
            max_bytes=limits.catalogue_bytes,
        )

    async def read(
        self, index: str, key: Key | None = None, *, trusted: bool = True, token: str | None = None
    ) -> Catalogue:
        """Fetch, verify and cache an index's catalogue. The first successful read pins its key.

        Args:
            index: The index's base URL.
            key: The expected signing key, used instead of the pin.
            trusted: Pass False for a URL from a third party, so that a private address is rejected.
            token: The token of a private catalogue. It is sent only to the origin of `index`.

        Raises:
            Unauthorized: The catalogue is private, and `token` is missing or wrong.
            Unverifiable: A document or signature is invalid, or the key changed.
            Stale: The catalogue is too old, dated in the future, or a rollback.
            NotFound: The host has no discovery document.
            Unavailable: A request failed.
        """
        url, configured_key = normalize_index_url(index), _to_public_key(key) if key else None
        result = await self._catalogue_fetcher.fetch_catalogue(
            url, self._read_metadata(url), trusted=trusted, key=configured_key, token=token
        )
        while not (catalogue := await asyncio.to_thread(self._store_or_load_catalogue, url, result)):
            result = await self._catalogue_fetcher.fetch_catalogue(
                url, trusted=trusted, key=configured_key, token=token
            )
        return catalogue

    async def stored(self, index: str, key: Key | None = None) -> Catalogue:
        """Verify and return the copy that the last `read` cached, without network access.

        Args:
            index: The index's base URL.
            key: The expected signing key, used instead of the pin.

        Raises:
            NotFound: There is no pin or no cached copy.
            Unverifiable: The cached copy fails verification.
            Stale: The cached copy is too old, or a rollback.
        """
        url = normalize_index_url(index)
        signer = _to_public_key(key) if key else self.pins.get_key(url)
        if signer is None:
            raise create_not_pinned_error(url)
        try:
            body = await asyncio.to_thread(self._get_cache_path(url, ".json").read_bytes)
        except FileNotFoundError:
            raise NotFound(f"no catalogue of {url} is stored; read it online first") from None
        catalogue = await self.verify(body, signer)
        successor = catalogue.successor.base64 if catalogue.successor else None
        with suppress(FileError):
            self.pins.record_catalogue(url, signer, catalogue.generated_at, successor)
        return catalogue

    async def verify(self, body: bytes, key: Key) -> Catalogue:
        """Verify a catalogue that the caller already has. No pin is read or changed.

        Args:
            body: The catalogue's JSON bytes.
            key: The expected signing key.

        Raises:
            Unverifiable: The document or its signature is invalid.
            Stale: The catalogue is too old, or dated in the future.
        """
        limits = self._catalogue_fetcher.limits
        catalogue = await asyncio.to_thread(verify_catalogue, body, _to_public_key(key), limits)
        check_catalogue_age(
            catalogue.generated_at, self.pins.clock(), self._catalogue_fetcher.max_age, limits
        )
        return catalogue

    def forget(self, index: str) -> None:
        """Delete the pin, the cached catalogue and the stored withdrawals of `index`.

        Raises NotFound if there is neither a pin nor a withdrawal.
        """
        url = normalize_index_url(index)
        for suffix in (".memo", ".json"):
            self._get_cache_path(url, suffix).unlink(missing_ok=True)
        with closing(HomeDatabase(self._home)) as database:
            withdrawal_count = WithdrawalStore(database).delete_by_index(url)
        try:
            self.pins.delete_pin(url)
        except NotFound:
            if not withdrawal_count:  # A resolver with `index_key` stores withdrawals but no pin.
                raise

    async def aclose(self) -> None:
        """Close the HTTP connections."""
        await self._catalogue_fetcher.fetcher.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _get_cache_path(self, url: str, suffix: str) -> Path:
        return self._cache_directory / (get_file_stem(url) + suffix)

    def _write_cache_file(self, url: str, suffix: str, content: bytes) -> None:
        try:
            with write_atomically(self._get_cache_path(url, suffix)) as file:
                file.write(content)
        except OSError as error:
            if error.errno not in READ_ONLY_ERRNOS:
                raise

    def _read_metadata(self, url: str) -> CatalogueCacheMetadata | None:
        with suppress(FileNotFoundError, NotADirectoryError, ValueError):
            return msgspec.json.decode(
                self._get_cache_path(url, ".memo").read_bytes(), type=CatalogueCacheMetadata
            )
        return None

    def _store_or_load_catalogue(self, url: str, result: CatalogueFetchResult) -> Catalogue | None:
        """Cache a new catalogue, or load the cached one after a 304. Return None if that is unusable."""
        metadata, catalogue = result.metadata, result.catalogue
        if catalogue:
            self._write_cache_file(url, ".json", result.body)
        else:
            try:
                body = self._get_cache_path(url, ".json").read_bytes()
                catalogue = verify_catalogue(
                    body, _to_public_key(metadata.key), self._catalogue_fetcher.limits, metadata.checked
                )
            except FileNotFoundError, Unverifiable:
                return None
            if (catalogue.generated_at, catalogue.entries_digest) != (
                metadata.generated_at,
                metadata.checked.entries_digest,
            ):
                return None
        if metadata != self._read_metadata(url):
            self._write_cache_file(url, ".memo", msgspec.json.encode(metadata))
        return catalogue


class CatalogueReader(SyncClient[AsyncCatalogueReader]):
    """Synchronous `AsyncCatalogueReader`, with the same arguments and methods."""

    def __init__(
        self,
        *,
        max_age: float | Literal["default"] | None = "default",
        network: NetworkPolicy | None = None,
        home: Path | None = None,
        limits: Limits = DEFAULT_LIMITS,
        clock: Clock = time.time,
    ) -> None:
        super().__init__(
            AsyncCatalogueReader(max_age=max_age, network=network, home=home, limits=limits, clock=clock)
        )
        self.pins = self._client.pins

    read = create_sync_method(AsyncCatalogueReader.read)
    stored = create_sync_method(AsyncCatalogueReader.stored)
    verify = create_sync_method(AsyncCatalogueReader.verify)

    def forget(self, index: str) -> None:
        """See `AsyncCatalogueReader.forget` for `index` and the exceptions."""
        self._client.forget(index)


def _to_public_key(key: Key) -> PublicKey:
    return PublicKey.parse(key) if isinstance(key, str) else key
