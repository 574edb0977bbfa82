"""Generates the OpenAPI 3.1 document from the registered routes."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from firsthop.core import errors
from firsthop.version import __version__
from firsthop.web.http import JSON, Route

type Schema = dict[str, Any]
_PLACEHOLDER = re.compile(r"{(\w+)(?::path)?}")


class ProblemDocument(msgspec.Struct):
    """An RFC 9457 problem. `code` is the error class, `reason` the specific cause. Other members may
    follow.
    """

    type: str
    title: str
    status: int
    code: str
    detail: str
    reason: str | msgspec.UnsetType = msgspec.UNSET


def build_openapi_document(url: str, routes: Sequence[Route]) -> Schema:
    """Return the document for the index at `url`, with those of `routes` that have a summary."""
    documented_routes = [route for route in routes if route.summary]
    body_types = (
        value_type
        for route in documented_routes
        for value_type in (route.body, route.response, route.error_response)
        if value_type
    )
    value_types = list(dict.fromkeys([ProblemDocument, *body_types]))
    schemas, components = msgspec.json.schema_components(
        value_types, ref_template="#/components/schemas/{name}"
    )
    schemas_by_type = dict(zip(value_types, schemas, strict=True))
    paths: dict[str, Schema] = {}
    for route in documented_routes:
        path = _PLACEHOLDER.sub(r"{\1}", route.path)
        paths.setdefault(path, {})[route.method.lower()] = _build_operation(route, schemas_by_type)
    return {
        "openapi": "3.1.0",
        "info": {"title": "firsthop index", "version": __version__},
        "servers": [{"url": url}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    }


def _build_operation(route: Route, schemas_by_type: dict[Any, Schema]) -> Schema:
    def build_content(media_type: str, value_type: Any) -> Schema:
        return {"content": {media_type: {"schema": schemas_by_type[value_type]} if value_type else {}}}

    operation: Schema = {
        "operationId": "_".join(re.findall(r"[a-z0-9]+", f"{route.method} {route.path}".lower())),
        "summary": route.summary,
        "parameters": [*_build_path_parameters(route.path), *_build_query_parameters(route.query)],
        "responses": {
            "2XX": {"description": "Success.", **build_content(route.media_type, route.response)},
            "default": {
                "description": "An error.",
                **build_content(errors.PROBLEM_MEDIA_TYPE, ProblemDocument),
            },
        },
    }
    if route.error_response:
        operation["responses"]["default"]["content"] |= build_content(JSON, route.error_response)["content"]
    if route.body:
        operation["requestBody"] = {"required": True, **build_content(JSON, route.body)}
    if route.authorize:
        operation["security"] = [{"bearer": []}]
    return operation


def _build_path_parameters(path: str) -> list[Schema]:
    return [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in _PLACEHOLDER.findall(path)
    ]


def _build_query_parameters(value_type: Any) -> list[Schema]:
    if value_type is None:
        return []
    struct_schema = msgspec.json.schema(value_type)["$defs"][value_type.__name__]
    return [
        # An empty value is treated as absent, because HTML forms submit blank fields that way.
        {"name": name, "in": "query", "schema": schema}
        | {"required" if name in struct_schema["required"] else "allowEmptyValue": True}
        for name, schema in struct_schema["properties"].items()
    ]
