"""Converts the items of an MCP registry's list, which are versions of servers."""

from collections.abc import Iterable, Iterator

import msgspec

from firsthop.core.errors import MalformedRequest
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.urls import parse_origin
from firsthop.descriptors.card_conversion import convert_card
from firsthop.descriptors.json_documents import JsonObject, as_dict, get_string
from firsthop.descriptors.mcp import McpServer, read_server, unwrap_server
from firsthop.descriptors.read_result import Notice, ReadResult
from firsthop.descriptors.versions import VersionSortKey, get_version_sort_key

_OFFICIAL_METADATA = "io.modelcontextprotocol.registry/official"
_PUBLIC_REGISTRY_HOSTS = ("registry.modelcontextprotocol.io", "api.mcp.github.com")


def is_public_registry(url: str) -> bool:
    """Return whether `url` is on a registry whose header, environment and query values are public anyway."""
    return parse_origin(url)[1] in _PUBLIC_REGISTRY_HOSTS


def read_listed_server(item: JsonObject) -> McpServer:
    """Parse one `item` of a `servers` array. Raises MalformedRequest if it has no name."""
    if not get_string(unwrap_server(item), "name"):
        if not (name := get_string(item, "qualifiedName", "displayName", "slug")):
            raise MalformedRequest("it has no name")
        item = item | {"name": name}
    return read_server(item)


def convert_server_versions(servers: Iterable[McpServer], publish_values: bool) -> Iterator[ReadResult]:
    """Yield a record for each of `servers`, with entries if it is a latest version that is not deleted."""
    versions_by_name: dict[str, list[McpServer]] = {}
    for server in servers:
        versions_by_name.setdefault(server.name, []).append(server)
    for name, versions in versions_by_name.items():
        all_metadata = [_get_registry_metadata(server.document) for server in versions]
        sort_keys = list(map(_get_sort_key, versions, all_metadata, strict=True))
        latest_key = max(sort_keys)
        for server, metadata, sort_key in zip(versions, all_metadata, sort_keys, strict=True):
            result = convert_card(server, publish_values)
            is_latest = sort_key == latest_key and _get_latest_flag(metadata) is not False
            is_deleted = metadata.get("status") == "deleted"
            if is_deleted or not is_latest:
                [record] = result.records
                cause = "is deleted" if is_deleted else "is not the latest"
                notice = Notice(
                    "skipped",
                    format_truncated_repr(name),
                    f"version {format_truncated_repr(server.version)} {cause}",
                )
                result = ReadResult(
                    records=[msgspec.structs.replace(record, is_latest=is_latest)],
                    notices=[notice, *(notice for notice in result.notices if notice.kind == "withheld")],
                    deleted_keys={record.key} if is_latest else set(),
                )
            yield result


def _get_registry_metadata(item: JsonObject) -> JsonObject:
    """Return the status members. The registry's earlier API had them in the server itself."""
    return (
        {"status": item.get("status")}
        | as_dict(item.get("version_detail"))
        | as_dict(as_dict(item.get("_meta")).get(_OFFICIAL_METADATA))
    )


def _get_latest_flag(metadata: JsonObject) -> object:
    return metadata.get("isLatest", metadata.get("is_latest"))


def _get_sort_key(server: McpServer, metadata: JsonObject) -> tuple[bool, bool, VersionSortKey]:
    published_at = get_string(metadata, "publishedAt", "published_at", "release_date")
    return (
        _get_latest_flag(metadata) is True,
        metadata.get("status") != "deleted",
        get_version_sort_key(server.version, published_at),
    )
