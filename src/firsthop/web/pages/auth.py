"""Console authentication: sign-in, sign-out, CSRF protection, and the delivery of one-time messages."""

import hmac
from collections.abc import Awaitable, Callable
from typing import Literal
from urllib.parse import parse_qsl, urlencode

import msgspec

from firsthop.core.errors import Problem, Reason, Unauthorized
from firsthop.index.operator_tokens import OperatorTokens
from firsthop.web.http import Request, Response, Route
from firsthop.web.pages.remedies import REMEDIES
from firsthop.web.pages.rendering import PageRenderer
from firsthop.web.pages.sessions import Header, Message, Session, SessionManager

STATE_CHANGED_MESSAGE = Message(REMEDIES[Reason.STATE_CHANGED].text, "warning")
_HOME_PATH = "/console"


class _AuthForm(msgspec.Struct):
    csrf: str = ""
    token: str = ""
    destination: str = ""
    """The path and query of the page to open after signing in."""


class ConsoleAuth:
    """Adds session and CSRF checks to the console routes."""

    def __init__(self, renderer: PageRenderer, sessions: SessionManager, tokens: OperatorTokens) -> None:
        self._renderer, self._sessions, self._tokens = renderer, sessions, tokens
        self._page_paths = set[str]()

    def create_route(
        self,
        method: Literal["GET", "POST"],
        path: str,
        handler: Callable[[Request, Session], Awaitable[Response]],
    ) -> Route:
        """Return a route that calls `handler` only with a valid session and, for POST, its CSRF token."""
        self._page_paths.add(path)

        async def handle_page(request: Request) -> Response:
            message = self._sessions.find_message(request)
            if session := await self._sessions.find_session(request):
                session.message = message
                try:
                    response = await handler(request, session)
                except Problem as problem:
                    response = self._renderer.render_error(problem)
            else:
                error = None if path == _HOME_PATH else _create_signed_out_error("sign in to open this page")
                response = await self._render_sign_in(f"{path}?{request.scope.query_string}", error, message)
            return _add_headers(response, self._sessions.build_message_header(None)) if message else response

        async def handle_form(request: Request) -> Response:
            if session := await self._sessions.find_session(request):
                _require_csrf_token(request, session)
                return await handler(request, session)
            return await self._render_sign_in(
                path, _create_signed_out_error("you are not signed in, so nothing was done")
            )

        return self._renderer.create_route(method, path, handle_page if method == "GET" else handle_form)

    def create_session_routes(self) -> list[Route]:
        """Return the sign-in and sign-out routes."""
        return [
            self._renderer.create_route("POST", _HOME_PATH, self._sign_in),
            self._renderer.create_route("POST", "/console/sign-out", self._sign_out),
        ]

    def build_redirect(self, message: Message, path: str, /, **query: object) -> Response:
        """Return a redirect to the console page `path` with `query`, which shows `message` once."""
        return _add_headers(
            self._renderer.build_redirect(path, **query), self._sessions.build_message_header(message)
        )

    async def _render_sign_in(
        self, destination: str, problem: Problem | None, message: Message | None = None
    ) -> Response:
        has_tokens = any(token.scope == "operator" for token in await self._tokens.list_tokens())
        return self._renderer.render_page(
            "sign_in", problem, has_tokens=has_tokens, destination=destination, message=message
        )

    async def _sign_in(self, request: Request) -> Response:
        form = request.parse_form(_AuthForm)
        try:
            cookie = await self._sessions.create_session(request.client, form.token.strip())
        except Problem as problem:
            return await self._render_sign_in(form.destination, problem)
        path, _, query = form.destination.partition("?")
        # Only a console page is a valid destination, which rules out an open redirect.
        if path not in self._page_paths:
            path, query = _HOME_PATH, ""
        location = path + (f"?{urlencode(parse_qsl(query))}" if query else "")
        return _add_headers(self._renderer.build_redirect(location), cookie)

    async def _sign_out(self, request: Request) -> Response:
        response = self.build_redirect(Message("You are signed out."), _HOME_PATH)
        if session := await self._sessions.find_session(request):
            _require_csrf_token(request, session)
            return _add_headers(response, await self._sessions.revoke_session(session))
        return response


def _create_signed_out_error(detail: str) -> Unauthorized:
    return Unauthorized(detail, status=401, reason=Reason.SIGNED_OUT)


def _require_csrf_token(request: Request, session: Session) -> None:
    if not hmac.compare_digest(request.parse_form(_AuthForm).csrf.encode(), session.csrf.encode()):
        raise Unauthorized("this form is from an earlier session, so nothing was done. Reload its page")


def _add_headers(response: Response, *headers: Header) -> Response:
    return response[0], [*response[1], *headers], response[2]
