"""Checks that no index has withdrawn a URL on a result's route. An index that does not respond fails it."""

import asyncio
from collections.abc import Sequence

import msgspec

from firsthop.client.resolver.cache import CacheDependency, cancel_task
from firsthop.client.resolver.config import Query, ResolverContext
from firsthop.client.resolver.registry_client import RegistryClient
from firsthop.client.resolver.registry_queries import CONCLUSIVE_ERRORS, RegistryQuerySet
from firsthop.client.resolver.results import PathResult, UnreachableIndex
from firsthop.client.resolver.withdrawal_errors import RouteStep, create_stored_withdrawal_error
from firsthop.core.errors import Problem, Reason, Unauthorized, Unavailable
from firsthop.core.statements import to_comparable_url


class RevocationCheck(msgspec.Struct, frozen=True):
    """The result of a revocation check that passed."""

    dependencies: tuple[CacheDependency, ...] = ()
    unreachable_indexes: tuple[UnreachableIndex, ...] = ()
    """Empty unless the policy has `unsafe_fail_open`."""


def list_route_steps(path_result: PathResult) -> list[RouteStep]:
    """Return the pairs of subject and URL whose withdrawal would invalidate `path_result`."""
    steps: dict[RouteStep, None] = {}
    for owner, url in path_result.route:
        # A binding may name a DNS index with or without its first label.
        for spelling in (url, url.replace("dns:_index._agents.", "dns:_agents.", 1)):
            # An agent can be bound to its domain's catalog, and withdraw that binding.
            for subject in (owner, path_result.subject):
                if subject.has_direct_path:
                    steps[subject, to_comparable_url(spelling)] = None
    return list(steps)


class RouteChecker:
    """Runs the revocation check of one resolve of `query`, which must end by `deadline` (event loop time)."""

    def __init__(
        self, context: ResolverContext, query: Query, queries: RegistryQuerySet, deadline: float
    ) -> None:
        self._context, self._query, self._queries, self._deadline = context, query, queries, deadline

    async def check_steps(
        self, registries: Sequence[RegistryClient], steps: Sequence[RouteStep]
    ) -> RevocationCheck:
        """Check `steps` at all `registries` concurrently, and against the stored withdrawals.

        Raises Revoked or Suspended for a withdrawal, Unverifiable or Stale if a response fails verification,
        and Unavailable or Unauthorized if a registry gave no result and the policy requires one.
        """
        if not steps:
            return RevocationCheck()
        results = await self._query_registries(registries, steps) if registries else {}
        # Read these last: a registry that responded has just deleted the ones that it lifted.
        for step in steps:
            for stored_withdrawal in self._context.withdrawals.list_withdrawals(*step):
                raise create_stored_withdrawal_error(step, stored_withdrawal)
        dependencies: list[CacheDependency] = []
        unreachable_indexes = []
        for url, result in results.items():
            if not isinstance(result, Problem):
                dependencies += result
            elif self._query.policy.unsafe_fail_open:
                unreachable_indexes.append(UnreachableIndex(url, result.detail))
            else:
                raise self._create_unchecked_error(url, result)
        return RevocationCheck(tuple(dependencies), tuple(unreachable_indexes))

    async def _query_registries(
        self, registries: Sequence[RegistryClient], steps: Sequence[RouteStep]
    ) -> dict[str, list[CacheDependency] | Problem]:
        timeout_seconds = max(self._deadline - asyncio.get_running_loop().time(), 0)
        if self._query.policy.unsafe_fail_open:
            timeout_seconds = min(timeout_seconds, self._context.fallback_timeout)
        tasks = {
            registry.url: asyncio.create_task(self._query_registry(registry, steps))
            for registry in registries
        }
        try:
            await asyncio.wait(tasks.values(), timeout=timeout_seconds, return_when=asyncio.FIRST_EXCEPTION)
            detail = f"within {timeout_seconds:.1f} s"
            return {
                url: task.result()
                if task.done()
                else Unavailable(f"no response from {url} {detail}", reason=Reason.TIMEOUT)
                for url, task in tasks.items()
            }
        finally:
            for task in tasks.values():
                cancel_task(task)

    async def _query_registry(
        self, registry: RegistryClient, steps: Sequence[RouteStep]
    ) -> list[CacheDependency] | Problem:
        try:
            if dependency := await registry.check_revocations(steps):
                return [dependency]
            return [await self._queries.check_by_lookup(registry, *step) for step in steps]
        except CONCLUSIVE_ERRORS:
            raise
        except Problem as error:
            return error

    def _create_unchecked_error(self, index_url: str, cause: Problem) -> Problem:
        detail = f"{self._query.subject} has a target, but it may have been revoked: {cause.detail}"
        if isinstance(cause, Unauthorized):
            return Unauthorized(detail, status=cause.status, index=index_url)
        return Unavailable(
            f"{detail}. To accept that risk, use --unsafe-fail-open or Policy(unsafe_fail_open=True)",
            reason=cause.reason,
            index=index_url,
            retryAfter=cause.members.get("retryAfter"),
        )
