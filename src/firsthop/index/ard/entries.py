"""Renders a server or agent as an ARD entry. Stored members are unvalidated, so each is type-checked."""

import re
from contextlib import suppress
from urllib.parse import unquote

import msgspec

from firsthop.core.errors import MalformedRequest
from firsthop.core.formatting import format_time, parse_time
from firsthop.descriptors import media_types
from firsthop.descriptors.json_documents import JsonObject, as_dict, as_string_list, get_string
from firsthop.index.ard.identifiers import choose_identifier, get_publisher
from firsthop.index.ard.messages import ArdEntry
from firsthop.index.servers.releases import describe_entries
from firsthop.index.servers.view import ServerView
from firsthop.store.entry_store import LOCAL

CAPABILITIES_TYPE = "application/vnd.firsthop.capabilities+json"
"""The type of entries that belong to neither an A2A agent nor an MCP server."""
TYPES_BY_PROTOCOL = {"a2a": media_types.A2A_CARD, "mcp": media_types.MCP_SERVER}

_MAX_REPRESENTATIVE_QUERIES = 5
_MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+(\s*;.*)?", re.ASCII)
_IDENTITY_HOST = re.compile(r"(?:did:web:|\w+://)([^:/?#@]+)(?:[:/?#][^@]*)?")
_CAPABILITY_MEMBERS = ("name", "description", "input_schema", "output_schema", "invoke_url", "invoke_caution")
_RENDERED_MEMBERS = frozenset(
    ("identifier", "displayName", "type", "url", "data", "description", "tags", "capabilities", "version",
     "representativeQueries", "updatedAt", "metadata", "trustManifest", "score", "source", "mediaType",
     "inline")
)  # fmt: skip


class _Attestation(msgspec.Struct):
    type: str
    uri: str


class _TrustManifest(msgspec.Struct):
    identity: str
    attestations: list[_Attestation] = []
    signature: str = ""


def render_entry(server: ServerView, index_url: str) -> ArdEntry:
    """Return the ARD entry of `server`, which must have entries. `index_url` is the URL of this index."""
    entry, record = server.newest_entry, server.latest_record
    original = record.document if record and record.kind == "ard-entry" else {}
    origin_url = index_url if server.origin == LOCAL else server.origin
    media_type = _get_media_type(server)
    is_artifact = "identifier" in entry and "subject" not in entry
    name = get_string(original, "displayName") or get_string(
        entry, *(() if is_artifact else ("server_title", "server")), "name"
    )
    identifier = choose_identifier(server, media_type, server.registry_name or name, origin_url)
    description = _get_description(server, is_artifact)
    queries = _collect_strings(server, "examples")[:_MAX_REPRESENTATIVE_QUERIES]
    capabilities = _collect_strings(server, "capability_names") if is_artifact else _list_names(server)
    members = {
        "description": description,
        "tags": _collect_strings(server, "tags"),
        "capabilities": capabilities,
        # The schema requires at least two.
        "representativeQueries": queries if len(queries) > 1 else None,
        "version": get_string(entry, "version"),
        "updatedAt": _get_update_time(server, original),
        "metadata": _build_metadata(server, original, origin_url, identifier),
        "trustManifest": _get_trust_manifest(original, identifier),
    }
    return (
        {"identifier": identifier, "displayName": name, "type": media_type}
        | _get_content(server, original, media_type, name, description)
        | {member: value for member, value in members.items() if value}
        | {member: value for member, value in original.items() if member not in _RENDERED_MEMBERS}
    )


def _get_media_type(server: ServerView) -> str:
    entry, record = server.newest_entry, server.latest_record
    if media_type := get_string(entry, "media_type"):
        if "subject" in entry:  # a listed catalog: its entries form one server
            return media_types.AI_CATALOG
        if _MEDIA_TYPE.fullmatch(media_type):
            return media_type
    if record and record.kind == "agentfacts":
        return media_types.AGENTFACTS
    return TYPES_BY_PROTOCOL.get(get_string(entry, "protocol").lower(), CAPABILITIES_TYPE)


def _get_description(server: ServerView, is_artifact: bool) -> str:
    entry = server.newest_entry
    if is_artifact or len(server.entries) == 1:
        return get_string(entry, *(() if is_artifact else ("server_description",)), "description")
    return get_string(entry, "server_description") or "Offers " + ", ".join(_list_names(server)[:10])


