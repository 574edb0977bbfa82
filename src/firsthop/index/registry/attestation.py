"""Operator-attested bindings. They are labelled as attested, and a proven binding supersedes them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal

import msgspec

from firsthop.core.formatting import to_utc_datetime
from firsthop.core.statements import Method
from firsthop.core.subjects import Subject
from firsthop.core.targets import ATTESTATION, Authority, PublisherId, Target
from firsthop.index.registry import lifecycle, transitions
from firsthop.index.registry.publishing import supersede_same_type
from firsthop.index.registry.transaction import RegistryTransaction
from firsthop.index.registry.transitions import State, Trigger
from firsthop.store import binding_store, subject_state_store
from firsthop.store.binding_store import OPERATOR, Binding
from firsthop.store.subject_state_store import SubjectState

AttestationResult = Literal["added", "updated", "renewed", "unchanged", "proven", "withdrawn", "full"]
"""The last three mean skipped: the owner has published, it was withdrawn, or the binding limit is reached."""


class Attestation(msgspec.Struct, frozen=True):
    """A binding to create on the operator's authority. A `ttl` of None selects the default."""

    subject: Subject
    target_type: str
    target_url: str
    method: Method = "artifact"
    ttl: int | None = None


def apply_attestations(
    transaction: RegistryTransaction, rows: Sequence[Attestation], *, explicit: bool = False
) -> Counter[str]:
    """Apply `rows` and return the count of each AttestationResult, plus "as-email" for bare addresses.

    A revocation is overridden only if `explicit`, which means that the operator named this one subject.
    """
    connection = transaction.connection
    action: Trigger = "attest" if explicit else "import"
    history_by_subject: dict[str, list[Binding]] = defaultdict(list)
    for binding in binding_store.list_all_by_subject(connection, list({row.subject.name for row in rows})):
        history_by_subject[binding.target.subject].append(binding)
    domain_subjects = [
        row.subject for row in rows if row.subject.type in ("domain", "agent-name") and not row.subject.bare
    ]
    lifecycle.register_known_domains(transaction, {str(subject.domain) for subject in domain_subjects})
    subjects = [binding_store.disambiguate_subject(connection, row.subject) for row in rows]
    fingerprints = [transaction.fingerprinter.hash_subject(subject) for subject in subjects]
    subject_states, erased_emails = (
        subject_state_store.get_subject_states(connection, fingerprints),
        _find_erased_emails(transaction, rows),
    )
    results: Counter[str] = Counter()
    unsaved_bindings: dict[str, Binding] = {}
    processed_names: set[str] = set()
    for row, subject, fingerprint in zip(rows, subjects, fingerprints, strict=True):
        if subject.name in unsaved_bindings:  # a second row for one subject must see the first
            transaction.save_binding(unsaved_bindings.pop(subject.name), "attested")
        if subject.name in processed_names:
            history_by_subject[subject.name] = binding_store.list_all_by_subject(connection, [subject.name])
        processed_names.add(subject.name)
        subject_state, history = (
            subject_states.get(fingerprint) or SubjectState(),
            history_by_subject.get(subject.name),
        )
        result: AttestationResult = "added"
        state = State.ABSENT
        if row.subject.bare and subject.name in erased_emails and not (history or explicit):
            result = "withdrawn"
        elif history or subject_state.is_erased:
            state = _get_previous_state(row, subject, history or [], subject_state)
            result = _resolve_conflict(transaction, row, subject, history or [], state, action)
        if result in ("added", "updated"):
            state = transitions.get_next_state(state, action, "operator")
            unsaved_bindings[subject.name] = _build_binding(transaction, row, subject, subject_state, state)
        results[result] += 1
        results["as-email"] += row.subject.bare and subject.type == "email"
    transaction.save_bindings([(binding, "attested") for binding in unsaved_bindings.values()])
    return results


def _find_erased_emails(transaction: RegistryTransaction, rows: Sequence[Attestation]) -> set[str]:
    """Return the bare addresses in `rows` that were erased as emails, so they are not added as agent-
    names.
    """
    names = {
        transaction.fingerprinter.hash_subject(row.subject.with_type("email")): row.subject.name
        for row in rows
        if row.subject.bare
    }
    subject_states = (
        subject_state_store.get_subject_states(transaction.connection, list(names)) if names else {}
    )
    return {
        names[fingerprint] for fingerprint, subject_state in subject_states.items() if subject_state.is_erased
    }


