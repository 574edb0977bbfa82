"""Runs the conformance checks, with at most five GET or HEAD requests."""

import asyncio
import time
from contextlib import aclosing
from pathlib import Path
from typing import Any

from firsthop.client.conformance.catalogue import ParsedCatalogue, check_catalogue
from firsthop.client.conformance.discovery import UNSIGNED, check_discovery
from firsthop.client.conformance.findings import PASS, CheckResult, Report, check_condition, check_https_url
from firsthop.client.conformance.signature import PROFILE_CHECKS, check_signature
from firsthop.client.discovery import build_conditional_headers, create_status_error, get_etag, locate_index
from firsthop.client.pins import PinStore
from firsthop.core import strict_json
from firsthop.core.discovery import parse_optional_key
from firsthop.core.errors import Problem
from firsthop.core.formatting import Clock, format_truncated_repr
from firsthop.core.keys import PublicKey
from firsthop.core.limits import DEFAULT_LIMITS, Limits
from firsthop.core.urls import DEPLOYED_DISCOVERY_PATH, DISCOVERY_PATH, normalize_index_url
from firsthop.net.http import Fetcher, HttpResponse
from firsthop.net.policy import NetworkPolicy


async def check_index(
    index: str,
    *,
    network: NetworkPolicy | None = None,
    home: Path | None = None,
    limits: Limits = DEFAULT_LIMITS,
    clock: Clock = time.time,
) -> Report:
    """Check an index against the discovery draft. No pin is created or changed.

    Args:
        index: The index's base URL or domain. It may be a private address.
        network: DNS, TLS and private-address settings.
        home: The client state directory, used instead of FIRSTHOP_HOME.
        limits: Size limits and timeouts.
        clock: Returns the current Unix time.

    Raises:
        MalformedRequest: `index` is invalid.
        Unavailable: The index cannot be reached.
    """
    async with aclosing(Fetcher(network or NetworkPolicy(), limits)) as fetcher:
        url = await locate_index(fetcher.dns, index)
        checker = _HttpChecker(fetcher, url, normalize_index_url(index), limits)
        if (document := await checker.fetch_discovery()) is not None:
            catalogue = await checker.fetch_catalogue(document)
            checker.results["rotation"] = _check_rotation(PinStore(home).get_key(url), document)
            checker.results |= await asyncio.to_thread(_check_documents, document, catalogue, clock())
    return Report.from_results(url, checker.results)


class _HttpChecker:
    def __init__(self, fetcher: Fetcher, url: str, trusted_origin: str, limits: Limits) -> None:
        self._fetcher, self._url, self._trusted_origin, self._limits = fetcher, url, trusted_origin, limits
        self.results = {"https": check_https_url(url)}

    async def fetch_discovery(self) -> dict[str, Any] | None:
        """Fall back to the deployed path, so that a hub's report covers the remaining requirements too."""
        if self.results["https"][0] == "fail":
            return None
        response = await self._send_request(self._url + DISCOVERY_PATH)
        self.results["well-known"] = PASS
        if response.status != 200:
            detail = create_status_error(response.url, response).detail
            response = await self._send_request(self._url + DEPLOYED_DISCOVERY_PATH)
            fallback_note = f"; {DEPLOYED_DISCOVERY_PATH} is tested instead" * (response.status == 200)
            self.results["well-known"] = "fail", detail + fallback_note
            if not fallback_note:
                return None
        media_type = _get_media_type(response)
        self.results["media-type"] = check_condition(media_type == "application/json", media_type or None)
        self.results["head"] = await self._check_head_request(response)
        self.results["conditional"] = await self._check_conditional_request(response)
        try:
            document, _ = strict_json.decode_document(response.body, self._limits.json_depth)
        except ValueError as error:
            self.results["discovery-json"] = "fail", str(error)
            return None
        self.results["discovery-json"] = check_condition(isinstance(document, dict), document)
        return document if isinstance(document, dict) else None

    async def fetch_catalogue(self, document: dict[str, Any]) -> ParsedCatalogue | None:
        url, limits = document.get("catalogue_url", document.get("manifest_url")), self._limits
        if not isinstance(url, str):
            return None
        try:
            response = await self._fetcher.request(
                url,
                max_bytes=limits.catalogue_bytes,
                timeout_seconds=limits.catalogue_fetch_seconds,
                trusted_origin=self._trusted_origin,
            )
            if response.status != 200:
                raise create_status_error(url, response)
        except Problem as problem:
            self.results["retrieval"] = "fail", problem.detail
            return None
        self.results |= {"retrieval": PASS, "catalogue-json": PASS}
        try:
            return await asyncio.to_thread(ParsedCatalogue.from_bytes, response.body, limits)
        except (ValueError, RecursionError) as error:
            self.results["catalogue-json"] = "fail", str(error)
            return None

    async def _send_request(
        self, url: str, method: str = "GET", headers: dict[str, str] | None = None
    ) -> HttpResponse:
        return await self._fetcher.request(
            url,
            method=method,
            headers=headers,
            max_bytes=self._limits.discovery_bytes,
            trusted_origin=self._trusted_origin,
        )

    async def _check_head_request(self, get_response: HttpResponse) -> CheckResult:
        try:
            response = await self._send_request(get_response.url, "HEAD")
        except Problem as problem:
            return "fail", problem.detail
        if response.status != 200:
            return "fail", f"it answered HTTP {response.status}"
        if _get_media_type(response) != _get_media_type(get_response):
            return (
                "warning",
                f"its media type is {format_truncated_repr(_get_media_type(response))}, unlike that of GET",
            )
        return PASS

    async def _check_conditional_request(self, get_response: HttpResponse) -> CheckResult:
        last_modified = get_response.headers.get("last-modified")
        headers = build_conditional_headers(get_etag(get_response)) or (
            {"If-Modified-Since": last_modified} if last_modified else None
        )
        if headers is None:
            return "warning", "it has neither an ETag nor a Last-Modified"
        try:
            response = await self._send_request(get_response.url, headers=headers)
        except Problem as problem:
            return "warning", problem.detail
        if response.status == 304:
            return PASS
        return "warning", f"{next(iter(headers))} got HTTP {response.status}, not 304"


def _get_media_type(response: HttpResponse) -> str:
    return response.headers.get("content-type", "").partition(";")[0].strip().lower()


def _check_documents(
    document: dict[str, Any], catalogue: ParsedCatalogue | None, now: float
) -> dict[str, CheckResult]:
    has_signature = "signature" in catalogue.head if catalogue else "signer_public_key" in document
    signed = has_signature or "signature_profile" in document
    results = check_discovery(document, signed=signed)
    if catalogue:
        results |= check_catalogue(catalogue, document.get("protocol_versions"), now)
        if signed:
            results |= check_signature(catalogue, document)
        else:
            results |= dict.fromkeys(("signature-object", *PROFILE_CHECKS), UNSIGNED)
    return results


def _check_rotation(pinned_key: PublicKey | None, document: dict[str, Any]) -> CheckResult:
    if pinned_key is None:
        return "not-applicable", "you have no pin for this index"
    if pinned_key in (
        parse_optional_key(document.get(name)) for name in ("signer_public_key", "successor_public_key")
    ):
        return PASS
    return "warning", f"{pinned_key.base64} is gone, so readers that pinned it refuse this index"
