"""The stored state of a peer, and the views of it that the operator sees."""

from collections.abc import Callable
from typing import Any, Self

import msgspec

from firsthop.client.pins import BasePinStore, Pin
from firsthop.core.errors import Problem, Reason, parse_problem_document
from firsthop.core.formatting import Clock, format_time
from firsthop.index.operator_actions import compute_state_digest
from firsthop.store.peer_store import AdmissionStatus, PeerRow, PeerSource

# The checks in crawl order: name, description, and the error reasons that fail the check.
_CHECKS = (
    ("address", "its IP addresses are permitted", (Reason.BLOCKED_ADDRESS,)),
    ("fetch", "it responds within the size limit and the timeout", ()),
    (
        "discovery",
        "it is another index, with a supported protocol version",
        (
            Reason.NO_DISCOVERY,
            Reason.BAD_DISCOVERY,
            Reason.UNKNOWN_VERSION,
            Reason.UNKNOWN_PROFILE,
            Reason.SELF,
        ),
    ),
    ("key", "its key has not changed", (Reason.KEY_CHANGED,)),
    (
        "signature",
        "its catalogue is well formed, and signed by that key",
        (
            Reason.UNSIGNED,
            Reason.BAD_CATALOGUE,
            Reason.BAD_SIGNATURE,
            Reason.SMALL_ORDER_KEY,
            Reason.SMALL_ORDER_R,
            Reason.LARGE_S,
        ),
    ),
    (
        "freshness",
        "its catalogue is recent, and not a rollback",
        (Reason.TOO_OLD, Reason.AHEAD, Reason.ROLLBACK),
    ),
)
_FETCH_CHECK_INDEX = 1


class PeerState(msgspec.Struct, frozen=True, omit_defaults=True):
    """The JSON in `PeerRow.state`.

    Except for `failure`, `presented_key` and rejected keys, it is from the last successful crawl.
    """

    pin: Pin | None = None
    name: str | None = None
    entry_count: int = 0
    lists: tuple[str, ...] = ()
    failure: dict[str, Any] | None = None
    presented_key: str | None = None
    """The key of the last key change, retained while later crawls fail for another reason."""

    @property
    def undecided_key(self) -> str | None:
        """The key that the peer presented instead of the pinned one, unless the pin has changed since."""
        is_undecided = self.pin and self.presented_key in self.pin.candidate_keys
        return (self.failure or {}).get("offeredKey") or (self.presented_key if is_undecided else None)

    @classmethod
    def from_row(cls, row: PeerRow) -> Self:
        """Decode the state in `row`."""
        return msgspec.json.decode(row.state, type=cls)

    def encode_json(self, **changes: Any) -> bytes:
        """Return this state as JSON, with the fields in `changes` replaced."""
        return msgspec.json.encode(msgspec.structs.replace(self, **changes))


class InMemoryPinStore(BasePinStore):
    """Holds one peer's pin in memory, so that it is saved atomically with the rest of the row."""

    def __init__(self, pin: Pin | None, clock: Clock) -> None:
        self.pin, self.clock = pin, clock

    def get_pin(self, index_url: str) -> Pin | None:
        """Return the pin. `index_url` is ignored."""
        return self.pin

    def update_pin(self, index_url: str, change: Callable[[Pin | None], Pin]) -> Pin:
        """Replace the pin with `change(pin)`, and return the result. `index_url` is ignored."""
        self.pin = change(self.pin)
        return self.pin


class CrawlCheck(msgspec.Struct, frozen=True):
    """The result of one verification step of a crawl."""

    name: str
    passed: bool | None
    """None if a previous check failed."""
    detail: str


class PreviewEntry(msgspec.Struct, frozen=True):
    """An entry of a pending peer, truncated because the text is untrusted."""

    name: str
    description: str


