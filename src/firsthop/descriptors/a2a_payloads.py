"""The serializations of an A2A card that signers use, and the members that each omits."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from firsthop.descriptors.a2a import get_interfaces, normalize_member_names
from firsthop.descriptors.json_documents import JsonObject, as_dict, as_dict_list, canonicalize_json

_MessageSchema = dict[str, Any] | None
"""Maps a protobuf message's fields to their schemas. "*" matches any map key; None is any JSON."""


def _define_message(scalar_fields: str = "", **nested: _MessageSchema) -> _MessageSchema:
    return dict.fromkeys(scalar_fields.split()) | nested


_REQUIREMENT = _define_message(schemes={"*": _define_message("list")})
_FLOWS = _define_message(
    authorizationCode=_define_message("authorizationUrl tokenUrl refreshUrl scopes pkceRequired"),
    clientCredentials=_define_message("tokenUrl refreshUrl scopes"),
    implicit=_define_message("authorizationUrl refreshUrl scopes"),
    password=_define_message("tokenUrl refreshUrl scopes"),
    deviceCode=_define_message("deviceAuthorizationUrl tokenUrl refreshUrl scopes"),
)
_SCHEME = _define_message(
    apiKeySecurityScheme=_define_message("description location name"),
    httpAuthSecurityScheme=_define_message("description scheme bearerFormat"),
    oauth2SecurityScheme=_define_message("description oauth2MetadataUrl", flows=_FLOWS),
    openIdConnectSecurityScheme=_define_message("description openIdConnectUrl"),
    mtlsSecurityScheme=_define_message("description"),
)
_CARD = _define_message(
    "name description version documentationUrl iconUrl defaultInputModes defaultOutputModes",
    supportedInterfaces=_define_message("url protocolBinding tenant protocolVersion"),
    provider=_define_message("url organization"),
    capabilities=_define_message(
        "streaming pushNotifications extendedAgentCard",
        extensions=_define_message("uri description required params"),
    ),
    securitySchemes={"*": _SCHEME},
    securityRequirements=_REQUIREMENT,
    skills=_define_message(
        "id name description tags examples inputModes outputModes", securityRequirements=_REQUIREMENT
    ),
)
# Neither required nor `optional` in the protobuf, so a default value equals an absent field.
_IMPLICIT = {
    *("tenant", "extensions", "uri", "required", "description", "examples", "inputModes", "outputModes"),
    *("securitySchemes", "securityRequirements", "schemes", "list"),
    *("bearerFormat", "oauth2MetadataUrl", "refreshUrl", "pkceRequired"),
}
_SCHEME_NAMES = {
    "apiKey": "apiKeySecurityScheme",
    "http": "httpAuthSecurityScheme",
    "oauth2": "oauth2SecurityScheme",
    "openIdConnect": "openIdConnectSecurityScheme",
    "mutualTLS": "mtlsSecurityScheme",
}
_DEFAULTS_0_3 = {"protocolVersion": "0.3.0", "preferredTransport": "JSONRPC"}
_CONNECTION = ("url", "preferredTransport", "protocolVersion", "additionalInterfaces")


class Payload(msgspec.Struct, frozen=True):
    """One candidate signing input. `form` names it in messages."""

    form: str
    content: bytes
    uncovered: tuple[str, ...] = ()
    """Paths of the non-empty members that `content` omits. The signature does not cover them."""


def iterate_payloads(card: JsonObject) -> Iterator[Payload]:
    """Yield the candidate payloads, most complete first. Raises Unverifiable if `card` has no JCS form."""
    unsigned = {name: value for name, value in card.items() if name != "signatures"}
    yield Payload("the whole card", canonicalize_json(unsigned))
    yield Payload("the card without its default values", canonicalize_json(_remove_defaults(unsigned, _CARD)))
    uncovered: list[str] = []
    known_fields = _remove_empty_values(
        _retain_known_fields(_convert_card_to_1_0(unsigned), _CARD, "", uncovered)
    )
    yield Payload(
        "the card as a2a-sdk reads it", canonicalize_json(known_fields), tuple(dict.fromkeys(uncovered))
    )
    yield Payload(
        "the card as a2a-sdk 1.0 reads it", _encode_ascii_json(known_fields), tuple(dict.fromkeys(uncovered))
    )
    yield _create_sdk_0_3_payload(unsigned)


