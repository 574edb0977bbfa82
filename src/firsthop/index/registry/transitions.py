"""The table of state transitions: what each action, by each actor, does to a binding in each state.

docs/states.md shows the same table. A pair of action and actor that has no row is never authorized.
"""

from enum import StrEnum
from typing import Literal

from firsthop.core.errors import NotFound, Problem, Reason, Revoked, Suspended
from firsthop.core.subjects import Subject
from firsthop.store.binding_store import Binding, Role
from firsthop.store.subject_state_store import SubjectState

type Actor = Literal["owner", "delegate", "operator", "index"]
type Trigger = Literal[
    "publish", "renew", "suspend", "reactivate", "revoke", "erase", "import", "attest", "lapse", "recover"
]


class State(StrEnum):
    """A binding's status, together with who set it wherever that affects a transition."""

    ABSENT = "absent"
    ACTIVE = "active"
    LAPSED = "lapsed"  # unverifiable or expired
    DELEGATE_SUSPENDED = "suspended by a delegate"
    OWNER_SUSPENDED = "suspended by an owner"
    OPERATOR_SUSPENDED = "suspended by the operator"  # applies to the subject, on top of any other state
    REVOKED = "revoked"
    SUSPENDED_REVOKED = "revoked during an owner's suspension"
    ERASED = "erased"


class Refusal(StrEnum):
    """The outcome of an action that is not allowed in a state."""

    NOT_FOUND = "not-found"
    SUSPENDED = "suspended"
    REVOKED = "revoked"
    SKIPPED = "skipped"


_CELLS: dict[str, State | Refusal] = {
    "ABS": State.ABSENT,
    "ACT": State.ACTIVE,
    "LAP": State.LAPSED,
    "S_DEL": State.DELEGATE_SUSPENDED,
    "S_OWN": State.OWNER_SUSPENDED,
    "S_OPR": State.OPERATOR_SUSPENDED,
    "REV": State.REVOKED,
    "REV_S": State.SUSPENDED_REVOKED,
    "ERA": State.ERASED,
    "!found": Refusal.NOT_FOUND,
    "!susp": Refusal.SUSPENDED,
    "!rev": Refusal.REVOKED,
    "!skip": Refusal.SKIPPED,
}
_TABLE = """
action      actor     ABS     ACT     LAP     S_DEL   S_OWN   S_OPR   REV     REV_S   ERA
publish     owner     ACT     ACT     ACT     S_DEL   S_OWN   !susp   ACT     ACT     ACT
publish     delegate  ACT     ACT     ACT     S_DEL   S_OWN   !susp   ACT     S_OWN   ACT
renew       owner     !found  ACT     ACT     S_DEL   S_OWN   S_OPR   !found  !found  !found
renew       delegate  !found  ACT     ACT     S_DEL   S_OWN   S_OPR   !found  !found  !found
suspend     owner     !found  S_OWN   S_OWN   S_OWN   S_OWN   S_OPR   !rev    !rev    !found
suspend     delegate  !found  S_DEL   S_DEL   S_DEL   S_OWN   S_OPR   !rev    !rev    !found
reactivate  owner     !found  ACT     ACT     ACT     ACT     !susp   !rev    !rev    !found
reactivate  delegate  !found  ACT     ACT     ACT     !susp   !susp   !rev    !rev    !found
revoke      owner     !found  REV     REV     REV     REV     S_OPR   REV     REV_S   !found
revoke      delegate  !found  REV     REV     REV     REV_S   S_OPR   REV     REV_S   !found
revoke      operator  !found  REV     REV     REV     REV_S   S_OPR   REV     REV_S   !found
erase       owner     ERA     ERA     ERA     ERA     ERA     S_OPR   ERA     ERA     ERA
erase       operator  ERA     ERA     ERA     ERA     ERA     S_OPR   ERA     ERA     ERA
import      operator  ACT     ACT     ACT     !skip   !skip   S_OPR   !skip   !skip   !skip
attest      operator  ACT     ACT     ACT     S_DEL   S_OWN   S_OPR   ACT     S_OWN   ACT
lapse       index     ABS     LAP     LAP     S_DEL   S_OWN   S_OPR   REV     REV_S   ERA
recover     index     ABS     ACT     ACT     S_DEL   S_OWN   S_OPR   REV     REV_S   ERA
"""


