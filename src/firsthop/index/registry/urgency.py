"""Recognises withdrawals of live bindings, which bypass the rate limits and may use the disk reserve."""

from enum import Enum, auto

from cachetools import TTLCache

from firsthop.core.limits import MINUTE
from firsthop.core.statements import SignedStatement
from firsthop.index.registry.authorization import is_rechecked
from firsthop.index.registry.lifecycle import get_role
from firsthop.index.registry.transaction import Fingerprinter
from firsthop.store import binding_store, grant_store, replay_store, restatement_store, subject_state_store
from firsthop.store.binding_store import Binding, Role
from firsthop.store.database import Connection

WITHDRAWAL_ACTIONS = ("revoke", "suspend", "bar")
_MAX_FAILURES_PER_MINUTE = 10
_MAX_TRACKED_NAMES = 100_000


class Urgency(Enum):
    """What the stored state says about a statement."""

    ORDINARY = auto()
    URGENT = auto()
    """It withdraws a live binding, and its key may do so."""
    NEEDS_EVIDENCE = auto()
    """It withdraws a live binding, and is urgent if new evidence authorizes its key."""


class FailureCounter:
    """Counts failed withdrawals by key or anchor, so that the exemption cannot be used for a flood."""

    def __init__(self) -> None:
        self._counts: TTLCache[str, list[int]] = TTLCache(_MAX_TRACKED_NAMES, MINUTE)

    def record_failure(self, name: str) -> None:
        """Count one failure of `name`."""
        # Mutate the value: an assignment would extend its lifetime.
        self._counts.setdefault(name, [0])[0] += 1

    def is_exhausted(self, name: str) -> bool:
        """Return whether `name` has reached the limit of the current minute."""
        return self._counts.get(name, [0])[0] >= _MAX_FAILURES_PER_MINUTE


def classify_withdrawal(
    connection: Connection,
    signed: SignedStatement,
    has_credential: bool,
    fingerprinter: Fingerprinter,
    now: float,
) -> Urgency:
    """Return the urgency of `signed`, whose action is in WITHDRAWAL_ACTIONS, without fetching evidence."""
    key, statement, subject = signed.key, signed.statement, signed.subject
    if subject_state_store.is_key_barred(connection, key):
        is_unfinished = statement.action == "bar" and restatement_store.get_cursor(connection, "key", key)
        return Urgency.URGENT if is_unfinished else Urgency.ORDINARY
    if statement.action == "bar":
        return Urgency.URGENT if binding_store.has_live_binding(connection, key) else Urgency.ORDINARY
    assert subject
    counter = replay_store.get_counter(connection, fingerprinter(key, subject.type, subject.name))
    if counter and statement.sequence <= counter.sequence:
        return Urgency.ORDINARY
    affected_bindings = [
        binding
        for binding in binding_store.list_current(connection, subject)
        if _is_affected(binding, signed)
    ]
    if not affected_bindings:
        return Urgency.ORDINARY
    grant = grant_store.get_grants_by_anchor(connection, str(subject.anchor)).get(key)
    if (grant and grant.is_valid_at(now)) or any(
        key in (binding.owner, binding.publisher) for binding in affected_bindings
    ):
        return Urgency.URGENT
    can_be_proved = has_credential or is_rechecked(subject.anchor) or subject.name == key
    return Urgency.NEEDS_EVIDENCE if can_be_proved else Urgency.ORDINARY


def _is_affected(binding: Binding, signed: SignedStatement) -> bool:
    if not binding.is_live or signed.statement.target_type not in (None, binding.target.target_type):
        return False
    if signed.statement.action == "revoke" or binding.suspended_by == Role.NOBODY:
        return True
    return binding.suspended_by == Role.DELEGATE and get_role(binding, signed.key) == "owner"
