"""Negotiates an MCP revision with a live server, and lists its tools."""

import json
from contextlib import suppress
from typing import Any

from firsthop.core import strict_json
from firsthop.core.errors import MalformedRequest, NotFound, Reason, Unavailable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.limits import Limits
from firsthop.descriptors.json_documents import JsonObject, as_dict, as_string_list, get_string
from firsthop.descriptors.mcp_revisions import HANDSHAKE_REVISIONS, META_PREFIX, STATELESS_REVISION
from firsthop.descriptors.read_result import Notice
from firsthop.index.catalogue.mcp_transport import McpTransport
from firsthop.version import __version__

_CLIENT_INFO = {"name": "firsthop", "version": __version__}
_METHOD_NOT_FOUND, _INVALID_PARAMS = -32601, -32602


class McpSession:
    """One client session over `transport`. `notices` collects the items that were skipped."""

    def __init__(self, transport: McpTransport, limits: Limits) -> None:
        self.notices: list[Notice] = []
        self._transport, self._limits = transport, limits
        self._envelope: JsonObject = {}
        self._request_id = 0

    async def negotiate_revision(self) -> JsonObject:
        """Return the server's `protocolVersion`, `serverInfo` and `capabilities`. Raises a Problem."""
        result = await self._discover_server() if self._transport.type != "sse" else None
        result = result or await self._initialize_session()
        names = ("protocolVersion", "serverInfo", "capabilities", "instructions")
        return {
            name: result[name] for name in names if name in result and self._is_valid_json(result[name], name)
        }

    async def list_tools(self, capabilities: JsonObject) -> list[Any]:
        """Return the tools from all pages, or [] if the server's `capabilities` exclude tools.

        Raises a Problem if a page is malformed or a limit is exceeded.
        """
        if capabilities and "tools" not in capabilities:
            return []
        tools: list[Any] = []
        cursors: set[str] = set()
        reply = await self._call_method("tools/list", {})
        if not capabilities and _get_error_code(reply) == _METHOD_NOT_FOUND:
            return []
        first_page = page = self._get_result(reply, "tools/list")
        while True:
            if not isinstance(page.get("tools"), list):
                raise self._transport.create_error("answered tools/list with no list of tools")
            tools += [
                tool for tool in page["tools"] if self._is_valid_json(tool, get_string(as_dict(tool), "name"))
            ]
            if not isinstance(cursor := page.get("nextCursor"), str) or (cursor == "" and cursor in cursors):
                return tools
            if cursor in cursors:
                raise self._transport.create_error(
                    f"has a pagination loop: it returned the cursor {format_truncated_repr(cursor)} twice"
                )
            cursors.add(cursor)
            if len(cursors) >= self._limits.source_pages:
                raise self._transport.create_error(
                    f"has more than {self._limits.source_pages} pages of tools"
                )
            reply = await self._call_method("tools/list", {"cursor": cursor})
            # A server that means "no more pages" by an empty cursor rejects it, or starts again.
            if cursor == "" and (
                _get_error_code(reply) == _INVALID_PARAMS or reply.get("result") == first_page
            ):
                return tools
            page = self._get_result(reply, "tools/list")

    async def _discover_server(self) -> JsonObject | None:
        self._transport.headers = {"MCP-Protocol-Version": STATELESS_REVISION}
        metadata = {
            "protocolVersion": STATELESS_REVISION,
            "clientInfo": _CLIENT_INFO,
            "clientCapabilities": {},
        }
        self._envelope = {"_meta": {META_PREFIX + name: value for name, value in metadata.items()}}
        result: JsonObject = {}
        try:
            with suppress(MalformedRequest, NotFound):
                result = as_dict((await self._call_method("server/discover", {})).get("result"))
        except Unavailable as problem:
            if (
                problem.reason != Reason.SERVER_ERROR
            ):  # older servers reject an unknown method with any status
                raise
        if STATELESS_REVISION in as_string_list(result.get("supportedVersions")):
            server_info = as_dict(result.get("_meta")).get(META_PREFIX + "serverInfo")
            return {"serverInfo": as_dict(server_info)} | result | {"protocolVersion": STATELESS_REVISION}
        self._transport.headers, self._envelope = {}, {}
        return None

    async def _initialize_session(self) -> JsonObject:
        parameters = {
            "protocolVersion": HANDSHAKE_REVISIONS[0],
            "capabilities": {},
            "clientInfo": _CLIENT_INFO,
        }
        reply = await self._call_method("initialize", parameters)
        error_data = as_dict(as_dict(reply.get("error")).get("data"))
        listed_revisions = as_string_list(error_data.get("supported", error_data.get("supportedVersions")))
        if common_revisions := [revision for revision in HANDSHAKE_REVISIONS if revision in listed_revisions]:
            self._transport.headers = {}
            reply = await self._call_method(
                "initialize", parameters | {"protocolVersion": common_revisions[0]}
            )
        result = self._get_result(reply, "initialize")
        if (revision := get_string(result, "protocolVersion")) not in HANDSHAKE_REVISIONS:
            raise self._transport.create_error(
                f"uses the unsupported MCP revision {format_truncated_repr(revision)}"
            )
        self._transport.headers["MCP-Protocol-Version"] = revision
        await self._transport.send_message({"method": "notifications/initialized"})
        return result

    async def _call_method(self, method: str, parameters: JsonObject) -> JsonObject:
        self._request_id += 1
        if self._envelope:
            self._transport.headers["Mcp-Method"] = method
        return await self._transport.send_message(
            {"id": self._request_id, "method": method, "params": parameters | self._envelope}
        )

    def _get_result(self, reply: JsonObject, method: str) -> JsonObject:
        if error := as_dict(reply.get("error")):
            code, message = (
                format_truncated_repr(error.get("code")),
                format_truncated_repr(error.get("message"), 200),
            )
            raise self._transport.create_error(f"refused {method} with the JSON-RPC error {code}: {message}")
        return as_dict(reply.get("result"))

    def _is_valid_json(self, value: Any, name: str) -> bool:
        """Return whether a catalogue can hold `value`, and otherwise report the item `name` as skipped."""
        try:
            strict_json.decode_document(json.dumps(value).encode(), self._limits.json_depth - 4)
        except (ValueError, RecursionError) as error:
            self.notices.append(
                Notice("skipped", format_truncated_repr(name), f"it is not valid JSON: {error}")
            )
            return False
        return True


def _get_error_code(reply: JsonObject) -> Any:
    return as_dict(reply.get("error")).get("code")
