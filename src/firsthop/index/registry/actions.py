"""Applies a signed statement: replay and key checks, then the handler for its action."""

from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from firsthop.core.errors import Problem, Reason, Revoked, Stale, Unauthorized
from firsthop.core.listings import compute_statement_digest
from firsthop.core.reports import WriteResult
from firsthop.core.statements import Action, ExpectedBinding, SignedStatement
from firsthop.core.subjects import Subject
from firsthop.evidence.model import Proof
from firsthop.index.listings.admission import ListingChoice, apply_choice
from firsthop.index.listings.reports import build_listing_report, find_listing_report
from firsthop.index.registry import lifecycle, publishing, withdrawal
from firsthop.index.registry.authorization import (
    EvidenceCheck,
    EvidenceRequired,
    KeyNotAuthorized,
    apply_proof,
)
from firsthop.index.registry.revocation_check import find_withdrawal
from firsthop.index.registry.transaction import RegistryTransaction
from firsthop.store import binding_store, claim_store, replay_store, subject_state_store
from firsthop.store.binding_store import Binding
from firsthop.store.claim_store import PendingClaim
from firsthop.store.event_store import Event
from firsthop.store.replay_store import SequenceCounter

_ACTION_HANDLERS: dict[
    Action, Callable[[RegistryTransaction, SignedStatement, Subject, EvidenceCheck | None], list[Binding]]
] = {
    "publish": publishing.publish_binding,
    "renew": publishing.renew_bindings,
    "delegate": publishing.delegate_subject,
    "endorse": publishing.endorse_key,
    "suspend": withdrawal.suspend_bindings,
    "reactivate": withdrawal.reactivate_bindings,
    "revoke": withdrawal.revoke_bindings,
    "undelegate": withdrawal.undelegate_subject,
    "erase": withdrawal.erase_owned_subject,
}


class NotAdmitted(msgspec.Struct, frozen=True):
    """The evidence does not authorize the key. Returned, not raised, so grant updates are committed."""


def apply_statement(
    transaction: RegistryTransaction,
    signed: SignedStatement,
    evidence_check: EvidenceCheck | None,
    has_credential: bool,
    listing_choice: ListingChoice | None = None,
    unless_revoked: bool = False,
    expected_binding: ExpectedBinding | None = None,
) -> WriteResult | NotAdmitted:
    """Apply the write statement `signed`, and `listing_choice` for a publish. A repetition changes nothing.

    Raises EvidenceRequired if the call must be repeated with an `evidence_check`, Unauthorized if the
    key is barred, Stale if the sequence is too low or `expected_binding` is outdated, Revoked if
    `unless_revoked` is set and a publish would end a revocation, and any Problem of the action's handler.
    """
    statement, subject, first_leaf_index = signed.statement, signed.subject, transaction.next_leaf_index
    digest = transaction.statement_digest = compute_statement_digest(signed.token)
    if statement.action == "bar":
        revoked = withdrawal.bar_key(transaction, signed.key)
        return _build_write_result(
            signed, revoked, transaction.get_events_between(first_leaf_index, transaction.next_leaf_index)
        )
    assert subject
    if subject_state_store.is_key_barred(transaction.connection, signed.key):
        raise Unauthorized(
            "this key was barred as compromised; create another with `firsthop key new`", reason=Reason.BARRED
        )

    counter_key = transaction.fingerprinter(signed.key, subject.type, subject.name)
    counter = replay_store.get_counter(transaction.connection, counter_key)
    if counter and counter.statement_digest == digest:
        own_bindings = [
            binding
            for binding in binding_store.list_current(transaction.connection, subject)
            if signed.key in (binding.owner, binding.publisher)
        ]
        # Anyone can replay a published statement, so omit events of other subjects.
        events = transaction.get_events_between(counter.first_event, counter.end_event)
        result = _build_write_result(
            signed, own_bindings, [event for event in events if event.subject in (str(subject), "")]
        )
        # Only the publisher has the listing statement.
        for binding in own_bindings if listing_choice and listing_choice.action else ():
            if binding.target.statement == signed.token:
                return replace(
                    result, listing=find_listing_report(transaction.connection, binding, transaction.now)
                )
        return result
    if counter and statement.sequence <= counter.sequence:
        raise Stale(
            f"sequence {statement.sequence} is not above {counter.sequence}, this key's last for the subject",
            reason=Reason.SEQUENCE,
            sequence=counter.sequence,
        )

    if evidence_check is None and has_credential:
        raise EvidenceRequired
    is_outdated = expected_binding and not _matches_current_binding(transaction, subject, expected_binding)
    if evidence_check and isinstance(evidence_check.result, Proof):
        apply_proof(transaction, subject.anchor, evidence_check.result, evidence_check.started_at, signed.key)
    ends_revocation = unless_revoked and _ends_revocation(transaction, signed, subject)
    try:
        affected_bindings = _ACTION_HANDLERS[statement.action](transaction, signed, subject, evidence_check)
    except KeyNotAuthorized:
        assert evidence_check
        _save_pending_claim(transaction, signed, evidence_check)
        return NotAdmitted()
    if ends_revocation:  # raised after the handler, so that only an authorized key learns of it
        raise Revoked(f"{subject} was revoked; to publish it again, use `apply --restore` or `publish`")
    if is_outdated:
        raise Stale(f"the binding of {subject} differs from expectedBinding", reason=Reason.STATE_CHANGED)
    listing = None
    if statement.action == "publish":
        listing = apply_choice(transaction, affected_bindings[0], listing_choice or ListingChoice())
    replay_store.save_counter(
        transaction.connection,
        counter_key,
        SequenceCounter(statement.sequence, digest, first_leaf_index, transaction.next_leaf_index),
    )
    events = transaction.get_events_between(first_leaf_index, transaction.next_leaf_index)
    report = build_listing_report(transaction.connection, listing, transaction.now) if listing else None
    return replace(_build_write_result(signed, affected_bindings, events), listing=report)


