"""Verifies publishers' signed statements, fetches evidence when required, and dispatches them."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import msgspec

from firsthop.core.errors import (
    MalformedRequest,
    Problem,
    RateLimited,
    Reason,
    Stale,
    Unauthorized,
    Unavailable,
    Unverifiable,
)
from firsthop.core.formatting import format_time
from firsthop.core.listings import verify_listing_statement
from firsthop.core.reports import ControlReport, HistoryPage, RecheckReport, StatusReport, WriteResult
from firsthop.core.statements import SignedStatement, Submission, verify_statement
from firsthop.evidence.model import Claim, Proof
from firsthop.index.context import Index
from firsthop.index.evidence import EvidenceService
from firsthop.index.listings.admission import ListingChoice
from firsthop.index.registry import control, lifecycle, reports, restatement
from firsthop.index.registry.actions import apply_statement, discard_claim
from firsthop.index.registry.authorization import EvidenceCheck, EvidenceRequired, is_rechecked
from firsthop.index.registry.requested_recheck import apply_requested_recheck
from firsthop.index.registry.transaction import BatchWriter, Fingerprinter
from firsthop.index.registry.urgency import WITHDRAWAL_ACTIONS, FailureCounter, Urgency, classify_withdrawal
from firsthop.store import binding_store

_MAX_WRITE_ATTEMPTS = 3


class RegistryService:
    """The entry point for all publisher statements."""

    def __init__(self, index: Index, writer: BatchWriter, evidence: EvidenceService) -> None:
        self._index = index
        self._writer, self._evidence = writer, evidence
        self._fingerprinter = Fingerprinter(index)
        self._withdrawal_failures = FailureCounter()
        # Long catalogue operations can occupy every thread of the default executor.
        self._classifier_executor = ThreadPoolExecutor(2)

    async def submit_statement(
        self, submission: Submission, rate_limit_error: RateLimited | None = None
    ) -> WriteResult | StatusReport | HistoryPage | ControlReport | RecheckReport:
        """Return the report for a statement that changes no binding itself, or a committed write's result.

        Raises Unauthorized for an invalid signature, another index or insufficient evidence, Stale for
        clock skew or a replay, Unavailable if the evidence cannot be fetched, and any Problem of the
        action. `rate_limit_error` is raised unless the statement validly withdraws a live binding.
        """
        signed = self._verify_statement(submission.statement)
        index, action = self._index, signed.statement.action
        choice = ListingChoice(index.settings.listing_mode)
        if submission.listing is not None:
            listing_action = verify_listing_statement(submission.listing, signed).action
            choice = ListingChoice(choice.mode, listing_action, submission.listing)
        if action in WITHDRAWAL_ACTIONS:
            return await self._submit_withdrawal(signed, submission, rate_limit_error)
        if rate_limit_error:
            raise rate_limit_error
        if action == "status":
            return await index.db.run_read_transaction(
                reports.build_status_report, signed, self._fingerprinter, index.clock()
            )
        if action == "control":
            return await self._report_control(signed)
        if action == "recheck":
            return await self._recheck_proof(signed)
        if action == "history":
            return await index.db.run_read_transaction(reports.build_history, signed, self._fingerprinter)
        if action == "discard":
            return await self._writer.run_operation(partial(discard_claim, signed=signed))
        result = await self._write_statement(signed, submission, listing_choice=choice)
        if action == "erase":
            await asyncio.to_thread(index.db.truncate_wal)
        return result

    def _verify_statement(self, token: str) -> SignedStatement:
        try:
            signed = verify_statement(token)
        except Unverifiable as problem:
            raise Unauthorized(f"statement: {problem.detail}", reason=problem.reason) from None
        statement, index_url, now = signed.statement, self._index.identity.url, self._index.clock()
        if statement.index != index_url:
            raise Unauthorized(
                f"the statement is for the index {statement.index}, and this index is {index_url}",
                reason=Reason.OTHER_INDEX,
                indexUrl=index_url,
            )
        limits = self._index.limits
        max_skew_seconds = (
            limits.query_skew
            if statement.action in ("status", "history", "control", "recheck", "discard")
            else limits.statement_skew
        )
        if abs(statement.issued_at.timestamp() - now) > max_skew_seconds:
            raise Stale(
                f"issuedAt is over {max_skew_seconds} seconds from the index's time, "
                f"{format_time(now)}; check your clock",
                reason=Reason.CLOCK,
            )
        return signed

    async def _submit_withdrawal(
        self, signed: SignedStatement, submission: Submission, rate_limit_error: RateLimited | None
    ) -> WriteResult:
        is_urgent, evidence_check = await self._check_urgency(
            signed, submission.credential, bool(rate_limit_error)
        )
        if rate_limit_error and not is_urgent:
            raise rate_limit_error
        try:
            result = await self._write_statement(signed, submission, evidence_check, is_urgent=is_urgent)
        except Problem as problem:
            if is_urgent and problem.reason != Reason.DATABASE:
                self._withdrawal_failures.record_failure(signed.key)
            raise
        if signed.statement.action != "bar" or len(result.bindings) < lifecycle.PAGE_SIZE:
            return result
        rest = await restatement.finish_bar(self._writer, signed.key, result.bindings[-1].id)
        return WriteResult([*result.bindings, *rest.bindings], [*result.receipts, *rest.receipts])

    async def _check_urgency(
        self, signed: SignedStatement, credential: str | None, is_rate_limited: bool
    ) -> tuple[bool, EvidenceCheck | None]:
        """Return whether `signed` validly withdraws a live binding, and any evidence fetched to decide it."""

        def read_urgency() -> Urgency:
            with self._index.db.read() as connection:
                return classify_withdrawal(
                    connection, signed, bool(credential), self._fingerprinter, self._index.clock()
                )

        failures = self._withdrawal_failures
        if failures.is_exhausted(signed.key):
            return False, None
        urgency = await asyncio.get_running_loop().run_in_executor(self._classifier_executor, read_urgency)
        if urgency is not Urgency.NEEDS_EVIDENCE:
            return urgency is Urgency.URGENT, None
        claim = self._build_claim(signed)
        if is_rate_limited:
            # Anyone can cause this fetch, so count it before its result is known.
            if failures.is_exhausted(str(claim.anchor)):
                return False, None
            failures.record_failure(str(claim.anchor))
        check = await self._check_evidence(signed, credential)
        return isinstance(check.result, Proof) and bool(
            check.result.find_grant(claim.key, claim.index)
        ), check

    async def _write_statement(
        self,
        signed: SignedStatement,
        submission: Submission,
        evidence_check: EvidenceCheck | None = None,
        *,
        is_urgent: bool = False,
        listing_choice: ListingChoice | None = None,
    ) -> WriteResult:
        """Try the stored grants first, so that a retry or a revocation needs no network request."""
        credential = submission.credential
        if signed.subject and signed.subject.name == signed.key:
            evidence_check = await self._check_evidence(
                signed, credential
            )  # a did:key is verified without I/O
        for _ in range(_MAX_WRITE_ATTEMPTS):
            try:
                result = await self._writer.run_operation(
                    partial(
                        apply_statement,
                        signed=signed,
                        evidence_check=evidence_check,
                        has_credential=bool(credential),
                        listing_choice=listing_choice,
                        unless_revoked=submission.unless_revoked,
                        expected_binding=submission.expected_binding,
                    ),
                    is_urgent=is_urgent,
                )
            except EvidenceRequired:
                evidence_check = await self._check_evidence(signed, credential)
                continue
            if isinstance(result, WriteResult):
                return result
            assert evidence_check
            raise await self._build_evidence_error(signed, evidence_check)
        raise Unavailable("the evidence kept changing while it was read; try again", retryAfter=1)

    async def _report_control(self, signed: SignedStatement) -> ControlReport:
        """The report discloses a domain's names, so the key must be in the proof as it is now."""
        claim = self._build_rechecked_claim(signed)
        check = await self._check_evidence(signed, None)
        proof = check.result
        if not (isinstance(proof, Proof) and proof.find_grant(claim.key, claim.index)):
            raise await self._build_evidence_error(signed, check)
        report = await self._writer.run_operation(
            lambda transaction: control.build_control_report(
                transaction, signed, claim, proof, check.started_at
            )
        )
        await restatement.finish_anchor(self._index, self._writer, str(claim.anchor))
        return msgspec.structs.replace(report, replacement_steps=self._list_replacement_steps(claim, proof))

    async def _recheck_proof(self, signed: SignedStatement) -> RecheckReport:
        """Any key may ask, because an owner who withdraws a lost key has no authorized one."""
        claim = self._build_rechecked_claim(signed)
        check = await self._check_evidence(signed, None)
        report = await self._writer.run_operation(partial(apply_requested_recheck, claim=claim, check=check))
        await restatement.finish_anchor(self._index, self._writer, str(claim.anchor))
        return report

    def _build_rechecked_claim(self, signed: SignedStatement) -> Claim:
        claim = self._build_claim(signed)
        if not is_rechecked(claim.anchor):
            raise MalformedRequest(
                f"a {signed.statement.action} statement needs a domain's or a did:web's subject, "
                f"not {claim.anchor}"
            )
        return claim

    def _list_replacement_steps(self, claim: Claim, proof: Proof) -> list[dict[str, str]]:
        steps = control.list_replacement_steps(self._evidence.get_provider(claim.anchor), claim, proof)
        return [msgspec.structs.asdict(step) for step in steps]

    def _build_claim(self, signed: SignedStatement, credential: str | None = None) -> Claim:
        assert signed.subject
        return Claim(signed.subject.anchor, signed.key, signed.statement.index, credential)

    async def _check_evidence(self, signed: SignedStatement, credential: str | None) -> EvidenceCheck:
        claim, now = self._build_claim(signed, credential), self._index.clock()
        try:
            return EvidenceCheck(now, await self._evidence.get_provider(claim.anchor).check_claim(claim, now))
        except Unavailable as problem:
            return EvidenceCheck(now, problem)

    async def _build_evidence_error(self, signed: SignedStatement, evidence_check: EvidenceCheck) -> Problem:
        """Return an error with the result of `evidence_check` and the steps that would authorize the key."""
        claim, result = self._build_claim(signed), evidence_check.result
        steps = self._evidence.get_provider(claim.anchor).list_steps(
            claim, result if isinstance(result, Proof) else None
        )
        members: dict[str, Any] = {
            "subject": str(signed.subject),
            "key": signed.key,
            "steps": msgspec.to_builtins(steps),
            "findings": _list_findings(result),
        }
        if (
            isinstance(result, Proof)
            and is_rechecked(claim.anchor)
            and (other_keys := control.list_other_keys(claim, result))
        ):
            members |= {
                "otherKeys": other_keys,
                "replacementSteps": self._list_replacement_steps(claim, result),
            }
        # A mail provider may respond to the proof URL with a redirect, an HTML page or a 403.
        is_proof_absent = result.reason != Reason.DNS if isinstance(result, Problem) else not result.grants
        if signed.statement.subject_type == "agent-name" and self._evidence.can_send_mail and is_proof_absent:
            members["bareMeansEmail"] = not await self._index.db.run_read_transaction(
                binding_store.is_known_domain, claim.anchor.name
            )
        if isinstance(result, Problem):
            detail = f"could not check the evidence for {claim.anchor}: {result.detail}"
            return Unavailable(detail, reason=Reason.EVIDENCE_UNREACHABLE, **members)
        detail = result.finding or f"the evidence for {claim.anchor} does not admit this key"
        return Unauthorized(detail, reason=Reason.EVIDENCE_NEEDED, **members)


def _list_findings(result: Proof | Problem) -> list[str]:
    if isinstance(result, Problem):
        return list(result.members.get("findings", [result.detail]))
    return list(result.findings or filter(None, [result.finding]))
