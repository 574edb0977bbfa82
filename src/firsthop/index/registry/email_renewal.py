"""Renewal of email evidence: a reminder is sent before expiry, with a single-use renewal link."""

import hashlib
import logging
import secrets
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from firsthop.core.errors import NotFound, Problem
from firsthop.core.formatting import format_time
from firsthop.core.targets import Target
from firsthop.index.context import Index
from firsthop.index.evidence import EvidenceService
from firsthop.index.registry import lifecycle
from firsthop.index.registry.transaction import BatchWriter, RegistryTransaction
from firsthop.store import binding_store, grant_store
from firsthop.store.binding_store import Binding
from firsthop.store.database import Connection
from firsthop.store.grant_store import USED_REMINDER_PREFIX, StoredGrant

log = logging.getLogger(__name__)

_BATCH_SIZE = 1000
_REMINDER_TEMPLATE = """The index at {index} points {address} to:

{targets}

That ends at {end}. To keep it for another year, open this link and confirm:

{index}/renew/{token}

Or run `firsthop renew mailto:{address}`. If you do nothing, it stops resolving.
"""


class LinkState(NamedTuple):
    """The targets that a renewal link covers, and whether it has renewed them."""

    targets: list[Target]
    is_used: bool


async def send_due_reminders(index: Index, evidence: EvidenceService) -> None:
    """Mail a renewal link for each email grant that expires within `limits.renewal_notice`."""
    if not evidence.can_send_mail:
        return
    notice_seconds = index.limits.renewal_notice
    for grant in await index.db.run_read_transaction(
        grant_store.list_grants_to_remind, index.clock(), notice_seconds, _BATCH_SIZE
    ):
        live_bindings, token = (
            await index.db.run_read_transaction(_list_live_bindings, grant),
            secrets.token_urlsafe(32),
        )
        if live_bindings:
            address = live_bindings[0].target.subject
            text = _REMINDER_TEMPLATE.format(
                index=index.identity.url,
                address=address,
                targets="\n".join(f"  {binding.target.target_url}" for binding in live_bindings),
                end=format_time(grant.expires_at),
                token=token,
            )
            try:
                await evidence.send_mail(address, "Renew your agent's address", text)
            except Problem as problem:
                log.warning("a renewal reminder was not sent (%s); it will be tried again", problem.code)
                continue
        await index.db.run_write_transaction("registry", grant_store.set_reminder, grant, _hash_token(token))


async def get_link_state(index: Index, token: str) -> LinkState:
    """Return the state of the renewal link `token`. Raises NotFound if it is invalid.

    This is read-only, because mail scanners also follow links.
    """
    grant, live_bindings = await index.db.run_read_transaction(
        _find_grant_by_token, token, index.clock(), index.limits.renewal_notice
    )
    return LinkState([binding.target for binding in live_bindings], _is_link_used(grant))


async def renew_by_token(writer: BatchWriter, token: str) -> None:
    """Extend the grant of `token`. A repetition changes nothing. Raises NotFound if `token` is invalid."""
    await writer.run_operation(partial(_renew_grant, token=token))


def _renew_grant(transaction: RegistryTransaction, token: str) -> None:
    grant, live_bindings = _find_grant_by_token(
        transaction.connection, token, transaction.now, transaction.limits.renewal_notice
    )
    if _is_link_used(grant):
        return
    expires_at = int(transaction.now) + transaction.limits.email_lifetime
    used_digest = USED_REMINDER_PREFIX + _hash_token(token)
    grant_store.save_grant(
        transaction.connection,
        replace(grant, checked_at=transaction.now, expires_at=expires_at, reminder_digest=used_digest),
    )
    for binding in live_bindings:
        lifecycle.refresh_binding(transaction, binding, "renewed")


def _find_grant_by_token(
    connection: Connection, token: str, now: float, grace_seconds: float
) -> tuple[StoredGrant, list[Binding]]:
    """A link is valid until `grace_seconds` after its grant's expiry or, once used, after its use."""
    for prefix in "", USED_REMINDER_PREFIX:
        grant = grant_store.get_grant_by_reminder(connection, prefix + _hash_token(token))
        if (
            grant
            and grant.is_valid_at(now - grace_seconds)
            and (not prefix or now < grant.checked_at + grace_seconds)
            and (live_bindings := _list_live_bindings(connection, grant))
        ):
            return grant, live_bindings
    raise NotFound("this link is too old, or its binding has since been renewed or withdrawn")


def _is_link_used(grant: StoredGrant) -> bool:
    return str(grant.reminder_digest).startswith(USED_REMINDER_PREFIX)


def _list_live_bindings(connection: Connection, grant: StoredGrant) -> list[Binding]:
    return [
        binding
        for binding in binding_store.list_by_anchor(connection, grant.anchor, "", lifecycle.PAGE_SIZE)
        if binding.owner == grant.owner
    ]


def _hash_token(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
