"""Access control and rate limiting for binding lookups."""

import hmac
from collections.abc import Awaitable, Callable

from firsthop.core.errors import NotFound, Unauthorized
from firsthop.core.targets import (
    ResolveRequest,
)
from firsthop.index.context import Index
from firsthop.index.operator_tokens import OperatorTokens
from firsthop.index.registry.lookup import BindingLookup
from firsthop.web.http import Request
from firsthop.web.rate_limit import RateLimiter


class RateLimitedLookup:
    """Binding lookup with the access token and the miss limit, shared by the API routes and the pages."""

    def __init__(self, index: Index, lookup: BindingLookup, tokens: OperatorTokens) -> None:
        self._tokens = tokens
        self._get_entries = lookup.get_entries
        self._miss_limiter = RateLimiter(index.limits.misses_per_minute, "lookups that found nothing")
        self._wrong_token_limiter = RateLimiter(index.limits.misses_per_minute, "wrong tokens")
        self._token = index.settings.resolve_token
        self.authorize: Callable[[Request], Awaitable[None]] | None = (
            self._authorize_request if self._token else None
        )
        """The value for `Route.authorize`: None unless the index is private."""

    async def find_entries(self, request: Request, query: ResolveRequest) -> list[bytes]:
        """Return the encoded entries that match `query`, counting a NotFound against the client of `request`.

        Raise RateLimited if the client has reached the miss limit, or the Problem of the lookup.
        """
        if not self._token and "authorization" in request.headers:
            await self.apply_lookup_token(request, request.bearer_token)
        client = request.client
        self._miss_limiter.check_limit(client)
        if query.optional:
            self._miss_limiter.check_reserve(client)
        try:
            return await self._get_entries(query)
        except NotFound:
            self._miss_limiter.record_request(client)
            raise

    async def apply_lookup_token(self, request: Request, token: str | None) -> bool:
        """If `token` has the scope "lookup", make it the rate-limit key of `request`, and return True."""
        row = await self._tokens.find_cached_token(token, "lookup")
        if row:
            request.client = f"token {row.name}"
        return row is not None

    async def require_token(self, request: Request, token: str | None) -> None:
        """Raise RateLimited if the client has reached the miss limit, or Unauthorized if `token` is wrong."""
        await self._verify_token(request, token, self._miss_limiter)

    async def authorize_revocation_check(self, request: Request) -> None:
        """Raise RateLimited or Unauthorized, by a limit that is independent of the client's misses."""
        await self._verify_token(request, request.bearer_token, self._wrong_token_limiter)

    async def _verify_token(self, request: Request, token: str | None, limiter: RateLimiter) -> None:
        if await self.apply_lookup_token(request, token):
            return
        limiter.check_limit(request.client)
        if self._token and not hmac.compare_digest((token or "").encode(), self._token.encode()):
            limiter.record_request(request.client)
            raise Unauthorized("this index is private, and needs its token", status=401)

    async def _authorize_request(self, request: Request) -> None:
        await self.require_token(request, request.bearer_token)
