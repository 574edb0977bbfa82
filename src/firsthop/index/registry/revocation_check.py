"""Decides whether a URL is a withdrawn target of a subject, and signs that for the revocation check.

A withdrawal lasts until the same URL is published or reactivated, or the subject passes to a new owner.
An operator's suspension applies to every URL that the subject has had, under any owner.
"""

from collections.abc import Sequence

from firsthop.core.errors import MalformedRequest
from firsthop.core.formatting import to_utc_datetime
from firsthop.core.statements import to_comparable_url
from firsthop.core.subjects import Subject, parse_subject
from firsthop.core.targets import (
    RevocationCheckRequest,
    RevocationCheckResponse,
    Withdrawal,
    WithdrawnStatus,
    sign_notice,
)
from firsthop.index.context import Index
from firsthop.index.identity import require_recovery_complete
from firsthop.index.registry.lifecycle import replace_target_fields
from firsthop.index.registry.ownership import get_ownership
from firsthop.index.registry.transaction import Fingerprinter, RegistryTransaction
from firsthop.store import binding_store, erased_withdrawal_store
from firsthop.store.binding_store import Binding, Role
from firsthop.store.database import Connection
from firsthop.store.erased_withdrawal_store import ErasedWithdrawal


class RevocationChecker:
    """Answers revocation checks from the database of `index`."""

    def __init__(self, index: Index) -> None:
        self._index, self._fingerprinter = index, Fingerprinter(index)

    async def get_signed_response(self, request: RevocationCheckRequest) -> bytes:
        """Return the signed response to `request`. A live target and an unknown one get the same response.

        Raises MalformedRequest for a subject with no direct path, and Unavailable during a recovery.
        """
        subjects = [parse_subject(target.subject, target.subject_type) for target in request.targets]
        for subject in subjects:
            if not subject.has_direct_path:
                raise MalformedRequest(f"the {subject.type} {subject.name} has no direct path: use /resolve")
        return await self._index.db.run_read_transaction(self._sign_response, request, subjects)

    def _sign_response(
        self, connection: Connection, request: RevocationCheckRequest, subjects: list[Subject]
    ) -> bytes:
        identity = self._index.read_identity(connection)
        require_recovery_complete(identity)
        response = RevocationCheckResponse(
            request=request,
            position=max(binding_store.get_last_revision(connection), identity.feed_start),
            withdrawals=[
                find_withdrawal(connection, self._fingerprinter, subject, target.target_url)
                for subject, target in zip(subjects, request.targets, strict=True)
            ],
            issued_at=to_utc_datetime(self._index.clock()),
        )
        return sign_notice(response, identity.keys)


def find_withdrawal(
    connection: Connection, fingerprinter: Fingerprinter, subject: Subject, url: str
) -> Withdrawal | None:
    """Return the withdrawal of `url` as a target of `subject`, or None if it is live or unknown."""
    if "\0" in url:  # No stored URL has one, and PostgreSQL rejects the parameter.
        return None
    latest_binding = binding_store.get_latest_by_url(connection, subject, url)
    if latest_binding is None:
        status = _find_erased_status(connection, fingerprinter, subject, url)
        return Withdrawal(status) if status else None
    binding = find_withdrawn_binding(connection, fingerprinter, latest_binding)
    if binding is None:
        return None
    return Withdrawal("suspended") if binding.is_live else Withdrawal("revoked", binding.target.successor)


def find_withdrawn_binding(
    connection: Connection, fingerprinter: Fingerprinter, latest_binding: Binding
) -> Binding | None:
    """Return the binding that withdraws the URL of `latest_binding`, the subject's last one to that URL."""
    subject = latest_binding.subject
    binding = _select_withdrawn_binding(latest_binding, binding_store.list_current(connection, subject))
    if binding and _is_from_current_owner(connection, fingerprinter, subject, binding.target.id):
        return binding
    if latest_binding.target.status != "active" and _is_operator_suspended(
        connection, fingerprinter, subject
    ):
        return replace_target_fields(latest_binding, status="suspended")
    return None


