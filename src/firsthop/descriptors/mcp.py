"""Parser for MCP server cards, the registry's server.json, and earlier card formats."""

import re
from collections.abc import Iterator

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
    Endpoint,
    create_endpoint,
    deduplicate_endpoints,
    get_capability_warnings,
    get_endpoint_warnings,
    parse_capabilities,
)

_URL_MEMBERS = ("serverUrl", "server_url", "endpoint", "url", "url_direct")
_ENTRY_MEMBERS = frozenset(("invoke_url", "server", "product_id", "capability_id", "price_per_call_usd"))
"""A list of tools with one of these is a catalogue, which may span servers."""
_SCHEMA = re.compile(r"modelcontextprotocol|mcp-server-card|/server(-card)?\.schema\.json")
_REGISTRY_NAME = re.compile(r"[A-Za-z0-9.-]+/[A-Za-z0-9._-]+")
_TRANSPORTS = {"http": "streamable-http", "streamablehttp": "streamable-http"}


class McpServer(Descriptor, frozen=True, kw_only=True):
    """A parsed MCP server card or server.json."""

    media_type = media_types.MCP_SERVER

    @property
    def is_versioned(self) -> bool:
        """True if it follows the registry's schema, where a name identifies a server across its versions."""
        return self.format in ("server.json", "MCP server card")


def unwrap_server(document: JsonObject) -> JsonObject:
    """Return the server.json, which the registry API nests under `server`."""
    return document if "name" in document else as_dict(document.get("server")) or document


def _get_server_name(server: JsonObject) -> str:
    return get_string(server, "name") or get_string(as_dict(server.get("serverInfo")), "name")


def is_server(document: JsonObject) -> bool:
    """Return True if `document` describes an MCP server."""
    server = unwrap_server(document)
    if not _get_server_name(server):
        return False
    if _SCHEMA.search(get_string(server, "$schema")) or as_dict(server.get("serverInfo")):
        return True
    if server is not document and "_meta" in document:
        return True
    if any(get_string(remote, "url") for remote in as_dict_list(server.get("remotes"))):
        return True
    if any(
        get_string(package, "registryType", "registry_type", "registry_name")
        for package in as_dict_list(server.get("packages"))
    ):
        return True
    url = get_string(server, *_URL_MEMBERS)
    has_transport = "transport" in server or "transports" in server
    has_tools = isinstance(server.get("tools"), list) or "tools" in as_dict(server.get("capabilities"))
    mentions_mcp = get_string(server, "protocol").lower() == "mcp" or url.rstrip("/").endswith("/mcp")
    tools = as_dict_list(server.get("tools"))
    if any(tool.keys() & _ENTRY_MEMBERS for tool in tools):
        return False
    if any("inputSchema" in tool or server.keys() & {"version", "$schema"} for tool in tools):
        return True
    return bool(url) + has_transport + has_tools + mentions_mcp >= 2


def read_server(document: JsonObject) -> McpServer:
    """Parse an MCP server description. Schema violations become warnings."""
    server = unwrap_server(document)
    info = as_dict(server.get("serverInfo"))
    server_endpoints = deduplicate_endpoints(_iterate_endpoints(server))
    version = (
        get_string(server, "version")
        or get_string(info, "version")
        or get_string(as_dict(server.get("version_detail")), "version")
    )
    format, warnings = _detect_format(server)
    warnings += get_capability_warnings(server.get("tools"), "tools")
    if "${" in version or "{{" in version:
        warnings.append(
            f"its version {format_truncated_repr(version)} is a placeholder that was never filled in"
        )
    if not server_endpoints and server.get("packages"):
        warnings.append("it is only a package to install and run locally: there is no URL to call")
    else:
        warnings += get_endpoint_warnings(server_endpoints)
    return McpServer(
        format=format,
        name=_get_server_name(server),
        description=get_string(server, "description", "short_description") or get_string(info, "description"),
        version=version,
        endpoints=server_endpoints,
        capabilities=parse_capabilities(server.get("tools")),
        warnings=tuple(warnings),
        json=encode_json(document),
    )


def describe_package(package: JsonObject) -> str:
    """Return the registry, identifier and version of one of a server.json's packages."""
    parts = (
        get_string(package, "registryType", "registry_type", "registry_name"),
        get_string(package, "identifier", "name"),
        get_string(package, "version"),
    )
    return " ".join(filter(None, parts))


def _detect_format(server: JsonObject) -> tuple[str, list[str]]:
    schema = get_string(server, "$schema")
    if schema.endswith("/server-card.schema.json"):
        format = "MCP server card"
    elif (
        schema.endswith("/server.schema.json")
        or server.keys() & {"packages", "remotes"}
        or _is_bare_server_json(server)
    ):
        format = "server.json"
    else:
        return "early MCP server card", ["it does not follow the server card schema, which lists remotes"]
    warnings = report_missing_fields(server, ("name", "description", "version"))
    if not _REGISTRY_NAME.fullmatch(_get_server_name(server)):
        warnings.append("its name is not of the form reverse.dns/name")
    if len(get_string(server, "description")) > 100:
        warnings.append("its description is longer than the 100 characters allowed")
    return format, warnings


def _is_bare_server_json(server: JsonObject) -> bool:
    has_early_members = server.keys() & {"serverInfo", "transport", "tools", *_URL_MEMBERS}
    return not has_early_members and _REGISTRY_NAME.fullmatch(_get_server_name(server)) is not None


def _iterate_endpoints(server: JsonObject) -> Iterator[Endpoint]:
    """Yield the remotes. The top-level `url` is often a home page, so it has the lowest priority."""
    remotes = [
        item
        for name in ("remotes", "transport", "transports", "endpoints")
        for item in as_dict_list(server.get(name)) or [as_dict(server.get(name))]
        if get_string(item, *_URL_MEMBERS)
    ]
    for item in remotes:
        yield _create_remote_endpoint(item, get_string(item, "type", "transport", "transport_type"))
    if not any("://" in get_string(item, *_URL_MEMBERS) for item in remotes):
        transport = get_string(server, "transport") or get_string(as_dict(server.get("transport")), "type")
        yield _create_remote_endpoint(server, transport)


def _create_remote_endpoint(remote: JsonObject, transport: str) -> Endpoint:
    headers = remote.get("headers")
    header_names = [*as_dict(headers), *(get_string(header, "name") for header in as_dict_list(headers))]
    return create_endpoint(
        get_string(remote, *_URL_MEMBERS),
        "mcp",
        _TRANSPORTS.get(re.sub("[-_ ]", "", transport.lower()), transport),
        protocol_version=get_string(remote, "protocolVersion"),
        headers=tuple(filter(None, header_names)),
        variables=tuple(as_dict(remote.get("variables"))),
    )
