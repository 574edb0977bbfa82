"""Groups search matches by agent, and orders the agents so that one domain cannot fill the results."""

import asyncio
from collections import Counter
from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from firsthop.client.agent_search.verification import VerifiedMatch
from firsthop.core.errors import MalformedRequest, Problem
from firsthop.core.search import SearchMatch
from firsthop.core.subjects import get_party, parse_subject


@dataclass(eq=False)
class Candidate:
    """The matching `entries` that claim to describe one agent, best first, and the state of its check."""

    entries: list[SearchMatch]
    task: asyncio.Task[None] | None = None
    hedge_at: float = 0
    """The event loop time from which a pending candidate may be replaced."""
    result: VerifiedMatch | Problem | None = None


class CandidateGrouper:
    """Converts successive pages to candidates. One domain has `max_per_party` of them before others do."""

    def __init__(self, max_per_party: int) -> None:
        self._max_per_party = max_per_party
        self._candidates: dict[Hashable, Candidate] = {}
        self._party_counts = Counter[tuple[str, str]]()

    def add_entries(self, entries: Iterable[SearchMatch]) -> list[Candidate]:
        """Add `entries` to their agents' candidates, and return the new candidates in order."""
        tiers: dict[Candidate, int] = {}
        for entry in entries:
            address = (entry.invoke_url, entry.tenant) if entry.invoke_url else entry.name
            key = entry.origin, entry.subject, entry.subject_type, entry.descriptor_url, address
            if candidate := self._candidates.get(key):
                candidate.entries.append(entry)
                continue
            candidate = self._candidates[key] = Candidate([entry])
            # Counted for each origin, so that a peer's false claims cannot demote a domain's real entries.
            party = entry.origin, _get_party_name(entry)
            tiers[candidate] = self._party_counts[party] // self._max_per_party
            self._party_counts[party] += 1
        return sorted(tiers, key=tiers.__getitem__)


def _get_party_name(entry: SearchMatch) -> str:
    with suppress(MalformedRequest):
        return get_party(parse_subject(entry.subject or "", entry.subject_type))
    return ""
