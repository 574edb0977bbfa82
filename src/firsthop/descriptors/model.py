"""The types and helpers that all descriptor formats share."""

import ipaddress
import re
from collections.abc import Iterable
from typing import Any, ClassVar

import msgspec

from firsthop.core.errors import MalformedRequest
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.urls import is_loopback, parse_origin
from firsthop.descriptors.json_documents import (
    JsonBacked,
    JsonObject,
    as_dict,
    as_dict_list,
    encode_json,
    get_string,
)
from firsthop.descriptors.media_types import KINDS

LEFT_OUT = "was left out"
"""Separates the item from the cause in a warning about an item that a parser omitted."""

_HOST_AND_PORT = re.compile(r"(?:[^/:@?#]+|\[[0-9A-Fa-f:.]+\]):[0-9]{1,5}")
_LOCAL_SUFFIXES = (".local", ".internal", ".home.arpa", ".lan", ".localdomain")


class Endpoint(msgspec.Struct, frozen=True):
    """An address at which an agent or server is called, and the parameters of the call."""

    url: str
    """A URL, or host:port for gRPC."""
    protocol: str
    """a2a or mcp; empty where the document does not say."""
    transport: str
    """Such as JSONRPC or streamable-http; empty where the document does not say."""
    safe: bool
    """True if `url` is https and not a local address. No DNS lookup or request was made."""
    caution: str | None
    """The reason that `safe` is False."""
    protocol_version: str = ""
    """The protocol version at this address. An A2A client sends it as `A2A-Version`."""
    tenant: str = ""
    """The A2A tenant that each request must carry. Agents that share a URL differ in it."""
    required_extensions: tuple[str, ...] = ()
    """The URIs of the A2A extensions that a caller must activate."""
    headers: tuple[str, ...] = ()
    """The names of the HTTP headers that an MCP remote declares. Their definitions are in the descriptor."""
    variables: tuple[str, ...] = ()
    """The names of the variables in a templated `url`."""


class Capability(JsonBacked, frozen=True, kw_only=True):
    """A skill or a tool."""

    name: str
    description: str

    @property
    def input_schema(self) -> JsonObject | None:
        """The JSON Schema of the input, or None if the descriptor has none."""
        item = self.document
        parameters = as_dict(item.get("parameters"))
        return (
            as_dict(item.get("inputSchema"))
            or as_dict(item.get("input_schema"))
            or (parameters if parameters.get("type") == "object" else None)
        )


class Descriptor(JsonBacked, frozen=True, kw_only=True):
    """A parsed document that describes an agent, a server or a catalog."""

    media_type: ClassVar[str]

    format: str
    """The format version, such as "A2A 1.0" or "server.json"."""
    name: str
    description: str = ""
    version: str = ""
    endpoints: tuple[Endpoint, ...] = ()
    capabilities: tuple[Capability, ...] = ()
    warnings: tuple[str, ...] = ()
    body: bytes | None = None
    """The source bytes, or None if the descriptor was inline in a catalog."""

    @property
    def kind(self) -> str:
        """The short name of `media_type`, such as "a2a-agent-card"."""
        return KINDS[self.media_type]

    @property
    def endpoint(self) -> Endpoint | None:
        """The preferred endpoint among those that are safe to call."""
        return next((endpoint for endpoint in self.endpoints if endpoint.safe), None)

    def to_summary(self) -> JsonObject:
        """Return the members that `--json` prints for this descriptor."""
        return {
            "kind": self.kind,
            "format": self.format,
            "name": self.name,
            "description": self.description,
            "version": self.version,
            "endpoints": msgspec.to_builtins(list(self.endpoints)),
            "capabilities": [capability.name for capability in self.capabilities],
            "warnings": list(self.warnings),
        }

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {format_truncated_repr(self.name)}>"


def create_endpoint(url: str, protocol: str, transport: str, **call_parameters: Any) -> Endpoint:
    """Create an endpoint and assess its `url`. `call_parameters` are the optional fields of `Endpoint`."""
    caution = get_url_caution(url, transport)
    return Endpoint(url, protocol, transport, caution is None, caution, **call_parameters)


def create_endpoints(addresses: Iterable[tuple[str, str, str]]) -> tuple[Endpoint, ...]:
    """Create endpoints from (URL, protocol, transport) tuples, in order and without duplicates."""
    return deduplicate_endpoints(create_endpoint(*address) for address in addresses)


def deduplicate_endpoints(endpoints: Iterable[Endpoint]) -> tuple[Endpoint, ...]:
    """Return the distinct `endpoints` that have a URL, in order."""
    return tuple(endpoint for endpoint in dict.fromkeys(endpoints) if endpoint.url)


def is_grpc_address(url: str, transport: str) -> bool:
    """Return True if `url` is the host:port form that A2A specifies for the `transport` GRPC."""
    return transport == "GRPC" and _HOST_AND_PORT.fullmatch(url) is not None


def get_url_caution(url: str, transport: str = "") -> str | None:
    """Return the reason that an untrusted `url` is unsafe to call, or None. Makes no DNS lookup."""
    if is_grpc_address(url, transport):
        url = f"https://{url}"
    if "{" in url:
        return "is a template"
    if url.startswith("/"):
        return "is a path, not an absolute URL"
    try:
        scheme, host, _ = parse_origin(url)
    except MalformedRequest:
        return "is not a plain https URL"
    if is_loopback(host) or host.endswith(".localhost"):
        return "is on loopback, which is the caller's own machine"
    if _is_private_host(host):
        return "is on a private network"
    return None if scheme == "https" else "is not https"


def get_invoke_caution(invoke_url: str | None, transport: str | None) -> str | None:
    """Return the `invoke_caution` of an entry or a match, or None if it has no unsafe `invoke_url`."""
    caution = get_url_caution(invoke_url, transport or "") if invoke_url else None
    return caution and f"this URL {caution}"


def _is_private_host(host: str) -> bool:
    if ":" in host or host.replace(".", "").isdigit():
        address = ipaddress.ip_address(host)
        return not (getattr(address, "ipv4_mapped", None) or address).is_global
    return "." not in host or host.endswith(_LOCAL_SUFFIXES)


def get_endpoint_warnings(parsed_endpoints: tuple[Endpoint, ...]) -> list[str]:
    """Return one warning for each unsafe endpoint, or a single warning if there are no endpoints."""
    if not parsed_endpoints:
        return ["it names no endpoint to call"]
    return list(
        dict.fromkeys(
            f"the endpoint {format_truncated_repr(endpoint.url)} {endpoint.caution}"
            for endpoint in parsed_endpoints
            if not endpoint.safe
        )
    )


def parse_capabilities(items: Any) -> tuple[Capability, ...]:
    """Parse a list of skills or tools. Items without a name or id are omitted."""
    if isinstance(items, list):
        items = [{"name": item} if isinstance(item, str) else item for item in items]
    return tuple(
        Capability(name=name, description=get_string(item, "description"), json=encode_json(item))
        for item in as_dict_list(items)
        if (name := get_string(item, "name", "id"))
    )


def get_capability_warnings(items: Any, member: str) -> list[str]:
    """Return one warning for each item of the array `member` that `parse_capabilities` omits."""
    return [
        f"{member}[{item_index}] {LEFT_OUT}: it has no name"
        for item_index, item in enumerate(items if isinstance(items, list) else [])
        if not (item if isinstance(item, str) else get_string(as_dict(item), "name", "id"))
    ]
