"""Bounded traversal of nested AI Catalogs, and exact lookup of a subject in them."""

import asyncio
import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from urllib.parse import urldefrag, urljoin

import msgspec

from firsthop.core.errors import MalformedRequest, Problem, Reason, Unverifiable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.limits import Limits
from firsthop.core.subjects import Subject, parse_subject
from firsthop.descriptors.ai_catalog import AiCatalog, CatalogEntry, get_short_name
from firsthop.descriptors.json_documents import canonicalize_json, check_digest, get_string
from firsthop.descriptors.model import Descriptor
from firsthop.descriptors.read import parse_descriptor, read_descriptor
from firsthop.descriptors.versions import VersionSortKey, get_version_sort_key

Fetch = Callable[[str], Awaitable[bytes]]
"""Returns the response body for a URL, or raises a Problem."""

_AGENT_KINDS = frozenset(("a2a", "mcp", "server", "mcp-server"))
_NAMED_URN = re.compile(r"(?i)urn:air?:([^:]+):(?:agent:([^:]+)|([^:]+)(?::agent)?)")


class LocatedCatalogEntry(msgspec.Struct, frozen=True):
    """A catalog entry, with the catalog that contains it."""

    entry: CatalogEntry
    catalog: AiCatalog
    catalog_url: str
    """The URL of the fetched document that contains the entry. Empty for a file."""
    parent: LocatedCatalogEntry | None = None
    """The entry that refers to `catalog`, if `catalog` is nested."""

    @property
    def url(self) -> str | None:
        """The entry's URL, made absolute."""
        try:
            return self.entry.url and urljoin(self.catalog_url, self.entry.url)
        except ValueError:
            return self.entry.url


async def load_entry_descriptor(
    located_entry: LocatedCatalogEntry, fetch: Fetch | None, limits: Limits
) -> Descriptor:
    """Parse the entry's inline or linked descriptor. Raises Unverifiable on a digest mismatch."""
    entry = located_entry.entry
    body = await fetch(located_entry.url) if fetch and located_entry.url else None
    check_entry_digest(entry, body)
    return parse_descriptor(entry.data, limits) if body is None else read_descriptor(body, limits)


def check_entry_digest(entry: CatalogEntry, body: bytes | None) -> None:
    """Raise Unverifiable unless `entry.digest` matches `body`, or the inline data if `body` is None."""
    if entry.digest is not None:
        check_digest(
            entry.digest,
            canonicalize_json(entry.data) if body is None else body,
            format_truncated_repr(entry.identifier),
        )


async def walk_catalog(
    root: AiCatalog, url: str, fetch: Fetch | None, limits: Limits
) -> AsyncGenerator[list[LocatedCatalogEntry]]:
    """Yield the entries breadth first. Each level is fetched concurrently, and each URL only once.

    If a nested catalog is unreadable or exceeds a limit, its Problem is raised after all other entries
    were yielded. Unverifiable is raised immediately. If `fetch` is None, only inline catalogs are
    traversed.
    """
    visited_urls = {urldefrag(url).url}
    errors: list[Problem] = []

    async def load_nested_entries(located_entry: LocatedCatalogEntry) -> list[LocatedCatalogEntry]:
        try:
            nested = await load_entry_descriptor(located_entry, fetch, limits)
            if not isinstance(nested, AiCatalog):
                raise MalformedRequest(f"it is of the kind {nested.kind}", reason=Reason.UNRELATED)
        except Problem as problem:
            identifier = format_truncated_repr(located_entry.entry.identifier)
            detail = f"the nested catalog {identifier}: {problem.detail}"
            errors.append(type(problem)(detail, reason=problem.reason))
            return []
        return [
            LocatedCatalogEntry(entry, nested, located_entry.url or located_entry.catalog_url, located_entry)
            for entry in nested.entries
        ]

    def mark_visited(located_entry: LocatedCatalogEntry) -> bool:
        entry_url = located_entry.url and located_entry.url.partition("#")[0]
        if not entry_url or not fetch or entry_url in visited_urls:
            return not entry_url
        if len(visited_urls) > limits.catalog_fetches:
            errors.append(
                _create_limit_error(f"link to more than {limits.catalog_fetches} others", Reason.TOO_MANY)
            )
            return False
        visited_urls.add(entry_url)
        return True

    level = [LocatedCatalogEntry(entry, root, url) for entry in root.entries]
    for depth in range(limits.catalog_depth + 1):
        yield level
        nested = [
            located_entry
            for located_entry in level
            if located_entry.entry.kind == "ai-catalog" and mark_visited(located_entry)
        ]
        if not nested:
            break
        if depth == limits.catalog_depth:
            errors.append(
                _create_limit_error(f"are nested more than {limits.catalog_depth} deep", Reason.TOO_DEEP)
            )
            break
        level = [
            located_entry
            for part in await asyncio.gather(*map(load_nested_entries, nested))
            for located_entry in part
        ]
        if verification_error := next(
            (problem for problem in errors if isinstance(problem, Unverifiable)), None
        ):
            raise verification_error
    if errors:
        raise errors[0]


