"""Invalidates the grants of a proof whose URL keeps returning status 403 or an HTML page."""

import math

from firsthop.core.formatting import format_time
from firsthop.core.subjects import Subject
from firsthop.evidence.model import Proof
from firsthop.index.registry import lifecycle
from firsthop.index.registry.authorization import apply_proof
from firsthop.index.registry.transaction import RegistryTransaction
from firsthop.store import grant_store


def record_missing_proof(
    transaction: RegistryTransaction, anchor: Subject, detail: str, started_at: float
) -> float | None:
    """Record a check of `anchor` that began at `started_at` and raised ProofPossiblyRemoved with `detail`.

    Return the time from which such a check invalidates the grants, which this call has done if it is not
    after `started_at`. Return None if no grant is affected.
    """
    connection, anchor_name = transaction.connection, str(anchor)
    grants = grant_store.get_grants_by_anchor(connection, anchor_name).values()
    is_outdated = any(started_at < grant.checked_at <= transaction.now for grant in grants)
    if is_outdated or all(grant.invalid_reason for grant in grants):
        return None
    # min() discards a time that was stored while the clock was ahead.
    since = min(grant_store.get_missing_since(connection, anchor_name) or started_at, started_at)
    deadline = since + transaction.limits.missing_proof_grace
    if started_at < deadline:
        # The recheck must be due in the future, or the job would repeat it at once.
        due_at = math.ceil(max(deadline, transaction.now + 1))
        detail = lifecycle.sanitize_for_storage(detail)
        grant_store.save_missing_proof(connection, anchor_name, since, due_at, detail)
    else:
        finding = f"No proof has been served since {format_time(since)}. {detail}"
        apply_proof(transaction, anchor, Proof(type="", finding=finding), started_at)
    return deadline
