"""Status and history reports for a publisher key."""

import msgspec

from firsthop.core.formatting import format_time, to_utc_datetime
from firsthop.core.reports import (
    BindingReport,
    DelegationReport,
    EventRecord,
    HistoryPage,
    StatusCause,
    StatusReport,
)
from firsthop.core.statements import SignedStatement
from firsthop.core.subjects import Subject, parse_subject
from firsthop.core.targets import Status
from firsthop.index.listings.reports import find_listing_report
from firsthop.index.registry import lifecycle, ownership, transitions
from firsthop.index.registry.authorization import has_accounts, is_rechecked
from firsthop.index.registry.transaction import Fingerprinter
from firsthop.store import binding_store, claim_store, event_store, grant_store, subject_state_store
from firsthop.store.binding_store import OPERATOR, Binding, Role
from firsthop.store.claim_store import PendingClaim
from firsthop.store.database import Connection
from firsthop.store.grant_store import Delegation

_PAGE_SIZE = 200
_PUBLISH_AGAIN = "Publish again."


def build_status_report(
    connection: Connection, signed: SignedStatement, fingerprinter: Fingerprinter, now: float
) -> StatusReport:
    """Return one page of the claims, bindings and delegations of the key that signed `signed`."""
    key, after = signed.key, signed.statement.after or ""
    subjects = _expand_bare_subject(signed.subject)
    if subjects:
        own_bindings = [
            binding for subject in subjects for binding in _list_own_bindings(connection, subject, key)
        ]
    else:
        own_bindings = binding_store.list_by_key(connection, key, after, _PAGE_SIZE)
    names = {str(subject) for subject in subjects}

    def is_requested(name: str) -> bool:
        return not after and (not names or name in names)

    return StatusReport(
        key=key,
        barred=subject_state_store.is_key_barred(connection, key),
        bindings=[
            *(
                _build_claim_report(claim)
                for claim in claim_store.list_by_key(connection, key, now)
                if is_requested(claim.subject)
            ),
            *(build_binding_report(connection, binding, fingerprinter, now, key) for binding in own_bindings),
        ],
        delegations=[
            _build_delegation_report(connection, delegation, now)
            for delegation in grant_store.list_delegations_by_key(connection, key)
            if is_requested(delegation.subject)
        ],
        replaced=[
            build_binding_report(connection, binding, fingerprinter, now)
            for binding in ([] if after or subjects else _list_replaced_bindings(connection, key))
        ],
        after=own_bindings[-1].target.id if len(own_bindings) == _PAGE_SIZE else None,
    )


def build_history(
    connection: Connection, signed: SignedStatement, fingerprinter: Fingerprinter
) -> HistoryPage:
    """Return one page of the receipts that the key that signed `signed` may read."""
    key, after = signed.key, int(signed.statement.after or "-1", 16)
    after, subjects = min(after, 2**62), _expand_bare_subject(signed.subject)
    if not subjects:
        page = visible_events = event_store.list_by_key(connection, key, after, _PAGE_SIZE)
    else:
        events = (
            event
            for subject in subjects
            for event in event_store.list_by_subject(connection, str(subject), after, _PAGE_SIZE)
        )
        page = sorted(events)[:_PAGE_SIZE]
        history_starts = {
            str(subject): ownership.get_history_start(connection, fingerprinter, subject, key)
            for subject in subjects
        }
        visible_events = [
            event
            for event in page
            if key in (event.owner, event.publisher)
            or ((start := history_starts[event.subject]) is not None and event.leaf_index >= start)
        ]
    return HistoryPage(
        [event.receipt for event in visible_events],
        f"{page[-1].leaf_index:x}" if len(page) == _PAGE_SIZE else None,
    )


def build_binding_report(
    connection: Connection, binding: Binding, fingerprinter: Fingerprinter, now: float, key: str | None = None
) -> BindingReport:
    """Return the status of `binding` at `now`, with its explanation and the actions of `key`."""
    target = binding.target
    is_expired = target.status == "active" and target.expires_at.timestamp() <= now
    status: Status = "expired" if is_expired else target.status
    reason = (
        fingerprinter.get_subject_state(connection, binding.subject).suspension_reason
        if status in ("suspended", "revoked")
        else None
    )
    actions: list[str] = []
    if key and binding.is_current:
        state, actor = transitions.get_state(binding), lifecycle.get_role(binding, key)
        actions += transitions.list_effective_actions(state, actor, reason is not None)
    cause: StatusCause
    if status == "suspended" and reason:
        cause, explanation, next_step = (
            "operator-suspension",
            f"The index's operator suspended it: {reason}",
            "Ask the operator to reinstate it.",
        )
    else:
        cause, explanation, next_step = _explain_status(connection, binding, status, now)
    return BindingReport(
        subject=target.subject,
        subject_type=target.subject_type,
        target_type=target.target_type,
        target_url=target.target_url,
        status=status,
        live=status == "active" and target.not_before <= now,
        explanation=explanation,
        next_step=next_step or None,
        expires_at=target.expires_at,
        target=target,
        listing=find_listing_report(connection, binding, now),
        cause=cause,
        actions=actions,
    )