def _list_names(server: ServerView) -> list[str]:
    """Return the names of the skills or tools. A server that lists none has one entry with its own name."""
    names = [entry["name"] for entry in server.entries.values() if entry["name"] != entry.get("server")]
    return as_string_list(names)


def _collect_strings(server: ServerView, member: str) -> list[str]:
    return as_string_list(
        [text for entry in server.entries.values() for text in as_string_list(entry.get(member))]
    )


def _get_update_time(server: ServerView, original: JsonObject) -> str:
    if text := get_string(original, "updatedAt"):
        with suppress(MalformedRequest):
            return format_time(parse_time(text))
    return format_time(server.changed_at)


def _build_metadata(server: ServerView, original: JsonObject, origin_url: str, identifier: str) -> JsonObject:
    """Return the source's scalar metadata, and the provenance members, which a source cannot set."""
    entry = server.newest_entry
    source_identifier = get_string(entry, "identifier")
    provenance = {
        "firsthopOrigin": origin_url,
        "firsthopMirror": server.mirror_url,
        "firsthopSubject": get_string(entry, "subject"),
        "firsthopSubjectType": get_string(entry, "subject_type"),
        "firsthopIdentifier": source_identifier != identifier and source_identifier,
    }
    return {
        name: value
        for name, value in as_dict(original.get("metadata")).items()
        if name not in provenance and not isinstance(value, dict | list)
    } | {name: value for name, value in provenance.items() if value}


def _get_trust_manifest(original: JsonObject, identifier: str) -> JsonObject | None:
    """Return the source's manifest if it is well-formed, and its identity is under the publisher's domain."""
    with suppress(msgspec.ValidationError):
        identity = msgspec.convert(original.get("trustManifest"), _TrustManifest).identity
        match = _IDENTITY_HOST.fullmatch(unquote(identity).lower())
        if match and f".{match[1]}".endswith(f".{get_publisher(identifier)}"):
            return as_dict(original["trustManifest"])
    return None


def _get_content(
    server: ServerView, original: JsonObject, media_type: str, name: str, description: str
) -> JsonObject:
    """Return `url` or `data`. Without a descriptor, the data is rebuilt from the entries."""
    entry, record = server.newest_entry, server.latest_record
    if url := get_string(original, "url"):
        return {"url": url}
    if original:
        data = original.get("data", original.get("inline"))
        return {"data": data if isinstance(data, dict) else {"value": data}}
    if record:
        return {
            "data": as_dict(record.document.get("server"))
            if record.kind == "server-json"
            else record.document
        }
    url = get_string(entry, "descriptor_url")
    if url.startswith(("https://", "http://")) and media_type != CAPABILITIES_TYPE:
        return {"url": url}
    version = get_string(entry, "version") or "0.0.0"
    if media_type == media_types.MCP_SERVER:
        return {"data": describe_entries(server) | {"name": server.registry_name or name, "version": version}}
    if media_type == media_types.A2A_CARD:
        return {"data": {"name": name, "description": description, "version": version} | _build_card(server)}
    capabilities = [
        {member: item[member] for member in _CAPABILITY_MEMBERS if member in item}
        for item in server.entries.values()
    ]
    return {"data": {"capabilities": capabilities}}


def _build_card(server: ServerView) -> JsonObject:
    entry = server.newest_entry
    interface = {
        "url": get_string(entry, "invoke_url"),
        "protocolBinding": get_string(entry, "transport") or "JSONRPC",
        "protocolVersion": get_string(entry, "protocol_version") or "1.0",
    } | ({"tenant": tenant} if (tenant := get_string(entry, "tenant")) else {})
    return {
        "supportedInterfaces": [interface] if interface["url"] else [],
        "capabilities": {},
        "defaultInputModes": as_string_list(entry.get("input_modes")),
        "defaultOutputModes": as_string_list(entry.get("output_modes")),
        "skills": [
            {
                "id": get_string(skill, "skill_id", "name"),
                "name": skill["name"],
                "description": skill["description"],
                "tags": as_string_list(skill.get("tags")),
            }
            for skill in server.entries.values()
        ],
    }
