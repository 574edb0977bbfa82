"""Scheduled jobs of the registry."""

import asyncio
from functools import partial

from firsthop.core.limits import DAY, HOUR, MINUTE
from firsthop.index.context import Index
from firsthop.index.evidence import EvidenceService
from firsthop.index.registry import lifecycle
from firsthop.index.registry.email_renewal import send_due_reminders
from firsthop.index.registry.rechecks import recheck_due_proofs
from firsthop.index.registry.repairs import ErasurePurger, undo_clock_jump
from firsthop.index.registry.restatement import finish_restatements
from firsthop.index.registry.transaction import BatchWriter, RegistryTransaction
from firsthop.index.scheduler import Job
from firsthop.index.services import Services
from firsthop.store import binding_store, claim_store, meta_store, replay_store
from firsthop.store.database import Connection

_RESIGN_CURSOR_KEY = "bindings signed"
_END_CURSOR = "~"  # sorts after every id
_PAUSE_SECONDS = 0.002  # lets the workers' writes acquire the lock


def create_registry_jobs(services: Services) -> list[Job]:
    """Return the registry's jobs. Their names are stored in the database and appear in metrics."""
    index, writer, limits = services.index, services.writer, services.index.limits
    # services.evidence is read in each run, so that an unreadable SPIFFE bundle fails only the jobs using it.
    return [
        Job(
            "recheck proofs",
            min(MINUTE, limits.proof_recheck / 4),
            lambda: recheck_due_proofs(index, writer, services.evidence),
        ),
        Job("finish restatements", 1, partial(finish_restatements, index, writer), per_node=True),
        Job("log expiries", MINUTE, partial(log_expiries, index, writer)),
        Job("undo clock jumps", 10, partial(undo_clock_jump, index, writer)),
        Job("purge erasures", 5, ErasurePurger(index).purge_erasures, per_node=True),
        Job("sign bindings again", 10, partial(resign_bindings, index, writer)),
        Job(
            "remind mailboxes",
            min(HOUR, limits.renewal_notice / 4),
            lambda: send_due_reminders(index, services.evidence),
        ),
        Job("prune registry", HOUR, lambda: prune_expired_state(index, services.evidence)),
    ]


async def log_expiries(index: Index, writer: BatchWriter) -> None:
    """Record expired bindings in the log and the feed. Lookups compare timestamps and do not need this."""

    def expire_page(transaction: RegistryTransaction) -> None:
        page = binding_store.list_expiring(transaction.connection, transaction.now, lifecycle.PAGE_SIZE)
        lifecycle.refresh_bindings(transaction, page)

    while await index.db.run_read_transaction(binding_store.list_expiring, index.clock(), 1):
        await writer.run_operation(expire_page)


async def resign_bindings(index: Index, writer: BatchWriter) -> None:
    """Re-sign stored bindings after a change of keys or URL. Until then, lookups sign them on demand."""

    def read_cursor(connection: Connection) -> str:
        epoch, _, after = (
            (meta_store.get_value(connection, _RESIGN_CURSOR_KEY) or f"1 {_END_CURSOR}".encode())
            .decode()
            .partition(" ")
        )
        return after if int(epoch) == index.read_identity(connection).epoch else ""

    def sign_page(transaction: RegistryTransaction) -> None:
        page = binding_store.list_current_page(
            transaction.connection, read_cursor(transaction.connection), lifecycle.PAGE_SIZE
        )
        transaction.resign_bindings(page)
        after = page[-1].target.id if page else _END_CURSOR
        meta_store.set_value(
            transaction.connection, _RESIGN_CURSOR_KEY, f"{transaction.identity.epoch} {after}".encode()
        )

    while await index.db.run_read_transaction(read_cursor) != _END_CURSOR:
        await writer.run_operation(sign_page)
        await asyncio.sleep(_PAUSE_SECONDS)


async def prune_expired_state(index: Index, evidence: EvidenceService) -> None:
    """Delete expired claims, consumed credentials, quota windows and mail codes."""
    await index.db.run_write_transaction("registry", claim_store.delete_expired, index.clock())
    # Retain one extra day, so that a node with a slow clock cannot accept a consumed token again.
    await index.db.run_write_transaction("registry", replay_store.delete_expired, index.clock() - DAY)
    await evidence.prune_mail_codes()
