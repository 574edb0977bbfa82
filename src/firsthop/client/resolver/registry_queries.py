"""The lookups of one resolve, which the fallback order and the revocation check share."""

import asyncio
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from firsthop.client.resolver.cache import CacheDependency, cancel_task, wait_for_shared_task
from firsthop.client.resolver.candidates import CONTAINER_TYPES, BindingCandidate, RegistryReply
from firsthop.client.resolver.registry_client import RegistryClient
from firsthop.client.resolver.results import PathResult
from firsthop.core.errors import (
    ConfigurationError,
    NotFound,
    Problem,
    RateLimited,
    Revoked,
    Stale,
    Suspended,
    Unverifiable,
)
from firsthop.core.statements import to_comparable_url
from firsthop.core.subjects import Subject
from firsthop.descriptors.media_types import canonicalize_media_type

CONCLUSIVE_ERRORS = (Revoked, Suspended, Unverifiable, Stale, ConfigurationError)
"""The errors of a registry request that fail a resolve under every policy."""


class LookupResult(msgspec.Struct, frozen=True):
    """A reply with at least one candidate."""

    reply: RegistryReply
    dependencies: tuple[CacheDependency, ...]
    """One for `reply`, and one for each not-found reply that preceded it."""


class MatchingBinding(msgspec.Struct, frozen=True):
    """An index's active binding for the same subject and URL as a direct result."""

    candidate: BindingCandidate
    dependency: CacheDependency


class RegistryQuerySet:
    """Sends the lookups of one resolve to `registries`, each at most once. Call `close` at the end."""

    def __init__(self, registries: Sequence[RegistryClient]) -> None:
        self._registries = registries
        self._lookups: dict[tuple[str, Subject], asyncio.Task[RegistryReply]] = {}
        self._optional_keys: set[tuple[str, Subject]] = set()

    def close(self) -> None:
        """Cancel the pending lookups."""
        for task in self._lookups.values():
            cancel_task(task)

    async def lookup_subject(
        self, subject: Subject, domain: Subject | None, *, optional: bool = False
    ) -> LookupResult:
        """Return the bindings of `subject` or, if it has none, the container bindings of `domain`.

        `optional` is as in `ResolveRequest`. Raises NotFound if no registry has either, and otherwise the
        first other error.
        """
        reply, dependencies = await self._query_in_order(subject, optional)
        if reply is None and domain and domain != subject:
            reply, domain_dependencies = await self._query_in_order(domain, optional)
            reply = reply and _filter_containers(reply)
            dependencies += domain_dependencies
        if reply is None:
            urls = " or ".join(registry.url for registry in self._registries)
            raise NotFound(f"no binding for {subject} at {urls}")
        if reply.error:
            raise reply.error
        return LookupResult(reply, dependencies)

    async def find_matching_binding(
        self, subject: Subject, path_result: PathResult, timeout_seconds: float
    ) -> MatchingBinding | None:
        """Return the first binding of `subject` to a URL on the route of `path_result`.

        Ignores a lookup that fails or exceeds `timeout_seconds`, unless it raises one of CONCLUSIVE_ERRORS.
        """
        tasks = [self._start_lookup(registry, subject, True) for registry in self._registries]
        if tasks:
            await asyncio.wait(tasks, timeout=timeout_seconds)
        matches = []
        for task in filter(asyncio.Task.done, tasks):
            try:
                reply = task.result()
            except CONCLUSIVE_ERRORS:
                raise
            except Problem:
                continue
            for _, url in path_result.route:
                candidate = _find_candidate(reply, url)
                if candidate and candidate.subject == path_result.subject:
                    matches.append(MatchingBinding(candidate, reply.dependency))
        return matches[0] if matches else None

    async def check_by_lookup(self, registry: RegistryClient, subject: Subject, url: str) -> CacheDependency:
        """Raise Revoked or Suspended if a `registry` without the revocation check has withdrawn `url`."""
        # Not-found for a bare x@y covers the agent name too, which saves a request.
        bare_subject = replace(subject, bare=True)
        reply = None
        if (registry.url, bare_subject) in self._lookups:
            reply = await self._query_registry(registry, bare_subject, False)
        if reply is None or not isinstance(reply.error, NotFound):
            reply = await self._query_registry(registry, subject, False)
        is_conclusive = (
            isinstance(reply.error, NotFound) or _find_candidate(reply, url) or _is_withdrawn(reply, url)
        )
        if reply.signed and not is_conclusive:
            reply = await registry.lookup_subject(subject, check_target=url)
        if reply.error and _is_withdrawn(reply, url):
            raise reply.error
        return reply.dependency

    async def _query_in_order(
        self, subject: Subject, optional: bool
    ) -> tuple[RegistryReply | None, tuple[CacheDependency, ...]]:
        """Return the first reply other than not-found, and the dependencies of every reply up to it."""
        dependencies: tuple[CacheDependency, ...] = ()
        for registry in self._registries:
            reply = await self._query_registry(registry, subject, optional)
            dependencies += (reply.dependency,)
            if not isinstance(reply.error, NotFound):
                return reply, dependencies
        return None, dependencies

    async def _query_registry(
        self, registry: RegistryClient, subject: Subject, optional: bool
    ) -> RegistryReply:
        key, task = (registry.url, subject), self._start_lookup(registry, subject, optional)
        was_optional = key in self._optional_keys
        try:
            return await wait_for_shared_task(task)
        except RateLimited:
            if optional or not was_optional:
                raise
        # The result is now required, so it may use the reserved half of the miss limit.
        self._optional_keys.discard(key)
        del self._lookups[key]
        return await self._query_registry(registry, subject, False)

    def _start_lookup(
        self, registry: RegistryClient, subject: Subject, optional: bool
    ) -> asyncio.Task[RegistryReply]:
        key = registry.url, subject
        if key not in self._lookups:
            self._lookups[key] = asyncio.create_task(registry.lookup_subject(subject, optional=optional))
            if optional:
                self._optional_keys.add(key)
        return self._lookups[key]


def _is_same_url(url: str, other_url: str) -> bool:
    return to_comparable_url(url) == to_comparable_url(other_url)


def _find_candidate(reply: RegistryReply, url: str) -> BindingCandidate | None:
    return next(
        (candidate for candidate in reply.candidates if _is_same_url(candidate.pointer.target_url, url)), None
    )


def _is_withdrawn(reply: RegistryReply, url: str) -> bool:
    """Return whether `reply` revokes or suspends `url`. An error that lists no target applies to all."""
    if not isinstance(reply.error, (Revoked, Suspended)):
        return False
    return not reply.inactive_targets or any(
        _is_same_url(target.target_url, url) and target.status in ("revoked", "suspended")
        for target in reply.inactive_targets
    )


def _filter_containers(reply: RegistryReply) -> RegistryReply | None:
    """Restrict a domain's `reply` to `CONTAINER_TYPES`. Its other bindings do not apply to its agents."""
    if reply.error:
        has_container = any(_is_container(target.target_type) for target in reply.inactive_targets)
        return reply if has_container else None
    candidates = tuple(
        candidate
        for candidate in reply.candidates
        if candidate.pointer.method == "artifact" and _is_container(candidate.pointer.target_type)
    )
    return replace(reply, candidates=candidates) if candidates else None


def _is_container(target_type: str) -> bool:
    return canonicalize_media_type(target_type) in CONTAINER_TYPES
