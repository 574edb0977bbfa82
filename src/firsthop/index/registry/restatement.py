"""Changes to all bindings of an anchor or a key, one page per transaction, so that others can write.

The transaction that causes the change updates the first page and stores a cursor. Its caller or a job does
the rest, also after a crash.
"""

from functools import partial

from firsthop.core.reports import WriteResult
from firsthop.index.context import Index
from firsthop.index.registry import lifecycle
from firsthop.index.registry.transaction import BatchWriter, RegistryTransaction
from firsthop.store import binding_store, restatement_store
from firsthop.store.binding_store import Binding

_ABANDONED_BAR_SECONDS = 3


def restate_anchor_page(transaction: RegistryTransaction, anchor: str, after_id: str = "") -> None:
    """Recompute the state of the page of bindings after `after_id` that depend on `anchor`."""
    page = binding_store.list_by_anchor(transaction.connection, anchor, after_id, lifecycle.PAGE_SIZE)
    lifecycle.refresh_bindings(transaction, page)
    restatement_store.save_cursor(
        transaction.connection, "anchor", anchor, _get_cursor(page), transaction.now
    )


def revoke_key_page(transaction: RegistryTransaction, key: str, after_id: str = "") -> list[Binding]:
    """Revoke and return the page of bindings after `after_id` that belong to the barred `key`."""
    page = binding_store.list_by_key(transaction.connection, key, after_id, lifecycle.PAGE_SIZE)
    restatement_store.save_cursor(transaction.connection, "key", key, _get_cursor(page), transaction.now)
    return [
        lifecycle.revoke_binding(
            transaction, binding, lifecycle.get_role(binding, key), note="its key was barred"
        )
        for binding in page
    ]


async def finish_anchor(index: Index, writer: BatchWriter, anchor: str) -> None:
    """Restate the remaining bindings of `anchor`, if there are any. Raises Unavailable."""

    def restate_next_page(transaction: RegistryTransaction) -> None:
        if after_id := restatement_store.get_cursor(transaction.connection, "anchor", anchor):
            restate_anchor_page(transaction, anchor, after_id)

    while await index.db.run_read_transaction(restatement_store.get_cursor, "anchor", anchor):
        await writer.run_operation(restate_next_page)


async def finish_bar(writer: BatchWriter, key: str, after_id: str) -> WriteResult:
    """Revoke the bindings of the barred `key` after `after_id`, and return them. Raises Unavailable."""

    def revoke_page(transaction: RegistryTransaction, after_id: str) -> tuple[WriteResult, str | None]:
        first_leaf_index = transaction.next_leaf_index
        page = revoke_key_page(transaction, key, after_id)
        events = transaction.get_events_between(first_leaf_index, transaction.next_leaf_index)
        result = WriteResult([binding.target for binding in page], [event.receipt for event in events])
        return result, _get_cursor(page)

    targets, receipts = [], []
    cursor: str | None = after_id
    while cursor is not None:
        result, cursor = await writer.run_operation(partial(revoke_page, after_id=cursor), is_urgent=True)
        targets += result.bindings
        receipts += result.receipts
    return WriteResult(targets, receipts)


async def finish_restatements(index: Index, writer: BatchWriter) -> None:
    """Finish every stored restatement, except a bar whose caller is still collecting its receipts."""
    for kind, name, after_id, updated_at in await index.db.run_read_transaction(
        restatement_store.list_restatements
    ):
        if kind == "anchor":
            await finish_anchor(index, writer, name)
        elif abs(index.clock() - updated_at) > _ABANDONED_BAR_SECONDS:
            await finish_bar(writer, name, after_id)


def _get_cursor(page: list[Binding]) -> str | None:
    return page[-1].target.id if len(page) == lifecycle.PAGE_SIZE else None
