"""Periodic rechecks of domain and did:web proofs: one per anchor, with jitter and exponential backoff."""

import asyncio
import random
from functools import partial

from firsthop.core.errors import Problem
from firsthop.core.subjects import parse_subject
from firsthop.evidence.http_proofs import ProofPossiblyRemoved
from firsthop.evidence.model import Claim, Proof
from firsthop.index.context import Index
from firsthop.index.evidence import EvidenceService
from firsthop.index.registry import lifecycle, restatement
from firsthop.index.registry.authorization import apply_proof, compute_next_recheck_time, is_grant_reusable
from firsthop.index.registry.missing_proofs import record_missing_proof
from firsthop.index.registry.transaction import BatchWriter, RegistryTransaction
from firsthop.store import binding_store, grant_store

_MAX_CONCURRENCY, _BATCH_SIZE = 32, 1024


async def recheck_due_proofs(index: Index, writer: BatchWriter, evidence: EvidenceService) -> None:
    """Recheck every proof that is due, and schedule its next recheck."""
    semaphore = asyncio.Semaphore(_MAX_CONCURRENCY)

    async def recheck_with_limit(anchor: str, failure_count: int) -> None:
        async with semaphore:
            await _recheck_proof(index, writer, evidence, anchor, failure_count)

    while due_rechecks := await index.db.run_read_transaction(
        grant_store.list_due_rechecks, index.clock(), _BATCH_SIZE
    ):
        await asyncio.gather(*(recheck_with_limit(*row) for row in due_rechecks))


async def _recheck_proof(
    index: Index, writer: BatchWriter, evidence: EvidenceService, anchor_name: str, failure_count: int
) -> None:
    if await writer.run_operation(partial(_cancel_recheck_if_unused, anchor=anchor_name)):
        return
    started_at = index.clock()
    owners = await index.db.run_read_transaction(grant_store.get_grants_by_anchor, anchor_name)
    result: Proof | Problem
    try:
        anchor = parse_subject(anchor_name)  # raises if the domain has become a public suffix
        claim = Claim(anchor, next(iter(owners), ""), index.identity.url)
        result = await evidence.get_provider(anchor).check_claim(claim, started_at)
    except Problem as problem:
        result = problem
    else:
        await writer.run_operation(partial(apply_proof, anchor=anchor, proof=result, started_at=started_at))
        # Even if no status changed, the bindings take the evidence's new expiry time.
        await writer.run_operation(partial(restatement.restate_anchor_page, anchor=anchor_name))
        await restatement.finish_anchor(index, writer, anchor_name)
    await writer.run_operation(
        partial(_schedule_next_recheck, anchor=anchor_name, result=result, failure_count=failure_count)
    )
    if isinstance(result, ProofPossiblyRemoved):
        await writer.run_operation(
            partial(record_missing_proof, anchor=anchor, detail=result.detail, started_at=started_at)
        )
        await restatement.finish_anchor(index, writer, anchor_name)


def _cancel_recheck_if_unused(transaction: RegistryTransaction, anchor: str) -> bool:
    """Cancel the recheck and return True if no binding, delegation or reusable grant depends on it.

    A publish that reuses a grant fetches no evidence, so it would not schedule a recheck again.
    """
    connection, now = transaction.connection, transaction.now
    if (
        binding_store.list_by_anchor(connection, anchor, "", 1)
        or grant_store.has_valid_delegation(connection, anchor, now)
        or any(
            is_grant_reusable(transaction, grant)
            for grant in grant_store.get_grants_by_anchor(connection, anchor).values()
        )
    ):
        return False
    grant_store.cancel_recheck(connection, anchor)
    return True


def _schedule_next_recheck(
    transaction: RegistryTransaction, anchor: str, result: Proof | Problem, failure_count: int
) -> None:
    connection, limits = transaction.connection, transaction.limits
    if isinstance(result, Proof) and any(
        grant.invalid_reason is None
        for grant in grant_store.get_grants_by_anchor(connection, anchor).values()
    ):
        grant_store.schedule_recheck(connection, anchor, compute_next_recheck_time(transaction), 0, None)
    else:
        delay_seconds = min(
            limits.proof_retry * 2 ** min(failure_count, 20), limits.proof_recheck
        ) * random.uniform(0.8, 1)
        failure_detail = (
            lifecycle.sanitize_for_storage(result.detail) if isinstance(result, Problem) else None
        )
        grant_store.schedule_recheck(
            connection, anchor, transaction.now + 1 + delay_seconds, failure_count + 1, failure_detail
        )