class Peer(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """The operator's view of a peer. Timestamps are RFC 3339, and `name` is unverified."""

    url: str
    standing: AdmissionStatus
    name: str | None
    source: PeerSource
    introduced_by: str | None
    depth: int
    added_at: str
    attempted_at: str | None
    verified_at: str | None
    expires_at: str | None
    entry_count: int
    """The number of entries in its last verified catalogue, excluding re-exported ones."""
    searchable: bool
    lists: tuple[str, ...]
    """The peer URLs in its discovery document."""
    pin: Pin | None
    offered_key: str | None
    """The key that it presented instead of the pinned one, or else its announced successor key."""
    checks: tuple[CrawlCheck, ...]
    failure: dict[str, Any] | None
    """The problem document of the last crawl, if that failed."""

    @classmethod
    def from_row(cls, row: PeerRow, now: float) -> Self:
        """Build the view of `row` at the time `now`."""
        state = PeerState.from_row(row)
        return cls(
            url=row.url,
            standing=row.admission_status,
            name=state.name,
            source=row.source,
            introduced_by=row.introduced_by,
            depth=row.depth,
            added_at=format_time(row.added_at),
            attempted_at=_format_optional_time(row.attempted_at),
            verified_at=_format_optional_time(row.verified_at),
            expires_at=_format_optional_time(row.expires_at),
            entry_count=state.entry_count,
            searchable=row.admission_status == "admitted" and (row.expires_at or 0) > now,
            lists=state.lists,
            pin=state.pin,
            offered_key=state.undecided_key or (state.pin.successor if state.pin else None),
            checks=_build_checks(state.failure) if row.attempted_at else (),
            failure=state.failure,
        )

    @property
    def problem(self) -> Problem | None:
        """The error of the last crawl, or None if it succeeded."""
        if self.failure is None:
            return None
        return parse_problem_document(self.failure, self.failure["status"]) or Problem(self.failure["detail"])

    @property
    def state_digest(self) -> str:
        """A digest of what the operator's decisions on this peer depend on."""
        rollback = self.failure if self.condition == Reason.ROLLBACK else None
        pinned_key = self.pin and self.pin.key
        return compute_state_digest(self.added_at, self.standing, pinned_key, self.offered_key, rollback)

    @property
    def condition(self) -> str:
        """A short status: "ok", "unchecked", or the reason why the last crawl failed."""
        if self.failure:
            return str(self.failure.get("reason", self.failure["code"]))
        return "ok" if self.attempted_at else "unchecked"


class PeerPreview(msgspec.Struct, frozen=True):
    """A pending peer and the first entries of its last verified catalogue."""

    peer: Peer
    entries: list[PreviewEntry]
    admitted: bool = False


class PeerCandidate(msgspec.Struct, frozen=True, rename="camel"):
    """An index that an admitted peer lists, and that is not a peer of this index."""

    url: str
    listed_by: str
    depth: int


class InboundCrawler(msgspec.Struct, frozen=True, rename="camel"):
    """A value of the crawler header, which is unauthenticated."""

    url: str
    first_seen_at: str
    last_seen_at: str


class FederationOverview(msgspec.Struct, frozen=True):
    """The peers, peer candidates (`leads`) and inbound crawlers (`readers`) of the index at `url`."""

    url: str
    peers: list[Peer]
    leads: list[PeerCandidate]
    readers: list[InboundCrawler]


def _format_optional_time(seconds: float | None) -> str | None:
    return format_time(seconds) if seconds else None


def _build_checks(failure: dict[str, Any] | None) -> tuple[CrawlCheck, ...]:
    if failure is None:
        return tuple(CrawlCheck(name, True, description) for name, description, _ in _CHECKS)
    failed_index = next(
        (check_index for check_index, check in enumerate(_CHECKS) if failure.get("reason") in check[2]),
        _FETCH_CHECK_INDEX,
    )
    return (
        *(CrawlCheck(name, True, description) for name, description, _ in _CHECKS[:failed_index]),
        CrawlCheck(_CHECKS[failed_index][0], False, failure["detail"]),
        *(CrawlCheck(name, None, description) for name, description, _ in _CHECKS[failed_index + 1 :]),
    )
