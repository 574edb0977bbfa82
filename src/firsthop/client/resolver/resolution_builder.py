"""Builds a `Resolution` from a path result, and computes how long it may be cached."""

from collections.abc import Iterator
from typing import Literal

import msgspec
from msgspec.structs import replace

from firsthop.client.resolver.cache import CacheDependency
from firsthop.client.resolver.candidates import BindingCandidate, RegistryReply
from firsthop.client.resolver.config import Query, ResolverContext
from firsthop.client.resolver.registry_queries import LookupResult, MatchingBinding
from firsthop.client.resolver.results import PathResult, Resolution
from firsthop.client.resolver.revocation import RevocationCheck
from firsthop.core.formatting import format_time


class ResolutionEntry(msgspec.Struct, frozen=True):
    """A cacheable resolution. It is valid until `expires_at`, while all of `dependencies` are valid."""

    resolution: Resolution
    expires_at: float
    dependencies: tuple[CacheDependency, ...]
    size_bytes: int


def build_direct_entry(path_result: PathResult, match: MatchingBinding | None) -> ResolutionEntry:
    """Build the entry for a direct `path_result`, with the lifecycle fields of `match`."""
    resolution, dependencies = _create_resolution(path_result, "direct"), (match.dependency,) if match else ()
    if match:
        resolution = _add_lifecycle_fields(resolution, match.candidate)
    return ResolutionEntry(resolution, path_result.expires_at, dependencies, path_result.size_bytes)


def add_alternative(entry: ResolutionEntry, path_result: PathResult) -> ResolutionEntry:
    """Return `entry` with the target of `path_result` among its alternatives."""
    alternatives = tuple(dict.fromkeys((*entry.resolution.alternatives, path_result.target)))
    resolution = replace(entry.resolution, alternatives=alternatives)
    return replace(entry, resolution=resolution, expires_at=min(entry.expires_at, path_result.expires_at))


def add_revocation_check(
    context: ResolverContext, entry: ResolutionEntry, check: RevocationCheck
) -> ResolutionEntry:
    """Return `entry` with the dependencies of the `check` that it passed, and its unreachable indexes."""
    entry = replace(entry, dependencies=entry.dependencies + check.dependencies)
    if not (indexes := check.unreachable_indexes):
        return entry
    warnings = (f"A revocation could have been missed: {index.detail}" for index in indexes)
    resolution = replace(entry.resolution, notices=(*entry.resolution.notices, *warnings), unheard=indexes)
    # Retry an unreachable index at the interval at which a reachable one is polled.
    expires_at = min(entry.expires_at, context.clock() + context.limits.feed_silence)
    return replace(entry, resolution=resolution, expires_at=expires_at)


def build_registry_entry(
    context: ResolverContext,
    query: Query,
    lookup: LookupResult,
    candidate: BindingCandidate,
    path_result: PathResult,
    fallback_notice: str | None,
) -> ResolutionEntry:
    """Build the entry for the `candidate` selected from `lookup` and followed to `path_result`.

    `fallback_notice` says why the direct paths were skipped, unless they were simply absent.
    """
    reply = lookup.reply
    resolution = replace(
        _create_resolution(path_result, "registry"),
        signed=reply.signed,
        binding=candidate.binding,
        alternatives=tuple([other.pointer for other in reply.candidates if other is not candidate]),
        checked=(*candidate.checked, *path_result.checked),
        asserted=(*(() if query.policy.recheck else candidate.asserted), *path_result.asserted),
        notices=(
            *_iterate_registry_notices(context, query, reply, candidate),
            *path_result.notices,
            *([fallback_notice] if fallback_notice else ()),
        ),
    )
    resolution = _add_lifecycle_fields(resolution, candidate)
    expires_at = min(path_result.expires_at, candidate.expires_at)
    if fallback_notice or len(lookup.dependencies) > 1:
        # No feed reports that a direct path has recovered, or that an unknown subject was published.
        expires_at = min(expires_at, context.clock() + context.limits.direct_cache)
    return ResolutionEntry(resolution, expires_at, lookup.dependencies, path_result.size_bytes)


def _create_resolution(path_result: PathResult, path: Literal["direct", "registry"]) -> Resolution:
    return Resolution(
        subject=path_result.subject.name,
        subject_type=path_result.subject.type,
        target=path_result.target,
        descriptor=path_result.descriptor,
        endpoint=path_result.endpoint,
        path=path,
        source=path_result.source,
        alternatives=path_result.alternatives,
        agents=path_result.agents,
        checked=tuple(path_result.checked),
        asserted=tuple(path_result.asserted),
        notices=tuple(path_result.notices),
    )


def _iterate_registry_notices(
    context: ResolverContext, query: Query, reply: RegistryReply, candidate: BindingCandidate
) -> Iterator[str]:
    if not reply.signed:
        yield f"The response of {reply.index} is unsigned, so the binding could not be verified."
    if query.subject.bare and candidate.subject.type == "email":
        yield "This binding belongs to a mailbox. It is not authorized by the domain."
    if not context.database.is_persistent:
        yield f"{context.database.path} cannot be written, so other processes will not see this revision."


def _add_lifecycle_fields(resolution: Resolution, candidate: BindingCandidate) -> Resolution:
    changed_at = candidate.binding.owner_changed_at if candidate.binding else None
    notices = [
        changed_at and f"The owner of {candidate.subject} changed at {format_time(changed_at.timestamp())}.",
        candidate.ends_at and f"This binding ends at {format_time(candidate.ends_at.timestamp())}.",
        candidate.successor and f"Its successor is {candidate.successor}, which was not followed.",
    ]
    return replace(
        resolution,
        owner_changed_at=changed_at,
        ends_at=candidate.ends_at,
        successor=candidate.successor,
        notices=(*filter(None, notices), *resolution.notices),
    )
