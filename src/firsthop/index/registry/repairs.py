"""Scheduled repairs: of state written while the clock was ahead, and of a log that retains erased data."""

import asyncio

from firsthop.index.context import Index
from firsthop.index.registry import lifecycle
from firsthop.index.registry.transaction import BatchWriter, RegistryTransaction
from firsthop.store import binding_store, grant_store, meta_store

ERASURE_KEY = "last erasure"


async def undo_clock_jump(index: Index, writer: BatchWriter) -> None:
    """Reactivate bindings that expired, and advance rechecks that were scheduled, under a future clock."""

    def refresh_page(transaction: RegistryTransaction) -> None:
        after = transaction.now + lifecycle.CLOCK_TOLERANCE_SECONDS
        for binding in binding_store.list_expired_early(transaction.connection, after, lifecycle.PAGE_SIZE):
            lifecycle.refresh_binding(transaction, binding)

    read, tolerance = index.db.run_read_transaction, lifecycle.CLOCK_TOLERANCE_SECONDS
    while await read(binding_store.list_expired_early, index.clock() + tolerance, 1):
        await writer.run_operation(refresh_page)
    latest_due_at = index.clock() + index.limits.proof_recheck + tolerance
    while await read(grant_store.has_recheck_after, latest_due_at):
        await index.db.run_write_transaction(
            "registry", grant_store.advance_rechecks, latest_due_at, index.clock(), lifecycle.PAGE_SIZE
        )


class ErasurePurger:
    """Truncates the write-ahead log of `index` after an erasure, once no reader such as a backup holds it."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._purged_erasure: bytes | None = None

    async def purge_erasures(self) -> None:
        """Try to truncate the log, unless that has succeeded since the last erasure."""
        erasure = await self._index.db.run_read_transaction(meta_store.get_value, ERASURE_KEY)
        if erasure != self._purged_erasure and await asyncio.to_thread(self._index.db.truncate_wal):
            self._purged_erasure = erasure