def discard_claim(transaction: RegistryTransaction, signed: SignedStatement) -> WriteResult:
    """Delete the signer's pending claim on the subject, if it has one. No binding changes."""
    claim_store.delete_claim(transaction.connection, signed.key, str(signed.subject))
    return WriteResult([], [])


def _matches_current_binding(
    transaction: RegistryTransaction, subject: Subject, expected: ExpectedBinding
) -> bool:
    """Ignore a lapse or a recovery: nobody decided it, and a renewal's own check can cause it."""
    return any(
        binding.target.id == expected.id
        and all(
            (binding.target.status == name) == (expected.status == name) for name in ("suspended", "revoked")
        )
        for binding in binding_store.list_current(transaction.connection, subject)
    )


def _ends_revocation(transaction: RegistryTransaction, signed: SignedStatement, subject: Subject) -> bool:
    statement, connection = signed.statement, transaction.connection
    if statement.action != "publish":
        return False
    withdrawn = find_withdrawal(connection, transaction.fingerprinter, subject, str(statement.target_url))
    return bool(withdrawn and withdrawn.status == "revoked") or any(
        (binding.target.target_type, binding.target.status) == (statement.target_type, "revoked")
        for binding in binding_store.list_current(connection, subject)
    )


def _build_write_result(
    signed: SignedStatement, affected_bindings: list[Binding], events: list[Event]
) -> WriteResult:
    # An evidence check can change bindings of other owners; do not disclose those events to this key.
    name = str(signed.subject or "")
    receipts = [
        event.receipt
        for event in events
        if signed.key in (event.owner, event.publisher)
        or event.subject == ""
        or (event.subject == name and signed.statement.action not in ("publish", "delegate"))
    ]
    return WriteResult([binding.target for binding in affected_bindings], receipts)


def _save_pending_claim(
    transaction: RegistryTransaction, signed: SignedStatement, evidence_check: EvidenceCheck
) -> None:
    statement = signed.statement
    if statement.action == "publish":
        failure_detail = (
            evidence_check.result.detail
            if isinstance(evidence_check.result, Problem)
            else evidence_check.result.finding
        )
        claim = PendingClaim(
            signed.key,
            str(signed.subject),
            str(statement.target_type),
            str(statement.target_url),
            lifecycle.sanitize_for_storage(failure_detail),
            int(transaction.now) + transaction.limits.claim_lifetime,
        )
        claim_store.save_claim(transaction.connection, claim, transaction.limits.claims_per_key)
