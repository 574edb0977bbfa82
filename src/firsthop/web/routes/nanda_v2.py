"""GET /api/v1/resolve, compatible with nanda-index-v2 and its newer upstream. Listing is not supported."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import msgspec

from firsthop.core.errors import MalformedRequest, NotFound, Problem
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.statements import DNS_AID_MEDIA_TYPE
from firsthop.core.subjects import Subject, parse_subject
from firsthop.core.targets import ATTESTATION, ResolveRequest, Target, decode_stored_target
from firsthop.web.http import Request, Response, Route, build_json_response, build_problem_response
from firsthop.web.services import WebServices

_DIRECTORY_MEDIA_TYPES = (
    "application/ai-catalog+json",
    "application/ai-registry+json",
    "application/vnd.ans-registry+json",
)
_ERROR_NAMES = {400: "invalid_locator", 404: "not_found", 429: "RATE_LIMITED"}


class LocatorQuery(msgspec.Struct):
    """The URN to resolve."""

    locator: str


def create_nanda_routes(services: WebServices) -> list[Route]:
    """Return the route that resolves a URN to a nanda-index-v2 IndexRecord."""
    lookup = services.rate_limited_lookup

    async def find_targets(request: Request, subject: Subject) -> list[Target]:
        entries = await lookup.find_entries(
            request, ResolveRequest(subject.name, None if subject.bare else subject.type)
        )
        return [decode_stored_target(entry) for entry in entries]

    async def resolve_locator(request: Request, locator: str) -> dict[str, Any]:
        subjects, short_name = _parse_locator(locator)
        for subject in subjects:
            # Only NotFound falls back to the next subject. Revoked and other errors propagate.
            with suppress(NotFound):
                return _build_response_body(
                    locator, short_name, "exact", (await find_targets(request, subject))[0]
                )
        if (domain := subjects[0].anchor).type == "domain" and domain not in subjects:
            # Fall back only to a directory, which clients query by name. A card would be another agent's.
            for target in await find_targets(request, domain):
                if target.target_type in _DIRECTORY_MEDIA_TYPES or _is_organisation_path(target):
                    return _build_response_body(locator, short_name, "publisher", target)
        raise NotFound(f"no active record for {format_truncated_repr(locator)}")

    async def handle_resolve(request: Request) -> Response:
        try:
            return build_json_response(
                await resolve_locator(request, request.parse_query(LocatorQuery).locator.strip())
            )
        except Problem as problem:
            # NANDA clients do not handle 409 or 410. `code` still distinguishes revoked from unknown.
            problem.status = 404 if problem.status in (409, 410) else problem.status
            problem.members["error"] = _ERROR_NAMES.get(problem.status, problem.code)
            return build_problem_response(problem)

    summary = "Resolve a URN into an IndexRecord, for nanda-index-v2 clients."
    return [
        Route(
            "GET",
            "/api/v1/resolve",
            handle_resolve,
            summary,
            query=LocatorQuery,
            response=dict,
            authorize=lookup.authorize,
        )
    ]


def _parse_locator(locator: str) -> tuple[list[Subject], str]:
    """Return the candidate subjects of `locator`, most specific first, and the short name for hop 2."""
    if not locator.lower().startswith("urn:"):
        raise MalformedRequest(
            f"the locator {format_truncated_repr(locator)} is not a URN; POST /resolve accepts any identity"
        )
    subject = parse_subject(re.sub(r"(?i)^urn:[a-z0-9-]+:(?=domain:)", "urn:ai:", locator))
    if subject.type != "urn" or subject.domain is None:
        return [subject], {"domain": subject.name, "agent-name": locator.rpartition(":")[2]}.get(
            subject.type, locator
        )
    match subject.name.split(":")[1:]:
        case ["ai", domain]:
            return [subject, subject.anchor], domain
        case ["ai", domain, name] if domain != "domain":
            return [subject, parse_subject(f"{name}@{domain}", "agent-name")], name
        case ["air", _, "catalog", "root"]:
            return [subject, subject.anchor], "root"
        case ["air", "host39.org", "personal", address]:
            return [subject, parse_subject(unquote(address), "email")], address
        case ["ai", "domain", domain, *_]:
            return [subject], domain
    return [subject], subject.name.rpartition(":")[2]


def _is_organisation_path(target: Target) -> bool:
    return target.target_type == DNS_AID_MEDIA_TYPE and target.target_url.startswith(
        ("dns:_index._agents.", "dns:_agents.")
    )


def _build_response_body(locator: str, short_name: str, match: str, target: Target) -> dict[str, Any]:
    subject = parse_subject(target.subject, target.subject_type)
    name = subject.name.partition("@")[0]
    identifier = {
        "domain": f"urn:ai:domain:{subject.name}",
        "agent-name": f"urn:ai:domain:{subject.domain}:agent:{name}",
        "email": f"urn:ai:email:{subject.name}",
    }.get(subject.type, subject.name)
    is_email, is_verified = subject.type == "email", target.authority.type != ATTESTATION
    timestamp = target.issued_at.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    data = _build_dns_aid_data(target, subject)
    record: dict[str, Any] = {
        "org_id": target.id,
        "display_name": subject.name,
        "domain": None if is_email else subject.domain,
        "registry_url": None if data else target.target_url,
        "ttl_seconds": target.ttl,
        "status": "active",
        "email_verified": is_verified and is_email,
        "domain_verified": is_verified and subject.anchor.type == "domain",
        "created_at": timestamp,
        "updated_at": timestamp,
        "media_type": target.target_type,
        "description": None,
        "tags": [],
        "identifier": identifier,
        **({"data": data} if data else {}),
    }
    extension = {"orgId": target.id, "status": "active", "ttlSeconds": target.ttl, "createdAt": timestamp}
    extension |= {"emailVerified": record["email_verified"], "domainVerified": record["domain_verified"]}
    entry = {
        "identifier": f"urn:air:{subject.domain}:agent:{name}"
        if subject.type == "agent-name"
        else identifier,
        "displayName": subject.name,
        "type": target.target_type,
        **({"data": data} if data else {"url": target.target_url}),
        "tags": [],
        "updatedAt": timestamp,
        "extensions": {"org.projectnanda": extension | {"domain": record["domain"]}},
    }
    return {
        "locator": locator,
        "identifier": short_name,
        "match": match,
        "index_record": record,
        "entry": entry,
    }


def _build_dns_aid_data(target: Target, subject: Subject) -> dict[str, Any] | None:
    if not target.target_url.lower().startswith("dns:"):
        return None
    name = target.target_url[len("dns:") :].partition("?")[0]
    data = {"method": "dns-aid", "domain": subject.domain}
    if _is_organisation_path(target):
        return data | {"organizationDiscoveryName": name}
    return data | {"organizationDiscoveryName": f"_agents.{subject.domain}", "agentDiscoveryName": name}
