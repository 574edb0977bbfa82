"""The console's bindings page: operator suspensions, and evidence that expires soon."""

from typing import Annotated, Literal

import msgspec

from firsthop.core.errors import MalformedRequest, NotFound, Problem, Stale
from firsthop.core.formatting import format_count
from firsthop.core.limits import DAY
from firsthop.core.subjects import Subject, SubjectType
from firsthop.web.http import Request, Response, Route
from firsthop.web.pages.auth import STATE_CHANGED_MESSAGE
from firsthop.web.pages.form_input import parse_pasted_subject
from firsthop.web.pages.parameters import Offset, parse_page_query
from firsthop.web.pages.sessions import Message, Session
from firsthop.web.services import WebServices

MAX_EXPIRING_ROWS = 200
EXPIRY_WARNING_DAYS = 5
"""Less than the remaining evidence lifetime of any domain whose daily recheck succeeds."""
_PAGE_SIZE = 50
_PATH = "/console/bindings"


class _BindingsQuery(msgspec.Struct):
    days: Annotated[int, msgspec.Meta(ge=1, le=365)] = EXPIRY_WARNING_DAYS
    offset: Offset = 0


class _SuspensionForm(msgspec.Struct):
    action: Literal["suspend", "reinstate"] = "suspend"
    subject: str = ""
    subject_type: SubjectType | None = None
    reason: str = ""
    include_names: bool = False
    shown_reason: str | None = None
    """Set by the button in a table row, and None for a typed subject."""
    offset: Offset = 0


class _BindingPages:
    def __init__(self, services: WebServices) -> None:
        self._services, self._auth, self._operator = services, services.console_auth, services.operator

    async def show_bindings(self, request: Request, session: Session) -> Response:
        return await self._render_page(session, parse_page_query(request, _BindingsQuery), _SuspensionForm())

    async def apply_action(self, request: Request, session: Session) -> Response:
        form = request.parse_form(_SuspensionForm)
        try:
            subject = parse_pasted_subject(form.subject, form.subject_type)
        except MalformedRequest as problem:
            return await self._render_page(session, _BindingsQuery(), form, problem, "subject")
        apply_form = self._suspend_subject if form.action == "suspend" else self._reinstate_subject
        try:
            message = await apply_form(subject, form)
        except Stale:
            message = STATE_CHANGED_MESSAGE
        except (MalformedRequest, NotFound) as problem:
            field = "subject" if isinstance(problem, NotFound) else "reason"
            return await self._render_page(session, _BindingsQuery(), form, problem, field)
        return self._auth.build_redirect(message, _PATH, offset=form.offset)

    async def _suspend_subject(self, subject: Subject, form: _SuspensionForm) -> Message:
        if count := await self._operator.suspend_subject(
            subject, form.reason, include_names=form.include_names
        ):
            return Message(f"{subject} is suspended, with {format_count(count, 'name', 'names')} under it.")
        if names := await self._operator.list_names_under(subject):
            name_count = format_count(len(names), "name", "names")
            return Message(f"{subject} is suspended. That does not include {name_count} under it.", "warning")
        return Message(f"{subject} is suspended.")

    async def _reinstate_subject(self, subject: Subject, form: _SuspensionForm) -> Message:
        try:
            await self._operator.reinstate_subject(
                subject, include_names=form.include_names, shown_reason=form.shown_reason
            )
        except NotFound:
            # A repeated request succeeds, but a mistyped subject must not.
            if form.shown_reason is None and not await self._operator.is_known_subject(subject):
                raise
        names = " or on any name under it" if form.include_names and subject.type == "domain" else ""
        return Message(f"You now have no suspension on {subject}{names}.")

    async def _render_page(
        self,
        session: Session,
        query: _BindingsQuery,
        form: _SuspensionForm,
        problem: Problem | None = None,
        invalid_field: str = "",
    ) -> Response:
        suspension_count = await self._operator.count_suspensions()
        offset = min(query.offset, max(suspension_count - 1, 0) // _PAGE_SIZE * _PAGE_SIZE)
        return self._services.renderer.render_page(
            "bindings",
            problem,
            session=session,
            form=form,
            invalid_field=invalid_field,
            days=query.days,
            offset=offset,
            page_size=_PAGE_SIZE,
            suspension_count=suspension_count,
            suspensions=await self._operator.list_suspensions(_PAGE_SIZE, offset),
            expiring=await self._operator.list_expiring_bindings(query.days * DAY, MAX_EXPIRING_ROWS),
            max_expiring_rows=MAX_EXPIRING_ROWS,
            day_options=(EXPIRY_WARNING_DAYS, self._services.index.limits.renewal_notice // DAY),
        )


def create_routes(services: WebServices) -> list[Route]:
    """Return the routes of /console/bindings."""
    auth, pages = services.console_auth, _BindingPages(services)
    return [
        auth.create_route("GET", _PATH, pages.show_bindings),
        auth.create_route("POST", _PATH, pages.apply_action),
    ]
