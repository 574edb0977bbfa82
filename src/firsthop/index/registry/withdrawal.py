"""Handlers for the revoke, suspend, reactivate, undelegate, erase and bar actions.

Each returns the affected bindings, and raises EvidenceRequired or KeyNotAuthorized as `authorize_key`
does.
"""

from msgspec.structs import replace

from firsthop.core.errors import MalformedRequest, NotFound
from firsthop.core.statements import SignedStatement
from firsthop.core.subjects import Subject, parse_subject
from firsthop.evidence.model import Proof
from firsthop.index.registry import lifecycle, ownership, restatement, revocation_check, transitions
from firsthop.index.registry.authorization import (
    EvidenceCheck,
    EvidenceRequired,
    KeyNotAuthorized,
    authorize_key,
    raise_not_found,
)
from firsthop.index.registry.erased_targets import retain_withdrawn_urls
from firsthop.index.registry.repairs import ERASURE_KEY
from firsthop.index.registry.transaction import RegistryTransaction
from firsthop.index.registry.transitions import Actor, State, Trigger
from firsthop.store import (
    binding_store,
    claim_store,
    grant_store,
    listing_store,
    meta_store,
    replay_store,
    subject_state_store,
)
from firsthop.store.binding_store import UNKNOWN_KEY, Binding
from firsthop.store.grant_store import Delegation


def revoke_bindings(
    transaction: RegistryTransaction,
    signed: SignedStatement,
    subject: Subject,
    evidence_check: EvidenceCheck | None,
) -> list[Binding]:
    """Revoke the selected bindings of `subject`, and delete the key's pending claim.

    Raises NotFound if there is neither, and MalformedRequest if the successor is `subject` itself.
    """
    successor = signed.statement.successor
    if successor:
        if str(parse_subject(successor)) == str(subject):
            raise MalformedRequest("a subject cannot be its own successor")
        # A successor redirects clients, so it requires current ownership.
        authorize_key(transaction, subject, signed.key, evidence_check)
    had_claim = claim_store.delete_claim(transaction.connection, signed.key, str(subject))
    try:
        selected = _select_authorized_bindings(transaction, signed, subject, evidence_check)
    except NotFound:
        if had_claim:
            return []
        raise
    return [
        lifecycle.revoke_binding(
            transaction,
            binding,
            lifecycle.get_role(binding, signed.key),
            successor=successor,
            successor_key=signed.key,
        )
        for binding in selected
    ]


def suspend_bindings(
    transaction: RegistryTransaction,
    signed: SignedStatement,
    subject: Subject,
    evidence_check: EvidenceCheck | None,
) -> list[Binding]:
    """Suspend the selected bindings. Raises NotFound if none exists, and Revoked if none is live."""
    selected = _select_authorized_bindings(transaction, signed, subject, evidence_check)
    actors = [lifecycle.get_role(binding, signed.key) for binding in selected]
    return _apply_to_live_bindings(
        transaction, list(zip(selected, actors, strict=True)), "suspend", "suspended"
    )


def reactivate_bindings(
    transaction: RegistryTransaction,
    signed: SignedStatement,
    subject: Subject,
    evidence_check: EvidenceCheck | None,
) -> list[Binding]:
    """Resume the selected bindings of `subject`.

    Raises NotFound if none exists, Revoked if none is live, and Suspended for the operator's suspension
    or, if the key is a delegate, an owner's.
    """
    selected = _select_authorized_bindings(transaction, signed, subject, evidence_check)
    transitions.check_operator_suspension(
        subject, transaction.get_subject_state(subject), "reactivate", "owner"
    )
    # Reactivation makes a target resolvable, so it requires the same authorization as publishing.
    actor = authorize_key(transaction, subject, signed.key, evidence_check, allow_delegation=True).actor
    permitted = [
        (binding, actor) for binding in selected if actor == "owner" or binding.publisher == signed.key
    ]
    return _apply_to_live_bindings(transaction, permitted, "reactivate", "reactivated")


def undelegate_subject(
    transaction: RegistryTransaction,
    signed: SignedStatement,
    subject: Subject,
    evidence_check: EvidenceCheck | None,
) -> list[Binding]:
    """Delete a delegation of `subject` and revoke its bindings. Raises NotFound if there is none."""
    delegate = str(signed.statement.delegate)
    delegation = grant_store.get_delegation(transaction.connection, str(subject), delegate)
    if delegation is None or signed.key not in (delegation.signer, delegate):
        authorize_key(transaction, subject, signed.key, evidence_check)
    if delegation is None:
        raise NotFound(f"{subject} is not delegated to {delegate}")
    return _end_delegation(transaction, subject, delegation)


def erase_owned_subject(
    transaction: RegistryTransaction,
    signed: SignedStatement,
    subject: Subject,
    evidence_check: EvidenceCheck | None,
) -> list[Binding]:
    """Erase `subject` if the signing key is an owner."""
    authorize_key(transaction, subject, signed.key, evidence_check)
    erase_subject(transaction, subject, "owner")
    return []


