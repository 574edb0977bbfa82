"""Compares a manifest with a key's bindings at an index, without I/O."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, Literal, get_args

import msgspec

from firsthop.client.fleet.manifest import BindingTerms, Manifest, ManifestEntry, create_manifest_error
from firsthop.core.errors import MalformedRequest
from firsthop.core.formatting import format_time
from firsthop.core.receipts import Receipt
from firsthop.core.reports import BindingReport, EventRecord, StatusReport
from firsthop.core.statements import verify_statement
from firsthop.core.subjects import Subject, parse_subject

PlanAction = Literal["create", "change", "restore", "revoke", "skip", "unchanged"]
type BindingKey = tuple[Subject, str]


class PlanStep(msgspec.Struct, frozen=True, kw_only=True):
    """What `Publisher.apply_plan` will do to one binding."""

    action: PlanAction
    subject: Subject
    target_type: str
    target_url: str
    detail: str = ""
    """What differs, or why the binding is skipped."""
    entry: ManifestEntry | None = None
    """None if `action` is "revoke"."""
    is_live: bool = False
    """Whether the binding already resolves, with the terms of `entry`."""
    needs_publish: bool = False
    needs_reactivation: bool = False

    @property
    def is_write(self) -> bool:
        """Whether the step changes the index."""
        return self.action not in ("skip", "unchanged")


class Plan(msgspec.Struct, frozen=True):
    """The steps that make an index match a manifest: one for each entry, then one for each pruned binding."""

    steps: tuple[PlanStep, ...]
    delegated_subjects: frozenset[str]
    """The subjects that the key may write without a proof of its own."""
    restore: bool
    """Whether the steps may end a revocation. The index enforces this, also for other keys' revocations."""

    def count_steps(self) -> dict[str, int]:
        """Return the number of steps with each action."""
        return {action: sum(step.action == action for step in self.steps) for action in get_args(PlanAction)}

    def to_document(self) -> dict[str, Any]:
        """Return the members that `apply --json` prints."""
        steps = [
            {
                "action": step.action,
                "subject": step.subject.name,
                "subjectType": step.subject.type,
                "targetType": step.target_type,
                "targetUrl": step.target_url,
                "detail": step.detail,
            }
            for step in self.steps
        ]
        return {"counts": self.count_steps(), "plan": steps}


def index_bindings(status: StatusReport) -> dict[BindingKey, BindingReport]:
    """Return the bindings in `status` by subject and target type, without pending claims."""
    return {
        (parse_subject(report.subject, report.subject_type), report.target_type): report
        for report in status.bindings
        if report.status not in ("pending", "superseded")
    }


def list_revoked_types(receipts: Iterable[Receipt]) -> set[str]:
    """Return the target types that were revoked, and not published again, in one subject's `receipts`."""
    revoked_types: set[str] = set()
    for receipt in receipts:
        event = msgspec.json.decode(receipt.record, type=EventRecord)
        if event.event == "published":
            revoked_types.discard(str(event.target_type))
        elif event.status == "revoked" and event.target_type:
            revoked_types.add(event.target_type)
    return revoked_types


def build_plan(
    manifest: Manifest,
    status: StatusReport,
    bindings: Mapping[BindingKey, BindingReport],
    earlier_revocations: set[BindingKey],
    now: float,
    *,
    prune: bool,
    restore: bool,
) -> Plan:
    """Return the plan for `manifest`, given the key's `bindings` and those that only its history shows.

    Raises MalformedRequest if an entry is ambiguous, or would be published after its expiry.
    """
    steps, errors = [], []
    bound_subjects = {subject for subject, _ in bindings}
    for entry in manifest.entries:
        key = entry.subject, entry.terms.target_type
        try:
            _check_subject_type(entry, bound_subjects)
            steps.append(_plan_entry(entry, bindings.get(key), key in earlier_revocations, now, restore))
        except MalformedRequest as error:
            errors.append(f"{entry}: {error.detail}")
    if errors:
        raise create_manifest_error(errors)
    if prune:
        steps += _plan_revocations(manifest, bindings, status.key)
    delegated_subjects = frozenset(
        report.subject
        for report in status.delegations
        if report.delegate == status.key and report.status == "active"
    )
    return Plan(tuple(steps), delegated_subjects, restore)