def _create_limit_error(description: str, reason: Reason) -> MalformedRequest:
    return MalformedRequest(f"these catalogs {description}", reason=reason)


async def find_subject_entries(
    root: AiCatalog, url: str, subject: Subject, fetch: Fetch, limits: Limits
) -> list[LocatedCatalogEntry]:
    """Return the entries that match `subject` exactly, from the first level with any, newest first.

    An agent name that no identifier spells exactly also matches `urn:air:DOMAIN:KIND:NAME` and
    `urn:air:DOMAIN:NAME:KIND`. Returns [] only if every nested catalog was read, and otherwise raises as
    `walk_catalog` does.
    """
    matches_by_short_name: list[LocatedCatalogEntry] = []
    async with aclosing(walk_catalog(root, url, fetch, limits)) as levels:
        async for level in levels:
            if matches := [
                located_entry for located_entry in level if _matches_subject(located_entry, subject)
            ]:
                return sorted(matches, key=get_release_sort_key, reverse=True)
            matches_by_short_name += [
                located_entry for located_entry in level if _matches_short_name(located_entry.entry, subject)
            ]
    return sorted(matches_by_short_name, key=get_release_sort_key, reverse=True)


def require_single_identifier(matches: list[LocatedCatalogEntry], subject: Subject) -> None:
    """Raise MalformedRequest if `matches` are different artifacts that only share the name of `subject`."""
    identifiers = sorted(
        {match.entry.identifier for match in matches if not _matches_subject(match, subject)}
    )
    if len(identifiers) > 1:
        names = " and ".join(format_truncated_repr(identifier, 200) for identifier in identifiers[:10])
        raise MalformedRequest(
            f"{subject} is ambiguous: the catalog has {names}. Resolve one of these identifiers",
            reason=Reason.AMBIGUOUS,
        )


def _matches_short_name(entry: CatalogEntry, subject: Subject) -> bool:
    if subject.type != "agent-name" or (entry.publisher or "").lower() != subject.domain:
        return False
    segments, name = entry.identifier.lower().split(":")[3:], subject.name.rpartition("@")[0]
    has_agent_kind = len(segments) == 2 and not _AGENT_KINDS.isdisjoint(segments)
    return has_agent_kind and get_short_name(entry.identifier).lower() == name


def _matches_subject(located_entry: LocatedCatalogEntry, subject: Subject) -> bool:
    identifier = located_entry.entry.identifier
    if subject.type == "agent-name":
        name = subject.name.rpartition("@")[0]
        if name not in identifier.lower() and "%" not in identifier:
            return False  # avoids parsing most identifiers of a large catalog
        if match := _NAMED_URN.fullmatch(identifier):
            identifier = f"urn:air:{match[1]}:agent:{match[2] or match[3]}"
        elif located_entry.parent is None and identifier.lower() == name:
            # A short name has no publisher, so it matches only in the subject's root catalog.
            return True
    try:
        entry_subject = parse_subject(identifier)
    except MalformedRequest:
        return False
    return _get_comparison_key(entry_subject) == _get_comparison_key(subject)


def _get_comparison_key(subject: Subject) -> tuple[str, str]:
    if subject.type == "urn":
        return "urn", re.sub("^urn:ai:", "urn:air:", subject.name)
    return subject.type, subject.name


def get_release_sort_key(located_entry: LocatedCatalogEntry) -> VersionSortKey:
    """Return a sort key that orders entries by version, then by `updatedAt`."""
    entry = located_entry.entry
    return get_version_sort_key(entry.version, get_string(entry.document, "updatedAt"))
