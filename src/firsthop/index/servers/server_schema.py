"""Repairs a server.json, so that strict clients accept it. The schema is that of the MCP Registry API."""

import re
from copy import deepcopy
from typing import Any

import jsonschema_rs

from firsthop.descriptors.json_documents import JsonObject

_STRING, _BOOLEAN = {"type": "string"}, {"type": "boolean"}
_URI = _STRING | {"pattern": r"^[A-Za-z][A-Za-z0-9+.-]*:[^\s]+$"}
_MAX_TEXT_LENGTH = 100


def _describe_object(required: str = "", **properties: Any) -> JsonObject:
    return {"type": "object", "required": required.split(), "properties": properties}


def _describe_array(items: JsonObject) -> JsonObject:
    return {"type": "array", "items": items}


_INPUT = dict.fromkeys(("description", "value", "default", "placeholder"), _STRING) | {
    "isRequired": _BOOLEAN,
    "isSecret": _BOOLEAN,
    "format": {"enum": ["string", "number", "boolean", "filepath"]},
    "choices": _describe_array(_STRING),
}
_VARIABLES = {"type": "object", "additionalProperties": _describe_object("", **_INPUT)}
_NAMED_INPUTS = _describe_array(_describe_object("name", name=_STRING, variables=_VARIABLES, **_INPUT))
_ARGUMENTS = _describe_array(
    _describe_object(
        "type",
        type={"enum": ["positional", "named"]},
        name=_STRING,
        valueHint=_STRING,
        isRepeated=_BOOLEAN,
        variables=_VARIABLES,
        **_INPUT,
    )
    | {
        "if": {"properties": {"type": {"const": "named"}}},
        "then": {"required": ["name"]},
        "else": {"anyOf": [{"required": ["value"]}, {"required": ["valueHint"]}]},
    }
)
_HTTP_MEMBERS = {"url": _STRING | {"pattern": r"^https?://[^\s]+$"}, "headers": _NAMED_INPUTS}
_PACKAGE = _describe_object(
    "registryType identifier transport",
    registryType=_STRING,
    registryBaseUrl=_URI,
    identifier=_STRING,
    version=_STRING | {"minLength": 1, "not": {"const": "latest"}},
    fileSha256=_STRING | {"pattern": "^[a-f0-9]{64}$"},
    runtimeHint=_STRING,
    transport=_describe_object("type", type={"enum": ["stdio", "streamable-http", "sse"]}, **_HTTP_MEMBERS)
    | {"if": {"properties": {"type": {"const": "stdio"}}}, "else": {"required": ["url"]}},
    runtimeArguments=_ARGUMENTS,
    packageArguments=_ARGUMENTS,
    environmentVariables=_NAMED_INPUTS,
)
_ICON = _describe_object(
    "src",
    src=_URI | {"maxLength": 255},
    mimeType={"enum": [f"image/{subtype}" for subtype in ("png", "jpeg", "jpg", "svg+xml", "webp")]},
    sizes=_describe_array(_STRING | {"pattern": r"^(\d+x\d+|any)$"}),
    theme={"enum": ["light", "dark"]},
)
_REMOTE = _describe_object(
    "type url", type={"enum": ["streamable-http", "sse"]}, variables=_VARIABLES, **_HTTP_MEMBERS
)
_VALIDATOR = jsonschema_rs.Draft202012Validator(
    _describe_object(
        "",
        title=_STRING | {"minLength": 1},
        repository=_describe_object("url source", url=_URI, source=_STRING, id=_STRING, subfolder=_STRING),
        websiteUrl=_URI,
        icons=_describe_array(_ICON),
        packages=_describe_array(_PACKAGE),
        remotes=_describe_array(_REMOTE),
        _meta=_describe_object(
            "", **{"io.modelcontextprotocol.registry/publisher-provided": {"type": "object"}}
        ),
        **{"$schema": _URI},
    )
)
_SNAKE_CASE = re.compile(r"_([a-z])")


def repair_server(server: JsonObject, name: str, version: str) -> tuple[JsonObject, JsonObject]:
    """Return `server` with `name` and `version` and without schema violations, and the members that changed.

    The second result has the original value of each top-level member that was changed or removed. A text is
    truncated, a missing member that has an obvious value is added, and any other invalid value is removed.
    """
    description = server.get("description")
    if not isinstance(description, str) or not description:
        description = name
    repaired = server | {"name": name, "version": version, "description": _truncate_text(description)}
    if isinstance(title := server.get("title"), str):
        repaired["title"] = _truncate_text(title)
    if not _VALIDATOR.is_valid(repaired):
        repaired = deepcopy(repaired)
        _complete_packages(repaired.get("packages"))
        while paths := {tuple(error.instance_path) for error in _VALIDATOR.iter_errors(repaired)}:
            # Deepest first, and later array items before earlier ones, so that the other paths stay valid.
            for path in sorted(paths, key=_get_path_sort_key, reverse=True):
                _remove_value(repaired, path)
    return repaired, {key: value for key, value in server.items() if repaired.get(key, ...) != value}


def _truncate_text(text: str) -> str:
    return text if len(text) <= _MAX_TEXT_LENGTH else text[: _MAX_TEXT_LENGTH - 1] + "…"


def _complete_packages(packages: Any) -> None:
    """Convert what earlier schemas and registries permitted, since removing it would change a command."""
    for package in packages if isinstance(packages, list) else ():
        if not isinstance(package, dict):
            continue
        _convert_member_names(package)
        package.setdefault("transport", {"type": "stdio"})
        for member in ("runtimeArguments", "packageArguments"):
            for argument in package[member] if isinstance(package.get(member), list) else ():
                if isinstance(argument, dict):
                    _complete_argument(argument)


def _complete_argument(argument: JsonObject) -> None:
    name = argument.get("name")
    if argument.get("type") not in ("named", "positional"):
        argument["type"] = "named" if str(name).startswith("-") else "positional"
    if argument["type"] == "positional" and "value" not in argument:
        argument.setdefault("valueHint", name or "argument")


def _convert_member_names(value: Any) -> None:
    """Rename snake_case members to camelCase, in place. The keys of `variables` are not member names."""
    if isinstance(value, list):
        for item in value:
            _convert_member_names(item)
    elif isinstance(value, dict):
        for key, item in list(value.items()):
            _convert_member_names(
                list(item.values()) if key == "variables" and isinstance(item, dict) else item
            )
            if (new_key := _SNAKE_CASE.sub(lambda match: match[1].upper(), key)) not in value:
                value[new_key] = value.pop(key)


def _remove_value(document: Any, path: tuple[str | int, ...]) -> None:
    for step in path[:-1]:
        document = document[step if isinstance(document, list) else str(step)]
    del document[path[-1] if isinstance(document, list) else str(path[-1])]


def _get_path_sort_key(path: tuple[str | int, ...]) -> list[tuple[int, str]]:
    return [(step, "") if isinstance(step, int) else (-1, step) for step in path]
