"""Exports one domain's agents as DNS-AID records, in zone file syntax."""

import re
import textwrap

from firsthop.client import dns_aid
from firsthop.client.fleet.export import UNLISTED_REASON, EntrySelection, Export
from firsthop.client.fleet.manifest import Manifest, ManifestEntry
from firsthop.client.fleet.plan import Plan
from firsthop.core.errors import MalformedRequest
from firsthop.core.formatting import format_count
from firsthop.core.keys import encode_base64url
from firsthop.core.limits import DEFAULT_LIMITS
from firsthop.core.urls import normalize_host_name, normalize_url, parse_origin
from firsthop.descriptors.media_types import A2A_CARD, MCP_SERVER, canonicalize_media_type

_PROTOCOL_BY_TYPE = {A2A_CARD: "a2a", MCP_SERVER: "mcp"}
_MAX_NAME_LENGTH = 253
_MAX_TXT_STRING_BYTES = 255
_MAX_TXT_RECORDS = 200  # with their headers and a signature, these fit in one DNS message
_INDEX_PREFIX = "agents="


def export_dns(
    manifest: Manifest, domain: str, *, include_unlisted: bool = False, plan: Plan | None = None
) -> Export:
    """Return an SVCB record for each agent name of `manifest` under `domain`, and the domain's index records.

    Args:
        include_unlisted: Also name entries without `list = true` in the TXT index, which anyone can read.
        plan: The result of `Publisher.create_plan`, to export only what is live at that index.

    Raises:
        MalformedRequest: `domain` is invalid, or the manifest has no entry under it.
    """
    selection = EntrySelection(manifest, domain, plan, _get_omission_reason)
    domain, entries = selection.domain, selection.entries
    index_prefix = f"_index._agents.{domain}. {DEFAULT_LIMITS.default_ttl} IN"
    lines = [
        f"; DNS-AID records of {domain}, from `firsthop export dns`",
        *map(_format_service_record, entries),
        f'{index_prefix} SVCB 1 {domain}. alpn="h2" key{dns_aid.WELL_KNOWN_KEY}="ard.json"',
        *(f'{index_prefix} TXT "{text}"' for text in _build_index_strings(selection, include_unlisted)),
    ]
    if off_domain := [entry for entry in entries if not dns_aid.is_within_domain(_get_host(entry), domain)]:
        selection.warnings.append(
            f"resolvers follow a record that points outside {domain} only if DNSSEC validates it: "
            f"{format_count(len(off_domain), 'record', 'records')}, such as that of {off_domain[0].subject}"
        )
    return selection.build_export("\n".join(lines) + "\n")


def _get_omission_reason(entry: ManifestEntry) -> str | None:
    if not dns_aid.get_agent_label(entry.subject) or len(entry.subject.name) > _MAX_NAME_LENGTH:
        return "DNS-AID needs an agent name that is one DNS label, of letters, digits and -"
    if not _get_protocol(entry):
        return "DNS-AID needs a protocol, and its target is no A2A card or MCP server card"
    try:
        normalize_host_name(_get_host(entry))
    except MalformedRequest:
        return "an SVCB record needs a host name, and its target has none"
    return None


def _get_host(entry: ManifestEntry) -> str:
    return parse_origin(entry.terms.target)[1]


def _get_protocol(entry: ManifestEntry) -> str | None:
    return _PROTOCOL_BY_TYPE.get(canonicalize_media_type(entry.terms.target_type))


def _format_service_record(entry: ManifestEntry) -> str:
    terms, protocol = entry.terms, _get_protocol(entry)
    _, host, port = parse_origin(terms.target)
    url = re.sub(r'["\\]', r"\\\g<0>", normalize_url(terms.target))
    parameters = [f'alpn="{protocol}"', f"port={port}", f'key{dns_aid.CAP_KEY}="{url}"']
    if terms.target_digest:
        digest = encode_base64url(bytes.fromhex(terms.target_digest.removeprefix("sha256:")))
        parameters.append(f'key{dns_aid.CAP_SHA256_KEY}="{digest}"')
    parameters.append(f'key{dns_aid.BAP_KEY}="{protocol}"')
    ttl = DEFAULT_LIMITS.default_ttl if terms.ttl is None else terms.ttl
    owner_name = f"{dns_aid.get_agent_label(entry.subject)}.{entry.subject.domain}."
    return f"{owner_name} {ttl} IN SVCB 1 {host}. {' '.join(parameters)}"


def _build_index_strings(selection: EntrySelection, include_unlisted: bool) -> list[str]:
    items = []
    for entry in selection.entries:
        if entry.listed or include_unlisted:
            items.append(f"{dns_aid.get_agent_label(entry.subject)}:{_get_protocol(entry)}")
        else:
            selection.omit_entry(entry, f"from the TXT index only: {UNLISTED_REASON}")
    chunks = textwrap.wrap(
        " ".join(items), _MAX_TXT_STRING_BYTES - len(_INDEX_PREFIX), break_on_hyphens=False
    )
    if len(chunks) > _MAX_TXT_RECORDS:
        selection.warnings.append(f"the TXT index is left out: {len(items):,} names exceed one DNS message")
        return []
    if len(chunks) > 1:
        selection.warnings.append(
            f"the TXT index has {len(chunks)} records, and some clients read only one; also serve ard.json"
        )
    return [_INDEX_PREFIX + chunk.replace(" ", ",") for chunk in chunks]
