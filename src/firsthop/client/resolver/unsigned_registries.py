"""Reads registries that do not sign: POST /resolve as in the NANDA draft, and nanda-index-v2."""

from contextlib import suppress
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

import msgspec

from firsthop.client.descriptor_checks import Finding
from firsthop.client.resolver.candidates import BindingCandidate, match_response_subject
from firsthop.client.resolver.config import ResolverContext
from firsthop.client.resolver.http import (
    RegistryHttpClient,
    fetch_body,
    parse_error_response,
    parse_json_body,
)
from firsthop.client.resolver.results import Pointer
from firsthop.core.errors import (
    MalformedRequest,
    NotFound,
    Reason,
    Revoked,
    Stale,
    Suspended,
    Unauthorized,
    Unavailable,
    Unverifiable,
)
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.statements import (
    DNS_AID_MEDIA_TYPE,
    AwareDatetime,
    Method,
    NonNegativeInteger,
    normalize_media_type,
    validate_target_url,
)
from firsthop.core.subjects import Subject, parse_subject
from firsthop.core.targets import TARGET_MEDIA_TYPE
from firsthop.descriptors.ai_catalog import read_entry
from firsthop.descriptors.json_documents import JsonObject, as_dict, as_dict_list, decode_json, get_string
from firsthop.descriptors.media_types import AI_CATALOG, canonicalize_media_type

_REGISTRY_TYPES = (AI_CATALOG, "application/vnd.ans-registry+json", "application/ai-registry+json")


class _Authority(msgspec.Struct, rename="camel"):
    type: str = "no"
    issuer: str = ""
    expires_at: AwareDatetime | None = None


class UnsignedTarget(msgspec.Struct, kw_only=True, rename="camel"):
    """A resolution target as the NANDA draft defines it."""

    subject: str
    subject_type: str | None = None
    method: Method = "artifact"
    target_type: str
    target_url: str
    target_digest: str | None = None
    authority: _Authority = msgspec.field(default_factory=_Authority)
    status: str = "active"
    revoked: bool = False
    sequence: NonNegativeInteger | None = None
    valid_from: AwareDatetime | None = None
    expires_at: AwareDatetime | None = None
    successor: str | None = None


def parse_unsigned_targets(document: Any, requested_subject: Subject) -> list[tuple[Subject, UnsignedTarget]]:
    """Parse `document`: an AI Catalog (draft -01), an object with `targets` (draft -02), or bare targets.

    Raises NotFound if it has no target, Unverifiable if one is invalid, and Unavailable if one is signed.
    """
    items = _extract_targets(document)
    if not items:
        raise NotFound(f"no binding for {requested_subject}")
    if any("signatures" in item and "revision" in item for item in items):
        raise Unavailable(
            "its response is signed, but its key could not be read from its discovery document; "
            "try again, or pass --index-key",
            reason=Reason.NO_KEY,
        )
    try:
        targets = msgspec.convert(items, list[UnsignedTarget])
        for target in targets:
            target.target_type = normalize_media_type(target.target_type)
            validate_target_url(target.target_url, target.target_type)
    except (ValueError, MalformedRequest) as error:
        raise Unverifiable(f"it contains a malformed target: {error}", reason=Reason.MALFORMED) from None
    return [
        (match_response_subject(requested_subject, target.subject, target.subject_type), target)
        for target in targets
    ]


def _extract_targets(document: Any) -> list[JsonObject]:
    if isinstance(document, list):
        return as_dict_list(document)
    if isinstance(document, dict):
        if isinstance(document.get("targets"), list):
            return as_dict_list(document["targets"])
        if isinstance(document.get("entries"), list):
            return [
                data if isinstance(data := entry.get("data", entry.get("inline")), dict) else entry
                for entry in as_dict_list(document["entries"])
                if get_string(entry, "type", "mediaType") in ("", TARGET_MEDIA_TYPE)
            ]
        if "targetUrl" in document:
            return [document]
    raise Unverifiable("it has neither `entries` nor `targets`", reason=Reason.MALFORMED)


