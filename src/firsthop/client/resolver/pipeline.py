"""One uncached resolve. `Pipeline.run` is the fallback order between the direct paths and the registries."""

import asyncio
from collections.abc import Sequence
from contextlib import closing, suppress

import msgspec

from firsthop.client.resolver.cache import ExpiringCache, cancel_task
from firsthop.client.resolver.candidates import CONTAINER_TYPES, BindingCandidate
from firsthop.client.resolver.config import Query, ResolverContext
from firsthop.client.resolver.direct_paths import INCONCLUSIVE_ERRORS, resolve_direct_paths
from firsthop.client.resolver.registry_client import RegistryClient
from firsthop.client.resolver.registry_queries import LookupResult, RegistryQuerySet
from firsthop.client.resolver.resolution_builder import (
    ResolutionEntry,
    add_alternative,
    add_revocation_check,
    build_direct_entry,
    build_registry_entry,
)
from firsthop.client.resolver.results import PathResult
from firsthop.client.resolver.revocation import RouteChecker, list_route_steps
from firsthop.client.resolver.traversal import TargetUnavailable, follow_pointer
from firsthop.client.resolver.verification import recheck_authority
from firsthop.core.errors import (
    MalformedRequest,
    NotFound,
    Reason,
    Revoked,
    Stale,
    Suspended,
    Unavailable,
    Unverifiable,
)
from firsthop.core.statements import DNS_AID_MEDIA_TYPE, to_comparable_url
from firsthop.descriptors.media_types import AI_CATALOG, canonicalize_media_type, get_descriptor_kind

_DEADLINE_MARGIN = 0.02
"""A fraction of `resolve_seconds`."""


class NegativeCacheEntry(msgspec.Struct, frozen=True):
    """Records that the direct paths had no result and that a registry had one."""

    expires_at: float
    notice: str | None
    size_bytes: int = 0


