"""Builds a listing's catalogue entries from an untrusted descriptor, with bounded count and text."""

import asyncio
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from firsthop.core.errors import MalformedRequest
from firsthop.core.limits import KB, Limits
from firsthop.core.subjects import Subject, parse_subject
from firsthop.descriptors.ai_catalog import AiCatalog
from firsthop.descriptors.card_conversion import redact_descriptor
from firsthop.descriptors.catalogue_entries import create_descriptor_entries
from firsthop.descriptors.conversion import convert_descriptor
from firsthop.descriptors.json_documents import JsonObject, as_string_list, get_string
from firsthop.descriptors.model import Descriptor

# Members that are not named here are dropped.
_MAX_TEXT_LENGTHS = {
    "description": 1000,
    "server_description": 500,
    "server": 200,
    "server_title": 200,
    "title": 200,
}
_MAX_LIST_SIZES = {"tags": (10, 50), "examples": (5, 200), "capability_names": (20, 100)}
"""The maximum item count and item length."""
_MAX_EXACT_SIZES = {
    "input_schema": 8 * KB,
    "output_schema": 8 * KB,
    **dict.fromkeys(("invoke_url", "required_extensions"), 2 * KB),
    **dict.fromkeys(
        ("protocol", "transport", "protocol_version", "tenant", "version", "skill_id", "media_type",
         "invoke_caution", "headers", "variables", "annotations"),
        256,
    ),
}  # fmt: skip
"""A larger value is dropped, because a truncated one would be wrong."""
_MAX_NAME_LENGTH = 200


class ListingContent(NamedTuple):
    """The entries that a descriptor yields, and the number that exceed the limits."""

    entries: list[JsonObject]
    omitted_count: int


def create_listing_content(
    descriptor: Descriptor, subject: Subject, url: str, limits: Limits
) -> ListingContent:
    """Return the entries of `descriptor`, which `subject` lists at `url`. Call it in a thread.

    Documents that a catalog links to are not fetched. Raises a Problem if a catalog is invalid.
    """
    if isinstance(descriptor, AiCatalog):
        entries = asyncio.run(convert_descriptor(descriptor, limits, url=url)).entries
        total_count = len(entries)
    else:
        total_count = len(descriptor.capabilities) or 1
        descriptor, _ = redact_descriptor(descriptor, publish_values=False)
        capabilities = descriptor.capabilities[: limits.entries_per_listing]
        entries = create_descriptor_entries(msgspec.structs.replace(descriptor, capabilities=capabilities))
    identity = {"subject": subject.name, "subject_type": subject.type, "descriptor_url": url}
    bounded_entries = [
        _bound_entry(entry, subject) | identity
        for entry in entries[: limits.entries_per_listing]
        if 0 < len(get_string(entry, "name")) <= _MAX_NAME_LENGTH
    ]
    return ListingContent(bounded_entries, total_count - len(bounded_entries))


def _bound_entry(entry: JsonObject, subject: Subject) -> JsonObject:
    members: dict[str, Any] = {
        name: get_string(entry, name)[:length] for name, length in _MAX_TEXT_LENGTHS.items()
    }
    for name, (count, length) in _MAX_LIST_SIZES.items():
        members[name] = [text[:length] for text in as_string_list(entry.get(name))[:count]]
    for name, max_bytes in _MAX_EXACT_SIZES.items():
        if len(msgspec.json.encode(entry.get(name))) <= max_bytes:
            members[name] = entry.get(name)
    if _is_own_identifier(identifier := get_string(entry, "identifier"), subject):
        members["identifier"] = identifier
    required_members = {"name": entry["name"], "description": "", "input_schema": {"type": "object"}}
    return required_members | {name: value for name, value in members.items() if value}


def _is_own_identifier(identifier: str, subject: Subject) -> bool:
    with suppress(MalformedRequest):
        return parse_subject(identifier).anchor == subject.anchor
    return False
