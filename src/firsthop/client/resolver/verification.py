"""Verifies a signed index's response, and optionally rechecks a binding against its subject's proof.

Only `recheck_authority` performs I/O.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from firsthop.client.descriptor_checks import Finding
from firsthop.client.resolver.candidates import BindingCandidate, match_response_subject
from firsthop.client.resolver.config import ResolverContext
from firsthop.client.resolver.http import prefix_error
from firsthop.client.resolver.results import Pointer
from firsthop.client.tracing import TraceSpan
from firsthop.core.errors import (
    MalformedRequest,
    NotFound,
    Problem,
    Reason,
    Revoked,
    Stale,
    Suspended,
    Unavailable,
    Unverifiable,
)
from firsthop.core.formatting import format_time
from firsthop.core.keys import PublicKey
from firsthop.core.limits import Limits
from firsthop.core.statements import Action, SignedStatement, validate_target_url, verify_statement
from firsthop.core.subjects import Subject
from firsthop.core.targets import ATTESTATION, Target, verify_target
from firsthop.evidence.model import Claim
from firsthop.evidence.providers import EvidenceProviders

_STATEMENT_FIELDS = ("method", "target_type", "target_url", "target_digest", "sequence", "successor")
"""The fields that must be equal in a target and its publish statement."""


class _Entry(msgspec.Struct):
    data: dict[str, Any]


class _Envelope(msgspec.Struct):
    entries: list[_Entry]


_decode_envelope = msgspec.json.Decoder(_Envelope).decode


def verify_lookup_response(
    body: bytes, index: str, pin: PublicKey, requested_subject: Subject, limits: Limits
) -> list[BindingCandidate]:
    """Return the candidates in `body`, verified under `pin`, whatever their status and validity period.

    Raises NotFound if there are none, and Unverifiable if any entry fails verification.
    """
    try:
        entries = _decode_envelope(body).entries
    except (ValueError, RecursionError) as error:
        detail = f"it is not an envelope of signed targets ({error})"
        raise Unverifiable(detail, reason=Reason.UNSIGNED) from None
    if not entries:
        raise NotFound(f"no binding for {requested_subject}")
    if len(entries) > 10 * limits.bindings_per_subject:
        raise Unverifiable(f"it has {len(entries)} targets for one subject", reason=Reason.MALFORMED)
    try:
        candidates = [_verify_entry(entry.data, index, pin, requested_subject) for entry in entries]
    except (MalformedRequest, RecursionError) as error:
        raise Unverifiable(str(error), reason=Reason.MALFORMED) from None
    if any(candidate.subject.type != candidates[0].subject.type for candidate in candidates):
        raise Unverifiable("it mixes agent-name and email targets", reason=Reason.WRONG_SUBJECT)
    return candidates


def select_usable_candidates(
    candidates: Sequence[BindingCandidate], now: float
) -> tuple[BindingCandidate, ...]:
    """Return the `candidates` that are active and valid at `now`. If none is, raise the newest's error."""
    errors = [
        _get_status_error(candidate.binding, now) if candidate.binding else None for candidate in candidates
    ]
    if errors[0] and all(errors):
        raise errors[0]
    return tuple([candidate for candidate, error in zip(candidates, errors, strict=True) if not error])


def _get_status_error(target: Target, now: float) -> Problem | None:
    not_before, expires_at = target.not_before, target.expires_at.timestamp()
    if target.status == "active" and not_before <= now < expires_at:
        return None
    label, successor = f"the binding of {target.subject}", target.successor
    successor_suffix = f"; its successor is {successor}" if successor else ""
    match target.status:
        case "revoked":
            return Revoked(f"{label} was revoked{successor_suffix}", successor=successor)
        case "suspended":
            return Suspended(f"{label} is suspended")
        case "unverifiable":
            return Unverifiable(f"the evidence for {label} is gone", reason=Reason.EVIDENCE_GONE)
        case "superseded":
            return Stale(f"{label} was superseded", reason=Reason.SUPERSEDED)
    if now < not_before:
        return Stale(f"{label} is not valid until {format_time(not_before)}", reason=Reason.NOT_YET_VALID)
    detail = f"{label} expired at {format_time(expires_at)}{successor_suffix}"
    return Stale(detail, reason=Reason.EXPIRED, successor=successor)


def _verify_entry(
    data: dict[str, Any], index: str, pin: PublicKey, requested_subject: Subject
) -> BindingCandidate:
    if not data.get("signatures"):
        raise Unverifiable("it is unsigned, although a key is pinned for this index", reason=Reason.UNSIGNED)
    target = verify_target(data, pin)
    subject = match_response_subject(requested_subject, target.subject, target.subject_type)
    checked = [Finding("index signature", index, f"valid under {pin.base64}, for this subject and time")]
    if target.statement is None and target.authority.type == ATTESTATION:
        validate_target_url(target.target_url, target.target_type)
        owner_statement, claim = None, "its operator attests the binding; the subject provided no evidence"
        ends_at = target.expires_at if target.expires_at < target.authority.expires_at else None
    else:
        publication = _verify_publish_statement(target, subject)
        checked.append(Finding("publisher's statement", publication.key, "signed, and matches the target"))
        owner_statement = _verify_owner_statement(target, subject, publication)
        if target.delegation is not None:
            detail = "authorizes the publisher for this subject"
            checked.append(Finding("delegation", owner_statement.key, detail))
        ends_at = publication.statement.expires_at
        claim = f"{owner_statement.key} provided {target.authority.type} evidence"
    is_self_certifying = owner_statement is not None and subject.name == owner_statement.key
    if is_self_certifying:
        checked.append(Finding("authority", subject.name, "the subject is the signing key"))
    return BindingCandidate(
        subject=subject,
        pointer=Pointer(target.method, target.target_type, target.target_url, target.target_digest),
        ttl=target.ttl,
        expires_at=target.expires_at.timestamp(),
        ends_at=ends_at,
        successor=target.successor,
        binding=target,
        owner_statement=owner_statement,
        checked=tuple(checked),
        asserted=() if is_self_certifying else (Finding("authority", index, claim),),
    )


