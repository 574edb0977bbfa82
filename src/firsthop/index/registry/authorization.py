"""Decides which keys may write a subject, from stored grants, new evidence and delegations."""

import random
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from firsthop.core.errors import NotFound, Problem, Reason, Unauthorized
from firsthop.core.subjects import Subject
from firsthop.evidence.model import Proof
from firsthop.index.registry import lifecycle, restatement
from firsthop.index.registry.transaction import RegistryTransaction
from firsthop.index.registry.transitions import Actor
from firsthop.store import binding_store, grant_store, replay_store
from firsthop.store.grant_store import Delegation, StoredGrant


class EvidenceCheck(msgspec.Struct, frozen=True):
    """The result of fetching an anchor's evidence. The fetch is slow, so it precedes the transaction."""

    started_at: float
    result: Proof | Problem
    """A Problem if the evidence could not be fetched."""


class Authorization(msgspec.Struct, frozen=True):
    """The grant, and any delegation, that permits a write."""

    grant: StoredGrant
    delegation: Delegation | None = None

    @property
    def actor(self) -> Actor:
        """The role of the signing key in the transition table."""
        return "delegate" if self.delegation else "owner"


class EvidenceRequired(Exception):
    """The stored grants are insufficient: check the evidence and apply the statement again."""


class KeyNotAuthorized(Exception):
    """The evidence was checked and does not authorize the key."""


def is_rechecked(anchor: Subject) -> bool:
    """Return whether the proof of `anchor` is fetched again periodically."""
    return anchor.type == "domain" or anchor.name.startswith("did:web:")


def has_accounts(anchor: Subject) -> bool:
    """Return whether `anchor` is owned by an account, whose token any temporary key may present."""
    return anchor.type in ("platform", "workload")


def compute_next_recheck_time(transaction: RegistryTransaction) -> float:
    """Return the time of the next periodic recheck, in Unix seconds."""
    # Jitter, so that domains proved at the same time are not always rechecked at the same time.
    return transaction.now + transaction.limits.proof_recheck * random.uniform(0.8, 1)


def is_grant_reusable(transaction: RegistryTransaction, grant: StoredGrant) -> bool:
    """Return whether `grant` was checked less than `limits.proof_reuse` seconds ago."""
    return 0 <= transaction.now - grant.checked_at < transaction.limits.proof_reuse


def apply_proof(
    transaction: RegistryTransaction, anchor: Subject, proof: Proof, started_at: float, key: str | None = None
) -> None:
    """Update the grants of `anchor`, and of the claimant `key`, from `proof`; refresh affected bindings.

    `started_at` is when the fetch began. Raises Unauthorized for a reused credential or a different
    platform account, and EvidenceRequired if a newer check that lacks `key` is already stored.
    """
    connection, anchor_name = transaction.connection, str(anchor)
    stored_grants = grant_store.get_grants_by_anchor(connection, anchor_name)
    is_key_listed = key is not None and proof.find_grant(key, transaction.identity.url) is not None
    if not is_rechecked(anchor):
        if not is_key_listed:
            return  # a missing code or token does not invalidate the stored grants
    elif any(started_at < grant.checked_at <= transaction.now for grant in stored_grants.values()):
        # Discard this proof: a check that began after started_at has already been stored.
        if is_key_listed and key not in stored_grants:
            raise EvidenceRequired
        return
    if proof.single_use and not replay_store.consume_credential(
        connection, transaction.fingerprinter(proof.single_use[0]), proof.single_use[1]
    ):
        raise Unauthorized(
            "this code or token was used before; get a new one", reason=Reason.CREDENTIAL_SPENT
        )
    if anchor.type == "platform" and stored_grants and proof.account not in stored_grants:
        raise Unauthorized(
            f"{anchor} is pinned to the account that first published it, and this token is for a different "
            "account. If ownership has changed, ask the index's operator to erase the subject",
            reason=Reason.OTHER_ACCOUNT,
        )
    claimant = proof.account or key
    terms_changed = False
    for owner in {*stored_grants, *filter(None, [claimant])}:
        previous_grant = stored_grants.get(owner)
        updated_grant = _compute_grant(
            transaction,
            anchor_name,
            owner,
            previous_grant,
            proof,
            started_at,
            key if owner == claimant else None,
        )
        if updated_grant:
            grant_store.save_grant(connection, updated_grant)
            terms_changed |= bool(
                previous_grant
                and _get_grant_terms(previous_grant, transaction.now)
                != _get_grant_terms(updated_grant, transaction.now)
            )
            if updated_grant.invalid_reason is None and is_rechecked(anchor):
                grant_store.schedule_recheck_by(
                    connection, anchor_name, compute_next_recheck_time(transaction)
                )
                if anchor.type == "domain" and previous_grant is None:
                    lifecycle.register_known_domains(transaction, [anchor.name])
    if terms_changed:
        restatement.restate_anchor_page(transaction, anchor_name)