def select_unsigned_candidates(
    targets: list[tuple[Subject, UnsignedTarget]], index: str, now: float, ttl: float
) -> tuple[BindingCandidate, ...]:
    """Return the `targets` that are active and valid at `now`.

    If none is, raises Revoked, Suspended, NotFound or Stale.
    """
    candidates = tuple(
        BindingCandidate(
            subject=subject,
            pointer=Pointer(target.method, target.target_type, target.target_url, target.target_digest),
            ttl=ttl,
            expires_at=_get_expiry_time(target),
            successor=target.successor,
            asserted=(Finding("binding", index, f"unsigned; it claims {target.authority.type} evidence"),),
        )
        for subject, target in targets
        if _get_status(target) == "active" and _get_start_time(target) <= now < _get_expiry_time(target)
    )
    if candidates:
        return candidates
    subject, first_target = targets[0]
    members: JsonObject = {
        "successor": first_target.successor,
        "targets": [{"status": _get_status(target), "targetUrl": target.target_url} for _, target in targets],
    }
    if any(_get_status(target) == "revoked" for _, target in targets):
        raise Revoked(f"the binding of {subject} was revoked", **members)
    if first_target.status == "suspended":
        raise Suspended(f"the binding of {subject} is suspended", **members)
    if first_target.status == "pending":
        raise NotFound(f"the binding of {subject} is not proved yet")
    detail = f"the binding of {subject} is inactive or outside its validity period"
    raise Stale(detail, reason=Reason.EXPIRED, **members)


def _get_status(target: UnsignedTarget) -> str:
    return "revoked" if target.revoked else target.status


def _get_start_time(target: UnsignedTarget) -> float:
    return target.valid_from.timestamp() if target.valid_from else 0


def _get_expiry_time(target: UnsignedTarget) -> float:
    expiries = (target.expires_at, target.authority.expires_at)
    return min((expiry.timestamp() for expiry in expiries if expiry), default=float("inf"))