def _check_subject_type(entry: ManifestEntry, bound_subjects: set[Subject]) -> None:
    if entry.has_implicit_type and entry.subject.with_type("email") in bound_subjects:
        raise MalformedRequest(
            'this key published it as an email; set subject_type to "email" or "agent-name"'
        )


def _plan_entry(
    entry: ManifestEntry, current: BindingReport | None, was_revoked: bool, now: float, restore: bool
) -> PlanStep:
    terms = entry.terms
    status = current.status if current else "revoked" if was_revoked else None
    differences = _list_differences(_get_signed_terms(current), terms) if current else []
    has_expired = terms.expires_at is not None and terms.expires_at.timestamp() <= now
    is_live = bool(current and current.live and not differences)
    if current and entry.listed not in (None, is_listed := current.listing is not None):
        differences.append(f"list: {str(is_listed).lower()} → {str(entry.listed).lower()}")
    needs_publish = bool(differences) or status not in ("active", "suspended")
    action: PlanAction
    if status in ("suspended", "revoked") and not restore:
        action, details = "skip", [f"it is {status}; --restore ends that"]
    elif has_expired:
        if not current or (differences and status != "expired"):
            raise MalformedRequest(f"expires_at, {_format_value(terms.expires_at)}, has passed")
        action, details = "skip", ["its expires_at has passed"]
    elif status is None:
        action, details = "create", ["listed"] if entry.listed else []
    elif status == "active":
        action, details = "change" if differences else "unchanged", differences
    else:
        action = "restore" if status in ("suspended", "revoked") else "change"
        details = [f"it is {status}", *differences]
    return PlanStep(
        action=action,
        subject=entry.subject,
        target_type=terms.target_type,
        target_url=terms.target,
        detail="; ".join(details),
        entry=entry,
        is_live=is_live,
        needs_publish=needs_publish,
        needs_reactivation=status == "suspended",
    )


def _get_signed_terms(report: BindingReport) -> BindingTerms:
    """Read the statement, because the target has the index's defaults and the evidence's expiry."""
    statement = verify_statement(str(report.target and report.target.statement)).statement
    return BindingTerms(
        target=str(statement.target_url),
        target_type=str(statement.target_type),
        method=statement.method,
        target_digest=statement.target_digest,
        ttl=statement.ttl,
        valid_from=statement.valid_from,
        expires_at=statement.expires_at,
        successor=statement.successor,
    )


def _list_differences(current: BindingTerms, expected: BindingTerms) -> list[str]:
    return [
        f"{name}: {_format_value(getattr(current, name))} → {_format_value(getattr(expected, name))}"
        for name in BindingTerms.__struct_fields__
        if getattr(current, name) != getattr(expected, name)
    ]


def _format_value(value: object) -> str:
    return format_time(value) if isinstance(value, datetime) else "unset" if value is None else str(value)


def _plan_revocations(
    manifest: Manifest, bindings: Mapping[BindingKey, BindingReport], key: str
) -> list[PlanStep]:
    domains = manifest.domains
    retained_keys = {(entry.subject, entry.terms.target_type) for entry in manifest.entries}
    steps = [
        PlanStep(
            action="revoke",
            subject=subject,
            target_type=target_type,
            target_url=report.target_url,
        )
        for (subject, target_type), report in bindings.items()
        if (subject, target_type) not in retained_keys
        and subject.has_direct_path
        and subject.anchor.name in domains
        and report.status != "revoked"
        # An owner's status also has the bindings of its delegates.
        and report.target
        and report.target.publisher.identifier == key
    ]
    return sorted(steps, key=lambda step: (step.subject.name, step.target_type))