def _get_grant_terms(grant: StoredGrant, now: float) -> tuple[bool, bool, int]:
    return grant.invalid_reason is None, grant.is_valid_at(now), grant.lowest_sequence


def _compute_grant(
    transaction: RegistryTransaction,
    anchor: str,
    owner: str,
    previous_grant: StoredGrant | None,
    proof: Proof,
    checked_at: float,
    key: str | None,
) -> StoredGrant | None:
    # After a change of public URL, a proof that names the URL stored with the grant remains valid.
    for url in (transaction.identity.url, *([previous_grant.index_url] if previous_grant else [])):
        if listed_grant := proof.find_grant(key or owner, url):
            expires_at = int(checked_at) + proof.lifetime
            return StoredGrant(
                anchor,
                owner,
                proof.type,
                url,
                proof.evidence_url,
                listed_grant.lowest_sequence,
                checked_at,
                expires_at,
            )
    failure_detail = "the evidence now admits another key" if proof.grants else proof.finding
    return previous_grant and replace(
        previous_grant,
        invalid_reason=lifecycle.sanitize_for_storage(failure_detail) or "the evidence is gone",
        checked_at=checked_at,
    )


def authorize_key(
    transaction: RegistryTransaction,
    subject: Subject,
    key: str,
    evidence_check: EvidenceCheck | None,
    *,
    allow_delegation: bool = False,
) -> Authorization:
    """Return the grant, and if `allow_delegation` any delegation, that lets `key` write `subject`.

    The caller must already have passed `evidence_check` to `apply_proof`. Without a valid grant, raises
    EvidenceRequired if `evidence_check` is None, and KeyNotAuthorized otherwise.
    """
    anchor, now = subject.anchor, transaction.now
    stored_grants = grant_store.get_grants_by_anchor(transaction.connection, str(anchor))
    proof = evidence_check.result if evidence_check and isinstance(evidence_check.result, Proof) else None

    def is_usable(grant: StoredGrant | None) -> bool:
        if grant is None or not grant.is_valid_at(now):
            return False
        return bool(proof) or not is_rechecked(anchor) or is_grant_reusable(transaction, grant)

    owner = (proof and proof.account) if has_accounts(anchor) else key
    if owner and is_usable(stored_grants.get(owner)):
        return Authorization(stored_grants[owner])
    delegation = (
        grant_store.get_delegation(transaction.connection, str(subject), key) if allow_delegation else None
    )
    if delegation and now < delegation.expires_at and is_usable(stored_grants.get(delegation.owner)):
        return Authorization(stored_grants[delegation.owner], delegation)
    raise KeyNotAuthorized if evidence_check else EvidenceRequired


def raise_not_found(
    transaction: RegistryTransaction,
    subject: Subject,
    key: str,
    evidence_check: EvidenceCheck | None,
    detail: str,
) -> NoReturn:
    """Raise NotFound with `detail`.

    A private index authorizes `key` first; otherwise a statement would be a lookup without a token.
    """
    if transaction.is_private:
        authorize_key(transaction, subject, key, evidence_check, allow_delegation=True)
    bare_means_email = subject.type == "agent-name" and not binding_store.is_known_domain(
        transaction.connection, str(subject.domain)
    )
    raise NotFound(detail, bareMeansEmail=bare_means_email or None)