class NandaV2Client:
    """Looks up subjects at the nanda-index-v2 server `index`.

    That server returns a domain's only record for every agent name, so each record's identifier is checked.
    """

    def __init__(self, index: str, http: RegistryHttpClient, context: ResolverContext) -> None:
        self._index, self._http, self._context = index, http, context

    async def lookup_subject(self, subject: Subject) -> BindingCandidate:
        """Return the binding of `subject`, or its domain's binding of a container.

        Raises NotFound, Suspended, Unverifiable for an invalid record, or the Problem of a failed request.
        """
        try:
            record = await self._fetch_record(subject)
        except NotFound:
            if not subject.bare:
                raise
            subject = subject.with_type("email")  # The domain is unknown, so x@y is an email address.
            record = await self._fetch_record(subject)
        try:
            owner, pointer = await self._extract_pointer(subject.with_type(subject.type), record)
            validate_target_url(pointer.target_url, pointer.target_type)
        except (MalformedRequest, ValueError) as error:
            detail = f"its record for {subject} is malformed: {error}"
            raise Unverifiable(detail, reason=Reason.MALFORMED) from None
        claim = Finding("binding", self._index, "an unsigned nanda-index-v2 record")
        ttl = self._context.limits.direct_cache
        return BindingCandidate(subject=owner, pointer=pointer, ttl=ttl, asserted=(claim,))

    async def _fetch_record(self, subject: Subject) -> JsonObject:
        for locator in _list_locators(subject):
            path = f"/api/v1/resolve?locator={quote(locator, safe=':@')}"
            response = await self._http.send_request(path, {})
            document = as_dict(parse_json_body(response))
            if response.status == 404:
                break
            if response.status == 200:
                if record := as_dict(document.get("entry") or document.get("index_record")):
                    return record
                raise Unverifiable("it has neither `entry` nor `index_record`", reason=Reason.MALFORMED)
            if document.get("error") != "invalid_locator":
                raise parse_error_response(response)
        raise NotFound(f"no binding for {subject}")

    async def _extract_pointer(self, subject: Subject, record: JsonObject) -> tuple[Subject, Pointer]:
        """Return the owner of `record` (`subject` or its domain) and the pointer to follow."""
        extension = as_dict(as_dict(record.get("extensions")).get("org.projectnanda"))
        if (status := get_string(record | extension, "status")) not in ("", "active"):
            error_type = Suspended if status == "suspended" else NotFound
            raise error_type(f"the record is {format_truncated_repr(status)}")
        media_type = canonicalize_media_type(get_string(record, "media_type", "type") or AI_CATALOG)
        url = get_string(record, "registry_url", "url")
        identifier = get_string(record, "identifier", "domain")
        is_container = media_type in (*_REGISTRY_TYPES, DNS_AID_MEDIA_TYPE)
        if _matches_subject(identifier, subject):
            owner = subject
        elif is_container and _matches_subject(identifier, subject.anchor):
            owner = subject.anchor
        else:
            raise NotFound(f"no binding for {subject}: the record is for {format_truncated_repr(identifier)}")
        if media_type == DNS_AID_MEDIA_TYPE and subject.anchor.type == "domain":
            return subject.anchor, Pointer("artifact", media_type, f"dns:_index._agents.{subject.domain}")
        # Newer servers return the URL of a catalog, and older ones the base URL of an API.
        if media_type not in _REGISTRY_TYPES or "url" in record or urlsplit(url).path.endswith(".json"):
            return owner, Pointer("artifact", media_type, url)
        validate_target_url(url, media_type)
        if subject.type == "agent-name":
            return subject, await self._fetch_agent_pointer(subject, url.rstrip("/"))
        return owner, Pointer("artifact", AI_CATALOG, url.rstrip("/") + "/.well-known/ai-catalog.json")

    async def _fetch_agent_pointer(self, subject: Subject, base_url: str) -> Pointer:
        """Look up `subject` in the organization's own registry at `base_url` (the second hop)."""
        name = subject.name.rpartition("@")[0]
        url = f"{base_url}/agents/{quote(name, safe='')}"
        try:
            body = await fetch_body(self._context, url)
        except (MalformedRequest, Unauthorized) as error:
            raise Unavailable(error.detail, reason=error.reason) from None
        entry = read_entry(decode_json(body, self._context.limits)[0])
        if entry.identifier.lower() != name and not _matches_subject(entry.identifier, subject):
            raise Unverifiable(
                f"{base_url} returned {format_truncated_repr(entry.identifier)}, not {subject}",
                reason=Reason.WRONG_SUBJECT,
            )
        return Pointer("artifact", entry.type, urljoin(url, entry.url) if entry.url else "", entry.digest)


def _list_locators(subject: Subject) -> list[str]:
    """Return the locators of `subject`: the urn:ai form, then the urn:air form that newer servers require."""
    name = quote(subject.name.rpartition("@")[0], safe="+")
    if subject.type == "domain":
        return [f"urn:ai:domain:{subject.name}", f"urn:air:{subject.name}:catalog:root"]
    if subject.type == "agent-name":
        return [f"urn:ai:domain:{subject.domain}:agent:{name}", f"urn:air:{subject.domain}:agent:{name}"]
    if subject.type == "email":
        return [
            f"urn:ai:email:{subject.name}",
            f"urn:air:host39.org:personal:{quote(subject.name, safe='@+')}",
        ]
    return [subject.name] if subject.type == "urn" else []


def _matches_subject(identifier: str, subject: Subject) -> bool:
    with suppress(MalformedRequest):
        return identifier in _list_locators(subject) or parse_subject(identifier) == subject
    return False
