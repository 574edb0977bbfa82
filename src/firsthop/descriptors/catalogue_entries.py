"""Builds catalogue entries from descriptors. Members are copied by name, so a source cannot add any."""

import hashlib
from collections import Counter
from typing import Any

import msgspec

from firsthop.descriptors.a2a import AgentCard, normalize_member_names
from firsthop.descriptors.ai_catalog import CatalogEntry
from firsthop.descriptors.json_documents import JsonObject, as_dict, as_dict_list, as_string_list, get_string
from firsthop.descriptors.mcp import McpServer, unwrap_server
from firsthop.descriptors.model import Capability, Descriptor, Endpoint, get_invoke_caution, is_grpc_address

_PROTOCOLS = {"a2a-agent-card": "a2a", "mcp-server": "mcp"}


def derive_product_id(entry: JsonObject) -> str:
    """Return the `product_id` that distinguishes same-named tools of different servers or tenants."""
    server = get_string(entry, "server")
    if not (address := get_string(entry, "invoke_url")):
        return server
    if tenant := get_string(entry, "tenant"):
        address += f" {tenant}"
    return f"{server or 'server'}-{hashlib.sha256(address.encode()).hexdigest()[:12]}"


def create_descriptor_entries(descriptor: Descriptor) -> list[JsonObject]:
    """Return one entry for each skill or tool, or a single entry if `descriptor` lists none.

    Skills with the same name are named by their ids.
    """
    server_members = _get_server_members(descriptor)
    if not descriptor.capabilities:
        return [_create_entry(descriptor.name, descriptor.description, server_members)]
    names = Counter(capability.name for capability in descriptor.capabilities)
    return [
        _create_entry(
            capability.name if names[capability.name] == 1 else get_string(capability.document, "id", "name"),
            capability.description,
            _merge_members(
                server_members | {"server_description": descriptor.description},
                _get_capability_members(capability),
            ),
        )
        for capability in descriptor.capabilities
    ]


def create_artifact_entry(
    artifact: CatalogEntry, descriptor: Descriptor | None, name: str, server: str
) -> JsonObject:
    """Return the entry `name` of `server` for a catalog's `artifact`. Only `descriptor` gives an endpoint."""
    document = artifact.document
    members: JsonObject = {"protocol": _PROTOCOLS.get(artifact.kind or "")}
    description = get_string(document, "description")
    if descriptor:
        members = _merge_members(members, _get_server_members(descriptor))
        terms = [
            _get_search_terms(item.document) | {"capability_names": [item.name]}
            for item in descriptor.capabilities
        ]
        for member in ("tags", "examples", "capability_names"):
            texts = as_string_list([text for item_terms in terms for text in item_terms[member]])
            members = _merge_members(members, {member: texts})
        description = description or descriptor.description
        if descriptor.description != description:
            members["server_description"] = descriptor.description
    artifact_members = _get_search_terms(document) | {
        "server": server,
        "identifier": artifact.identifier,
        "media_type": artifact.type,
        "version": artifact.version,
        "capability_names": as_string_list(document.get("capabilities")),
    }
    return _create_entry(name, description, _merge_members(members, artifact_members))


def _create_entry(name: str, description: str, members: JsonObject) -> JsonObject:
    entry = {"name": name, "description": description, "input_schema": {"type": "object"}}
    return entry | {member: value for member, value in members.items() if value}


def _merge_members(members: JsonObject, overrides: JsonObject) -> JsonObject:
    """Return `members` updated with the non-empty `overrides`. Lists of search terms are concatenated."""
    merged = members | {name: value for name, value in overrides.items() if value}
    for name in ("tags", "examples", "capability_names"):
        if members.get(name) and overrides.get(name):
            merged[name] = as_string_list(members[name] + overrides[name])
    return merged


def _get_search_terms(document: JsonObject) -> JsonObject:
    examples = as_string_list(document.get("examples")) + as_string_list(
        document.get("representativeQueries")
    )
    return {"tags": as_string_list(document.get("tags")), "examples": examples}


def _get_capability_members(capability: Capability) -> JsonObject:
    document = normalize_member_names(capability.document)
    return _get_search_terms(document) | {
        "input_schema": capability.input_schema,
        "output_schema": as_dict(document.get("outputSchema", document.get("output_schema"))),
        "title": get_string(document, "title"),
        "skill_id": get_string(document, "id"),
        "input_modes": as_string_list(document.get("inputModes")),
        "output_modes": as_string_list(document.get("outputModes")),
        "security_requirements": _get_security_requirements(document),
        **{name: document.get(name) for name in ("annotations", "execution", "icons", "_meta")},
    }


def _get_security_requirements(document: JsonObject) -> Any:
    return document.get("securityRequirements") or document.get("security")


def _get_server_members(descriptor: Descriptor) -> JsonObject:
    members = {"server": descriptor.name, "version": descriptor.version} | _get_endpoint_members(descriptor)
    document = descriptor.document
    if isinstance(descriptor, AgentCard):
        document = normalize_member_names(document)
        members |= {
            "input_modes": as_string_list(document.get("defaultInputModes")),
            "output_modes": as_string_list(document.get("defaultOutputModes")),
            "security_schemes": as_dict(document.get("securitySchemes")),
            "security_requirements": _get_security_requirements(document),
        }
    elif isinstance(descriptor, McpServer):
        document = unwrap_server(document)
        members |= {
            "server_title": get_string(document, "title")
            or get_string(as_dict(document.get("serverInfo")), "title"),
            "packages": as_dict_list(document.get("packages")),
        }
    return members | _get_search_terms(document)


def _get_endpoint_members(descriptor: Descriptor) -> JsonObject:
    """Return the call parameters of the preferred endpoint, and all endpoints if there are alternatives."""
    endpoints = [endpoint for endpoint in descriptor.endpoints if _has_absolute_address(endpoint)]
    if not endpoints:
        return {"protocol": _PROTOCOLS.get(descriptor.kind)}
    members = _serialize_endpoint(descriptor.endpoint or endpoints[0])
    members["invoke_url"] = members.pop("url")
    if members.pop("caution", None):
        members["invoke_caution"] = get_invoke_caution(members["invoke_url"], members.get("transport"))
    return members | {"endpoints": list(map(_serialize_endpoint, endpoints)) if len(endpoints) > 1 else None}


def _serialize_endpoint(endpoint: Endpoint) -> JsonObject:
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in msgspec.structs.asdict(endpoint).items()
        if value and name != "safe"
    }


def _has_absolute_address(endpoint: Endpoint) -> bool:
    return endpoint.url.lower().startswith(("https://", "http://")) or is_grpc_address(
        endpoint.url, endpoint.transport
    )
