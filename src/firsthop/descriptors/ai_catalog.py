"""Parser for AI Catalogs and ARD manifests, which are versions of one format."""

from collections import Counter
from typing import Any
from urllib.parse import unquote

from firsthop.core.errors import MalformedRequest, Reason
from firsthop.core.formatting import format_truncated_repr
from firsthop.descriptors import media_types
from firsthop.descriptors.json_documents import (
    JsonBacked,
    JsonObject,
    as_dict,
    as_dict_list,
    encode_json,
    get_string,
    report_missing_fields,
)
from firsthop.descriptors.model import LEFT_OUT, Descriptor, get_url_caution

_DEPRECATED_MEMBERS = {"mediaType": "type", "inline": "data"}
_KINDS = frozenset(("agent", "a2a", "mcp", "server", "mcp-server", "tool", "skill", "api", "catalog"))


class CatalogEntry(JsonBacked, frozen=True, kw_only=True):
    """One entry of an AI Catalog: an artifact that is either linked by `url` or inline."""

    identifier: str
    type: str
    """The canonical media type. The published value is in `document`."""
    name: str
    """`displayName`, or else the short name in `identifier`."""
    version: str
    url: str | None
    digest: str | None

    @property
    def data(self) -> Any:
        """The inline artifact, if `url` is None."""
        return _get_inline_data(self.document)

    @property
    def kind(self) -> str | None:
        """The descriptor kind of `type`, or None if there is no parser for it."""
        return media_types.KINDS.get(self.type)

    @property
    def publisher(self) -> str | None:
        """The domain in `identifier`. It is an unverified claim."""
        parts = self.identifier.split(":")
        if len(parts) < 4 or parts[0].lower() != "urn" or parts[1].lower() not in ("ai", "air"):
            return None
        return parts[3 if parts[2] == "domain" else 2]


class AiCatalog(Descriptor, frozen=True, kw_only=True):
    """A parsed AI Catalog or ARD manifest."""

    media_type = media_types.AI_CATALOG

    entries: tuple[CatalogEntry, ...]
    """The valid top-level entries. `walk_catalog` traverses nested catalogs."""

    def to_summary(self) -> JsonObject:
        """Return the members that `--json` prints, including the entries."""
        entries = [
            {"identifier": entry.identifier, "type": entry.type, "url": entry.url} for entry in self.entries
        ]
        return super().to_summary() | {"entries": entries}


def is_catalog(document: JsonObject) -> bool:
    """Return True if `document` is a catalog. `entries` alone is not sufficient: feeds have it too."""
    entries = document.get("entries", [] if "collections" in document else None)
    if not isinstance(entries, list):
        return False
    if any(
        get_string(entry, "identifier") and get_string(entry, "type", "mediaType")
        for entry in as_dict_list(entries)
    ):
        return True
    if entries:
        return "specVersion" in document and isinstance(document.get("host"), dict)
    return "specVersion" in document or document.keys() <= {"entries", "host", "@context", "$schema"}


def read_catalog(document: JsonObject) -> AiCatalog:
    """Parse a catalog. Invalid entries become warnings; raises MalformedRequest for an unknown version."""
    version = get_string(document, "specVersion")
    major = version.partition(".")[0]
    if major.isdecimal() and major not in ("0", "1"):
        raise MalformedRequest(
            f"it is an AI Catalog of specVersion {format_truncated_repr(version)}; only 0.x and 1.x are read",
            reason=Reason.UNSUPPORTED,
        )
    host = as_dict(document.get("host"))
    warnings = report_missing_fields(host, ["displayName"], "its host") if host else []
    entries = []
    for entry_index, item in enumerate([*document.get("entries", []), *_convert_collections(document)]):
        try:
            entries.append(read_entry(item))
        except MalformedRequest as problem:
            warnings.append(f"entries[{entry_index}] {LEFT_OUT}: {problem.detail}")
    return AiCatalog(
        format=f"AI Catalog {version}" if version else "ARD manifest",
        name=get_string(host, "displayName", "identifier"),
        entries=tuple(entries),
        warnings=(*warnings, *_summarize_entry_warnings(entries)),
        json=encode_json(document),
    )


def _convert_collections(document: JsonObject) -> list[JsonObject]:
    """Convert `collections`, where early drafts listed nested catalogs, to entries."""
    return [
        {"identifier": get_string(item, "url"), "type": media_types.AI_CATALOG} | item
        for item in as_dict_list(document.get("collections"))
    ]


def read_entry(item: Any) -> CatalogEntry:
    """Parse one entry. Raises MalformedRequest if a required member is missing."""
    if not isinstance(item, dict):
        raise MalformedRequest("it is not an object")
    identifier, media_type = get_string(item, "identifier"), get_string(item, "type", "mediaType")
    url, data = get_string(item, "url") or None, _get_inline_data(item)
    if not identifier or not media_type:
        raise MalformedRequest(f"it has no {'type' if identifier else 'identifier'}")
    if (url is None) == (data is None):
        raise MalformedRequest(f"{format_truncated_repr(identifier)} must have exactly one of url and data")
    return CatalogEntry(
        identifier=identifier,
        type=media_types.canonicalize_media_type(media_type),
        name=get_string(item, "displayName") or get_short_name(identifier),
        version=get_string(item, "version"),
        url=url,
        digest=None if item.get("digest") is None else str(item["digest"]),
        json=encode_json(item),
    )


def get_short_name(identifier: str) -> str:
    """Return the name in `urn:air:PUBLISHER:KIND:NAME` or `…:NAME:KIND`, or any other `identifier` as is."""
    if not identifier.lower().startswith(("urn:air:", "urn:ai:")):
        return identifier
    segments = identifier.split(":")[2:]
    has_kind_suffix = (
        len(segments) > 2 and segments[-1].lower() in _KINDS and segments[-2].lower() not in _KINDS
    )
    return unquote(segments[-2 if has_kind_suffix else -1]) or identifier


def _get_inline_data(item: JsonObject) -> Any:
    return item.get("data", item.get("inline"))


def _summarize_entry_warnings(entries: list[CatalogEntry]) -> list[str]:
    """Return each distinct warning once, with a count, since a defect usually affects all entries."""
    if not entries:
        return ["it lists nothing"]
    warning_counts = Counter(warning for entry in entries for warning in _list_entry_warnings(entry))
    releases = Counter((entry.identifier, entry.version) for entry in entries)
    return [f"{count} of {len(entries)} entries: {warning}" for warning, count in warning_counts.items()] + [
        f"{format_truncated_repr(identifier)} is listed {count} times with the same version"
        for (identifier, _), count in releases.items()
        if count > 1
    ]


def _list_entry_warnings(entry: CatalogEntry) -> list[str]:
    item = entry.document
    warnings = [f"{old} is now called {new}" for old, new in _DEPRECATED_MEMBERS.items() if old in item]
    if entry.identifier.startswith("urn:ai:"):
        warnings.append("urn:ai: is now written urn:air:")
    if (published_type := get_string(item, "type", "mediaType")) in media_types.ALIASES:
        warnings.append(f"{published_type} is now called {entry.type}")
    if entry.url and "://" in entry.url and (url_caution := get_url_caution(entry.url)):
        warnings.append(f"the url {url_caution}")
    return warnings
