"""Exact lookup. Every request reads the database, so no worker serves a revoked binding."""

from collections.abc import Sequence
from typing import Any

from firsthop.core.errors import NotFound, Problem, Reason, Revoked, Stale, Suspended, Unverifiable
from firsthop.core.formatting import format_time
from firsthop.core.statements import to_comparable_url
from firsthop.core.subjects import Subject, parse_subject
from firsthop.core.targets import ResolveRequest, Target, decode_stored_target
from firsthop.index.context import Index
from firsthop.index.identity import require_recovery_complete
from firsthop.index.registry.revocation_check import find_withdrawn_binding
from firsthop.index.registry.transaction import Fingerprinter, sign_target
from firsthop.store import binding_store
from firsthop.store.binding_store import Binding, CurrentBindingRow
from firsthop.store.database import Connection, Row


class BindingLookup:
    """Resolves a subject to its signed entries in `index`."""

    def __init__(self, index: Index) -> None:
        self._index, self._clock = index, index.clock
        self._query_bindings = index.db.create_lookup(binding_store.CURRENT_BINDINGS_QUERY)
        self._query_known_domain = index.db.create_lookup(binding_store.KNOWN_DOMAIN_QUERY)

    async def get_entries(self, request: ResolveRequest) -> list[bytes]:
        """Return the signed entries of the usable bindings that match `request`, last published first.

        If there are none, raises NotFound, Revoked, Suspended, Unverifiable or Stale. Raises
        MalformedRequest for an invalid identity, and Unavailable while a recovery is pending.
        """
        identity = self._index.identity
        require_recovery_complete(identity)
        subject = parse_subject(request.identity, request.identity_type)
        rows = await self._query_bindings(subject.name)
        if subject.bare and await self._is_email_subject(subject, rows):
            subject = subject.with_type("email")
        if len(rows) > 1:
            rows = sorted(rows, key=lambda row: CurrentBindingRow._make(row).id, reverse=True)
        now, methods = self._clock(), request.accepted_methods
        usable, unusable = [], []
        for _, subject_type, status, not_before, expires_at, epoch, _, method, entry in rows:
            if subject_type != subject.type or (methods and method not in methods):
                continue
            if status != "active" or now < not_before or now >= expires_at:
                unusable.append(entry)
            elif epoch >= identity.epoch:
                usable.append(entry)
            else:  # the keys or URL changed, and resign_bindings has not reached this entry
                usable.append(sign_target(decode_stored_target(entry), identity)[1])
        if request.check_target:
            await self._check_not_withdrawn(subject, request.check_target, usable, rows)
        if not usable:
            raise _build_lookup_error(
                subject, [decode_stored_target(entry) for entry in unusable], now, bool(methods)
            )
        return usable[: request.max_results]

    async def _is_email_subject(self, subject: Subject, rows: Sequence[Row]) -> bool:
        for row in rows:
            if CurrentBindingRow._make(row).subject_type == "agent-name":
                return False  # an agent-name binding implies a known domain
        return bool(rows) and not await self._query_known_domain(str(subject.domain))

    async def _check_not_withdrawn(
        self, subject: Subject, url: str, usable: list[bytes], rows: Sequence[Row]
    ) -> None:
        live_urls = [to_comparable_url(decode_stored_target(entry).target_url) for entry in usable]
        if not rows or "\0" in url or to_comparable_url(url) in live_urls:
            return
        if binding := await self._index.db.run_read_transaction(self._find_withdrawn_binding, subject, url):
            raise _build_lookup_error(subject, [binding.target], self._clock(), False)

    def _find_withdrawn_binding(self, connection: Connection, subject: Subject, url: str) -> Binding | None:
        binding = binding_store.get_latest_by_url(connection, subject, url)
        return binding and find_withdrawn_binding(connection, Fingerprinter(self._index), binding)


def _build_lookup_error(
    subject: Subject, targets: list[Target], now: float, has_method_filter: bool
) -> Problem:
    if not targets:
        return NotFound(f"no binding for {subject}" + " with one of acceptedMethods" * has_method_filter)
    target = targets[0]
    members: dict[str, Any] = {
        "subject": subject.name,
        "subjectType": subject.type,
        "successor": target.successor,
        "targets": [
            {
                "id": listed_target.id,
                "status": listed_target.status,
                "targetType": listed_target.target_type,
                "targetUrl": listed_target.target_url,
                "revision": listed_target.revision,
            }
            for listed_target in targets
        ],
    }
    successor_suffix = f"; its successor is {target.successor}" if target.successor else ""
    if target.status == "revoked":
        return Revoked(f"the binding of {subject} was revoked{successor_suffix}", **members)
    members["successor"] = None if target.status in ("suspended", "unverifiable") else target.successor
    if target.status == "suspended":
        return Suspended(f"the binding of {subject} is suspended", **members)
    if target.status == "unverifiable":
        return Unverifiable(
            f"the evidence for the binding of {subject} is gone", reason=Reason.EVIDENCE_GONE, **members
        )
    if target.status == "active" and now < target.not_before:
        start = format_time(target.valid_from)
        return Stale(
            f"the binding of {subject} is not valid until {start}", reason=Reason.NOT_YET_VALID, **members
        )
    end = format_time(target.expires_at)
    return Stale(
        f"the binding of {subject} expired at {end}{successor_suffix}", reason=Reason.EXPIRED, **members
    )
