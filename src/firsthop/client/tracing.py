"""Records the steps of one resolve as a tree of timed spans, across tasks."""

from asyncio import CancelledError
from contextvars import ContextVar
from time import perf_counter
from typing import Self

import msgspec

from firsthop.core.errors import Problem


class Hop(msgspec.Struct, frozen=True, omit_defaults=True):
    """An immutable snapshot of a span. `where` is the URL or name that `action` applies to."""

    action: str
    where: str
    outcome: str
    milliseconds: float
    hops: tuple[Hop, ...] = ()
    """The child spans, in start order."""


_current_span: ContextVar[TraceSpan | None] = ContextVar("current_span", default=None)


class TraceSpan:
    """Times `action` on `location`. Spans entered inside it, also in tasks it starts, are its children."""

    __slots__ = ("_action", "_children", "_ended_at", "_location", "_started_at", "_token", "outcome")

    def __init__(self, action: str, location: str) -> None:
        self._action, self._location = action, location
        self._children: list[TraceSpan] = []
        self._ended_at: float | None = None
        self.outcome = ""

    def __enter__(self) -> Self:
        if parent := _current_span.get():
            parent._children.append(self)
        self._token, self._started_at = _current_span.set(self), perf_counter()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        _current_span.reset(self._token)
        if isinstance(error, Problem):
            self.outcome = str(error.members.get("httpStatus") or error.reason or error.code)
        if not isinstance(error, CancelledError):
            self._ended_at = perf_counter()

    def get_child_hops(self) -> tuple[Hop, ...]:
        """Return a snapshot of the child spans, including unfinished ones."""
        return tuple([child._to_hop() for child in self._children])

    def _to_hop(self) -> Hop:
        milliseconds = ((self._ended_at or perf_counter()) - self._started_at) * 1000
        outcome = (self.outcome or "ok") if self._ended_at else "not awaited"
        return Hop(self._action, self._location, outcome, round(milliseconds, 2), self.get_child_hops())