class Pipeline:
    """Resolves `query` once, by `deadline` (event loop time).

    `path_cache` avoids refetching documents when only a lookup or a revocation check must be repeated.
    """

    def __init__(
        self,
        context: ResolverContext,
        registries: Sequence[RegistryClient],
        path_cache: ExpiringCache[PathResult | NegativeCacheEntry],
        query: Query,
        deadline: float,
    ) -> None:
        self._context, self._path_cache, self._query = context, path_cache, query
        self._registries = () if query.path_strategy == "direct-only" else registries
        self._registry_queries = RegistryQuerySet(self._registries)
        # End the check just before the resolve does, so that its error and a stored withdrawal are reported.
        self._deadline = deadline - context.limits.resolve_seconds * _DEADLINE_MARGIN
        self._route_checker = RouteChecker(context, query, self._registry_queries, self._deadline)

    async def run(self) -> ResolutionEntry:
        """Return the resolution, or raise one of the errors that `AsyncResolver.resolve` lists.

        `fallback_timeout` limits each wait for a source that has an alternative.
        """
        with closing(self._registry_queries):
            return await self._run_paths()

    async def _run_paths(self) -> ResolutionEntry:
        context, query, timeout = self._context, self._query, self._context.fallback_timeout

        # 1. The subject has no direct path, or the policy excludes it.
        domain = None if query.path_strategy == "registry-only" else query.domain
        if domain is None:
            return await self._follow_binding(await self._lookup_subject())

        # 2. The outcome of the direct paths is cached.
        cached_path = self._path_cache.get_entry(query, context.monotonic_clock())
        if isinstance(cached_path, PathResult):
            return await self._confirm_direct_result(cached_path, timeout)
        if cached_path:
            try:
                return await self._follow_binding(await self._lookup_subject(), cached_path.notice)
            except INCONCLUSIVE_ERRORS:
                self._path_cache.remove_entry(query)
                raise

        # The last `timeout` seconds are reserved for the revocation check or the registry's result.
        direct_deadline = self._deadline - timeout

        # 3. With registry-first, the subject's own binding makes the direct paths unnecessary.
        is_registry_first = self._registries and query.path_strategy == "registry-first"
        if is_registry_first and (lookup := await self._lookup_own_binding(timeout, optional=True)):
            return await self._follow_binding(lookup)

        # 4. Run the direct paths and the lookup concurrently. The lookup has the lowest priority.
        lookup_task = asyncio.create_task(self._lookup_subject(optional=True)) if self._registries else None
        try:
            path_result = await resolve_direct_paths(
                context, query, domain, fallback=lookup_task, timeout=timeout, deadline=direct_deadline
            )
        except (NotFound, Unavailable) as direct_path_error:
            if lookup_task is None:
                raise
            return await self._fall_back_to_registry(direct_path_error)
        finally:
            if lookup_task:
                cancel_task(lookup_task)
        self._path_cache.put_entry(query, path_result)
        return await self._confirm_direct_result(path_result, timeout)

    async def _lookup_subject(self, *, optional: bool = False) -> LookupResult:
        if not self._registries:
            raise _create_no_index_error(self._query)
        return await self._registry_queries.lookup_subject(
            self._query.subject, self._query.domain, optional=optional
        )

    async def _lookup_own_binding(self, timeout: float, *, optional: bool = False) -> LookupResult | None:
        """Return the subject's own binding, not its domain's, if a registry has one within `timeout`."""
        with suppress(TimeoutError, *INCONCLUSIVE_ERRORS):
            async with asyncio.timeout(timeout):
                lookup = await self._lookup_subject(optional=optional)
            if lookup.reply.candidates[0].subject.name == self._query.subject.name:
                return lookup
        return None

    async def _confirm_direct_result(self, path_result: PathResult, timeout: float) -> ResolutionEntry:
        """Check `path_result` for revocations. Every direct result, cached or not, passes through here."""
        if entry := await self._follow_card_beside_catalog(path_result, timeout):
            return entry
        match_task = asyncio.create_task(
            self._registry_queries.find_matching_binding(self._query.subject, path_result, timeout)
        )
        steps = list_route_steps(path_result)
        try:
            check = await self._route_checker.check_steps(self._registries, steps)
            match = await match_task
        except Revoked, Suspended:
            self._path_cache.remove_entry(self._query)  # A correction at the source then applies at once.
            raise
        finally:
            cancel_task(match_task)
        if match and len(steps) == 1:
            # The binding's id covers the whole route, so unrelated withdrawals need not invalidate it.
            others = [item for item in check.dependencies if item.tracker is not match.dependency.tracker]
            check = msgspec.structs.replace(check, dependencies=tuple(others))
        return add_revocation_check(self._context, build_direct_entry(path_result, match), check)

    async def _follow_card_beside_catalog(
        self, path_result: PathResult, timeout: float
    ) -> ResolutionEntry | None:
        """If `path_result` is a domain's whole catalog, which has no endpoint, prefer its bound card."""
        if self._query.target_type or not self._registries or path_result.target.target_type != AI_CATALOG:
            return None
        # The catalog is a valid result without the card, and passes its own revocation check.
        with suppress(Revoked, Suspended, Stale, *INCONCLUSIVE_ERRORS):
            if (lookup := await self._lookup_own_binding(timeout)) and (
                canonicalize_media_type(_select_candidate(lookup.reply.candidates, None).pointer.target_type)
                not in CONTAINER_TYPES
            ):
                return add_alternative(await self._follow_binding(lookup), path_result)
        return None

    async def _fall_back_to_registry(self, direct_path_error: NotFound | Unavailable) -> ResolutionEntry:
        is_absent = isinstance(direct_path_error, NotFound) and not direct_path_error.reason
        notice = None if is_absent else f"The direct paths were skipped: {direct_path_error.detail}"
        try:
            entry = await self._follow_binding(await self._lookup_subject(), notice)
        except NotFound as error:
            if isinstance(direct_path_error, TargetUnavailable):
                raise direct_path_error from None
            raise NotFound(f"{error.detail}; by the direct paths: {direct_path_error.detail}") from None
        expires_at = self._context.clock() + self._context.limits.direct_cache
        self._path_cache.put_entry(self._query, NegativeCacheEntry(expires_at, notice))
        return entry

    async def _follow_binding(self, lookup: LookupResult, notice: str | None = None) -> ResolutionEntry:
        reply = lookup.reply
        if not (reply.signed or self._query.policy.allow_unsigned):
            raise Unverifiable(
                f"{reply.index} does not sign its responses, and the policy requires a signature",
                reason=Reason.UNSIGNED,
            )
        candidate = _select_candidate(reply.candidates, self._query.target_type)
        path_result = await self._follow_candidate(reply.index, candidate)
        entry = build_registry_entry(self._context, self._query, lookup, candidate, path_result, notice)
        # The lookup vouches only for the pointer. A catalog or DNS record may lead to a withdrawn URL.
        pointer_step = candidate.subject, to_comparable_url(candidate.pointer.target_url)
        if steps := [step for step in list_route_steps(path_result) if step != pointer_step]:
            registry_count = [registry.url for registry in self._registries].index(reply.index) + 1
            check = await self._route_checker.check_steps(self._registries[:registry_count], steps)
            return add_revocation_check(self._context, entry, check)
        return entry

    async def _follow_candidate(self, index: str, candidate: BindingCandidate) -> PathResult:
        context, query, now = self._context, self._query, self._context.clock()
        cache_key = query, index, candidate.pointer, candidate.binding and candidate.binding.revision
        is_own_binding = candidate.subject.name == query.subject.name
        needs_fetch = query.fetch or not is_own_binding
        is_cacheable = needs_fetch or query.policy.recheck
        cached_path = is_cacheable and self._path_cache.get_entry(cache_key, context.monotonic_clock())
        if isinstance(cached_path, PathResult):
            return cached_path
        subject = candidate.subject if is_own_binding else query.subject.with_type(query.subject.type)
        path_result = PathResult(subject, index, candidate.pointer, now + candidate.ttl)
        if query.policy.recheck:
            path_result.checked.append(await recheck_authority(context, candidate))
            path_result.limit_expiry(now + context.limits.direct_cache)
        if candidate.pointer.method == "gateway":
            path_result.notices.append("The target is a gateway, so it was not fetched. Call it directly.")
        elif needs_fetch:
            await follow_pointer(context, query, path_result, candidate.subject)
        path_result.check_requirements(query)
        if is_cacheable:
            self._path_cache.put_entry(cache_key, path_result)
        return path_result