def _explain_status(
    connection: Connection, binding: Binding, status: Status, now: float
) -> tuple[StatusCause, str, str]:
    target = binding.target
    expiry_time = format_time(target.expires_at)
    if status == "revoked":
        successor_suffix = f"; its successor is {target.successor}" if target.successor else ""
        return "revoked", f"It was revoked{successor_suffix}.", ""
    if status == "superseded":
        return (
            "replaced",
            "A later publish by another key replaced it.",
            "If that was not you, check your proof.",
        )
    if status == "suspended":
        if binding.suspended_by == Role.OWNER and target.delegation:
            return (
                "owner-suspension",
                "Its owner paused it, and only an owner can end that.",
                "Run `firsthop reactivate`.",
            )
        return "suspension", "Its publisher paused it.", "Run `firsthop reactivate`."
    if status == "unverifiable":
        grant = grant_store.get_grants_by_anchor(connection, binding.anchor).get(binding.owner)
        if grant and grant.invalid_reason:
            return (
                "evidence-gone",
                f"Its evidence is gone: {grant.invalid_reason}",
                "Restore the evidence, then run `firsthop renew`.",
            )
        return "not-admitted", "The evidence no longer admits its sequence or its delegation.", _PUBLISH_AGAIN
    if status == "active" and now < target.not_before:
        return "not-yet-valid", f"It is not valid until {format_time(target.valid_from)}.", ""
    cause, expiry_cause, next_step = _explain_expiry(connection, binding, status)
    return (
        cause,
        (
            f"{expiry_cause} ended at {expiry_time}."
            if status == "expired"
            else f"Live. {expiry_cause} ends at {expiry_time}."
        ),
        next_step,
    )


def _explain_expiry(connection: Connection, binding: Binding, status: Status) -> tuple[StatusCause, str, str]:
    target, anchor = binding.target, binding.subject.anchor
    if binding.owner == OPERATOR:
        return "attestation", "The operator's attestation", "Import it again, or have its owner publish."
    if binding.ends_at is not None and to_utc_datetime(binding.ends_at) == target.expires_at:
        return "validity-period", "Its validity period", "To extend it, publish again."
    if target.expires_at < target.authority.expires_at:
        return "delegation", "Its delegation", "To extend it, the owner must delegate again."
    if has_accounts(anchor):
        return "account-token", "Its evidence", "Publishing again renews it."
    if not is_rechecked(anchor):
        return "credential", "Its evidence", "`firsthop renew` renews it."
    if failure := grant_store.get_last_failure(connection, binding.anchor):
        return (
            "recheck-failed",
            "Its evidence",
            f"The last recheck failed: {failure}. Fix that, then run `firsthop renew`.",
        )
    return (
        "proof",
        "Its evidence, which is rechecked daily,",
        "Run `firsthop renew`." if status == "expired" else "",
    )


def _expand_bare_subject(subject: Subject | None) -> list[Subject]:
    if subject is None:
        return []
    return [subject.with_type("agent-name"), subject.with_type("email")] if subject.bare else [subject]


def _list_own_bindings(connection: Connection, subject: Subject, key: str) -> list[Binding]:
    own_bindings = [
        binding
        for binding in binding_store.list_current(connection, subject)
        if key in (binding.owner, binding.publisher)
    ]
    return own_bindings or list(filter(None, [binding_store.get_latest_by_key(connection, subject, key)]))


def _list_replaced_bindings(connection: Connection, key: str) -> list[Binding]:
    """Return the bindings of `key` that were superseded, and that it has not published again."""
    replaced, seen_slots = [], set()
    for event in event_store.list_latest_by_owner(connection, key, _PAGE_SIZE):
        record = msgspec.json.decode(event.record, type=EventRecord)
        slot = (event.subject, record.target_type)
        if record.event in ("published", "superseded") and slot not in seen_slots:
            seen_slots.add(slot)
            if record.event == "superseded" and record.binding:
                replaced.append(binding_store.get_binding(connection, record.binding))
    return list(filter(None, replaced))


def _build_claim_report(claim: PendingClaim) -> BindingReport:
    subject = parse_subject(claim.subject)
    return BindingReport(
        subject=subject.name,
        subject_type=subject.type,
        target_type=claim.target_type,
        target_url=claim.target_url,
        status="pending",
        live=False,
        explanation=f"Not proved yet: {claim.failure_detail}",
        next_step="Supply the evidence, then run the same `firsthop publish` again.",
        expires_at=to_utc_datetime(claim.expires_at),
        actions=["publish", "discard"],
    )


def _build_delegation_report(connection: Connection, delegation: Delegation, now: float) -> DelegationReport:
    grant = grant_store.get_grants_by_anchor(connection, delegation.anchor).get(delegation.owner)
    is_authorized = (
        grant is not None and grant.is_valid_at(now) and delegation.sequence >= grant.lowest_sequence
    )
    return DelegationReport(
        subject=delegation.subject,
        owner=delegation.owner,
        delegate=delegation.delegate,
        status="expired" if delegation.expires_at <= now else "active" if is_authorized else "unverifiable",
        expires_at=to_utc_datetime(delegation.expires_at),
    )
