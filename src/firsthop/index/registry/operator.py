"""Operator actions on bindings, shared by the command line and the console."""

import asyncio
from collections.abc import Callable
from functools import partial
from itertools import batched

from firsthop.core.errors import MalformedRequest, NotFound, Unauthorized
from firsthop.core.keys import parse_did_key
from firsthop.core.reports import BindingReport
from firsthop.core.subjects import Subject
from firsthop.index.context import Index
from firsthop.index.operator_actions import normalize_reason, require_shown_state
from firsthop.index.registry import lifecycle, withdrawal
from firsthop.index.registry.attestation import Attestation, apply_attestations
from firsthop.index.registry.reports import build_binding_report
from firsthop.index.registry.restatement import finish_bar
from firsthop.index.registry.transaction import BatchWriter, Fingerprinter, RegistryTransaction
from firsthop.store import binding_store, subject_state_store
from firsthop.store.binding_store import Binding
from firsthop.store.database import Connection
from firsthop.store.subject_state_store import SubjectState


class OperatorService:
    """Applies operator actions to `index`. A bare x@y is disambiguated as in a lookup."""

    def __init__(self, index: Index, writer: BatchWriter) -> None:
        self._index, self._writer = index, writer
        self._fingerprinter = Fingerprinter(index)

    async def get_binding_reports(self, subject: Subject) -> list[BindingReport]:
        """Return a report for each current binding of `subject`. Raises NotFound if there is none."""
        return await self._build_reports(
            lambda connection: _require_current_bindings(
                connection, binding_store.disambiguate_subject(connection, subject)
            )
        )

    async def list_expiring_bindings(self, within_seconds: float, limit: int) -> list[BindingReport]:
        """Return reports for up to `limit` bindings that expire in the next `within_seconds`."""
        return await self._build_reports(
            lambda connection: binding_store.list_expiring(
                connection, self._index.clock() + within_seconds, limit
            )
        )

    async def list_suspensions(self, limit: int, offset: int = 0) -> list[SubjectState]:
        """Return up to `limit` operator suspensions, after skipping `offset`."""
        return await self._index.db.run_read_transaction(subject_state_store.list_suspensions, limit, offset)

    async def count_suspensions(self) -> int:
        """Return the number of operator suspensions."""
        return await self._index.db.run_read_transaction(subject_state_store.count_suspensions)

    async def list_names_under(self, subject: Subject) -> list[Subject]:
        """Return the agent names, URIs and URNs under `subject`, which are none unless it is a domain."""
        if subject.type != "domain":
            return []
        return await self._index.db.run_read_transaction(binding_store.list_names_under_domain, subject.name)

    async def attest_binding(self, row: Attestation) -> list[BindingReport]:
        """Create or renew the attested binding `row`, even if revoked, and return the subject's reports.

        Raises Unauthorized if the subject has a proven binding, and MalformedRequest at the binding
        limit.
        """
        results = await self._writer.run_operation(
            lambda transaction: apply_attestations(transaction, [row], explicit=True)
        )
        if results["proven"]:
            raise Unauthorized(
                f"{row.subject} has a proven binding, which takes precedence over an attestation"
            )
        if results["full"]:
            raise MalformedRequest(f"{row.subject} has the maximum number of bindings; revoke one first")
        return await self.get_binding_reports(row.subject)

    async def suspend_subject(self, subject: Subject, reason: str, *, include_names: bool = False) -> int:
        """Suspend `subject` itself, so that the suspension also applies to new keys and new publishes.

        `reason` is appended to any earlier one. `include_names` also suspends `list_names_under(subject)`,
        and their number is returned. Raises MalformedRequest for an invalid `reason`, and NotFound if
        there is no binding to suspend.
        """
        if not (reason := normalize_reason(reason)):
            raise MalformedRequest("give a reason for the publisher")
        names = await self.list_names_under(subject) if include_names else []

        def suspend_named_subject(transaction: RegistryTransaction) -> None:
            typed_subject = binding_store.disambiguate_subject(transaction.connection, subject)
            # Require a binding, so that a mistyped subject is not reported as suspended.
            if not names and transaction.get_subject_state(typed_subject).suspension_reason is None:
                _require_current_bindings(transaction.connection, typed_subject)
            _set_suspensions(transaction, [typed_subject], reason)

        await self._writer.run_operation(suspend_named_subject, is_urgent=True)
        await self._set_suspensions_in_batches(names, reason)
        return len(names)

    async def reinstate_subject(
        self, subject: Subject, *, include_names: bool = False, shown_reason: str | None = None
    ) -> None:
        """End the operator's suspension of `subject` and, if `include_names`, of the names under it.

        Raises NotFound if there is none, and Stale if its reason is no longer `shown_reason`.
        """
        names = await self.list_names_under(subject) if include_names else []

        def reinstate_named_subject(transaction: RegistryTransaction) -> None:
            typed_subject = binding_store.disambiguate_subject(transaction.connection, subject)
            if reason := transaction.get_subject_state(typed_subject).suspension_reason:
                require_shown_state(shown_reason, reason, f"the suspension of {typed_subject}")
                _set_suspensions(transaction, [typed_subject], None)
            elif not names:
                raise NotFound(f"{typed_subject} is not suspended by the operator")

        await self._writer.run_operation(reinstate_named_subject)
        await self._set_suspensions_in_batches(names, None)

    async def is_known_subject(self, subject: Subject) -> bool:
        """Return whether `subject` has a current binding or was erased."""

        def read_is_known(connection: Connection) -> bool:
            typed_subject = binding_store.disambiguate_subject(connection, subject)
            return bool(
                binding_store.list_current(connection, typed_subject)
                or self._fingerprinter.get_subject_state(connection, typed_subject).is_erased
            )

        return await self._index.db.run_read_transaction(read_is_known)

    async def revoke_bindings(self, subject: Subject, target_type: str | None = None) -> int:
        """Revoke the bindings of `subject`, or only that of `target_type`, and return how many were live.

        Raises NotFound if no binding matches.
        """

        def revoke_selected(transaction: RegistryTransaction) -> int:
            current_bindings = _require_current_bindings(
                transaction.connection, binding_store.disambiguate_subject(transaction.connection, subject)
            )
            selected = [
                binding for binding in current_bindings if target_type in (None, binding.target.target_type)
            ]
            if not selected:
                raise NotFound(f"{subject} has no binding of type {target_type}")
            return len(
                [
                    lifecycle.revoke_binding(transaction, binding, "operator", note="by the operator")
                    for binding in selected
                    if binding.is_live
                ]
            )

        return await self._writer.run_operation(revoke_selected, is_urgent=True)

    async def erase_subject(self, subject: Subject) -> None:
        """Erase `subject` and its history. This also unpins a platform subject from its account."""
        await self._writer.run_operation(
            lambda transaction: withdrawal.erase_subject(
                transaction, binding_store.disambiguate_subject(transaction.connection, subject), "operator"
            )
        )
        await asyncio.to_thread(self._index.db.truncate_wal)

    async def bar_key(self, did: str) -> int:
        """Bar the key `did` and return the number of its bindings. Raises MalformedRequest if invalid."""
        key = parse_did_key(did.strip()).did
        page = await self._writer.run_operation(
            lambda transaction: withdrawal.bar_key(transaction, key), is_urgent=True
        )
        if len(page) < lifecycle.PAGE_SIZE:
            return len(page)
        return len(page) + len((await finish_bar(self._writer, key, page[-1].target.id)).bindings)

    async def _set_suspensions_in_batches(self, subjects: list[Subject], reason: str | None) -> None:
        for batch in batched(subjects, lifecycle.PAGE_SIZE, strict=False):
            await self._writer.run_operation(partial(_set_suspensions, subjects=list(batch), reason=reason))

    async def _build_reports(
        self, read_bindings: Callable[[Connection], list[Binding]]
    ) -> list[BindingReport]:
        now = self._index.clock()
        return await self._index.db.run_read_transaction(
            lambda connection: [
                build_binding_report(connection, binding, self._fingerprinter, now)
                for binding in read_bindings(connection)
            ]
        )


