"""Conditional fetch and verification of an index's catalogue, shared by the reader and the crawler."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from firsthop.client.discovery import (
    CachedDocument,
    build_conditional_headers,
    create_status_error,
    fetch_discovery,
    get_etag,
)
from firsthop.client.pins import BasePinStore, Pin
from firsthop.core.catalogue import Catalogue, EntriesSummary, check_catalogue_age, verify_catalogue
from firsthop.core.discovery import DiscoveryDocument
from firsthop.core.errors import FileError, Reason, Unauthorized, Unverifiable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.keys import PublicKey
from firsthop.core.limits import Limits
from firsthop.core.urls import parse_origin
from firsthop.net.http import Fetcher


class KeyChange(msgspec.Struct, frozen=True, rename="camel"):
    """The members of a "key-changed" Problem."""

    offered_key: str
    signed: dict[str, str] | None = None
    """The signed string and the signature, if `offered_key` signed the catalogue."""


class CatalogueCacheMetadata(msgspec.Struct, frozen=True):
    """What a conditional fetch needs from the previous one. Stored as JSON, so the field names are fixed."""

    discovery: CachedDocument
    catalogue_url: str
    etag: str | None
    key: str
    protocol_version: str
    generated_at: str
    successor: str | None
    checked: EntriesSummary


@dataclass(frozen=True)
class CatalogueFetchResult:
    """A verified fetch, with the metadata to pass to the next one."""

    discovery: DiscoveryDocument
    pin: Pin
    metadata: CatalogueCacheMetadata
    catalogue: Catalogue | None
    """None if the index returned 304 Not Modified."""
    body: bytes
    changed: bool
    """False if the entries digest equals the cached one, even if the signature is new."""


@dataclass(frozen=True, kw_only=True)
class CatalogueFetcher:
    """Fetches catalogues of up to `max_bytes` and `max_age` seconds, and verifies them against `pins`."""

    fetcher: Fetcher
    pins: BasePinStore
    limits: Limits
    max_age: float | None
    max_bytes: int
    headers: Mapping[str, str] | None = None
    """Sent with the request for the discovery document."""

    async def fetch_catalogue(
        self,
        url: str,
        cached: CatalogueCacheMetadata | None = None,
        *,
        trusted: bool,
        key: PublicKey | None = None,
        token: str | None = None,
    ) -> CatalogueFetchResult:
        """Fetch the discovery document and catalogue of `url`, conditionally if `cached` is given.

        `trusted` allows a private address, and `key` is used instead of the pin. The bearer `token` is sent
        only to the origin of `url`. Raise Unauthorized, Unverifiable, Stale, NotFound or Unavailable.
        """
        discovery, discovery_document = await fetch_discovery(
            self.fetcher,
            url,
            limits=self.limits,
            headers=self.headers,
            trusted=trusted,
            cached=cached.discovery if cached else None,
        )
        catalogue_url = discovery.require_catalogue_url()
        signer = await asyncio.to_thread(self._select_signing_key, url, discovery, key)
        matching_metadata = (
            cached
            if cached and (cached.catalogue_url, cached.key) == (catalogue_url, signer.base64)
            else None
        )
        headers = build_conditional_headers(matching_metadata.etag if matching_metadata else None)
        if token and parse_origin(catalogue_url) == parse_origin(url):
            headers["Authorization"] = f"Bearer {token}"
        response = await self.fetcher.request(
            catalogue_url,
            headers=headers,
            max_bytes=self.max_bytes,
            timeout_seconds=self.limits.catalogue_fetch_seconds,
            trusted_origin=url if trusted else None,
        )
        if response.status == 200:
            catalogue = await asyncio.to_thread(
                self._verify_body, url, response.body, signer, matching_metadata
            )
            metadata = await asyncio.to_thread(
                _build_metadata, discovery_document, catalogue_url, get_etag(response), catalogue
            )
        elif response.status == 304 and matching_metadata and matching_metadata.etag:
            catalogue, metadata = (
                None,
                msgspec.structs.replace(matching_metadata, discovery=discovery_document),
            )
        elif response.status == 401:
            cause = "it rejected the token" if "Authorization" in headers else "it requires a token"
            raise Unauthorized(f"the catalogue at {catalogue_url} is private: {cause}", status=401)
        else:
            raise create_status_error(catalogue_url, response)
        pin = await asyncio.to_thread(self._check_and_record_catalogue, url, discovery, metadata, key)
        changed = cached is None or cached.checked.entries_digest != metadata.checked.entries_digest
        return CatalogueFetchResult(discovery, pin, metadata, catalogue, response.body, changed)

    def _select_signing_key(
        self, url: str, discovery: DiscoveryDocument, configured_key: PublicKey | None
    ) -> PublicKey:
        expected_key = configured_key or self.pins.get_key(url)
        if discovery.key is None:
            state = (
                "was pinned, but no longer advertises a key"
                if expected_key
                else "does not sign its catalogue"
            )
            raise Unverifiable(f"{url} {state}", reason=Reason.UNSIGNED)
        if expected_key and expected_key not in (discovery.key, discovery.successor):
            raise self._reject_key(url, expected_key, discovery.key, discovery.body)
        return expected_key or discovery.key

    def _verify_body(
        self, url: str, body: bytes, key: PublicKey, matching_metadata: CatalogueCacheMetadata | None
    ) -> Catalogue:
        try:
            return verify_catalogue(
                body, key, self.limits, matching_metadata.checked if matching_metadata else None
            )
        except Unverifiable as problem:
            if problem.reason != Reason.KEY_CHANGED or not (change := problem.parse_members(KeyChange)):
                raise
            offered = PublicKey.parse(change.offered_key)
            raise self._reject_key(url, key, offered, msgspec.json.encode(change.signed)) from None

    def _check_and_record_catalogue(
        self,
        url: str,
        discovery: DiscoveryDocument,
        metadata: CatalogueCacheMetadata,
        configured_key: PublicKey | None,
    ) -> Pin:
        if metadata.protocol_version not in discovery.protocol_versions:
            raise Unverifiable(
                f"the catalogue is {metadata.protocol_version}, but the index lists only "
                f"{format_truncated_repr(discovery.protocol_versions)}",
                reason=Reason.UNKNOWN_VERSION,
            )
        check_catalogue_age(metadata.generated_at, self.pins.clock(), self.max_age, self.limits)
        signer = PublicKey.parse(metadata.key)
        try:
            pin = self.pins.record_catalogue(url, signer, metadata.generated_at, metadata.successor)
        except FileError:
            # Only a first contact depends on the write. The rollback check precedes it.
            stored_pin = self.pins.get_pin(url)
            if not (stored_pin or configured_key):
                raise
            pin = stored_pin or Pin(url, metadata.key, metadata.generated_at)
        if (
            configured_key is None and pin.key != metadata.key
        ):  # another process pinned a different key concurrently
            raise self._reject_key(url, pin.public_key, signer, discovery.body)
        return pin

    def _reject_key(self, url: str, expected: PublicKey, offered: PublicKey, document: bytes) -> Unverifiable:
        self.pins.record_rejected_key(url, offered, document)
        return Unverifiable(
            f"{url} now uses the key {offered.base64}, not {expected.base64}. The pin stays until you "
            "accept the new key: ask the index's operator whether it is theirs",
            reason=Reason.KEY_CHANGED,
            pinnedKey=expected.base64,
            offeredKey=offered.base64,
        )


def _build_metadata(
    discovery: CachedDocument, catalogue_url: str, etag: str | None, catalogue: Catalogue
) -> CatalogueCacheMetadata:
    successor = catalogue.successor.base64 if catalogue.successor else None
    version, generated_at = catalogue.protocol_version, catalogue.generated_at
    return CatalogueCacheMetadata(
        discovery,
        catalogue_url,
        etag,
        catalogue.key.base64,
        version,
        generated_at,
        successor,
        catalogue.entries_summary,
    )
