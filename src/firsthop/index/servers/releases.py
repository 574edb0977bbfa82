"""Renders the versions of an MCP server as records of the MCP Registry API."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime

import msgspec

from firsthop.core.errors import MalformedRequest
from firsthop.core.formatting import parse_time
from firsthop.descriptors.json_documents import (
    JsonObject,
    as_dict,
    as_dict_list,
    as_string_list,
    encode_json,
    get_string,
)
from firsthop.index.context import Index
from firsthop.index.servers.server_schema import repair_server
from firsthop.index.servers.view import ServerView
from firsthop.store.record_store import compute_digest
from firsthop.store.release_store import ReleaseRow, ReleaseState
from firsthop.store.server_store import Precedence

OFFICIAL_META = "io.modelcontextprotocol.registry/official"
FIRSTHOP_META = "io.firsthop/index"

_SCHEMA_URL = "https://static.modelcontextprotocol.io/schemas/2025-12-11/server.schema.json"
_MAX_VERSION_LENGTH = 255


def get_index_id(index: Index) -> str:
    """Return the public ID by which `index` recognizes its own records in a cycle of mirrors."""
    return index.key_store.derive_secret("mirror cycle detection").hex()[:16]


def format_time_ms(milliseconds: int) -> str:
    """Format a Unix time in `milliseconds` as RFC 3339."""
    time = datetime.fromtimestamp(milliseconds / 1000, UTC)
    return time.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def get_official_time(document: JsonObject, member: str) -> float | None:
    """Return the Unix time of the official metadata's `member`, or None if it is missing or invalid."""
    with suppress(MalformedRequest):
        return parse_time(get_string(get_official_meta(document), member))
    return None


def get_official_meta(document: JsonObject) -> JsonObject:
    """Return the registry's metadata of the record `document`, or {}."""
    return as_dict(as_dict(document.get("_meta")).get(OFFICIAL_META))


def is_deleted(document: JsonObject) -> bool:
    """Return whether the record `document` has the status `deleted`."""
    return get_official_meta(document).get("status") == "deleted"


def create_releases(
    server: ServerView, index_id: str, now_ms: int, stored: Mapping[tuple[object, ...], ReleaseRow]
) -> Iterator[ReleaseRow]:
    """Yield a row for each version of `server`. A version keeps its publication time in `stored`.

    `index_id` is the result of `get_index_id`.
    """
    if not (name := server.registry_name):
        return
    documents = _get_documents(server)
    latest_version = _find_latest_version(server, documents)
    for version, document in documents.items():
        is_latest = version == latest_version
        record = _render_record(server, document, index_id, version, is_latest)
        state = ReleaseState.DELETED if is_deleted(record) else ReleaseState.LIVE
        if state == ReleaseState.LIVE and not server.entries:
            continue
        key = (name, version, server.origin, server.server_id)
        body = encode_json(record)
        digest = compute_digest(body)
        if (published_at := get_official_time(record, "publishedAt")) is not None:
            published_ms = int(published_at * 1000)
        else:
            published_ms = stored[key].published_ms if key in stored else now_ms
        official = record["_meta"][OFFICIAL_META]
        if "publishedAt" not in official or "updatedAt" not in official:
            official.setdefault("publishedAt", format_time_ms(published_ms))
            official.setdefault("updatedAt", format_time_ms(now_ms))
            body = encode_json(record)
        yield ReleaseRow(
            *key, int(state), int(is_latest), int(server.precedence), published_ms, now_ms, digest, body
        )


def create_tombstone(row: ReleaseRow, now_ms: int) -> ReleaseRow:
    """Return the row that reports the removal of `row`. It keeps only the name and the version."""
    meta = msgspec.json.decode(row.body)["_meta"]
    now = format_time_ms(now_ms)
    official = {"status": "deleted", "statusChangedAt": now, "updatedAt": now, "isLatest": False}
    provenance = meta[FIRSTHOP_META]
    record = {
        "server": {
            "$schema": _SCHEMA_URL,
            "name": row.name,
            "description": "Removed",
            "version": row.version,
        },
        "_meta": {
            OFFICIAL_META: official | {"publishedAt": meta[OFFICIAL_META]["publishedAt"]},
            FIRSTHOP_META: {
                key: provenance[key] for key in ("thirdParty", "origin", "indexes") if key in provenance
            },
        },
    }
    return row._replace(
        state=int(ReleaseState.TOMBSTONE), changed_ms=now_ms, digest=b"", body=encode_json(record)
    )