def _verify_publish_statement(target: Target, subject: Subject) -> SignedStatement:
    publication = _verify_embedded_statement(target.statement, "publish", target, subject)
    statement = publication.statement
    for name in _STATEMENT_FIELDS:
        if getattr(statement, name) != getattr(target, name):
            raise _create_mismatch_error("publish", name.replace("_", " "))
    if publication.key != target.publisher.identifier:
        raise _create_mismatch_error("publish", "publisher")
    if statement.index != target.authority.issuer:
        raise _create_mismatch_error("publish", "index")
    if statement.ttl is not None and target.ttl > statement.ttl:
        raise _create_mismatch_error("publish", "ttl")
    if statement.valid_from and target.valid_from < statement.valid_from.replace(microsecond=0):
        raise _create_mismatch_error("publish", "start")
    return publication


def _verify_owner_statement(
    target: Target, subject: Subject, publication: SignedStatement
) -> SignedStatement:
    """Return the statement that the owner signed: the delegation of `target`, or else `publication`."""
    owner_statement = publication
    if target.delegation is not None:
        owner_statement = _verify_embedded_statement(target.delegation, "delegate", target, subject)
        if owner_statement.statement.delegate != publication.key:
            raise _create_mismatch_error("delegate", "publisher")
    if subject.name.startswith("did:key:z6Mk") and owner_statement.key != subject.name:
        detail = f"it was published by {owner_statement.key}, not by the subject"
        raise Unverifiable(detail, reason=Reason.WRONG_PUBLISHER)
    return owner_statement


def _verify_embedded_statement(
    token: str | None, action: Action, target: Target, subject: Subject
) -> SignedStatement:
    if token is None:
        detail = "it claims evidence, but has no statement by the publisher"
        raise Unverifiable(detail, reason=Reason.NO_STATEMENT)
    signed = verify_statement(token)
    if signed.statement.action != action:
        raise _create_mismatch_error(action, "action")
    if signed.subject != subject:
        raise _create_mismatch_error(action, "subject")
    if signed.statement.expires_at and target.expires_at > signed.statement.expires_at:
        raise _create_mismatch_error(action, "end date")
    return signed


def _create_mismatch_error(action: Action, field_name: str) -> Unverifiable:
    detail = f"the target and its {action} statement differ in the {field_name}"
    return Unverifiable(detail, reason=Reason.STATEMENT_MISMATCH)


async def recheck_authority(context: ResolverContext, candidate: BindingCandidate) -> Finding:
    """Check that the subject's own proof authorizes `candidate`, which a compromised index cannot forge.

    Raises Unverifiable if it does not or if there is no public proof, and Unavailable if the fetch fails.
    """
    subject, owner_statement = candidate.subject, candidate.owner_statement
    anchor = subject.anchor
    if anchor.type not in ("domain", "did"):
        raise _create_not_recheckable_error(f"the {subject.type} {subject.name} has no public proof")
    if owner_statement is None:
        raise _create_not_recheckable_error(f"no key of {subject} has signed its binding")
    key, statement = owner_statement.key, owner_statement.statement
    with TraceSpan("recheck", anchor.name):
        try:
            provider = EvidenceProviders(context.fetcher, context.limits).get_provider(subject)
            proof = await provider.check_claim(Claim(anchor, key, statement.index), context.clock())
        except MalformedRequest as error:
            raise _create_not_recheckable_error(error.detail) from None
        except Unavailable as error:
            raise prefix_error(error, f"the proof of {anchor} could not be rechecked") from None
        grant = proof.find_grant(key, statement.index)
        if grant is None:
            raise Unverifiable(
                f"the proof of {anchor} does not authorize the key of this binding. {proof.finding}",
                reason=Reason.NOT_ADMITTED,
            )
        if statement.sequence < grant.lowest_sequence:
            raise Unverifiable(
                f"the owner's statement has sequence {statement.sequence}, but the proof of {anchor} "
                f"requires at least {grant.lowest_sequence}",
                reason=Reason.BELOW_LOWEST_SEQUENCE,
            )
    return Finding("authority", anchor.name, f"{proof.evidence_url or 'the DID'} authorizes {key}")


def _create_not_recheckable_error(cause: str) -> Unverifiable:
    return Unverifiable(f"a recheck is required, but {cause}", reason=Reason.NOT_RECHECKABLE)
