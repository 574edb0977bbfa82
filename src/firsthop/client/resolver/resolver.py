"""The public resolver classes: cache lookup, request coalescing and the overall timeout."""

import asyncio
import time
from collections.abc import Iterable
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

import msgspec
from msgspec.structs import replace

from firsthop.client.home_database import HomeDatabase
from firsthop.client.pins import PinStore
from firsthop.client.resolver.cache import ExpiringCache, SingleFlight
from firsthop.client.resolver.clocks import create_monotonic_clock
from firsthop.client.resolver.config import (
    DEFAULT_CONCURRENCY,
    IndexReplicas,
    PerIndex,
    Policy,
    Query,
    ResolverContext,
    create_index_configs,
)
from firsthop.client.resolver.peer_origins import PeerOrigins
from firsthop.client.resolver.pipeline import NegativeCacheEntry, Pipeline
from firsthop.client.resolver.registry_client import RegistryClient
from firsthop.client.resolver.resolution_builder import ResolutionEntry
from firsthop.client.resolver.results import PathResult, Resolution
from firsthop.client.state import get_home_directory
from firsthop.client.sync import SyncClient, create_sync_method, fork_aware_objects
from firsthop.client.tracing import TraceSpan
from firsthop.client.withdrawals import WithdrawalStore
from firsthop.core.errors import MalformedRequest, Problem, Reason, Unavailable
from firsthop.core.formatting import Clock
from firsthop.core.limits import DEFAULT_LIMITS, Limits
from firsthop.core.search import ANY_ORIGIN, SearchQuery
from firsthop.core.statements import normalize_media_type
from firsthop.core.subjects import parse_subject
from firsthop.descriptors.media_types import canonicalize_media_type
from firsthop.net.http import Fetcher
from firsthop.net.policy import NetworkPolicy

if TYPE_CHECKING:
    from firsthop.client.agent_search.results import AgentMatches

_DEFAULT_POLICY, _DEFAULT_NETWORK = Policy(), NetworkPolicy()
_MAX_ATTEMPTS = 4


