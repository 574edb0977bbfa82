"""Applies a recheck that a `recheck` statement requested."""

from firsthop.core.formatting import to_utc_datetime
from firsthop.core.reports import RecheckReport
from firsthop.evidence.http_proofs import ProofPossiblyRemoved
from firsthop.evidence.model import Claim, Proof
from firsthop.index.registry.authorization import EvidenceCheck, apply_proof
from firsthop.index.registry.missing_proofs import record_missing_proof
from firsthop.index.registry.transaction import RegistryTransaction
from firsthop.store import grant_store


def apply_requested_recheck(
    transaction: RegistryTransaction, claim: Claim, check: EvidenceCheck
) -> RecheckReport:
    """Apply `check` to the stored grants of `claim.anchor`, and report its result.

    Any key can request a recheck, so this creates no grant and never postpones a periodic recheck.
    """
    result, anchor = check.result, claim.anchor
    if isinstance(result, Proof):
        apply_proof(transaction, anchor, result, check.started_at)
        keys = sorted({grant.key for grant in result.grants if grant.index in (None, claim.index)})
        if keys:
            return RecheckReport(anchor=anchor.name, result="found", keys=keys, finding=result.finding)
        return RecheckReport(anchor=anchor.name, result="removed", finding=result.finding)
    if not isinstance(result, ProofPossiblyRemoved):
        return RecheckReport(anchor=anchor.name, result="unknown", finding=result.detail)
    deadline = record_missing_proof(transaction, anchor, result.detail, check.started_at)
    # The deadline reveals that the anchor has grants, which a private index must not disclose.
    owners = grant_store.get_grants_by_anchor(transaction.connection, str(anchor))
    if deadline is None or (transaction.is_private and claim.key not in owners):
        return RecheckReport(anchor=anchor.name, result="missing", finding=result.detail)
    if deadline <= check.started_at:
        return RecheckReport(anchor=anchor.name, result="removed", finding=result.detail)
    return RecheckReport(
        anchor=anchor.name, result="missing", finding=result.detail, removed_at=to_utc_datetime(deadline)
    )