def bar_key(transaction: RegistryTransaction, key: str) -> list[Binding]:
    """Reject the future statements of `key`, revoke its bindings, and remove what else it set.

    Its revocations and suspensions remain. Only the first page of bindings is revoked and returned; if it
    is full, the caller must pass its last ID to `restatement.finish_bar`.
    """
    if subject_state_store.bar_key(transaction.connection, key):
        transaction.log_event("barred", None, key, key)
    _remove_successors(transaction, key)
    listing_store.delete_by_signer(transaction.connection, key)
    revoked = restatement.revoke_key_page(transaction, key)
    for delegation in grant_store.list_delegations_by_key(transaction.connection, key):
        _end_delegation(transaction, parse_subject(delegation.subject), delegation)
    return revoked


def erase_subject(transaction: RegistryTransaction, subject: Subject, actor: Actor) -> None:
    """Revoke the bindings of `subject` as `actor`, and delete its name, claims, delegations and events."""
    connection = transaction.connection
    retain_withdrawn_urls(transaction, subject)
    revocation_check.retain_withdrawals(transaction, subject)
    for binding in binding_store.list_current(connection, subject):
        transitions.get_next_state(transitions.get_state(binding), "erase", actor)
        lifecycle.revoke_binding(transaction, binding, actor)
    transaction.update_subject_state(subject, suspended_subject=None, is_erased=1)
    ownership.erase_ownership(transaction, subject)
    binding_store.redact_bindings(connection, subject)
    claim_store.delete_by_subject(connection, str(subject))
    listing_store.delete_by_subject(connection, str(subject))
    for delegation in grant_store.list_delegations_by_subject(connection, str(subject)):
        grant_store.delete_delegation(connection, delegation)
    if subject.anchor == subject and subject.type != "domain":
        grant_store.delete_grants(connection, str(subject))
    transaction.erase_events(subject)
    meta_store.set_value(connection, ERASURE_KEY, str(transaction.next_leaf_index).encode())
    transaction.log_event("erased", None)


def _end_delegation(
    transaction: RegistryTransaction, subject: Subject, delegation: Delegation
) -> list[Binding]:
    grant_store.delete_delegation(transaction.connection, delegation)
    transaction.log_event("undelegated", subject, delegation.owner, delegation.delegate)
    return [
        lifecycle.revoke_binding(transaction, binding, "delegate", note="its delegation was taken back")
        for binding in binding_store.list_current(transaction.connection, subject)
        if binding.is_live and binding.target.delegation and binding.publisher == delegation.delegate
    ]


def _remove_successors(transaction: RegistryTransaction, key: str) -> None:
    for binding in binding_store.list_by_successor_key(transaction.connection, key):
        subject = binding.subject
        counter_key = transaction.fingerprinter(key, subject.type, subject.name)
        # If the key that named it is unknown, it can be this key only if this key wrote the subject.
        if binding.successor_key != UNKNOWN_KEY or replay_store.get_counter(
            transaction.connection, counter_key
        ):
            cleared = replace(lifecycle.replace_target_fields(binding, successor=None), successor_key=None)
            transaction.save_binding(cleared, "revoked", "the key that named its successor was barred")


def _apply_to_live_bindings(
    transaction: RegistryTransaction, selected: list[tuple[Binding, Actor]], action: Trigger, event: str
) -> list[Binding]:
    live = [(binding, actor) for binding, actor in selected if binding.is_live]
    if not live:
        transitions.get_next_state(State.REVOKED, action, "owner")  # raises the refusal
    return [lifecycle.apply_transition(transaction, binding, action, actor, event) for binding, actor in live]


def _select_authorized_bindings(
    transaction: RegistryTransaction,
    signed: SignedStatement,
    subject: Subject,
    evidence_check: EvidenceCheck | None,
) -> list[Binding]:
    """Return the bindings that the key may withdraw: its own without evidence, or all for an owner."""
    target_type = signed.statement.target_type
    selected = [
        binding
        for binding in binding_store.list_current(transaction.connection, subject)
        if target_type in (None, binding.target.target_type)
    ]
    if not selected:
        detail = f"{subject} has no binding" + (f" of type {target_type}" if target_type else "")
        raise_not_found(transaction, subject, signed.key, evidence_check, detail)
    own_bindings = [binding for binding in selected if signed.key in (binding.owner, binding.publisher)]
    if own_bindings == selected:
        return selected
    try:
        authorize_key(transaction, subject, signed.key, evidence_check)
    except EvidenceRequired, KeyNotAuthorized:
        grant = grant_store.get_grants_by_anchor(transaction.connection, str(subject.anchor)).get(signed.key)
        was_owner = grant is not None and grant.is_valid_at(transaction.now)
        if was_owner and evidence_check and not isinstance(evidence_check.result, Proof):
            return selected  # an owner can withdraw while its evidence is unreachable
        if own_bindings and (evidence_check or not was_owner):
            return own_bindings
        raise
    return selected
