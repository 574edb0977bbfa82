"""Checks the first step of the publish page: parses the name, and previews the card. Nothing is stored."""

from typing import Any, Literal

import msgspec

from firsthop.core.errors import MalformedRequest, Problem, RateLimited, Reason
from firsthop.core.statements import normalize_target_url
from firsthop.core.subjects import Subject
from firsthop.descriptors.media_types import DID_DOCUMENT
from firsthop.web.http import Request, Response, Route, build_json_response, build_problem_response
from firsthop.web.pages.form_input import parse_pasted_subject
from firsthop.web.pages.remedies import REMEDIES
from firsthop.web.rate_limit import RateLimiter
from firsthop.web.services import WebServices

_MAX_ITEM_COUNT, _MAX_TEXT_LENGTH = 10, 300


class _CheckRequest(msgspec.Struct, rename="camel"):
    subject: str
    subject_type: Literal["domain", "agent-name", "email"]
    target_url: str | None = None


def create_route(services: WebServices) -> Route:
    """Return the route of POST /publish/check, which only this index's pages may call."""
    limiter = RateLimiter(services.index.limits.previews_per_minute, "previews")

    async def check_form(request: Request) -> Response:
        try:
            form = request.parse_json(_CheckRequest)
            subject = parse_pasted_subject(form.subject, form.subject_type)
            url = None if form.target_url is None else _parse_target_url(form.target_url)
        except Problem as problem:
            return build_problem_response(problem)
        result: dict[str, Any] = {"subject": subject.name, "subjectType": subject.type, "targetUrl": url}
        if url:
            try:
                limiter.consume_token(request.client)
                result["card"] = await _summarize_card(services, subject, url)
            except Problem as problem:
                result["problem"] = _redact_problem(problem)
        return build_json_response(result)

    return services.renderer.create_route("POST", "/publish/check", check_form)


def _parse_target_url(text: str) -> str:
    try:
        return normalize_target_url(text, "")
    except MalformedRequest as error:
        raise MalformedRequest(error.detail, reason=Reason.BAD_TARGET_URL) from None


async def _summarize_card(services: WebServices, subject: Subject, url: str) -> dict[str, Any]:
    fetched = await services.descriptor_reader.preview_descriptor(subject, url)
    descriptor, (entries, omitted_count) = fetched.descriptor, fetched.content
    if descriptor.media_type == DID_DOCUMENT:
        raise MalformedRequest(f"{url} is a DID document", reason=Reason.NOT_A_DESCRIPTOR)
    return {
        "targetType": descriptor.media_type,
        "name": descriptor.name[:_MAX_TEXT_LENGTH],
        "description": descriptor.description[:_MAX_TEXT_LENGTH],
        "endpoints": _truncate_texts([endpoint.url for endpoint in descriptor.endpoints]),
        "skills": _truncate_texts([entry["name"] for entry in entries]),
        "skillCount": len(entries) + omitted_count,
        "warnings": _truncate_texts(list(descriptor.warnings)),
    }


def _truncate_texts(texts: list[str]) -> list[str]:
    return [text[:_MAX_TEXT_LENGTH] for text in texts[:_MAX_ITEM_COUNT]]


def _redact_problem(problem: Problem) -> dict[str, Any]:
    """Return only the key of a remedy: the detail can quote the response, or name a private address."""
    if isinstance(problem, RateLimited):
        return {"code": problem.code, **problem.members}
    if problem.reason in (Reason.BLOCKED_ADDRESS, Reason.NXDOMAIN):
        return {"reason": Reason.NO_ADDRESS}
    return {"reason": problem.reason if problem.reason in REMEDIES else Reason.NOT_A_DESCRIPTOR}