def _resolve_conflict(
    transaction: RegistryTransaction,
    row: Attestation,
    subject: Subject,
    history: list[Binding],
    state: State,
    action: Trigger,
) -> AttestationResult:
    """Compare `row` with the subject's `history`, and renew or supersede existing bindings as needed."""
    current, explicit = _select_current(history, subject), action == "attest"
    if any(binding.owner != OPERATOR and (binding.is_live or not explicit) for binding in current):
        return "proven"
    same_type_binding = _find_live_binding(current, row.target_type)
    if not transitions.is_allowed(state, action, "operator"):
        return "withdrawn"
    if same_type_binding and _is_same_target(transaction, row, same_type_binding.target):
        lifetime = transaction.limits.attestation_lifetime
        remaining_seconds = same_type_binding.target.expires_at.timestamp() - transaction.now
        if not explicit and state is State.ACTIVE and remaining_seconds > lifetime / 2:
            return "unchanged"
        lifecycle.refresh_binding(
            transaction,
            lifecycle.replace_target_fields(same_type_binding, authority=_build_authority(transaction)),
            "renewed",
        )
        return "renewed"
    if (
        not same_type_binding
        and sum(binding.is_live for binding in current) >= transaction.limits.bindings_per_subject
    ):
        return "full"
    supersede_same_type(transaction, subject, current, row.target_type)
    return "updated" if same_type_binding else "added"


def _is_same_target(transaction: RegistryTransaction, row: Attestation, target: Target) -> bool:
    ttl = target.ttl if row.ttl is None else min(row.ttl, transaction.limits.longest_ttl)
    return (target.target_url, target.method, target.ttl) == (row.target_url, row.method, ttl)


def _select_current(history: list[Binding], subject: Subject) -> list[Binding]:
    return [binding for binding in history if binding.is_current and binding.subject.type == subject.type]


def _find_live_binding(bindings: list[Binding], target_type: str) -> Binding | None:
    return next(
        (binding for binding in bindings if binding.is_live and binding.target.target_type == target_type),
        None,
    )


def _get_previous_state(
    row: Attestation, subject: Subject, history: list[Binding], subject_state: SubjectState
) -> State:
    """Return the state that `row` would change: that of its type's binding, or of a matching revocation."""
    current = _select_current(history, subject)
    same_type_binding = _find_live_binding(current, row.target_type)
    if same_type_binding and (
        same_type_binding.suspended_by or same_type_binding.target.target_url == row.target_url
    ):
        return transitions.get_state(same_type_binding)
    # A bare x@y may have been the other type when it was revoked.
    revoked = [
        binding
        for binding in history
        if binding.target.status == "revoked" and (row.subject.bare or binding.subject.type == subject.type)
    ]
    if any(binding.is_live for binding in current):
        revoked = [
            binding
            for binding in revoked
            if binding.target.target_url == row.target_url
            or (not same_type_binding and binding.target.target_type == row.target_type)
        ]
    elif not revoked and subject_state.is_erased:
        return State.ERASED
    if revoked:
        latest = max(revoked, key=lambda binding: binding.target.id)
        return transitions.get_state(latest) if latest.is_current else State.REVOKED
    return transitions.get_state(same_type_binding)


def _build_authority(transaction: RegistryTransaction) -> Authority:
    expires_at = to_utc_datetime(transaction.now + transaction.limits.attestation_lifetime)
    return Authority(type=ATTESTATION, issuer=transaction.identity.url, expires_at=expires_at)


def _build_binding(
    transaction: RegistryTransaction,
    row: Attestation,
    subject: Subject,
    subject_state: SubjectState,
    state: State,
) -> Binding:
    suspended_by = transitions.get_suspending_role(state)
    authority, now = _build_authority(transaction), to_utc_datetime(transaction.now)
    target = Target(
        id=transaction.generate_binding_id(),
        subject=subject.name,
        subject_type=subject.type,
        method=row.method,
        target_type=row.target_type,
        target_url=row.target_url,
        authority=authority,
        revocation_url="",
        publisher=PublisherId(authority.issuer, "operator"),
        status="suspended" if suspended_by or subject_state.suspension_reason is not None else "active",
        ttl=transaction.limits.default_ttl
        if row.ttl is None
        else min(row.ttl, transaction.limits.longest_ttl),
        valid_from=now,
        issued_at=now,
        expires_at=authority.expires_at,
        sequence=0,
        revision=0,
    )
    return Binding(target=target, anchor="", domain=subject.domain, owner=OPERATOR, suspended_by=suspended_by)
