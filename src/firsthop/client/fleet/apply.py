"""Creates a plan from an index's state, and sends its writes concurrently."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING

import msgspec

from firsthop.client.fleet.manifest import Manifest
from firsthop.client.fleet.plan import Plan, PlanStep, build_plan, index_bindings, list_revoked_types
from firsthop.core.errors import Problem, RateLimited, Reason, Unavailable
from firsthop.core.formatting import format_count
from firsthop.core.subjects import Subject

if TYPE_CHECKING:
    from firsthop.client.publisher import AsyncPublisher

_MAX_CONCURRENCY = 64
_MAX_REPORTED_FAILURES = 20
_EVIDENCE_REASONS = (Reason.EVIDENCE_NEEDED, Reason.EVIDENCE_UNREACHABLE)


async def fetch_plan(publisher: AsyncPublisher, manifest: Manifest, *, prune: bool, restore: bool) -> Plan:
    """Implement `AsyncPublisher.create_plan`."""
    status = await publisher.status()
    bindings = index_bindings(status)
    # A publish removes the subject's revoked bindings of other types from the status, but not the history.
    uncertain_subjects = {subject for subject, _ in bindings} & {
        entry.subject
        for entry in manifest.entries
        if (entry.subject, entry.terms.target_type) not in bindings
    }
    earlier_revocations: set[tuple[Subject, str]] = set()

    async def read_history(subject: Subject) -> None:
        receipts = await publisher.history(subject.name, subject_type=subject.type)
        earlier_revocations.update((subject, target_type) for target_type in list_revoked_types(receipts))

    await _run_concurrently(read_history, uncertain_subjects)
    return build_plan(
        manifest, status, bindings, earlier_revocations, time.time(), prune=prune, restore=restore
    )


class PlanExecutor:
    """Sends the writes of one `plan` through `publisher`, and calls `on_step` after each completed step."""

    def __init__(
        self, publisher: AsyncPublisher, plan: Plan, on_step: Callable[[PlanStep], object] | None
    ) -> None:
        self._publisher, self._plan, self._on_step = publisher, plan, on_step
        self._applied_count = 0
        self._failures: list[tuple[PlanStep, Problem]] = []
        self._evidence_errors: dict[Subject, Problem] = {}
        self._is_aborted = False

    async def run_plan(self) -> int:
        """Implement `AsyncPublisher.apply_plan`."""
        steps = [step for step in self._plan.steps if step.is_write]
        subject_groups = _group_by_subject(step for step in steps if step.action != "revoke")
        # One subject for each proof goes first, so that a missing proof costs one request and one claim.
        first_groups: dict[Subject, list[PlanStep]] = {}
        other_groups = []
        for group in subject_groups:
            if first_groups.setdefault(self._get_evidence_subject(group[0]), group) is not group:
                other_groups.append(group)
        await _run_concurrently(self._run_steps, first_groups.values())
        await _run_concurrently(self._run_steps, other_groups)
        # After a failure nothing is pruned: the binding that replaces a pruned one may be missing.
        if not (self._failures or self._evidence_errors):
            revocations = _group_by_subject(step for step in steps if step.action == "revoke")
            await _run_concurrently(self._run_steps, revocations)
        if self._failures or self._evidence_errors:
            raise self._build_error(len(steps))
        return self._applied_count

    def _get_evidence_subject(self, step: PlanStep) -> Subject:
        return step.subject if str(step.subject) in self._plan.delegated_subjects else step.subject.anchor

    async def _run_steps(self, steps: list[PlanStep]) -> None:
        """Run one subject's `steps` in order, because the index requires increasing sequence numbers."""
        for step in steps:
            evidence_subject = self._get_evidence_subject(step)
            if self._is_aborted or evidence_subject in self._evidence_errors:
                return
            try:
                await self._send_step(step)
            except Problem as problem:
                if problem.reason in _EVIDENCE_REASONS:
                    self._evidence_errors[evidence_subject] = problem
                else:
                    self._failures.append((step, problem))
                    self._is_aborted |= _affects_every_write(problem)
            else:
                self._applied_count += 1
                if self._on_step:
                    self._on_step(step)

    async def _send_step(self, step: PlanStep) -> None:
        publisher, name, subject_type = self._publisher, step.subject.name, step.subject.type
        if step.entry is None:
            await publisher.revoke(name, subject_type=subject_type, target_type=step.target_type)
            return
        if step.needs_publish:
            terms = msgspec.structs.asdict(step.entry.terms)
            await publisher.publish(
                name,
                subject_type=subject_type,
                list=step.entry.listed,
                unless_revoked=not self._plan.restore,
                **terms,
            )
        if step.needs_reactivation:
            await publisher.reactivate(name, subject_type=subject_type, target_type=step.target_type)

    def _build_error(self, write_count: int) -> Problem:
        missing_proofs = [
            {"subject": str(subject), "detail": problem.detail, "steps": problem.members.get("steps", [])}
            for subject, problem in sorted(self._evidence_errors.items(), key=lambda item: item[0].name)
        ]
        lines = [f"{self._applied_count} of {format_count(write_count, 'step', 'steps')} applied"]
        lines += [f"{proof['subject']}: {proof['detail']}" for proof in missing_proofs]
        lines += [
            f"{step.subject}: {problem.detail}" for step, problem in self._failures[:_MAX_REPORTED_FAILURES]
        ]
        first = [*(problem for _, problem in self._failures), *self._evidence_errors.values()][0]
        return type(first)(
            "\n".join(lines),
            reason=first.reason,
            retryAfter=first.members.get("retryAfter"),
            applied=self._applied_count,
            missingProofs=missing_proofs,
            failures=[
                {"subject": str(step.subject), "targetType": step.target_type, "problem": problem.document()}
                for step, problem in self._failures
            ],
        )


def _affects_every_write(problem: Problem) -> bool:
    if isinstance(problem, Unavailable | RateLimited):
        return problem.reason != Reason.QUOTA
    return problem.reason in (Reason.BARRED, Reason.CLOCK, Reason.BAD_SIGNATURE, Reason.KEY_CHANGED)


def _group_by_subject(steps: Iterable[PlanStep]) -> list[list[PlanStep]]:
    steps_by_subject = defaultdict(list)
    for step in steps:
        steps_by_subject[step.subject].append(step)
    return list(steps_by_subject.values())


async def _run_concurrently[T](function: Callable[[T], Awaitable[None]], items: Iterable[T]) -> None:
    """Await `function` for each of `items`. The first exception cancels the other calls, and is raised."""
    remaining_items = iter(items)

    async def run_worker() -> None:
        for item in remaining_items:
            await function(item)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(_MAX_CONCURRENCY):
                group.create_task(run_worker())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
