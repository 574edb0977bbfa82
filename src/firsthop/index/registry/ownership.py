"""Stored ownership: each subject's owner set and generation. No other module writes them.

Evidence decides who may write a subject; this module decides whether that writer is the same party as
before. Only an owner's signature makes a new key the same party, because anyone who controls a domain can
list its previous owner's public key.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from firsthop.core.errors import MalformedRequest, Unauthorized
from firsthop.core.formatting import to_utc_datetime
from firsthop.core.subjects import Subject
from firsthop.index.registry import lifecycle
from firsthop.index.registry.transaction import Fingerprinter, RegistryTransaction
from firsthop.store import binding_store, grant_store, listing_store, ownership_store, subject_state_store
from firsthop.store.database import Connection
from firsthop.store.ownership_store import Owner, Ownership

_MAX_OWNERS = 100


def get_ownership(connection: Connection, fingerprinter: Fingerprinter, subject: Subject) -> Ownership:
    """Return the ownership of `subject`. If it is erased, the owners' names are keyed hashes."""
    name, hashed_name = str(subject), _hash_subject(fingerprinter, subject)
    rows = ownership_store.get_ownerships(connection, name, hashed_name)
    return rows.get(name) or rows.get(hashed_name) or Ownership()


def get_history_start(
    connection: Connection, fingerprinter: Fingerprinter, subject: Subject, key: str
) -> int | None:
    """Return the leaf index from which `key` may read every event of `subject`, or None for no owner."""
    ownership = get_ownership(connection, fingerprinter, subject)
    owner = _get_authorized_owners(connection, fingerprinter, subject, ownership).get(key)
    return owner.first_event if owner else None


@contextmanager
def record_owner(transaction: RegistryTransaction, subject: Subject, name: str) -> Iterator[Ownership]:
    """Yield the ownership of `subject` after a write by the authorized owner `name`; store it on exit.

    Owners that the evidence no longer authorizes are removed. If `name` was not an owner, a new generation
    begins, and `name` cannot read the events up to the end of the block.
    """
    connection, fingerprinter = transaction.connection, transaction.fingerprinter
    previous = get_ownership(connection, fingerprinter, subject)
    if not previous.generation:
        updated = Ownership((Owner(name),), generation=1)
    elif [(owner.name, owner.endorser) for owner in previous.owners] == [(name, None)]:
        updated = previous
    else:
        owners = _get_authorized_owners(connection, fingerprinter, subject, previous)
        if name not in owners:
            yield from _change_owner(transaction, subject, name, previous, tuple(owners.values()))
            return
        owners[name] = replace(owners[name], endorser=None)
        updated = replace(previous, owners=tuple(owners.values()))
    yield updated
    _save_ownership(transaction, subject, previous, updated)


def endorse_key(transaction: RegistryTransaction, subject: Subject, endorser: str, key: str) -> None:
    """Add `key` to the owner set of `subject`, with the history that `endorser` can read.

    Raises Unauthorized if `endorser` is not an owner, and MalformedRequest if the owner set is full.
    """
    connection, fingerprinter = transaction.connection, transaction.fingerprinter
    previous = get_ownership(connection, fingerprinter, subject)
    owners = _get_authorized_owners(connection, fingerprinter, subject, previous)
    if endorser not in owners:
        raise Unauthorized(f"this key is not an owner of {subject}, so it cannot endorse another key")
    if key in owners:
        return
    if len(owners) >= _MAX_OWNERS:
        raise MalformedRequest(f"{subject} has {_MAX_OWNERS} owner keys, which is the maximum")
    added = Owner(key, owners[endorser].first_event, endorser)
    _save_ownership(transaction, subject, previous, replace(previous, owners=(*owners.values(), added)))
    transaction.log_event("endorsed", subject, endorser, key)


def erase_ownership(transaction: RegistryTransaction, subject: Subject) -> None:
    """Replace the names in the row of `subject` with keyed hashes, which still detect a change of owner."""
    connection, fingerprinter, name = transaction.connection, transaction.fingerprinter, str(subject)
    if ownership := ownership_store.get_ownerships(connection, name).get(name):
        owners = tuple(
            Owner(_hash_owner(fingerprinter, owner.name)) for owner in ownership.owners if not owner.endorser
        )
        ownership_store.delete_ownership(connection, name)
        ownership_store.save_ownership(
            connection, _hash_subject(fingerprinter, subject), replace(ownership, owners=owners)
        )


def _change_owner(
    transaction: RegistryTransaction,
    subject: Subject,
    name: str,
    previous: Ownership,
    remaining_owners: tuple[Owner, ...],
) -> Iterator[Ownership]:
    remaining_owners = tuple(owner for owner in remaining_owners if not owner.endorser)
    updated = Ownership(
        (*remaining_owners, Owner(name)),
        previous.generation + 1,
        int(transaction.now),
        previous.first_binding_id if remaining_owners else transaction.generate_binding_id(),
    )
    yield updated
    if not remaining_owners:  # A delegation, unlike a publish, has not superseded these.
        for binding in binding_store.list_current(transaction.connection, subject):
            lifecycle.supersede_binding(transaction, binding)
    changed_at = to_utc_datetime(transaction.now)
    transaction.save_bindings(
        [
            (lifecycle.replace_target_fields(binding, owner_changed_at=changed_at), None)
            for binding in binding_store.list_current(transaction.connection, subject)
            if binding.is_live
        ]
    )
    new_owner = Owner(name, transaction.next_leaf_index)
    _save_ownership(transaction, subject, previous, replace(updated, owners=(*remaining_owners, new_owner)))
    owner_names = {owner.name for owner in updated.owners}
    for delegation in grant_store.list_delegations_by_subject(transaction.connection, str(subject)):
        if delegation.owner not in owner_names:
            grant_store.delete_delegation(transaction.connection, delegation)
    listing_store.delete_by_subject(transaction.connection, str(subject))
    transaction.log_event("owner-changed", subject, name, name)


def _get_authorized_owners(
    connection: Connection, fingerprinter: Fingerprinter, subject: Subject, ownership: Ownership
) -> dict[str, Owner]:
    """Return the owners, by clear name, that are neither barred nor removed from the evidence."""
    grants = grant_store.get_grants_by_anchor(connection, str(subject.anchor))
    names_by_hash = {_hash_owner(fingerprinter, name): name for name in grants}
    owners = {}
    for owner in ownership.owners:
        name = names_by_hash.get(owner.name, owner.name)
        # An endorsed key has no grant until its first write.
        is_listed = grants[name].invalid_reason is None if name in grants else owner.endorser is not None
        keys = filter(None, (name, owner.endorser))
        if is_listed and not any(subject_state_store.is_key_barred(connection, key) for key in keys):
            owners[name] = replace(owner, name=name)
    return owners


def _save_ownership(
    transaction: RegistryTransaction, subject: Subject, previous: Ownership, updated: Ownership
) -> None:
    if updated != previous:
        ownership_store.save_ownership(transaction.connection, str(subject), updated)
        if previous.generation:
            hashed_name = _hash_subject(transaction.fingerprinter, subject)
            ownership_store.delete_ownership(transaction.connection, hashed_name)


def _hash_subject(fingerprinter: Fingerprinter, subject: Subject) -> str:
    return "#" + fingerprinter.hash_subject(subject).hex()


def _hash_owner(fingerprinter: Fingerprinter, name: str) -> str:
    return "#" + fingerprinter(name).hex()
