"""Handlers for the publish, renew, delegate and endorse actions.

Each returns the affected bindings, and raises EvidenceRequired or KeyNotAuthorized as `authorize_key`
does.
"""

import math

from firsthop.core.errors import MalformedRequest, NotFound, RateLimited, Reason, Stale
from firsthop.core.formatting import format_time, to_utc_datetime
from firsthop.core.statements import SignedStatement
from firsthop.core.subjects import Subject, get_party
from firsthop.core.targets import PublisherId, Target
from firsthop.index.registry import lifecycle, ownership, transitions
from firsthop.index.registry.authorization import (
    Authorization,
    EvidenceCheck,
    EvidenceRequired,
    KeyNotAuthorized,
    authorize_key,
    raise_not_found,
)
from firsthop.index.registry.transaction import RegistryTransaction
from firsthop.index.registry.transitions import State
from firsthop.store import binding_store, claim_store, grant_store, replay_store
from firsthop.store.binding_store import OPERATOR, Binding, Role
from firsthop.store.grant_store import Delegation
from firsthop.store.ownership_store import Ownership


def publish_binding(
    transaction: RegistryTransaction,
    signed: SignedStatement,
    subject: Subject,
    evidence_check: EvidenceCheck | None,
) -> list[Binding]:
    """Create the binding in `signed`, superseding the binding of the same target type.

    The new binding is suspended if the superseded one was, unless that had a previous owner.

    Raises MalformedRequest for an invalid ttl or expiry or at the binding limit, Suspended if the
    operator suspended `subject`, Stale for a sequence below the proof's minimum, and RateLimited over
    quota.
    """
    statement, subject_state = signed.statement, transaction.get_subject_state(subject)
    if statement.ttl is not None and statement.ttl > transaction.limits.longest_ttl:
        raise MalformedRequest(f"ttl must be at most {transaction.limits.longest_ttl} seconds")
    authorization = _authorize_statement(transaction, signed, subject, evidence_check, allow_delegation=True)
    transitions.check_operator_suspension(subject, subject_state, "publish", authorization.actor)
    previous_bindings = binding_store.list_current(transaction.connection, subject)
    if not previous_bindings:
        _consume_quota(transaction, subject)
    with ownership.record_owner(transaction, subject, authorization.grant.owner) as current_ownership:
        previous_state = _get_superseded_state(signed, authorization, previous_bindings, current_ownership)
        state = transitions.get_next_state(previous_state, "publish", authorization.actor)
        owner_names = {owner.name for owner in current_ownership.owners}
        owned_bindings = [binding for binding in previous_bindings if binding.owner in owner_names]
        for binding in previous_bindings:
            if binding.owner not in owner_names:
                lifecycle.supersede_binding(transaction, binding)
        for sibling in supersede_same_type(transaction, subject, owned_bindings, str(statement.target_type)):
            lifecycle.refresh_binding(transaction, sibling)  # shares the evidence that was just renewed
    binding = _build_binding(transaction, signed, subject, authorization, current_ownership.changed_at, state)
    claim_store.delete_claim(transaction.connection, signed.key, str(subject))
    return [transaction.save_binding(binding, "published")]


def renew_bindings(
    transaction: RegistryTransaction,
    signed: SignedStatement,
    subject: Subject,
    evidence_check: EvidenceCheck | None,
) -> list[Binding]:
    """Extend the owner's live bindings of `subject` with new evidence. Raises NotFound if it has none."""
    live_bindings = [
        binding
        for binding in binding_store.list_current(transaction.connection, subject)
        if binding.owner != OPERATOR
        and transitions.is_allowed(transitions.get_state(binding), "renew", "owner")
    ]
    if not live_bindings:
        detail = f"{subject} has no binding to renew; to restore a revoked one, run `firsthop publish`"
        raise_not_found(transaction, subject, signed.key, evidence_check, detail)
    if evidence_check is None:
        raise EvidenceRequired
    authorization = authorize_key(transaction, subject, signed.key, evidence_check, allow_delegation=True)
    if authorization.grant.checked_at < evidence_check.started_at:
        raise KeyNotAuthorized  # the stored grant is valid, but renewal requires new evidence
    own_bindings = [binding for binding in live_bindings if binding.owner == authorization.grant.owner]
    if not own_bindings:
        raise NotFound(
            f"the bindings of {subject} belong to another key; run `firsthop publish` to replace them"
        )
    return [
        lifecycle.apply_transition(transaction, binding, "renew", authorization.actor, "renewed")
        for binding in own_bindings
    ]


def delegate_subject(
    transaction: RegistryTransaction,
    signed: SignedStatement,
    subject: Subject,
    evidence_check: EvidenceCheck | None,
) -> list[Binding]:
    """Authorize `statement.delegate` to write `subject` until `statement.expires_at`.

    Raises MalformedRequest for self-delegation or a past expiry, and RateLimited over quota.
    """
    statement = signed.statement
    assert statement.delegate and statement.expires_at
    if statement.delegate == signed.key:
        raise MalformedRequest("a key cannot delegate to itself")
    owner = _authorize_statement(
        transaction, signed, subject, evidence_check, allow_delegation=False
    ).grant.owner
    if grant_store.get_delegation(transaction.connection, str(subject), statement.delegate) is None:
        _consume_quota(transaction, subject)
    expires_at = int(statement.expires_at.timestamp())
    delegation = Delegation(
        str(subject),
        statement.delegate,
        str(subject.anchor),
        owner,
        signed.key,
        statement.sequence,
        expires_at,
        signed.token,
    )
    with ownership.record_owner(transaction, subject, owner):
        grant_store.save_delegation(transaction.connection, delegation)
    transaction.log_event(
        "delegated", subject, owner, statement.delegate, note=f"until {format_time(expires_at)}"
    )
    delegated_bindings = [
        binding
        for binding in binding_store.list_current(transaction.connection, subject)
        if binding.publisher == statement.delegate
    ]
    return [
        lifecycle.refresh_binding(transaction, binding) for binding in delegated_bindings if binding.is_live
    ]


