"""Stores state transitions, and derives the status from the grant, delegation, suspension and time."""

from collections.abc import Collection, Sequence
from functools import cache, partial
from typing import Any

from msgspec.structs import replace

from firsthop.core.formatting import to_utc_datetime
from firsthop.core.targets import Authority, Status
from firsthop.index.registry import transitions
from firsthop.index.registry.transaction import RegistryTransaction
from firsthop.index.registry.transitions import Actor, Trigger
from firsthop.store import binding_store, grant_store, subject_state_store
from firsthop.store.binding_store import OPERATOR, Binding
from firsthop.store.grant_store import Delegation, StoredGrant

PAGE_SIZE = 100
"""The number of bindings that a long job changes in one transaction, for which a withdrawal may wait."""
CLOCK_TOLERANCE_SECONDS = 300
"""A smaller backward step of the clock does not undo an expiry, so nodes' clocks may differ by this much."""


def replace_target_fields(binding: Binding, **fields: Any) -> Binding:
    """Return a copy of `binding` with `fields` replaced in its target."""
    return replace(binding, target=replace(binding.target, **fields))


def build_authority(grant: StoredGrant, issuer: str) -> Authority:
    """Return the `authority` member of a target that is authorized by `grant`."""
    return Authority(
        type=grant.type,
        issuer=issuer,
        evidence_url=grant.evidence_url,
        expires_at=to_utc_datetime(grant.expires_at),
    )


def compute_binding_state(
    binding: Binding, now: float, is_suspended: bool, grant: StoredGrant | None, delegation: Delegation | None
) -> Binding:
    """Return a copy of the live `binding` with its status, authority and expiry recomputed."""
    target = binding.target
    authority = build_authority(grant, target.authority.issuer) if grant else target.authority
    expiry_times = [
        authority.expires_at.timestamp(),
        binding.ends_at,
        delegation.expires_at if delegation else None,
    ]
    expires_at = min(expiry_time for expiry_time in expiry_times if expiry_time is not None)
    owner_sequence = delegation.sequence if delegation else target.sequence
    status: Status = "active"
    if binding.owner != OPERATOR and (
        grant is None
        or grant.invalid_reason is not None
        or owner_sequence < grant.lowest_sequence
        or (target.delegation is not None and delegation is None)
    ):
        status = "unverifiable"
    elif expires_at <= now or (
        target.status == "expired"
        and expires_at <= min(target.expires_at.timestamp(), now + CLOCK_TOLERANCE_SECONDS)
    ):
        status = "expired"
    trigger: Trigger = "recover" if status == "active" else "lapse"
    state = transitions.get_next_state(transitions.get_state(binding), trigger, "index")
    if is_suspended or transitions.get_suspending_role(state):
        status = "suspended"
    return replace_target_fields(
        binding,
        status=status,
        authority=authority,
        expires_at=to_utc_datetime(expires_at),
        delegation=delegation.token if delegation else target.delegation,
    )


def refresh_binding(
    transaction: RegistryTransaction, binding: Binding, event: str | None = None, note: str | None = None
) -> Binding:
    """Recompute the state of `binding`, and save it if it changed or if `event` is given."""
    return refresh_bindings(transaction, [binding], event, note)[0]


def refresh_bindings(
    transaction: RegistryTransaction,
    bindings: Sequence[Binding],
    event: str | None = None,
    note: str | None = None,
) -> list[Binding]:
    """Apply `refresh_binding` to at most PAGE_SIZE `bindings`, with a constant number of queries."""
    if not bindings:
        return []
    connection, changes = transaction.connection, []
    fingerprints = [transaction.fingerprinter.hash_subject(binding.subject) for binding in bindings]
    subject_states = subject_state_store.get_subject_states(connection, fingerprints)
    get_grants = cache(partial(grant_store.get_grants_by_anchor, connection))
    for binding, fingerprint in zip(bindings, fingerprints, strict=True):
        if not binding.is_live:
            continue
        delegation = binding.target.delegation and grant_store.get_delegation(
            connection, str(binding.subject), binding.publisher
        )
        refreshed = compute_binding_state(
            binding,
            transaction.now,
            fingerprint in subject_states and subject_states[fingerprint].suspension_reason is not None,
            get_grants(binding.anchor).get(binding.owner),
            delegation if delegation and delegation.owner == binding.owner else None,
        )
        status, binding_event = refreshed.target.status, event
        if event is None and status != binding.target.status:
            binding_event = "reactivated" if status == "active" else status
        if binding_event or refreshed != binding:
            changes.append((refreshed, binding_event))
    saved = {binding.target.id: binding for binding in transaction.save_bindings(changes, note)}
    return [saved.get(binding.target.id, binding) for binding in bindings]


def get_role(binding: Binding, key: str) -> Actor:
    """Return the role of a `key` that may withdraw `binding`."""
    return "delegate" if binding.target.delegation and key == binding.publisher else "owner"


def supersede_binding(transaction: RegistryTransaction, binding: Binding) -> None:
    """Mark `binding` as no longer current. A revoked binding keeps its status."""
    binding = replace(binding, is_current=False)
    if binding.is_live:
        transaction.save_binding(replace_target_fields(binding, status="superseded"), "superseded")
    else:
        transaction.resign_bindings([binding])


def apply_transition(
    transaction: RegistryTransaction, binding: Binding, action: Trigger, actor: Actor, event: str
) -> Binding:
    """Suspend, reactivate or renew `binding` as the transition table says, and log `event`.

    A suspension or reactivation that changes nothing is not logged. Raises the table's refusal.
    """
    state = transitions.get_next_state(transitions.get_state(binding), action, actor)
    role = transitions.get_suspending_role(state)
    if action in ("suspend", "reactivate") and role == binding.suspended_by:
        return binding
    return refresh_binding(transaction, replace(binding, suspended_by=role), event)


def revoke_binding(
    transaction: RegistryTransaction,
    binding: Binding,
    actor: Actor,
    *,
    successor: str | None = None,
    successor_key: str | None = None,
    note: str | None = None,
) -> Binding:
    """Revoke `binding` as `actor`, with the `successor` that `successor_key` named, and log `note`.

    A revoked binding is changed only to take a new `successor`.
    """
    if not binding.is_live and successor in (None, binding.target.successor):
        return binding
    state = transitions.get_next_state(transitions.get_state(binding), "revoke", actor)
    revoked = replace(
        replace_target_fields(binding, status="revoked", successor=successor),
        suspended_by=transitions.get_suspending_role(state),
        successor_key=successor and successor_key,
    )
    return transaction.save_binding(revoked, "revoked", note)


def register_known_domains(transaction: RegistryTransaction, domains: Collection[str]) -> None:
    """Record `domains`, so that a bare x@domain means an agent-name from now on.

    Email bindings at these domains get a new revision, which invalidates cached lookups.
    """
    if new_domains := binding_store.insert_known_domains(transaction.connection, domains):
        transaction.save_bindings(
            [
                (binding, None)
                for binding in binding_store.list_email_bindings(transaction.connection, new_domains)
            ]
        )


def sanitize_for_storage(text: str) -> str:
    """Remove NUL and replace lone surrogates in remote `text`, since PostgreSQL rejects both."""
    return text.encode(errors="replace").decode().replace("\0", "")
