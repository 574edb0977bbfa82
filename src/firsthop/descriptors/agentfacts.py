"""Parser for AgentFacts, as plain JSON or as a JWT credential. Deployed schemas vary."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from firsthop.core.errors import MalformedRequest, Reason
from firsthop.core.formatting import parse_time
from firsthop.core.keys import decode_base64url
from firsthop.core.limits import Limits
from firsthop.descriptors import media_types
from firsthop.descriptors.json_documents import (
    JsonObject,
    as_dict,
    decode_json,
    encode_json,
    get_string,
    report_missing_fields,
)
from firsthop.descriptors.model import Descriptor, create_endpoints, get_endpoint_warnings, parse_capabilities

JWT = re.compile(rb"ey[A-Za-z0-9_-]+\.[A-Za-z0-9_-]+\.[A-Za-z0-9_-]*")
_REQUIRED = (
    *("id", "agent_name", "label", "description", "version"),
    *("provider", "endpoints", "capabilities", "skills"),
)
_MAX_TIMESTAMP = 253402300799  # of the year 9999


class Credential(msgspec.Struct, frozen=True):
    """The unverified claims of an AgentFacts JWT."""

    token: str
    issuer: str
    subject: str
    not_before: float | None
    expires_at: float | None


class AgentFacts(Descriptor, frozen=True, kw_only=True):
    """Parsed AgentFacts."""

    media_type = media_types.AGENTFACTS

    credential: Credential | None = None
    """If set, `document` is the facts that the credential contains."""


def is_facts(document: JsonObject) -> bool:
    """Return True if `document`, or its `credentialSubject`, is AgentFacts."""
    facts = as_dict(document.get("credentialSubject")) or document
    member_count = sum(name in facts for name in ("endpoints", "endpoint", "capabilities", "skills"))
    if not (member_count and _get_agent_name(facts)) or facts.keys() & {
        "supportedInterfaces",
        "supported_interfaces",
        "defaultInputModes",
    }:
        return False
    declares_schema = "agentfacts" in str([facts.get("$schema"), document.get("@context")]).lower()
    if declares_schema or get_string(facts, "agent_name", "agentName"):
        return True
    return "endpoints" in facts and member_count > 1 and bool(facts.keys() & {"agent", "agent_id", "label"})


def _get_agent_name(facts: JsonObject) -> str:
    names = ("label", "name", "agent_name", "agentName", "handle", "agent_id", "id")
    return get_string(facts, *names) or get_string(as_dict(facts.get("agent")), *names)


def read_facts(document: JsonObject) -> AgentFacts:
    """Parse AgentFacts. Schema violations become warnings."""
    facts = as_dict(document.get("credentialSubject")) or document
    agent = as_dict(facts.get("agent")) | facts
    agent_endpoints = create_endpoints(
        _iterate_endpoints([facts.get("endpoints"), facts.get("endpoint")], "")
    )
    is_nanda_schema = "agent_name" in facts
    warnings = (
        report_missing_fields(facts, _REQUIRED)
        if is_nanda_schema
        else ["it does not follow the NANDA AgentFacts schema"]
    )
    return AgentFacts(
        format="NANDA AgentFacts" if is_nanda_schema else "home-made AgentFacts",
        name=_get_agent_name(facts),
        description=get_string(agent, "description"),
        version=get_string(agent, "version"),
        endpoints=agent_endpoints,
        capabilities=parse_capabilities(
            facts.get("skills") or as_dict(facts.get("capabilities")).get("tools")
        ),
        warnings=(*warnings, *get_endpoint_warnings(agent_endpoints)),
        json=encode_json(document),
    )


def _iterate_endpoints(value: Any, protocol: str) -> Iterator[tuple[str, str, str]]:
    if isinstance(value, str):
        if "://" in value and " " not in value:
            yield value, protocol, ""
    elif isinstance(value, list):
        for item in value:
            yield from _iterate_endpoints(item, protocol)
    elif isinstance(value, dict):
        if url := get_string(value, "url"):
            yield url, get_string(value, "protocol").lower() or protocol, get_string(value, "transport")
            return
        for name, item in value.items():
            # An adaptive resolver returns endpoints; its own URL is not callable as an agent.
            if name != "adaptive_resolver":
                yield from _iterate_endpoints(item, name if name in ("a2a", "mcp") else protocol)


def read_credential(token: str, limits: Limits) -> AgentFacts:
    """Parse `token` without verifying it. Raises MalformedRequest if it contains no AgentFacts.

    The facts are the subject of a W3C credential (1.1 or 2.0), or otherwise the JWT claims.
    """
    try:
        claims = as_dict(decode_json(decode_base64url(token.split(".")[1]), limits, signed=True)[0])
    except ValueError as error:
        raise MalformedRequest(f"it is not a JWT: its payload is {error}", reason=Reason.NOT_JSON) from None
    body = as_dict(claims.get("vc")) or claims
    facts = as_dict(body.get("credentialSubject")) or claims
    if not is_facts(facts):
        raise MalformedRequest("it is a JWT, but holds no AgentFacts", reason=Reason.UNRELATED)
    issuers = {
        get_string(claims, "iss"),
        get_string(body, "issuer"),
        get_string(as_dict(body.get("issuer")), "id"),
    } - {""}
    if len(issuers) != 1:
        raise MalformedRequest(
            f"a credential names one issuer, not {len(issuers)}", reason=Reason.BAD_CREDENTIAL
        )
    credential = Credential(
        token,
        issuers.pop(),
        get_string(claims, "sub"),
        max(_parse_timestamps(claims, "nbf", body, "validFrom", "issuanceDate"), default=None),
        min(_parse_timestamps(claims, "exp", body, "validUntil", "expirationDate"), default=None),
    )
    descriptor = read_facts(facts)
    expiry_warnings = ("the credential has no expiry",) if credential.expires_at is None else ()
    return msgspec.structs.replace(
        descriptor,
        format=f"{descriptor.format} in a JWT",
        credential=credential,
        warnings=(*descriptor.warnings, *expiry_warnings),
    )


def _parse_timestamps(claims: JsonObject, claim: str, body: JsonObject, *members: str) -> list[float]:
    times = [parse_time(str(body[name]), name) for name in members if body.get(name) is not None]
    if claim in claims:
        if type(claims[claim]) not in (int, float):
            raise MalformedRequest(f"the credential's {claim} is not a number", reason=Reason.BAD_CREDENTIAL)
        times.append(claims[claim])
    return [min(max(time, 0), _MAX_TIMESTAMP) for time in times]