def retain_withdrawals(transaction: RegistryTransaction, subject: Subject) -> None:
    """Store the withdrawn targets of `subject` under keyed hashes. Call it before erasing `subject`."""
    if not subject.has_direct_path:
        return
    connection = transaction.connection
    bindings = binding_store.list_all_by_subject(connection, [subject.name])
    current_bindings = binding_store.list_current(connection, subject)
    is_operator_suspended = _is_operator_suspended(connection, transaction.fingerprinter, subject)
    latest_by_url = {
        to_comparable_url(binding.target.target_url): binding
        for binding in sorted(bindings, key=lambda binding: binding.target.id)
        if binding.target.subject_type == subject.type
    }
    for url, latest_binding in latest_by_url.items():
        withdrawal = None
        if binding := _select_withdrawn_binding(latest_binding, current_bindings):
            by_operator = binding.is_live and binding.suspended_by == Role.NOBODY
            status: WithdrawnStatus = "suspended" if binding.is_live else "revoked"
            withdrawal = ErasedWithdrawal(binding.target.id, status, int(by_operator))
        elif is_operator_suspended:
            withdrawal = ErasedWithdrawal(latest_binding.target.id, "suspended", 1)
        key = _compute_key(transaction.fingerprinter, subject, url)
        erased_withdrawal_store.save_withdrawal(connection, key, withdrawal)


def _select_withdrawn_binding(latest_binding: Binding, current_bindings: Sequence[Binding]) -> Binding | None:
    url = to_comparable_url(latest_binding.target.target_url)
    same_url = [
        binding for binding in current_bindings if to_comparable_url(binding.target.target_url) == url
    ]
    if any(binding.target.status == "active" for binding in same_url):
        return None
    for binding in (*same_url, latest_binding):
        if binding.target.status in ("revoked", "suspended"):
            return binding
    # A publish during a suspension supersedes the suspended URL, which must not make that URL usable.
    for binding in current_bindings:
        if binding.is_live and binding.target.target_type == latest_binding.target.target_type:
            return binding if binding.target.status == "suspended" else None
    # No live binding replaces it, so a suspension that it had when it was superseded still applies.
    return replace_target_fields(latest_binding, status="suspended") if latest_binding.suspended_by else None


def _is_operator_suspended(connection: Connection, fingerprinter: Fingerprinter, subject: Subject) -> bool:
    return fingerprinter.get_subject_state(connection, subject).suspension_reason is not None


def _find_erased_status(
    connection: Connection, fingerprinter: Fingerprinter, subject: Subject, url: str
) -> WithdrawnStatus | None:
    state = fingerprinter.get_subject_state(connection, subject)
    is_suspended, key = state.suspension_reason is not None, _compute_key(fingerprinter, subject, url)
    withdrawal = erased_withdrawal_store.get_withdrawal(connection, key)
    if withdrawal is None:
        # Release 0.1.0 erased the URLs of a suspended subject, so the suspension must apply to every URL.
        is_erased_suspension = is_suspended and state.suspended_subject is None
        if is_erased_suspension and not erased_withdrawal_store.has_withdrawals(connection, key[0]):
            return "suspended"
        return None
    if not withdrawal.by_operator and _is_from_current_owner(
        connection, fingerprinter, subject, withdrawal.binding_id
    ):
        return withdrawal.status
    return "suspended" if is_suspended else None


def _is_from_current_owner(
    connection: Connection, fingerprinter: Fingerprinter, subject: Subject, binding_id: str
) -> bool:
    return binding_id >= get_ownership(connection, fingerprinter, subject).first_binding_id


def _compute_key(fingerprinter: Fingerprinter, subject: Subject, url: str) -> tuple[bytes, bytes]:
    target_fingerprint = fingerprinter("target", subject.type, subject.name, to_comparable_url(url))
    return fingerprinter.hash_subject(subject), target_fingerprint
