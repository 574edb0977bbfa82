"""Access control for a private catalogue plane."""

import base64
import hmac
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from firsthop.core.errors import Problem, Unauthorized
from firsthop.index.context import Index
from firsthop.index.operator_tokens import OperatorTokens
from firsthop.web.http import Request, Response, Route
from firsthop.web.rate_limit import RateLimiter

_BASIC_CHALLENGE = ("www-authenticate", 'Basic realm="catalogue", charset="UTF-8"')


class CatalogueAccess:
    """Requires the `catalogue_token` of `index`, or one of its operator `tokens`, if that setting is set."""

    def __init__(self, index: Index, tokens: OperatorTokens) -> None:
        self._token, self._tokens = index.settings.catalogue_token, tokens
        self._wrong_token_limiter = RateLimiter(index.limits.misses_per_minute, "wrong tokens")

    def protect_routes(self, routes: Iterable[Route]) -> list[Route]:
        """Return `routes`, with the bearer token required by each one that has no `authorize` of its own."""
        return [
            replace(route, authorize=self._authorize_request)
            if self._token and not route.authorize
            else route
            for route in routes
        ]

    def protect_pages(
        self, routes: Iterable[Route], render_error: Callable[[Problem], Response]
    ) -> list[Route]:
        """Return `routes`, which also accept the token as the password of HTTP Basic authentication."""

        def render_challenge(problem: Problem) -> Response:
            status, headers, body = render_error(problem)
            return (
                status,
                [_BASIC_CHALLENGE if item[0] == _BASIC_CHALLENGE[0] else item for item in headers],
                body,
            )

        async def authorize_page(request: Request) -> None:
            await self._verify_token(request, request.bearer_token or _get_basic_password(request))

        return [
            replace(route, authorize=authorize_page, render_error=render_challenge) if self._token else route
            for route in routes
        ]

    async def _authorize_request(self, request: Request) -> None:
        await self._verify_token(request, request.bearer_token)

    async def _verify_token(self, request: Request, token: str | None) -> None:
        assert self._token
        # A request without a token guesses nothing, so it cannot lock out others at the same address.
        if token:
            self._wrong_token_limiter.check_limit(request.client)
            if hmac.compare_digest(token.encode(), self._token.encode()):
                return
            if await self._tokens.find_cached_token(token, "operator"):
                return
            self._wrong_token_limiter.record_request(request.client)
        cause = "the token is wrong" if token else "it requires its catalogue token"
        raise Unauthorized(f"this index's catalogue is private, and {cause}", status=401)


def _get_basic_password(request: Request) -> str | None:
    scheme, _, credentials = (request.get_header("authorization") or "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).decode().partition(":")[2].strip()
    return None
