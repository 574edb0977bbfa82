"""Detects a descriptor's format from its content, since paths and media types are often wrong."""

import codecs
from collections.abc import Callable
from typing import Any

import msgspec

from firsthop.core.errors import MalformedRequest, Reason
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.limits import DEFAULT_LIMITS, Limits
from firsthop.descriptors import a2a, agentfacts, ai_catalog, did, mcp
from firsthop.descriptors.json_documents import JsonObject, decode_json
from firsthop.descriptors.model import Descriptor

# The most specific format checks come first.
_READERS: tuple[tuple[Callable[[JsonObject], bool], Callable[[JsonObject], Descriptor]], ...] = (
    (ai_catalog.is_catalog, ai_catalog.read_catalog),
    (agentfacts.is_facts, agentfacts.read_facts),
    (a2a.is_card, a2a.read_card),
    (did.is_did_document, did.read_did_document),
    (mcp.is_server, mcp.read_server),
)


def read_descriptor(body: bytes, limits: Limits = DEFAULT_LIMITS) -> Descriptor:
    """Parse `body` as a descriptor. Signatures are not verified.

    Args:
        body: The JSON document or JWT.
        limits: Supplies `descriptor_bytes` and `json_depth`.

    Raises:
        MalformedRequest: With the reason html, not-json, unrelated, unsupported, bad-credential
            or too-large.
        Unverifiable: The document is signed and has a duplicate member name.
    """
    if len(body) > limits.descriptor_bytes:
        raise MalformedRequest(
            f"it is larger than the {limits.descriptor_bytes} bytes that a descriptor may have",
            reason=Reason.TOO_LARGE,
        )
    if token := agentfacts.JWT.fullmatch(body.removeprefix(codecs.BOM_UTF8).strip()):
        return msgspec.structs.replace(agentfacts.read_credential(token[0].decode(), limits), body=body)
    document, warnings = decode_json(body, limits)
    descriptor = parse_descriptor(document, limits)
    return msgspec.structs.replace(descriptor, body=body, warnings=(*warnings, *descriptor.warnings))


def find_parser(document: JsonObject) -> Callable[[JsonObject], Descriptor] | None:
    """Return the parser for the format of `document`, or None if it is no descriptor."""
    return next((parse_format for matches_format, parse_format in _READERS if matches_format(document)), None)


def parse_descriptor(document: Any, limits: Limits = DEFAULT_LIMITS) -> Descriptor:
    """Parse a decoded value, such as a catalog entry's `data`. Raises as `read_descriptor` does."""
    if isinstance(document, str) and agentfacts.JWT.fullmatch(document.encode()):
        return agentfacts.read_credential(document, limits)
    if not isinstance(document, dict):
        raise MalformedRequest(
            "it is JSON, but not an object, as every descriptor is", reason=Reason.UNRELATED
        )
    if parse_format := find_parser(document):
        return parse_format(document)
    raise MalformedRequest(
        "it is JSON, but not an A2A card (name and skills), an AI Catalog (entries), an MCP server card "
        "(name and remotes, packages or transport), AgentFacts (agent_name) or a DID document. "
        f"Its members are {format_truncated_repr(list(document))}",
        reason=Reason.UNRELATED,
    )