def _select_candidate(candidates: Sequence[BindingCandidate], target_type: str | None) -> BindingCandidate:
    """Return the newest candidate of `target_type`, or else a container that may list that type.

    Without `target_type`, a candidate of an unknown media type is selected only if there is no other.
    """
    if target_type is None:
        return next(filter(_is_known_type, candidates), candidates[0])
    for accepted_types in ((target_type,), CONTAINER_TYPES):
        for candidate in candidates:
            if canonicalize_media_type(candidate.pointer.target_type) in accepted_types:
                return candidate
    available_types = ", ".join(candidate.pointer.target_type for candidate in candidates)
    raise NotFound(f"{candidates[0].subject} has no target of the type {target_type}, only {available_types}")


def _is_known_type(candidate: BindingCandidate) -> bool:
    pointer = candidate.pointer
    return (
        pointer.method == "gateway"
        or pointer.target_type == DNS_AID_MEDIA_TYPE
        or get_descriptor_kind(pointer.target_type) is not None
    )


def _create_no_index_error(query: Query) -> MalformedRequest:
    subject = query.subject
    if query.path_strategy == "direct-only":
        return MalformedRequest(f"the {subject.type} {subject.name} has no direct path: it needs an index")
    return MalformedRequest(
        f"resolving the {subject.type} {subject.name} needs an index: give its URL, or set FIRSTHOP_INDEX",
        reason=Reason.NO_INDEX,
    )