def _get_documents(server: ServerView) -> dict[str, JsonObject]:
    """Return the server's records by version. Without a server.json, one is built from its entries."""
    documents = {
        _normalize_version(record.version): record.document
        for record in server.records
        if record.kind == "server-json"
    }
    if documents:
        return documents
    version = _normalize_version(get_string(server.newest_entry, "version"))
    return {
        version: {"server": describe_entries(server) | {"name": server.registry_name, "version": version}}
    }


def _find_latest_version(server: ServerView, documents: dict[str, JsonObject]) -> str:
    """Return the version that the entries describe, or else the one that the source marks as the latest."""
    version = _normalize_version(get_string(server.newest_entry, "version")) if server.entries else None
    return max(
        documents,
        key=lambda other: (other == version, get_official_meta(documents[other]).get("isLatest") is True),
    )


def _normalize_version(version: str) -> str:
    """Return a `version` that can be stored, and cannot be mistaken for the alias `latest`."""
    version = version.replace("\0", "")[:_MAX_VERSION_LENGTH]
    return "0.0.0" if version in ("", "latest") else version


def describe_entries(server: ServerView) -> JsonObject:
    """Return a server.json, without a name or a version, built from the entries of `server`."""
    entry = server.newest_entry
    description = get_string(entry, "server_description")
    if not description and len(server.entries) > 1:
        description = "Tools: " + ", ".join(tool["name"] for tool in server.entries.values())
    endpoints = as_dict_list(entry.get("endpoints")) or [entry | {"url": entry.get("invoke_url")}]
    title = get_string(entry, "server_title", "name" if "identifier" in entry else "server")
    members = {
        "$schema": _SCHEMA_URL,
        "description": description or entry["description"],
        "title": title != server.registry_name and title,
        "remotes": [_describe_remote(endpoint) for endpoint in endpoints if endpoint.get("url")],
        "packages": entry.get("packages"),
    }
    return {name: value for name, value in members.items() if value}


def _describe_remote(endpoint: JsonObject) -> JsonObject:
    members = {
        "type": "sse" if endpoint.get("transport") == "sse" else "streamable-http",
        "url": endpoint["url"],
        "headers": [{"name": name} for name in as_string_list(endpoint.get("headers"))],
        "variables": {name: {} for name in as_string_list(endpoint.get("variables"))},
    }
    return {name: value for name, value in members.items() if value}


def _render_record(
    server: ServerView, document: JsonObject, index_id: str, version: str, is_latest: bool
) -> JsonObject:
    repaired, original = repair_server(as_dict(document.get("server")), server.registry_name or "", version)
    # A publisher's descriptor must not be able to imitate a registry's metadata.
    meta = {} if server.precedence == Precedence.LISTING else as_dict(document.get("_meta"))
    official, invalid_official = _repair_official_meta(as_dict(meta.get(OFFICIAL_META)))
    upstream = as_dict(meta.get(FIRSTHOP_META))
    provenance: JsonObject = {"thirdParty": server.precedence in (Precedence.LISTING, Precedence.PEER)}
    provenance["indexes"] = [index_id, *as_string_list(upstream.get("indexes"))]
    if server.precedence == Precedence.PEER:
        provenance["origin"] = server.origin
    if server.mirror_url:
        provenance["sources"] = [server.mirror_url, *as_string_list(upstream.get("sources"))]
    if provenance["thirdParty"] and (subject := get_string(server.newest_entry, "subject")):
        provenance |= {"subject": subject, "subjectType": get_string(server.newest_entry, "subject_type")}
    if original := original | as_dict(upstream.get("original")):
        provenance["original"] = original
    if invalid_official:
        provenance["originalMeta"] = invalid_official
    meta = meta | {OFFICIAL_META: official | {"isLatest": is_latest}, FIRSTHOP_META: provenance}
    return document | {"server": repaired, "_meta": meta}


def _repair_official_meta(official: JsonObject) -> tuple[JsonObject, JsonObject]:
    """Split `official`, which is a closed object, into its valid members and the others."""
    valid: JsonObject = {"status": "active"}
    invalid: JsonObject = {}
    for member, value in official.items():
        if member in ("publishedAt", "updatedAt", "statusChangedAt"):
            is_valid = get_official_time({"_meta": {OFFICIAL_META: official}}, member) is not None
        elif member == "status":
            is_valid = value in ("active", "deprecated", "deleted")
        else:
            is_valid = member == "isLatest" or (member == "statusMessage" and isinstance(value, str))
        (valid if is_valid else invalid)[member] = value
    return valid, invalid