class AsyncResolver:
    """Resolves subjects to verified descriptors. Reuse one instance, from one event loop at a time.

    Args:
        index: One registry URL, or several that are queried in order. Defaults to FIRSTHOP_INDEX.
        policy: The default policy of `resolve`.
        timeout: The timeout of one whole resolve or `find_agents` call, in seconds.
        index_key: The index's public key, which overrides the stored pin. With several indexes, a mapping
            from URL to key.
        index_token: The bearer token of a private index, or a mapping from URL to token.
        catalogue_token: The same for a private catalogue, if its token differs from `index_token`.
        index_replicas: Other URLs of the same index, which share its pin and token, and are used when it
            fails. With several indexes, a mapping from URL to replica URLs.
        network: The address, TLS and DNS settings of outbound requests.
        home: The directory of pins, revisions and withdrawals. Defaults to FIRSTHOP_HOME.
        limits: Size, count and time limits.
        clock: Returns the current time in Unix seconds.

    Raises:
        MalformedRequest: `index`, `index_key`, `index_token`, `index_replicas` or `timeout` is invalid.
    """

    def __init__(
        self,
        index: str | Iterable[str] | None = None,
        *,
        policy: Policy = _DEFAULT_POLICY,
        timeout: float | None = None,
        index_key: PerIndex = None,
        index_token: PerIndex = None,
        catalogue_token: PerIndex = None,
        index_replicas: IndexReplicas = None,
        network: NetworkPolicy = _DEFAULT_NETWORK,
        home: Path | None = None,
        limits: Limits = DEFAULT_LIMITS,
        clock: Clock = time.time,
    ) -> None:
        if timeout is not None:
            if not 0 < timeout < float("inf"):
                raise MalformedRequest(f"timeout must be a positive number of seconds, not {timeout}")
            limits = replace(limits, resolve_seconds=timeout, fetch_seconds=timeout)
        self._indexes = create_index_configs(index, index_key, index_token, index_replicas, catalogue_token)
        self._policy, self._monotonic_clock = policy, create_monotonic_clock(clock)
        database = HomeDatabase(get_home_directory(home))
        self._context = ResolverContext(
            Fetcher(network, limits),
            PinStore(home, clock),
            database,
            WithdrawalStore(database),
            limits,
            clock,
            self._monotonic_clock,
        )
        self._reset_state()
        fork_aware_objects.add(self)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the connections and clear the cache."""
        self._reset_state()
        await self._context.fetcher.aclose()

    def reset_after_fork(self) -> None:
        """Discard the state inherited from the parent process. Called in the child after a fork."""
        self._reset_state()

    async def resolve(
        self,
        subject: str,
        *,
        fetch: bool = True,
        subject_type: str | None = None,
        target_type: str | None = None,
        policy: Policy | None = None,
    ) -> Resolution:
        """Resolve `subject` to its target, descriptor and endpoint.

        Args:
            subject: A domain, agent name, email address, URI, URN, DID, platform or workload identity.
            fetch: If false, return the pointer and do not fetch the descriptor.
            subject_type: "agent-name" or "email", to disambiguate a bare `x@y`.
            target_type: The media type to select among several bindings. Defaults to the newest binding.
            policy: Overrides the resolver's policy for this call.

        Raises:
            NotFound: No registry and no direct path has the subject.
            Revoked: The binding was revoked.
            Suspended: The binding is suspended.
            Stale: The binding is outside its validity period, or older than one seen before.
            Unverifiable: A signature, proof, digest or type check failed.
            Unavailable: A registry or host could not be reached, or the timeout elapsed. A direct result
                also needs a response from every configured index.
            RateLimited: The index's rate limit was exceeded.
            Unauthorized: The index requires a valid `index_token`.
            MalformedRequest: An argument is invalid, or the subject requires an index and none is set.
            ConfigurationError: The home directory's database is locked, full or damaged, or a first pin
                cannot be stored.
        """
        query = _create_query(subject, subject_type, target_type, fetch, policy or self._policy)
        return self._get_cached_resolution(query) or await self._resolve_coalesced(query)

    async def resolve_many(
        self,
        subjects: Iterable[str],
        *,
        fetch: bool = True,
        subject_type: str | None = None,
        target_type: str | None = None,
        policy: Policy | None = None,
        concurrency: int = DEFAULT_CONCURRENCY,
    ) -> dict[str, Resolution | Problem]:
        """Return, for each distinct item of `subjects` and in order, what `resolve` returns or raises.

        Each subject has its own timeout. The other arguments are those of `resolve`.

        Args:
            concurrency: The maximum number of concurrent resolves.

        Raises:
            MalformedRequest: `subjects` is a single string, or `concurrency` is less than 1.
        """
        if isinstance(subjects, str):
            raise MalformedRequest("subjects must be a list of subjects, not one string")
        if concurrency < 1:
            raise MalformedRequest(f"concurrency must be at least 1, not {concurrency}")
        distinct_subjects = list(dict.fromkeys(subjects))
        queue, results = iter(distinct_subjects), dict[str, Resolution | Problem]()

        async def resolve_queued_subjects() -> None:
            for subject in queue:
                try:
                    results[subject] = await self.resolve(
                        subject,
                        fetch=fetch,
                        subject_type=subject_type,
                        target_type=target_type,
                        policy=policy,
                    )
                except Problem as error:
                    results[subject] = error

        async with asyncio.TaskGroup() as task_group:
            for _ in distinct_subjects[:concurrency]:
                task_group.create_task(resolve_queued_subjects())
        return {subject: results[subject] for subject in distinct_subjects}

    async def find_agents(
        self,
        text: str,
        *,
        protocol: str | None = None,
        limit: int = 10,
        origin: str = ANY_ORIGIN,
        budget: float | None = None,
        policy: Policy | None = None,
    ) -> AgentMatches:
        """Search the configured indexes for listed agents, and return those that resolve, best first.

        A match that fails is reported in the result's `failures`, and replaced by the next.

        Args:
            text: A sentence, keywords or a name. Empty text matches all listed agents.
            protocol: The protocol that the endpoint must have, such as "a2a" or "mcp".
            limit: The maximum number of agents, from 1 to `limits.search_page`.
            origin: "any", "local", or the URL of the index whose listings to search.
            budget: The maximum price of one call, in USD, as the index states it.
            policy: Overrides the resolver's policy for this call.

        Raises:
            MalformedRequest: An argument is invalid, or no index is configured.
            NotFound: No configured index has a catalogue search.
            Unavailable: The search failed at every configured index. Also RateLimited or Unauthorized.
            ConfigurationError: As for `resolve`.
        """
        from firsthop.client.agent_search.finder import AgentFinder

        limits = self._context.limits
        if not 1 <= limit <= limits.search_page:
            raise MalformedRequest(f"limit must be from 1 to {limits.search_page}, not {limit}")
        if not self._indexes:
            detail = "finding agents needs an index: give its URL, or set FIRSTHOP_INDEX"
            raise MalformedRequest(detail, reason=Reason.NO_INDEX)
        query = SearchQuery(text, origin, budget, limit=0, protocol=protocol or "", listed=True)
        return await AgentFinder(
            self._context, self._indexes, self._resolve_query, query.to_normalized(limits),
            policy or self._policy, limit,
        ).find_matches()  # fmt: skip

    async def _resolve_query(self, query: Query) -> Resolution:
        return self._get_cached_resolution(query) or await self._resolve_coalesced(query)

    def _reset_state(self) -> None:
        context = self._context
        cache_arguments = context.limits.cache_entries, context.clock, context.monotonic_clock
        context.database.close()
        self._registries = [RegistryClient(index, self._context) for index in self._indexes]
        self._peer_origins = PeerOrigins(context, self._registries)
        self._resolution_cache: ExpiringCache[ResolutionEntry] = ExpiringCache(*cache_arguments)
        self._path_cache: ExpiringCache[PathResult | NegativeCacheEntry] = ExpiringCache(*cache_arguments)
        self._single_flight: SingleFlight[Resolution] = SingleFlight()

    def _get_cached_resolution(self, query: Query) -> Resolution | None:
        """Return the cached resolution if it is valid without I/O. Thread-safe; needs no event loop."""
        now = self._monotonic_clock()
        entry = self._resolution_cache.get_entry(query, now)
        if entry is None:
            return None
        for dependency in entry.dependencies:
            if not dependency.tracker.is_cache_valid(dependency, now):
                return None
        return entry.resolution

    async def _resolve_coalesced(self, query: Query) -> Resolution:
        return await self._single_flight.run(query, partial(self._resolve_with_timeout, query))

    async def _resolve_with_timeout(self, query: Query) -> Resolution:
        timeout_seconds = self._context.limits.resolve_seconds
        with TraceSpan("resolve", query.subject.name) as root_span:
            try:
                try:
                    deadline = asyncio.get_running_loop().time() + timeout_seconds
                    async with asyncio.timeout_at(deadline):
                        resolution = await self._revalidate_cache_entry(query)
                        return resolution or await self._resolve_uncached(query, root_span, deadline)
                except TimeoutError:
                    detail = f"could not resolve {query.subject} within {timeout_seconds:g} s"
                    raise Unavailable(detail, reason=Reason.TIMEOUT) from None
            except Problem as error:
                if not isinstance(error, Unavailable):
                    self._resolution_cache.remove_entry(query)
                error.members["hops"] = msgspec.to_builtins(root_span.get_child_hops())
                raise

    async def _revalidate_cache_entry(self, query: Query) -> Resolution | None:
        entry = self._resolution_cache.get_entry(query, self._monotonic_clock())
        return self._get_cached_resolution(query) if entry and await _is_entry_current(entry) else None

    async def _resolve_uncached(self, query: Query, root_span: TraceSpan, deadline: float) -> Resolution:
        registries = [self._peer_origins.get_client(query.origin)] if query.origin else self._registries
        for attempt in range(_MAX_ATTEMPTS):
            entry = await Pipeline(self._context, registries, self._path_cache, query, deadline).run()
            if query.origin:
                entry = await self._peer_origins.confirm_entry(query, entry, deadline)
            # The binding may have been revoked during the lookup or the descriptor fetch. A retry is
            # accepted unless the feed invalidates it, so that a slow index with no feed still resolves.
            if await _is_entry_current(entry) or (
                attempt > 0 and not any(item.tracker.requires_retry(item) for item in entry.dependencies)
            ):
                resolution = replace(entry.resolution, hops=root_span.get_child_hops())
                cached_entry = replace(entry, resolution=replace(resolution, cached=True))
                self._resolution_cache.put_entry(query, cached_entry)
                return resolution
        detail = f"the bindings of {query.subject} changed during each of {_MAX_ATTEMPTS} attempts"
        raise Unavailable(detail, reason=Reason.UNSETTLED)


async def _is_entry_current(entry: ResolutionEntry) -> bool:
    for dependency in entry.dependencies:
        if not await dependency.tracker.revalidate_dependency(dependency):
            return False
    return True


@lru_cache(maxsize=DEFAULT_LIMITS.cache_entries)
def _create_query(
    subject: str, subject_type: str | None, target_type: str | None, fetch: bool, policy: Policy
) -> Query:
    if target_type is not None:
        target_type = canonicalize_media_type(normalize_media_type(target_type))
    return Query(parse_subject(subject, subject_type), target_type, fetch, policy)


class Resolver(SyncClient[AsyncResolver]):
    """The synchronous form of `AsyncResolver`, with the same arguments and exceptions.

    Threads may share one instance, and with it the cache and the connections.
    """

    def __init__(
        self,
        index: str | Iterable[str] | None = None,
        *,
        policy: Policy = _DEFAULT_POLICY,
        timeout: float | None = None,
        index_key: PerIndex = None,
        index_token: PerIndex = None,
        catalogue_token: PerIndex = None,
        index_replicas: IndexReplicas = None,
        network: NetworkPolicy = _DEFAULT_NETWORK,
        home: Path | None = None,
        limits: Limits = DEFAULT_LIMITS,
        clock: Clock = time.time,
    ) -> None:
        super().__init__(
            AsyncResolver(
                index, policy=policy, timeout=timeout, index_key=index_key, index_token=index_token,
                catalogue_token=catalogue_token,
                index_replicas=index_replicas, network=network, home=home, limits=limits, clock=clock,
            )
        )  # fmt: skip

    def close(self) -> None:
        """Close the connections and clear the cache."""
        super().close()
        self._client._reset_state()

    def resolve(
        self,
        subject: str,
        *,
        fetch: bool = True,
        subject_type: str | None = None,
        target_type: str | None = None,
        policy: Policy | None = None,
    ) -> Resolution:
        """Resolve `subject`. See `AsyncResolver.resolve` for the arguments and exceptions.

        A cache hit does not run the event loop.
        """
        client = self._client
        query = _create_query(subject, subject_type, target_type, fetch, policy or client._policy)
        return client._get_cached_resolution(query) or self._runner.run(client._resolve_coalesced(query))

    resolve_many = create_sync_method(AsyncResolver.resolve_many)
    find_agents = create_sync_method(AsyncResolver.find_agents)
