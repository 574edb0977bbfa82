"""Parser for A2A Agent Cards: versions 0.3 and 1.0, and deployed mixtures of the two."""

import re
from typing import Any

from firsthop.core.formatting import format_truncated_repr
from firsthop.descriptors import media_types
from firsthop.descriptors.json_documents import (
    JsonObject,
    as_dict,
    as_dict_list,
    encode_json,
    get_string,
    report_missing_fields,
)
from firsthop.descriptors.model import (
    Descriptor,
    create_endpoint,
    deduplicate_endpoints,
    get_capability_warnings,
    get_endpoint_warnings,
    parse_capabilities,
)

_REQUIRED = ("description", "version", "capabilities", "defaultInputModes", "defaultOutputModes", "skills")
_REQUIRED_OF_SKILL = ("id", "name", "description", "tags")
_BINDINGS = {"JSONRPC": "JSONRPC", "GRPC": "GRPC", "HTTP+JSON": "HTTP+JSON", "REST": "HTTP+JSON"}
_JSON_NAMES = {
    re.sub("[A-Z]", lambda match: "_" + match[0].lower(), name): name
    for name in (
        *("supportedInterfaces", "additionalInterfaces", "preferredTransport", "protocolBinding"),
        *("protocolVersion", "defaultInputModes", "defaultOutputModes", "inputModes", "outputModes"),
        *("securitySchemes", "securityRequirements", "documentationUrl", "iconUrl"),
        *("pushNotifications", "extendedAgentCard", "supportsAuthenticatedExtendedCard"),
    )
}
"""Maps protobuf field names to JSON names. Protobuf JSON parsers accept both."""


class AgentCard(Descriptor, frozen=True, kw_only=True):
    """A parsed A2A Agent Card."""

    media_type = media_types.A2A_CARD


def normalize_member_names(card: JsonObject) -> JsonObject:
    """Return `card` with protobuf field names replaced by JSON names. If both are present, both stay."""
    renamed: JsonObject = _rename_members(card)
    nested_names = ("supportedInterfaces", "additionalInterfaces", "capabilities", "skills")
    return renamed | {name: _rename_members(renamed[name]) for name in nested_names if name in renamed}


def _rename_members(value: Any) -> Any:
    if isinstance(value, list):
        return [_rename_members(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        name if (json_name := _JSON_NAMES.get(name, name)) in value else json_name: item
        for name, item in value.items()
    }


def is_card(document: JsonObject) -> bool:
    """Return True if `document` is an Agent Card. `name` and `url` alone also match package metadata."""
    if not get_string(document, "name"):
        return False
    document = _rename_members(document)
    if as_dict_list(document.get("supportedInterfaces")) or "defaultInputModes" in document:
        return True
    has_card_members = isinstance(document.get("capabilities"), dict) or "protocolVersion" in document
    return isinstance(document.get("skills"), list) and (
        has_card_members or bool(get_string(document, "url"))
    )


def get_interfaces(card: JsonObject) -> list[JsonObject]:
    """Return the interfaces in 1.0 form. The 0.3 members apply only without `supportedInterfaces`."""
    if declared_interfaces := as_dict_list(card.get("supportedInterfaces")):
        return declared_interfaces
    main_interface = {"url": card.get("url"), "transport": card.get("preferredTransport", "JSONRPC")}
    version = card.get("protocolVersion", "0.3.0")
    return [
        {"url": item["url"], "protocolBinding": item.get("transport"), "protocolVersion": version}
        for item in (main_interface, *as_dict_list(card.get("additionalInterfaces")))
        if get_string(item, "url")
    ]


def read_card(document: JsonObject) -> AgentCard:
    """Parse a card. Schema violations become warnings."""
    card = normalize_member_names(document)
    card_interfaces = get_interfaces(card)
    bindings = [get_string(item, "protocolBinding", "transport") for item in card_interfaces]
    extensions = as_dict_list(as_dict(card.get("capabilities")).get("extensions"))
    required_extensions = tuple(
        get_string(item, "uri") for item in extensions if item.get("required") is True
    )
    card_endpoints = deduplicate_endpoints(
        create_endpoint(
            get_string(item, "url"),
            "a2a",
            _BINDINGS.get(binding.upper().replace("-", ""), binding),
            protocol_version=get_string(item, "protocolVersion"),
            tenant=get_string(item, "tenant"),
            required_extensions=required_extensions,
        )
        for item, binding in zip(card_interfaces, bindings, strict=True)
    )
    is_v1 = bool(as_dict_list(card.get("supportedInterfaces")))
    warnings = _get_schema_warnings(card, is_v1) + [
        f"the transport {format_truncated_repr(binding)} is none of JSONRPC, GRPC and HTTP+JSON"
        for binding in dict.fromkeys(bindings)
        if binding and binding not in _BINDINGS.values() and ":" not in binding
    ]
    return AgentCard(
        format="A2A 1.0" if is_v1 else "A2A 0.3",
        name=card["name"],
        description=get_string(card, "description"),
        version=get_string(card, "version"),
        endpoints=card_endpoints,
        capabilities=parse_capabilities(card.get("skills")),
        warnings=(*warnings, *get_endpoint_warnings(card_endpoints)),
        json=encode_json(document),
    )


def _get_schema_warnings(card: JsonObject, is_v1: bool) -> list[str]:
    warnings = report_missing_fields(card, _REQUIRED if is_v1 else (*_REQUIRED, "url", "protocolVersion"))
    for name, expected_type in (("skills", list), ("capabilities", dict), ("supportedInterfaces", list)):
        if card.get(name) is not None and not isinstance(card[name], expected_type):
            warnings.append(f"its {name} is not {'an array' if expected_type is list else 'an object'}")
    if not is_v1 and get_string(card, "protocolVersion").startswith("1."):
        warnings.append("it claims A2A 1.0, but has the shape of 0.3: there is no supportedInterfaces")
    for item_index, item in enumerate(as_dict_list(card.get("supportedInterfaces"))):
        warnings += report_missing_fields(
            item, ("url", "protocolBinding", "protocolVersion"), f"supportedInterfaces[{item_index}]"
        )
    for item_index, skill in enumerate(as_dict_list(card.get("skills"))):
        warnings += report_missing_fields(skill, _REQUIRED_OF_SKILL, f"skills[{item_index}]")
    return warnings + get_capability_warnings(card.get("skills"), "skills")
