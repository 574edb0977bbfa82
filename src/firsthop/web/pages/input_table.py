"""Flattens an untrusted JSON Schema to the rows of a table, with bounded size and time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from firsthop.descriptors.json_documents import JsonObject, as_dict, as_dict_list, get_string

MAX_ROWS = 200
_MAX_DEPTH = 5
_MAX_SCHEMA_VISITS = 5000
"""References can make a small schema expand exponentially."""
_MAX_ENUM_VALUES = 50
_MAX_VALUE_LENGTH = 120
_MAX_DESCRIPTION_LENGTH = 2000


class InputRow(NamedTuple):
    """One input. A nested one has a name such as `address.city` or `items[].id`."""

    name: str
    depth: int
    type: str
    is_required: bool
    """For a nested input, whether its parent requires it."""
    description: str
    allowed_values: list[str]
    default: str | None


def list_inputs(schema: object, max_depth: int = _MAX_DEPTH) -> list[InputRow]:
    """Return up to MAX_ROWS inputs of `schema`, nested up to `max_depth`, the required ones first.

    Each row is followed by its nested rows. Those are dropped first if there are too many.
    """
    rows = list(_SchemaReader(as_dict(schema)).iterate_rows([as_dict(schema)], "", 0, max_depth))
    retained = sorted(range(len(rows)), key=lambda row_index: rows[row_index].depth)[:MAX_ROWS]
    return [rows[row_index] for row_index in sorted(retained)]


class _SchemaReader:
    def __init__(self, root: JsonObject) -> None:
        self._root, self._remaining_visits = root, _MAX_SCHEMA_VISITS

    def iterate_rows(
        self,
        schemas: list[JsonObject],
        prefix: str,
        depth: int,
        max_depth: int,
        ancestors: tuple[int, ...] = (),
    ) -> Iterator[InputRow]:
        """Yield the properties of `schemas`, which describe one value. `ancestors` are the enclosing IDs."""
        properties: dict[str, list[JsonObject]] = {}
        parts = [part for part in self._expand_schemas(schemas) if id(part) not in ancestors]
        for part in parts:
            for name, child in as_dict(part.get("properties")).items():
                properties.setdefault(name, []).append(as_dict(child))
        required_names = self._list_required_names(schemas)
        if depth == 0:
            properties |= {name: [] for name in sorted(required_names - properties.keys())}
        names = sorted(properties, key=lambda name: name not in required_names)[:MAX_ROWS]
        # Describe all siblings first, so that one large subtree cannot use up their visits.
        rows = [
            self._build_row(prefix + name, depth, properties[name], name in required_names) for name in names
        ]
        for name, row in zip(names, rows, strict=True):
            yield row
            if depth < max_depth:
                items = self._list_item_schemas(self._expand_schemas(properties[name]))
                yield from self.iterate_rows(
                    items or properties[name],
                    row.name + ("[]." if items else "."),
                    depth + 1,
                    max_depth,
                    (*ancestors, *map(id, parts)),
                )

    def _build_row(self, name: str, depth: int, schemas: list[JsonObject], is_required: bool) -> InputRow:
        parts = self._expand_schemas(schemas)
        item_parts = self._expand_schemas(self._list_item_schemas(parts))
        item_type = " or ".join(_list_types(item_parts))
        types = [
            f"array of {item_type}" if text == "array" and item_type else text for text in _list_types(parts)
        ]
        values = [
            value for part in parts + item_parts for value in _list_constants(part)[: _MAX_ENUM_VALUES + 1]
        ]
        allowed_values = list(dict.fromkeys(map(_format_value, values[:_MAX_ENUM_VALUES])))
        return InputRow(
            _truncate_text(name, _MAX_VALUE_LENGTH),
            depth,
            _truncate_text((", or " if item_type else " or ").join(types), _MAX_VALUE_LENGTH) or "any",
            is_required,
            _truncate_text(
                next(filter(None, (get_string(part, "description") for part in parts)), ""),
                _MAX_DESCRIPTION_LENGTH,
            ),
            allowed_values + ["…"] * (len(values) > _MAX_ENUM_VALUES),
            next((_format_value(part["default"]) for part in parts if "default" in part), None),
        )

    def _list_required_names(self, schemas: list[JsonObject]) -> set[str]:
        """Return the names that every alternative which has properties requires."""
        conjuncts = self._expand_schemas(schemas, ("allOf",))
        names = _collect_required_names(conjuncts)
        for part in conjuncts:
            alternatives = [
                self._expand_schemas([alternative], ("allOf",))
                for alternative in _list_subschemas(part, ("anyOf", "oneOf"))
                if alternative.get("type") != "null"
            ]
            if alternatives:
                names |= set.intersection(*map(_collect_required_names, alternatives))
        return names

    def _expand_schemas(
        self, schemas: list[JsonObject], keywords: tuple[str, ...] = ("allOf", "anyOf", "oneOf")
    ) -> list[JsonObject]:
        """Return `schemas`, and those that they include by a local `$ref` or by `keywords`."""
        parts: dict[int, JsonObject] = {}
        pending = schemas[::-1]
        while pending and self._remaining_visits > 0:
            if id(part := pending.pop()) not in parts:
                parts[id(part)] = part
                included = _list_subschemas(part, keywords) + self._resolve_reference(part)
                self._remaining_visits -= 1 + len(included) + len(as_dict(part.get("properties"))) // 10
                pending += included[::-1]
        return list(parts.values())

    def _resolve_reference(self, schema: JsonObject) -> list[JsonObject]:
        base, *tokens = get_string(schema, "$ref").split("/")
        target: Any = self._root if base == "#" else None
        for token in tokens:
            if isinstance(target, list) and token.isdecimal() and len(token) < 10:
                target = target[int(token)] if int(token) < len(target) else None
            else:
                target = as_dict(target).get(token.replace("~1", "/").replace("~0", "~"))
        return [target] if isinstance(target, dict) else []

    @staticmethod
    def _list_item_schemas(parts: list[JsonObject]) -> list[JsonObject]:
        return [part["items"] for part in parts if isinstance(part.get("items"), dict)]


def _list_subschemas(schema: JsonObject, keywords: tuple[str, ...]) -> list[JsonObject]:
    return [subschema for keyword in keywords for subschema in as_dict_list(schema.get(keyword))]


def _list_strings(value: object) -> list[str]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]


def _collect_required_names(parts: list[JsonObject]) -> set[str]:
    lists = (part["required"] for part in parts if isinstance(part.get("required"), list))
    return {name for names in lists for name in _list_strings(names[:MAX_ROWS])}


def _list_types(parts: list[JsonObject]) -> list[str]:
    types = []
    for part in parts:
        implied_type = "object" if "properties" in part else "array" if "items" in part else None
        types += _list_strings(part.get("type", implied_type))[:7]
    return list(dict.fromkeys(types))


def _list_constants(schema: JsonObject) -> list[Any]:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else []


def _format_value(value: object) -> str:
    return _truncate_text(msgspec.json.encode(value).decode(), _MAX_VALUE_LENGTH)


def _truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else text[: max_length - 1] + "…"
