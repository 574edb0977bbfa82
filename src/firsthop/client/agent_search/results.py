"""The result types of `find_agents`."""

from collections.abc import Iterable
from typing import Any

import msgspec

from firsthop.client.resolver.results import Resolution, UnreachableIndex
from firsthop.core.errors import Problem
from firsthop.core.subjects import SubjectType
from firsthop.descriptors.model import Capability, Descriptor, Endpoint


class AgentMatch(msgspec.Struct, frozen=True, kw_only=True):
    """A verified agent. Only `origin` and `score` come from the search result."""

    subject: str
    subject_type: SubjectType
    evidence: str
    """The binding's `authority.type`, "direct" if the domain itself answered, or "unsigned"."""
    capability: Capability | None
    """The matched skill or tool. None if the agent or server matched as a whole."""
    endpoint: Endpoint
    """An endpoint of `descriptor` that is safe to call, and has the requested protocol."""
    descriptor: Descriptor
    resolution: Resolution
    origin: str
    """The URL of the index that lists the agent."""
    score: float | None

    @property
    def name(self) -> str:
        """The name of `capability`, or else of `descriptor`."""
        return (self.capability or self.descriptor).name

    @property
    def description(self) -> str:
        """The description of `capability`, or else of `descriptor`."""
        return (self.capability or self.descriptor).description

    def to_json(self) -> dict[str, Any]:
        """Return one item of `matches` in the output of `firsthop search --resolve --json`."""
        resolution = self.resolution.to_json()
        del resolution["hops"]
        return {
            "subject": self.subject,
            "subjectType": self.subject_type,
            "evidence": self.evidence,
            "name": self.name,
            "description": self.description,
            "capability": self.capability and self.capability.document,
            "endpoint": msgspec.json.decode(msgspec.json.encode(self.endpoint)),
            "origin": self.origin,
            "score": self.score,
            "resolution": resolution,
        }

    def __repr__(self) -> str:
        return f"<AgentMatch {self.name!r} of {self.subject} → {self.endpoint.url}>"


class MatchFailure(msgspec.Struct, frozen=True):
    """A search match that was not returned because of `error`. The other fields are unverified claims."""

    subject: str
    name: str
    origin: str
    error: Problem

    def to_json(self) -> dict[str, Any]:
        """Return one item of `failures` in the output of `firsthop search --resolve --json`."""
        problem = self.error.document()
        problem.pop("hops", None)
        return msgspec.structs.asdict(self) | {"error": problem}


class AgentMatches(list[AgentMatch]):
    """The verified `matches`, best first.

    Attributes:
        failures: The matches that failed verification or timed out, best first.
        unreachable_indexes: The configured indexes whose search failed.
        complete: False if some matches were not examined, because a search failed, the timeout elapsed or
            an index is still indexing.
    """

    def __init__(
        self,
        matches: Iterable[AgentMatch],
        failures: Iterable[MatchFailure],
        unreachable_indexes: Iterable[UnreachableIndex],
        complete: bool,
    ) -> None:
        super().__init__(matches)
        self.failures, self.unreachable_indexes = tuple(failures), tuple(unreachable_indexes)
        self.complete = complete

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object that `firsthop search --resolve --json` prints."""
        return {
            "matches": [match.to_json() for match in self],
            "failures": [failure.to_json() for failure in self.failures],
            "unreachableIndexes": msgspec.to_builtins(list(self.unreachable_indexes)),
            "complete": self.complete,
        }
