"""The server side of MCP's Streamable HTTP transport, without sessions or event streams.

The SDK's server needs ASGI, and is not part of the default installation.
"""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from firsthop.client.mcp_tools import INSTRUCTIONS, Tool, describe_unknown_tool
from firsthop.core.errors import MalformedRequest
from firsthop.core.formatting import format_truncated_repr
from firsthop.descriptors.json_documents import JsonObject, as_dict, get_string
from firsthop.descriptors.mcp_revisions import HANDSHAKE_REVISIONS, META_PREFIX, STATELESS_REVISION
from firsthop.version import __version__
from firsthop.web.http import NO_STORE, Request, Response, build_json_response, build_problem_document

_SERVER_INFO = {"name": "firsthop", "version": __version__}
_CAPABILITIES: JsonObject = {"tools": {}}
_REVISIONS = (STATELESS_REVISION, *HANDSHAKE_REVISIONS)
_CACHE_MEMBERS = {"ttlMs": 60_000, "cacheScope": "private"}
_MAX_BATCH_SIZE = 10
_BODY_TYPE: Any = dict[str, Any] | list[dict[str, Any]]
_PARSE_ERROR, _INVALID_REQUEST, _METHOD_NOT_FOUND, _INVALID_PARAMS = -32700, -32600, -32601, -32602
_HEADER_MISMATCH, _UNSUPPORTED_REVISION = -32020, -32022


class _Message(msgspec.Struct):
    jsonrpc: Literal["2.0"]
    method: str
    id: int | str | msgspec.UnsetType = msgspec.UNSET
    params: JsonObject | None = None


class _RpcError(Exception):
    """A JSON-RPC error with `code`, `message` and `data`, and the HTTP `status` of its response."""

    def __init__(self, code: int, message: str, status: int = 400, **data: object) -> None:
        self._status = status
        self._error = {"code": code, "message": message} | ({"data": data} if data else {})

    def to_reply(self, message_id: object) -> tuple[int, JsonObject]:
        return self._status, {"jsonrpc": "2.0", "id": message_id, "error": self._error}


async def handle_post(request: Request, tools: Mapping[str, Tool]) -> Response:
    """Answer the JSON-RPC message or batch in `request` with `tools`. Raises a Problem for an HTTP error."""
    try:
        body = request.parse_json(_BODY_TYPE)
    except MalformedRequest as problem:
        status, reply = _RpcError(_PARSE_ERROR, problem.detail, problem.status).to_reply(None)
        return build_json_response(reply, status)
    # Only revision 2025-03-26 has batches.
    is_batch = isinstance(body, list) and 0 < len(body) <= _MAX_BATCH_SIZE
    documents: Any = body if is_batch else [body]
    replies = [item for document in documents if (item := await _answer_message(request, document, tools))]
    if not replies:
        return 202, [NO_STORE], b""
    if is_batch:
        return build_json_response([reply for _, reply in replies])
    return build_json_response(replies[0][1], replies[0][0])


async def _answer_message(
    request: Request, document: object, tools: Mapping[str, Tool]
) -> tuple[int, JsonObject] | None:
    """Return the HTTP status and the reply, or None for a notification."""
    try:
        message = msgspec.convert(document, _Message)
    except msgspec.ValidationError as error:
        return _RpcError(_INVALID_REQUEST, f"not a JSON-RPC request: {error}").to_reply(None)
    if message.id is msgspec.UNSET:
        return None
    try:
        is_stateless = _check_revision(request, message)
        result = await _call_method(message.method, message.params or {}, tools, is_stateless)
    except _RpcError as error:
        return error.to_reply(message.id)
    if is_stateless:
        result |= {"resultType": "complete", "_meta": {META_PREFIX + "serverInfo": _SERVER_INFO}}
    return 200, {"jsonrpc": "2.0", "id": message.id, "result": result}


def _check_revision(request: Request, message: _Message) -> bool:
    """Return whether `message` uses the stateless revision. Raises _RpcError if its envelope is invalid."""
    revision, parameters = request.get_header("mcp-protocol-version"), message.params or {}
    meta = as_dict(parameters.get("_meta"))
    version_key, capabilities_key = META_PREFIX + "protocolVersion", META_PREFIX + "clientCapabilities"
    if version_key not in meta and (
        revision in (None, *HANDSHAKE_REVISIONS) or message.method == "initialize"
    ):
        return False
    if version_key in meta and meta[version_key] != revision:
        raise _RpcError(_HEADER_MISMATCH, f"the header MCP-Protocol-Version differs from {version_key}")
    if revision != STATELESS_REVISION:
        detail = f"the protocol version {format_truncated_repr(revision)} is not supported"
        raise _RpcError(_UNSUPPORTED_REVISION, detail, supported=_REVISIONS, requested=revision)
    if version_key not in meta or capabilities_key not in meta:
        raise _RpcError(_INVALID_PARAMS, f"params._meta requires {version_key} and {capabilities_key}")
    if request.get_header("mcp-method") != message.method:
        raise _RpcError(_HEADER_MISMATCH, "the header Mcp-Method differs from the method")
    if message.method == "tools/call" and request.get_header("mcp-name") != parameters.get("name"):
        raise _RpcError(_HEADER_MISMATCH, "the header Mcp-Name differs from params.name")
    return True


async def _call_method(
    method: str, parameters: JsonObject, tools: Mapping[str, Tool], is_stateless: bool
) -> JsonObject:
    description = {"capabilities": _CAPABILITIES, "instructions": INSTRUCTIONS}
    match method, is_stateless:
        case "server/discover", True:
            return description | _CACHE_MEMBERS | {"supportedVersions": _REVISIONS}
        case "initialize", False:
            requested = parameters.get("protocolVersion")
            revision = requested if requested in HANDSHAKE_REVISIONS else HANDSHAKE_REVISIONS[0]
            return description | {"protocolVersion": revision, "serverInfo": _SERVER_INFO}
        case "ping", False:
            return {}
        case "tools/list", _:
            definitions: JsonObject = {"tools": [tool.to_definition() for tool in tools.values()]}
            return definitions | (_CACHE_MEMBERS if is_stateless else {})
        case "tools/call", _:
            if not (tool := tools.get(name := get_string(parameters, "name"))):
                raise _RpcError(_INVALID_PARAMS, describe_unknown_tool(name, tools), 200)
            return await tool.call_handler(as_dict(parameters.get("arguments")), build_problem_document)
    # In the handshake revisions, the status 404 would mean that the session has ended.
    status = 404 if is_stateless else 200
    raise _RpcError(_METHOD_NOT_FOUND, f"there is no method {format_truncated_repr(method)}", status)