def endorse_key(
    transaction: RegistryTransaction,
    signed: SignedStatement,
    subject: Subject,
    evidence_check: EvidenceCheck | None,
) -> list[Binding]:
    """Record that `statement.delegate` is the same party as the signer. It still needs its own evidence.

    Raises Unauthorized if the signer is not an owner of `subject`.
    """
    authorization = _authorize_statement(transaction, signed, subject, evidence_check, allow_delegation=False)
    ownership.endorse_key(transaction, subject, authorization.grant.owner, str(signed.statement.delegate))
    return []


def supersede_same_type(
    transaction: RegistryTransaction, subject: Subject, current_bindings: list[Binding], target_type: str
) -> list[Binding]:
    """Supersede the `current_bindings` that are not live or have `target_type`, and return the others.

    Raises MalformedRequest if one more binding would exceed `limits.bindings_per_subject`.
    """
    retained_bindings = [
        binding
        for binding in current_bindings
        if binding.is_live and binding.target.target_type != target_type
    ]
    if len(retained_bindings) >= transaction.limits.bindings_per_subject:
        raise MalformedRequest(
            f"{subject} has {len(retained_bindings)} bindings, one per targetType, which is the maximum; "
            "revoke one first"
        )
    for binding in current_bindings:
        if binding not in retained_bindings:
            lifecycle.supersede_binding(transaction, binding)
    return retained_bindings


def _authorize_statement(
    transaction: RegistryTransaction,
    signed: SignedStatement,
    subject: Subject,
    evidence_check: EvidenceCheck | None,
    *,
    allow_delegation: bool,
) -> Authorization:
    statement = signed.statement
    if statement.expires_at and statement.expires_at.timestamp() <= transaction.now:
        raise MalformedRequest(
            f"expiresAt is in the past: the index's time is {format_time(transaction.now)}"
        )
    authorization = authorize_key(
        transaction, subject, signed.key, evidence_check, allow_delegation=allow_delegation
    )
    lowest_sequence = authorization.grant.lowest_sequence
    if authorization.delegation and authorization.delegation.sequence < lowest_sequence:
        raise KeyNotAuthorized if evidence_check else EvidenceRequired
    if not authorization.delegation and statement.sequence < lowest_sequence:
        raise Stale(
            f"the proof admits no sequence below {lowest_sequence}",
            reason=Reason.SEQUENCE,
            sequence=lowest_sequence - 1,
        )
    return authorization


def _get_superseded_state(
    signed: SignedStatement, authorization: Authorization, bindings: list[Binding], current: Ownership
) -> State:
    bindings = [binding for binding in bindings if binding.target.id >= current.first_binding_id]
    target_type = signed.statement.target_type
    same_type = next((binding for binding in bindings if binding.target.target_type == target_type), None)
    if authorization.delegation and not (same_type and same_type.is_live):
        # A delegate must not evade an owner's suspension by publishing another target type.
        for binding in bindings:
            if binding.publisher == signed.key and binding.suspended_by == Role.OWNER:
                return transitions.get_state(binding)
    return transitions.get_state(same_type)


def _build_binding(
    transaction: RegistryTransaction,
    signed: SignedStatement,
    subject: Subject,
    authorization: Authorization,
    owner_changed_at: int | None,
    state: State,
) -> Binding:
    statement, now = signed.statement, to_utc_datetime(transaction.now)
    assert statement.target_type and statement.target_url
    target = Target(
        id=transaction.generate_binding_id(),
        subject=subject.name,
        subject_type=subject.type,
        method=statement.method,
        target_type=statement.target_type,
        target_url=statement.target_url,
        target_digest=statement.target_digest,
        authority=lifecycle.build_authority(authorization.grant, statement.index),
        revocation_url="",
        publisher=PublisherId(signed.key, "did"),
        status="active",
        ttl=transaction.limits.default_ttl if statement.ttl is None else statement.ttl,
        valid_from=to_utc_datetime(statement.valid_from.timestamp()) if statement.valid_from else now,
        issued_at=now,
        expires_at=now,
        sequence=statement.sequence,
        revision=0,
        successor=statement.successor,
        owner_changed_at=to_utc_datetime(owner_changed_at) if owner_changed_at else None,
        statement=signed.token,
    )
    binding = Binding(
        target=target,
        anchor=str(subject.anchor),
        domain=subject.domain,
        owner=authorization.grant.owner,
        suspended_by=transitions.get_suspending_role(state),
        ends_at=int(statement.expires_at.timestamp()) if statement.expires_at else None,
    )
    return lifecycle.compute_binding_state(
        binding, transaction.now, False, authorization.grant, authorization.delegation
    )


def _consume_quota(transaction: RegistryTransaction, subject: Subject) -> None:
    if subject.type == "did" and not subject.domain:
        return  # a did:key has exactly one subject, so no quota applies
    quota_key, limits = get_party(subject), transaction.limits
    used_count, ends_at = replay_store.increment_quota(
        transaction.connection, transaction.fingerprinter(quota_key), transaction.now, limits.quota_window
    )
    if used_count > limits.subjects_per_domain:
        raise RateLimited(
            f"{quota_key} has used its quota of {limits.subjects_per_domain} new subjects until "
            f"{format_time(ends_at)}. Existing subjects can still be changed and renewed",
            reason=Reason.QUOTA,
            retryAfter=max(1, math.ceil(ends_at - transaction.now)),
        )