def _encode_ascii_json(value: Any) -> bytes:
    """Serialize with sorted keys and ASCII escapes, as older SDKs do instead of RFC 8785."""
    return json.dumps(value, separators=(",", ":"), sort_keys=True).encode()


def _create_sdk_0_3_payload(card: JsonObject) -> Payload:
    """a2a-sdk 0.3 omits fields that equal their model default, including a security scheme's `type`."""
    retained = {name: value for name, value in card.items() if _DEFAULTS_0_3.get(name) != value}
    if schemes := as_dict(card.get("securitySchemes")):
        retained["securitySchemes"] = {
            name: scheme | {"type": None} if isinstance(scheme, dict) else scheme
            for name, scheme in schemes.items()
        }
    uncovered = tuple(f"securitySchemes.{name}.type" for name in schemes)
    return Payload(
        "the card as a2a-sdk 0.3 reads it", _encode_ascii_json(_remove_empty_values(retained)), uncovered
    )


def _is_default(value: Any) -> bool:
    return value is False or value in (None, "", [], {})


def _remove_defaults(value: Any, schema: _MessageSchema) -> Any:
    """Remove default values as in section 8.4.1 of A2A 1.0."""
    if schema and isinstance(value, list):
        return [_remove_defaults(item, schema) for item in value]
    if not (schema and isinstance(value, dict)):
        return value
    # `description` is required in a card and in a skill, the two messages that have input modes.
    required = {"description"} if schema.keys() & {"inputModes", "defaultInputModes"} else set()
    return {
        name: _remove_defaults(item, schema.get(name, schema.get("*")))
        for name, item in value.items()
        if not (name in schema and name in _IMPLICIT and name not in required and _is_default(item))
    }


def _retain_known_fields(value: Any, schema: _MessageSchema, path: str, uncovered: list[str]) -> Any:
    """Return the fields that survive a protobuf round trip, and append the others to `uncovered`."""
    if schema and isinstance(value, list):
        return [_retain_known_fields(item, schema, path + "[]", uncovered) for item in value]
    if not (schema and isinstance(value, dict)):
        return value
    retained = {}
    for name, item in value.items():
        member_path = f"{path}.{name}" if path else name
        if name not in schema and "*" not in schema:
            uncovered += [] if _is_default(item) else [member_path]
        elif not (item is False and name in _IMPLICIT):
            retained[name] = _retain_known_fields(
                item, schema.get(name, schema.get("*")), member_path, uncovered
            )
    return retained


def _remove_empty_values(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            name: retained
            for name, item in value.items()
            if (retained := _remove_empty_values(item)) is not None
        } or None
    if isinstance(value, list):
        return [retained for item in value if (retained := _remove_empty_values(item)) is not None] or None
    return None if value == "" else value


def _convert_card_to_1_0(card: JsonObject) -> JsonObject:
    """Convert 0.3 members to 1.0. A member whose 1.0 equivalent is present stays, and is uncovered."""
    card = _convert_security_requirements(normalize_member_names(card))
    if not as_dict_list(card.get("supportedInterfaces")):
        card = {name: card[name] for name in card if name not in _CONNECTION} | {
            "supportedInterfaces": get_interfaces(card)
        }
    capabilities = as_dict(card.get("capabilities"))
    if "extendedAgentCard" not in capabilities and card.pop("supportsAuthenticatedExtendedCard", None):
        card["capabilities"] = capabilities | {"extendedAgentCard": True}
    if isinstance(skills := card.get("skills"), list):
        card["skills"] = [
            _convert_security_requirements(skill) if isinstance(skill, dict) else skill for skill in skills
        ]
    if schemes := as_dict(card.get("securitySchemes")):
        card["securitySchemes"] = {name: _convert_security_scheme(scheme) for name, scheme in schemes.items()}
    return card


def _convert_security_requirements(parent: JsonObject) -> JsonObject:
    parent = dict(parent)
    if "securityRequirements" not in parent:
        parent["securityRequirements"] = [
            {"schemes": {name: {"list": scopes} for name, scopes in requirement.items()}}
            for requirement in as_dict_list(parent.pop("security", None))
        ]
    return parent


def _convert_security_scheme(scheme: Any) -> Any:
    wrapper = _SCHEME_NAMES.get(str(as_dict(scheme).get("type")))
    if wrapper is None or wrapper in scheme:
        return scheme
    members = {name: value for name, value in scheme.items() if name not in ("type", "in")}
    return {wrapper: members | ({"location": scheme["in"]} if "in" in scheme else {})}
