"""Reads a target before it is published, to infer or confirm its media type."""

import msgspec

from firsthop.client.descriptor_fetch import fetch_document
from firsthop.core.errors import MalformedRequest, Problem, Reason
from firsthop.core.limits import Limits
from firsthop.core.statements import DNS_AID_MEDIA_TYPE, normalize_media_type, normalize_target_url
from firsthop.descriptors.json_documents import check_digest
from firsthop.descriptors.media_types import AI_CATALOG, DID_DOCUMENT, get_descriptor_kind
from firsthop.descriptors.model import Descriptor, get_endpoint_warnings
from firsthop.descriptors.read import read_descriptor
from firsthop.net.http import Fetcher
from firsthop.net.policy import NetworkPolicy

_LIMITS = Limits(fetch_seconds=3)  # a target that is not deployed yet must not stall a script


class TargetCheck(msgspec.Struct, frozen=True):
    """The given or inferred media type of a target, and what would stop a resolver from using it."""

    target_type: str
    """Empty if none was given and the target was not fetched."""
    warnings: tuple[str, ...] = ()


async def check_target(
    target: str,
    target_type: str | None,
    network: NetworkPolicy,
    *,
    target_digest: str | None = None,
    fetch: bool = True,
) -> TargetCheck:
    """Read `target` under `network`, as a resolver would, unless `fetch` is false.

    Raises MalformedRequest if an argument is invalid or the descriptor contradicts `target_type`. If
    `target_type` is None, also raises the Problem that prevents its inference.
    """
    is_dns_uri = target.strip()[:4].lower() == "dns:"
    given_type = (
        normalize_media_type(target_type) if target_type else DNS_AID_MEDIA_TYPE if is_dns_uri else ""
    )
    url = normalize_target_url(target, given_type)
    if is_dns_uri or not fetch:
        return TargetCheck(given_type)
    expected_kind = get_descriptor_kind(given_type)
    is_opaque = bool(given_type) and expected_kind is None
    fetcher = Fetcher(network, _LIMITS)
    try:
        body = (await fetch_document(fetcher, url, _LIMITS.descriptor_bytes)).body
        descriptor = None if is_opaque else read_descriptor(body, _LIMITS)
    except Problem as problem:
        detail = f"the target {url} could not be read: {problem.detail}"
        if not given_type:
            advice = "To publish it before it is deployed, give --target-type"
            raise type(problem)(f"{detail}. {advice}", reason=problem.reason) from None
        return TargetCheck(given_type, () if is_opaque and problem.reason == Reason.TOO_LARGE else (detail,))
    finally:
        await fetcher.aclose()
    if descriptor and expected_kind not in (None, descriptor.kind):
        raise MalformedRequest(
            f"{url} is {descriptor.media_type}, not {given_type}, so resolvers would refuse it. Correct or "
            "omit --target-type; if the document is about to change, add --no-fetch",
            reason=Reason.WRONG_TYPE,
        )
    inferred_type = descriptor.media_type if descriptor else ""
    return TargetCheck(given_type or inferred_type, _list_warnings(url, body, descriptor, target_digest))


def _list_warnings(
    url: str, body: bytes, descriptor: Descriptor | None, digest: str | None
) -> tuple[str, ...]:
    warnings = []
    if descriptor and descriptor.media_type not in (AI_CATALOG, DID_DOCUMENT) and not descriptor.endpoint:
        warnings += [f"{url}: {warning}" for warning in get_endpoint_warnings(descriptor.endpoints)]
    if digest:
        try:
            check_digest(digest, body, url)
        except Problem as problem:
            warnings.append(problem.detail)
    return tuple(warnings)
