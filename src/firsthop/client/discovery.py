"""Locates an index through DNS, and fetches its discovery document from either well-known path."""

from collections.abc import Mapping
from typing import NamedTuple

from firsthop.core.discovery import DiscoveryDocument, parse_discovery
from firsthop.core.errors import MalformedRequest, NotFound, Reason, Unavailable, Unverifiable
from firsthop.core.limits import DEFAULT_LIMITS, Limits
from firsthop.core.urls import (
    DEPLOYED_DISCOVERY_PATH,
    DISCOVERY_PATH,
    is_loopback,
    normalize_host_name,
    normalize_index_url,
)
from firsthop.net.dns import DnsClient
from firsthop.net.http import Fetcher, HttpResponse


class CachedDocument(NamedTuple):
    """A response body with the ETag that revalidates it."""

    url: str
    etag: str | None
    body: bytes


async def fetch_discovery(
    fetcher: Fetcher,
    index_url: str,
    *,
    limits: Limits = DEFAULT_LIMITS,
    headers: Mapping[str, str] | None = None,
    trusted: bool = True,
    cached: CachedDocument | None = None,
) -> tuple[DiscoveryDocument, CachedDocument]:
    """Return the parsed and the raw discovery document, revalidating `cached` if it is given.

    `trusted` allows a private address. Raise NotFound if the host has no document, Unverifiable if it
    is invalid, and Unavailable if a request fails.
    """
    urls = [index_url + DISCOVERY_PATH, index_url + DEPLOYED_DISCOVERY_PATH]
    first_error = None
    for url in urls:
        cached_copy = cached if cached and cached.url == url and cached.etag else None
        response = await fetcher.request(
            url,
            headers={**(headers or {}), **build_conditional_headers(cached_copy and cached_copy.etag)},
            max_bytes=limits.discovery_bytes,
            trusted_origin=index_url if trusted else None,
        )
        if response.status == 200:
            return parse_discovery(response.body, limits), CachedDocument(
                url, get_etag(response), response.body
            )
        if response.status == 304 and cached_copy:
            return parse_discovery(cached_copy.body, limits), cached_copy
        if response.status not in (404, 410):
            first_error = first_error or create_status_error(url, response)
            # Static hosts return 403 for a missing file, so try the other path.
            if response.status != 403:
                break
    raise first_error or NotFound(
        f"{index_url} is not an index: there is nothing at {' or '.join(urls)}", reason=Reason.NO_DISCOVERY
    )


def build_conditional_headers(etag: str | None) -> dict[str, str]:
    """Return the If-None-Match header for `etag`, or no header if it is None."""
    return {"If-None-Match": etag} if etag else {}


def get_etag(response: HttpResponse) -> str | None:
    """Return the ETag of `response` if it is safe to store and to send in a header."""
    etag = response.headers.get("etag")
    return etag if etag and etag.isascii() and etag.isprintable() and len(etag) <= 256 else None


def create_status_error(url: str, response: HttpResponse) -> Unavailable:
    """Return the error for an unexpected HTTP status from `url`."""
    hint = "; redirects are not followed" if response.status in (301, 302, 303, 307, 308) else ""
    return Unavailable(f"{url} answered HTTP {response.status}{hint}", reason=Reason.HTTP_STATUS)


async def locate_index(dns: DnsClient, text: str) -> str:
    """Return the base URL of the index that `text` names.

    A domain is looked up as SVCB at `_index._agents`. A URL, or a domain with no such record, is only
    normalized. Raise MalformedRequest for invalid `text`, Unavailable if DNS fails, and Unverifiable if
    the record points outside the domain.
    """
    literal_url = normalize_index_url(text)
    try:
        domain = normalize_host_name(text.strip())
    except MalformedRequest:
        return literal_url
    if is_loopback(domain):
        return literal_url
    from firsthop.client.dns_aid import lookup_services

    try:
        record, *_ = await lookup_services(
            dns, f"_index._agents.{domain}", domain, well_known="agent-marketplace"
        )
    except NotFound as problem:
        if problem.reason == Reason.OFF_DOMAIN:
            raise Unverifiable(f"{problem}. To use that index, pass its URL", reason=problem.reason) from None
        return literal_url
    descriptor_url = record.descriptor_url
    return (
        normalize_index_url(descriptor_url)
        if descriptor_url and descriptor_url.endswith(DISCOVERY_PATH)
        else literal_url
    )
