"""Converts the description of one agent or server to catalogue entries and a record."""

from collections.abc import Iterable
from typing import cast

import msgspec

from firsthop.core.formatting import format_truncated_repr
from firsthop.descriptors import a2a, agentfacts, mcp
from firsthop.descriptors.catalogue_entries import create_descriptor_entries, derive_product_id
from firsthop.descriptors.json_documents import JsonObject, encode_json
from firsthop.descriptors.model import LEFT_OUT, Descriptor, get_url_caution
from firsthop.descriptors.read_result import Notice, ReadResult, Record, RecordKind
from firsthop.descriptors.withholding import withhold_values

_PARSERS = {
    "a2a-agent-card": a2a.read_card,
    "mcp-server": mcp.read_server,
    "agentfacts": agentfacts.read_facts,
}


def convert_card(descriptor: Descriptor, publish_values: bool, *, report_defects: bool = True) -> ReadResult:
    """Return the entries and the record of an A2A card, an MCP server description or AgentFacts.

    If `report_defects` is False, the notices include omitted items, but no schema violations.
    """
    descriptor, notices = redact_descriptor(descriptor, publish_values)
    entries = create_descriptor_entries(descriptor)
    document, kind, identity = descriptor.document, descriptor.kind, derive_product_id(entries[0])
    if isinstance(descriptor, mcp.McpServer) and descriptor.is_versioned:
        kind, identity = "server-json", descriptor.name
        document = {"server": document} if mcp.unwrap_server(document) is document else document
    record = Record(
        kind=cast(RecordKind, kind),
        key=f"{kind}:{identity}",
        name=descriptor.name,
        version=descriptor.version,
        json=encode_json(document),
    )
    notices += [
        notice
        for notice in convert_warnings(descriptor.name, descriptor.warnings)
        if report_defects or notice.kind == "skipped"
    ]
    return ReadResult([entry | {"record_key": record.key} for entry in entries], [record], notices)


def redact_descriptor(descriptor: Descriptor, publish_values: bool) -> tuple[Descriptor, list[Notice]]:
    """Return `descriptor` without the values to be withheld, and the notices that name them."""
    if publish_values:
        return descriptor, []
    document, notices = redact_document(descriptor.document, descriptor.name)
    if not notices:
        return descriptor, []
    return msgspec.structs.replace(_PARSERS[descriptor.kind](document), format=descriptor.format), notices


def redact_document(document: JsonObject, name: str) -> tuple[JsonObject, list[Notice]]:
    """Return `document` without the values to be withheld, and a notice about item `name` if it had any."""
    withheld: list[str] = []
    document = withhold_values(document, withheld)
    detail = f"the value of {', '.join(dict.fromkeys(withheld))}"
    return document, [Notice("withheld", format_truncated_repr(name), detail)] if withheld else []


def convert_warnings(name: str, warnings: Iterable[str]) -> list[Notice]:
    """Convert the `warnings` of the descriptor `name` to notices."""
    item = format_truncated_repr(name) if name else "the document"
    return [Notice("skipped" if LEFT_OUT in warning else "warning", item, warning) for warning in warnings]


def get_descriptor_url_member(url: str) -> JsonObject:
    """Return the `descriptor_url` member for a source `url`, or {} if it is private or has a query."""
    return {"descriptor_url": url} if url and "?" not in url and not get_url_caution(url) else {}
