"""Fetches descriptors at URLs that strangers chose: one guarded GET, with a rate for each host."""

import asyncio
import hashlib
from collections import Counter
from time import monotonic
from typing import NamedTuple

from firsthop.client.descriptor_fetch import convert_status_to_error
from firsthop.core.errors import MalformedRequest, RateLimited, Reason, Unverifiable
from firsthop.core.statements import normalize_target_url
from firsthop.core.subjects import Subject
from firsthop.core.urls import parse_origin
from firsthop.descriptors.media_types import KINDS, canonicalize_media_type, get_descriptor_kind
from firsthop.descriptors.model import Descriptor
from firsthop.descriptors.read import read_descriptor
from firsthop.index.context import Index
from firsthop.index.listings.entries import ListingContent, create_listing_content
from firsthop.net.http import Fetcher
from firsthop.store.listing_fetch_store import FetchState

_MAX_VALIDATOR_LENGTH = 256


class FetchedDescriptor(NamedTuple):
    """A descriptor, the entries that a listing of it has, and its cache validators."""

    descriptor: Descriptor
    content: ListingContent
    etag: str | None
    last_modified: str | None
    body_digest: str


class DescriptorReader:
    """Reads descriptors from public addresses, and from the `listing_networks` of `index`."""

    def __init__(self, index: Index) -> None:
        self._limits = index.limits
        self._fetcher = Fetcher(index.settings.listing_network, index.limits)
        self._window, self._request_counts = 0, Counter[str]()

    def reserve_request(self, url: str) -> bool:
        """Count a request to the host of `url`. Return False if the host has had its share this second."""
        if (window := int(monotonic())) != self._window:
            self._window, self._request_counts = window, Counter()
        host = parse_origin(url)[1]
        self._request_counts[host] += 1
        return self._request_counts[host] <= self._limits.listing_fetches_per_second

    async def preview_descriptor(
        self, subject: Subject, url: str, target_type: str | None = None
    ) -> FetchedDescriptor:
        """Return what a listing of `url` by `subject` would make public. Nothing is stored.

        With no `target_type`, any descriptor is accepted. Raises RateLimited over the host's rate, and
        otherwise as `fetch_descriptor` does.
        """
        url = normalize_target_url(url, target_type or "")
        if not self.reserve_request(url):
            raise RateLimited("too many descriptors were requested from that host; try again", retryAfter=1)
        fetched = await self.fetch_descriptor(subject, url, target_type)
        assert fetched
        return fetched

    async def fetch_descriptor(
        self,
        subject: Subject,
        url: str,
        target_type: str | None,
        target_digest: str | None = None,
        previous: FetchState | None = None,
    ) -> FetchedDescriptor | None:
        """Return the descriptor at `url`, or None if it is that of `previous`. Call `reserve_request` first.

        Raises a Problem if it is unreachable, invalid or empty, or has another type or digest.
        """
        if previous and not (previous.body_digest and target_digest in (None, previous.body_digest)):
            previous = None
        validators = (
            {"If-None-Match": previous.etag, "If-Modified-Since": previous.last_modified} if previous else {}
        )
        headers = {"Accept": f"{target_type or ', '.join(KINDS)}, application/json, application/*;q=0.5"}
        headers |= {name: value for name, value in validators.items() if value}
        response = await self._fetcher.request(url, headers=headers, max_bytes=self._limits.descriptor_bytes)
        if previous and response.status == 304:
            return None
        if response.status != 200:
            raise convert_status_to_error(response)
        body_digest = "sha256:" + hashlib.sha256(response.body).hexdigest()
        if target_digest not in (None, body_digest):
            raise Unverifiable(
                f"{url} has the digest {body_digest}, not the binding's targetDigest",
                reason=Reason.DIGEST_MISMATCH,
            )
        descriptor, content = await asyncio.to_thread(
            self._parse_body, response.body, subject, url, target_type
        )
        etag, last_modified = (
            _sanitize_validator(response.headers.get(name)) for name in ("ETag", "Last-Modified")
        )
        return FetchedDescriptor(descriptor, content, etag, last_modified, body_digest)

    async def aclose(self) -> None:
        """Close the HTTP connections."""
        await self._fetcher.aclose()

    def _parse_body(
        self, body: bytes, subject: Subject, url: str, target_type: str | None
    ) -> tuple[Descriptor, ListingContent]:
        descriptor = read_descriptor(body, self._limits)
        if target_type and descriptor.media_type != canonicalize_media_type(target_type):
            raise Unverifiable(
                f"{url} should be of the kind {get_descriptor_kind(target_type)}, not {descriptor.kind}",
                reason=Reason.WRONG_TYPE,
            )
        content = create_listing_content(descriptor, subject, url, self._limits)
        if not content.entries:
            raise MalformedRequest(f"{url} describes no agent, skill or tool", reason=Reason.UNRELATED)
        return descriptor, content


def _sanitize_validator(value: str | None) -> str | None:
    is_valid = value and len(value) <= _MAX_VALIDATOR_LENGTH and value.isascii() and value.isprintable()
    return value if is_valid else None
