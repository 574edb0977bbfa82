"""Exports one domain's agents as an ARD manifest, for /.well-known/ard.json."""

import re

import msgspec

from firsthop.client.fleet.export import UNLISTED_REASON, EntrySelection, Export
from firsthop.client.fleet.manifest import Manifest, ManifestEntry
from firsthop.client.fleet.plan import Plan
from firsthop.core.limits import DEFAULT_LIMITS
from firsthop.core.subjects import Subject
from firsthop.descriptors.media_types import canonicalize_media_type

# Some ARD clients reject a whole document for one identifier with another character.
_PORTABLE_IDENTIFIER = re.compile(r"urn:air:[a-z0-9.-]+(?::[A-Za-z0-9._-]+)+")


def export_ard(
    manifest: Manifest, domain: str, *, include_unlisted: bool = False, plan: Plan | None = None
) -> Export:
    """Return the ard.json for the entries of `manifest` under `domain`.

    Args:
        include_unlisted: Also export entries without `list = true`. Anyone can read the file.
        plan: The result of `Publisher.create_plan`, to export only what is live at that index.

    Raises:
        MalformedRequest: `domain` is invalid, or the manifest has no entry under it.
    """

    def get_reason(entry: ManifestEntry) -> str | None:
        if not _PORTABLE_IDENTIFIER.fullmatch(_get_identifier(entry.subject)):
            return "ARD needs an agent name or a urn:air: name, of letters, digits and . _ -"
        return None if entry.listed or include_unlisted else UNLISTED_REASON

    selection = EntrySelection(manifest, domain, plan, get_reason)
    document = {
        "specVersion": "1.0",  # the only version that ARD's schema and dns-aid accept
        "host": {"displayName": selection.domain},
        "entries": [_build_catalog_entry(entry) for entry in selection.entries],
    }
    content = msgspec.json.format(msgspec.json.encode(document), indent=2).decode() + "\n"
    if len(content) > (max_bytes := DEFAULT_LIMITS.descriptor_bytes):
        selection.warnings.append(f"the file is larger than the {max_bytes:,} bytes that resolvers read")
    return selection.build_export(content)


def _get_identifier(subject: Subject) -> str:
    if subject.type == "agent-name":
        return f"urn:air:{subject.domain}:agent:{subject.name.rpartition('@')[0]}"
    return subject.name


def _build_catalog_entry(entry: ManifestEntry) -> dict[str, str]:
    terms = entry.terms
    return {
        "identifier": _get_identifier(entry.subject),
        "displayName": entry.subject.name,
        "type": canonicalize_media_type(terms.target_type),
        "url": terms.target,
    } | ({"digest": terms.target_digest} if terms.target_digest else {})