def _parse_table(text: str) -> dict[tuple[str, str], dict[State, State | Refusal]]:
    (_, _, *columns), *rows = map(str.split, text.strip().splitlines())
    states = [State(_CELLS[column]) for column in columns]
    return {
        (action, actor): {state: _CELLS[cell] for state, cell in zip(states, cells, strict=True)}
        for action, actor, *cells in rows
    }


TRANSITIONS = _parse_table(_TABLE)
"""The outcome for each (action, actor), by the state before the action."""

_SUSPENDING_ROLES = {
    State.OWNER_SUSPENDED: Role.OWNER,
    State.SUSPENDED_REVOKED: Role.OWNER,
    State.DELEGATE_SUSPENDED: Role.DELEGATE,
}


def get_state(binding: Binding | None) -> State:
    """Return the state of `binding`, disregarding any suspension of its subject by the operator."""
    if binding is None:
        return State.ABSENT
    if not binding.is_live:
        return State.SUSPENDED_REVOKED if binding.suspended_by == Role.OWNER else State.REVOKED
    if binding.suspended_by:
        return State.OWNER_SUSPENDED if binding.suspended_by == Role.OWNER else State.DELEGATE_SUSPENDED
    return State.LAPSED if binding.target.status in ("unverifiable", "expired") else State.ACTIVE


def get_suspending_role(state: State) -> Role:
    """Return the value of `Binding.suspended_by` that stores `state`."""
    return _SUSPENDING_ROLES.get(state, Role.NOBODY)


def is_allowed(state: State, action: Trigger, actor: Actor) -> bool:
    """Return whether `actor` may apply `action` in `state`."""
    return isinstance(TRANSITIONS[action, actor][state], State)


def list_effective_actions(state: State, actor: Actor, is_operator_suspended: bool) -> list[Trigger]:
    """Return the actions on a single binding that `actor` may apply in `state`, and that have an effect."""
    is_suspended = state in (State.OWNER_SUSPENDED, State.DELEGATE_SUSPENDED)
    has_effect: dict[Trigger, bool] = {
        "publish": True,
        "renew": True,
        "suspend": TRANSITIONS["suspend", actor][state] != state,
        "reactivate": is_suspended,
        "revoke": TRANSITIONS["revoke", actor][state] != state,
    }
    states = [state, State.OPERATOR_SUSPENDED] if is_operator_suspended else [state]
    return [
        action
        for action in has_effect
        if has_effect[action] and all(is_allowed(checked_state, action, actor) for checked_state in states)
    ]


def get_next_state(state: State, action: Trigger, actor: Actor) -> State:
    """Return the state after `action` by `actor`. Raises NotFound, Suspended or Revoked for a refusal."""
    outcome = TRANSITIONS[action, actor][state]
    if isinstance(outcome, Refusal):
        raise _build_refusal_error(outcome, state, action)
    return outcome


def check_operator_suspension(
    subject: Subject, subject_state: SubjectState, action: Trigger, actor: Actor
) -> None:
    """Raise Suspended if the operator has suspended `subject`, and that state refuses `action`."""
    reason = subject_state.suspension_reason
    if reason is not None and not is_allowed(State.OPERATOR_SUSPENDED, action, actor):
        raise Suspended(
            f"the index's operator has suspended {subject}, and only the operator can end that: {reason}",
            reason=Reason.OPERATOR,
        )


def _build_refusal_error(refusal: Refusal, state: State, action: Trigger) -> Problem:
    if refusal is Refusal.REVOKED:
        return Revoked("the binding is revoked; run `firsthop publish` to restore it")
    if refusal is Refusal.SUSPENDED:
        return Suspended(f"the binding is {state}, and a delegate cannot end that suspension")
    return NotFound(f"cannot {action} a binding that is {state}")
