"""Removes header, environment and query values, which may be secrets, from a document to be published."""

import re
from typing import Any
from urllib.parse import unquote_plus

from firsthop.descriptors.json_documents import JsonObject, get_string

_NAMED_VALUE_MEMBERS = {"headers": "header"} | dict.fromkeys(
    ("env", "environment", "environmentVariables", "environment_variables"), "environment variable"
)
_SCHEMA_MEMBERS = frozenset(("inputSchema", "input_schema", "outputSchema", "output_schema", "parameters"))
_VALUE_MEMBERS = ("value", "default")
_PLACEHOLDER = re.compile(r"(?i)(?:(?:bearer|basic|token) )?\$?\{\{?[\w.:-]+\}\}?")
_URL = re.compile(r"(?i)([a-z][a-z0-9+.-]*://)(?:([^\s/?#]*)@)?([^\s?#]*)(?:\?([^\s#]*))?(#\S*)?")
# These parameters select which tools or which protocol an endpoint offers, so the URL is wrong without them.
_SELECTOR = re.compile(
    r"(?i:toolsets?|tools|features|read[-_]?only|transport|(?:api[-_]?)?version)"
    r"=(?:[a-z][a-z_-]{0,39}(?:(?:,|%2[Cc])[a-z][a-z_-]{0,39})*|v?[0-9][0-9.-]{0,9})"
)


def withhold_values(value: Any, withheld: list[str]) -> Any:
    """Return a copy of the JSON `value` without header, environment and query values.

    The names stay, and a description of each removed value is appended to `withheld`. Placeholders such as
    `Bearer {token}` and JSON Schemas are not changed.
    """
    if isinstance(value, str):
        return withhold_url_values(value, withheld) if "?" in value or "@" in value else value
    if isinstance(value, list):
        return [withhold_values(item, withheld) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("isSecret") is True or value.get("is_secret") is True:
        value = _withhold_input(value, "secret input", withheld)
    return {name: _withhold_member(name, item, withheld) for name, item in value.items()}


def withhold_url_values(text: str, withheld: list[str]) -> str:
    """If `text` is a URL, remove its user information and replace its query values with `{name}`."""
    if not (match := _URL.fullmatch(text)):
        return text
    scheme, user_information, address, query, fragment = match.groups("")
    if user_information:
        withheld.append("the user information of a URL")
    parameters = [_withhold_parameter(parameter, withheld) for parameter in query.split("&")]
    return scheme + address + ("?" + "&".join(parameters) if query else "") + fragment


def _withhold_parameter(parameter: str, withheld: list[str]) -> str:
    name, separator, value = parameter.partition("=")
    if not separator or not value.strip("="):
        name, value = "query", parameter  # a bare token, possibly with base64 padding
    if not value or _SELECTOR.fullmatch(parameter) or _PLACEHOLDER.fullmatch(unquote_plus(value)):
        return parameter
    withheld.append(f"query parameter {name}")
    return f"{name}={{{name}}}"


def _withhold_member(name: str, value: Any, withheld: list[str]) -> Any:
    if name in _SCHEMA_MEMBERS:
        return value
    if label := _NAMED_VALUE_MEMBERS.get(name):
        if isinstance(value, list):
            value = [_withhold_named_value(item, label, withheld) for item in value]
        elif isinstance(value, dict):
            value = {key: _withhold_named_value(item, label, withheld, key) for key, item in value.items()}
    return withhold_values(value, withheld)


def _withhold_named_value(item: Any, label: str, withheld: list[str], name: str = "") -> Any:
    """Handle an input object, the value of the map key `name`, or a `NAME=VALUE` or `Name: value` string."""
    if isinstance(item, dict):
        return _withhold_input(item, label, withheld, name)
    if not name:
        name, *values = re.split("[=:]", item, maxsplit=1) if isinstance(item, str) else [""]
        if not values:
            return item
        withheld.append(f"{label} {name}")
        return name
    if not _is_literal(item):
        return item
    withheld.append(f"{label} {name}")
    return f"{{{name}}}"


def _withhold_input(item: JsonObject, label: str, withheld: list[str], name: str = "") -> JsonObject:
    name = get_string(item, "name") or name
    retained = {
        key: value for key, value in item.items() if not (key in _VALUE_MEMBERS and _is_literal(value))
    }
    if len(retained) < len(item):
        withheld.append(f"{label} {name}".rstrip())
    if isinstance(variables := item.get("variables"), dict):
        retained["variables"] = {
            key: _withhold_named_value(variable, "variable", withheld, key)
            for key, variable in variables.items()
        }
    return retained


def _is_literal(value: Any) -> bool:
    return value not in (None, "") and not (isinstance(value, str) and _PLACEHOLDER.fullmatch(value))
