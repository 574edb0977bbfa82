"""One `find_agents` call: schedules the searches and the verifications under one deadline."""

import asyncio
from collections import Counter, deque
from collections.abc import Awaitable, Hashable, Sequence
from typing import NamedTuple

from firsthop.client.agent_search.candidates import Candidate, CandidateGrouper
from firsthop.client.agent_search.pagination import SearchPaginator
from firsthop.client.agent_search.results import AgentMatches, MatchFailure
from firsthop.client.agent_search.verification import MatchVerifier, QueryResolver, VerifiedMatch
from firsthop.client.resolver.cache import cancel_task
from firsthop.client.resolver.config import DEFAULT_CONCURRENCY, IndexConfig, Policy, ResolverContext
from firsthop.client.resolver.results import UnreachableIndex
from firsthop.core.errors import ConfigurationError, Problem, Reason, Unavailable
from firsthop.core.search import LOCAL_ORIGIN, SearchQuery


class _Selection(NamedTuple):
    """The best `verified` candidates, and the `pending` ones that could still be among the results."""

    verified: dict[Candidate, VerifiedMatch]
    pending: list[Candidate]


class AgentFinder:
    """Finds up to `limit` agents for `query` at `indexes`, and verifies them under `policy`. Single use."""

    def __init__(
        self,
        context: ResolverContext,
        indexes: Sequence[IndexConfig],
        resolve_query: QueryResolver,
        query: SearchQuery,
        policy: Policy,
        limit: int,
    ) -> None:
        self._context, self._index_count, self._limit = context, len(indexes), limit
        self._paginator = SearchPaginator(context, indexes, query)
        self._grouper = CandidateGrouper(max_per_party=max(1, limit // 2))
        urls = {index.url for index in indexes}
        self._verifier = MatchVerifier(resolve_query, urls, policy, query.protocol, context.limits)
        self._queue = deque[Candidate]()
        self._started: list[Candidate] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._search_task: asyncio.Task[None] | None = None
        self._failure_count = 0
        self._get_time = asyncio.get_running_loop().time
        self._deadline = self._get_time() + context.limits.resolve_seconds
        # The last `fallback_timeout` seconds are reserved for revalidation.
        self._verification_deadline = self._deadline - context.fallback_timeout

    async def find_matches(self) -> AgentMatches:
        """Return the matches. Raises ConfigurationError, or the search's error if it fails at every index."""
        await self._enqueue_next_page()
        if len(self._paginator.errors) == self._index_count:
            raise min(self._paginator.errors.values(), key=lambda error: error.reason == Reason.NO_SEARCH)
        try:
            while True:
                is_finished = await self._verify_candidates()
                if await self._revalidate_selection():
                    return self._build_matches(is_finished)
        finally:
            for task in self._tasks:
                cancel_task(task)

    async def _enqueue_next_page(self) -> None:
        # One unresponsive index among several must leave time to verify the matches of the others.
        timeout_seconds = (self._verification_deadline - self._get_time()) / min(self._index_count, 2)
        entries = await self._paginator.fetch_page(timeout_seconds)
        self._queue += self._grouper.add_entries(entries)

    async def _verify_candidates(self) -> bool:
        """Verify until the best `limit` matches are known or none remain. Return False on timeout."""
        while (now := self._get_time()) < self._verification_deadline:
            verified, pending = self._select_candidates()
            hedge_times = [candidate.hedge_at for candidate in pending if now < candidate.hedge_at]
            if len(verified) < self._limit:
                self._defer_stalled_peers([candidate for candidate in pending if candidate.hedge_at <= now])
                hedge_times += self._start_candidates(self._limit - len(verified), len(hedge_times))
            elif not hedge_times:
                return True
            if not self._tasks:
                return True
            timeout_seconds = min([self._verification_deadline, *hedge_times]) - now
            done_tasks, self._tasks = await asyncio.wait(
                self._tasks, timeout=timeout_seconds, return_when=asyncio.FIRST_COMPLETED
            )
            await asyncio.gather(*done_tasks)
        return False

    def _defer_stalled_peers(self, overdue: list[Candidate]) -> None:
        """Move a peer with several `overdue` candidates to the end, or it could use the whole timeout."""
        counts = Counter(candidate.entries[0].source_hub for candidate in overdue)
        stalled_peers = {origin for origin, count in counts.items() if count > 1 and origin != LOCAL_ORIGIN}
        if stalled_peers:
            self._queue = deque(
                sorted(self._queue, key=lambda item: item.entries[0].source_hub in stalled_peers)
            )

    def _start_candidates(self, missing_count: int, active_count: int) -> list[float]:
        """Start verifying enough candidates for `missing_count` matches, and return their `hedge_at`."""
        # Each failure adds a spare, so that a long run of failures takes few round trips.
        concurrency = min(missing_count + self._failure_count, DEFAULT_CONCURRENCY)
        hedge_times: list[float] = []
        while self._queue and active_count + len(hedge_times) < concurrency:
            candidate = self._queue.popleft()
            candidate.hedge_at = self._get_time() + self._context.fallback_timeout
            candidate.task = asyncio.create_task(self._verify_candidate(candidate))
            self._tasks.add(candidate.task)
            self._started.append(candidate)
            hedge_times.append(candidate.hedge_at)
        needs_page = not self._queue and active_count + len(hedge_times) < missing_count
        if needs_page and self._paginator.has_more and (not self._search_task or self._search_task.done()):
            self._search_task = asyncio.create_task(self._enqueue_next_page())
            self._tasks.add(self._search_task)
        return hedge_times

    async def _verify_candidate(self, candidate: Candidate) -> None:
        await self._record_result(candidate, self._verifier.verify_entry(candidate.entries[0]))

    async def _record_result(self, candidate: Candidate, verification: Awaitable[VerifiedMatch]) -> None:
        try:
            candidate.result = await verification
        except ConfigurationError:
            raise  # The fault is local, so no other candidate would succeed.
        except Problem as error:
            candidate.result = error
            self._failure_count += 1
            if error.reason == Reason.NO_CAPABILITY and candidate.entries[1:]:
                self._queue.appendleft(Candidate(candidate.entries[1:]))

    def _select_candidates(self) -> _Selection:
        selection, agent_keys = _Selection({}, []), set[Hashable]()
        for candidate in self._started:
            if len(selection.verified) == self._limit:
                break
            if candidate.result is None:
                selection.pending.append(candidate)
            elif isinstance(candidate.result, VerifiedMatch):
                match = candidate.result.match
                if (key := (match.subject, match.subject_type, match.endpoint)) not in agent_keys:
                    agent_keys.add(key)
                    selection.verified[candidate] = candidate.result
        return selection

    async def _revalidate_selection(self) -> bool:
        """Detect revocations since each match was verified. Return whether the selection is unchanged."""
        verified, pending = self._select_candidates()
        for candidate in pending:
            assert candidate.task
            cancel_task(candidate.task)
            self._tasks.discard(candidate.task)
            candidate.result = _create_timeout_error(candidate)
        timeout_seconds = min(self._context.fallback_timeout, (self._deadline - self._get_time()) / 2)

        async def revalidate_match(candidate: Candidate) -> VerifiedMatch:
            try:
                async with asyncio.timeout(timeout_seconds):
                    return await self._verifier.revalidate_match(candidate.entries[0], verified[candidate])
            except TimeoutError:
                raise _create_timeout_error(candidate) from None

        await asyncio.gather(*(self._record_result(item, revalidate_match(item)) for item in verified))
        return self._select_candidates().verified.keys() == verified.keys()

    def _build_matches(self, is_finished: bool) -> AgentMatches:
        failures = [
            MatchFailure(entry.subject or "", entry.name, entry.origin, candidate.result)
            for candidate in self._started
            if isinstance(candidate.result, Problem)
            for entry in candidate.entries[:1]
        ]
        # A registry without a catalogue has no matches to miss.
        unreachable_indexes = [
            UnreachableIndex(url, error.detail)
            for url, error in self._paginator.errors.items()
            if error.reason != Reason.NO_SEARCH
        ]
        matches = [verified.match for verified in self._select_candidates().verified.values()]
        is_complete = is_finished and self._paginator.is_complete and not unreachable_indexes
        return AgentMatches(matches, failures, unreachable_indexes, is_complete)


def _create_timeout_error(candidate: Candidate) -> Unavailable:
    return Unavailable(f"the resolve of {candidate.entries[0].subject} timed out", reason=Reason.TIMEOUT)
