"""Retains the URLs that erased subjects had withdrawn, by domain, so that catalogue entries stay hidden.

A reader has only a URL and its hosting domain, so the key is a keyed hash of these, without the subject.
"""

from firsthop.core.statements import to_comparable_url
from firsthop.core.subjects import Subject
from firsthop.index.registry.revocation_check import find_withdrawal
from firsthop.index.registry.transaction import Fingerprinter, RegistryTransaction
from firsthop.store import binding_store, erased_withdrawal_store, withdrawn_target_store
from firsthop.store.database import Connection
from firsthop.store.erased_withdrawal_store import ErasedWithdrawal


def retain_withdrawn_urls(transaction: RegistryTransaction, subject: Subject) -> None:
    """Store the withdrawn URLs of `subject` under the domain that proves it. Call it before the erasure."""
    anchor, connection, fingerprinter = subject.anchor, transaction.connection, transaction.fingerprinter
    if anchor.type != "domain" or anchor == subject:  # `find_withdrawal` covers an erased domain.
        return
    bindings = binding_store.list_all_by_subject(connection, [subject.name])
    targets = sorted(
        (binding.target.id, to_comparable_url(binding.target.target_url)) for binding in bindings
    )
    for url, latest_id in {url: binding_id for binding_id, url in targets}.items():
        key = _compute_key(fingerprinter, anchor.name, url)
        if withdrawal := find_withdrawal(connection, fingerprinter, subject, url):
            row = ErasedWithdrawal(latest_id, withdrawal.status, 0)
            erased_withdrawal_store.save_withdrawal(connection, key, row)
        elif not is_url_withdrawn(connection, fingerprinter, anchor.name, url):
            # The erasure redacts the later binding that may have ended a previous withdrawal.
            erased_withdrawal_store.save_withdrawal(connection, key, None)


def is_url_withdrawn(connection: Connection, fingerprinter: Fingerprinter, domain: str, url: str) -> bool:
    """Return whether an erased subject under `domain` had withdrawn `url`, and no newer binding has it."""
    row = erased_withdrawal_store.get_withdrawal(connection, _compute_key(fingerprinter, domain, url))
    return row is not None and not withdrawn_target_store.has_later_binding(
        connection, domain, url, row.binding_id
    )


def _compute_key(fingerprinter: Fingerprinter, domain: str, url: str) -> tuple[bytes, bytes]:
    return fingerprinter("anchor", domain), fingerprinter("anchor target", domain, to_comparable_url(url))