def _require_current_bindings(connection: Connection, subject: Subject) -> list[Binding]:
    bindings = binding_store.list_current(connection, subject)
    if not bindings:
        raise NotFound(f"no binding for {subject}")
    return bindings


def _set_suspensions(transaction: RegistryTransaction, subjects: list[Subject], reason: str | None) -> None:
    """Suspend `subjects` for `reason`, or reinstate them if it is None. A repeated call changes nothing."""
    event = "suspended-by-operator" if reason else "reinstated-by-operator"
    for subject in subjects:
        state = transaction.get_subject_state(subject)
        reasons = reason and _append_reason(state.suspension_reason, reason)
        if reasons == state.suspension_reason:
            continue
        bindings = binding_store.list_current(transaction.connection, subject)
        # An erased subject's name must not be stored again.
        stored_subject = None if state.is_erased and not bindings else subject
        transaction.update_subject_state(
            subject,
            suspended_subject=str(stored_subject) if reason and stored_subject else None,
            suspension_reason=reasons,
        )
        if not [
            lifecycle.refresh_binding(transaction, binding, event, reason)
            for binding in bindings
            if binding.is_live
        ]:
            transaction.log_event(event, stored_subject, note=reason)


def _append_reason(reasons: str | None, reason: str) -> str:
    if reasons is None:
        return reason
    is_repeated = f"; {reason}; " in f"; {reasons}; "
    return reasons if is_repeated else f"{reasons}; {reason}"
