"""The access tokens that an operator creates. Each has one scope:

operator    the console, the admin API and announcements
source      the admin API, for the entries of one source
lookup      lookups, with a rate limit of its own, also on a private index
"""

import asyncio
import hashlib
import math
import secrets
import time

from firsthop.core.errors import MalformedRequest, NotFound, Unauthorized
from firsthop.core.formatting import format_truncated_repr
from firsthop.index.context import Index
from firsthop.store import token_store
from firsthop.store.token_store import Scope, TokenRow

_PREFIX = "fho_"
_HIT_CACHE_SECONDS, _MISS_CACHE_SECONDS = 1, 0.05


def hash_token(token: str) -> bytes:
    """Return the SHA-256 digest under which `token` is stored."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


class OperatorTokens:
    """Creates, deletes and checks the tokens of `index`."""

    def __init__(self, index: Index) -> None:
        self._index, self._db = index, index.db
        self._cached_tokens: dict[bytes, TokenRow] = {}
        self._cached_at, self._cache_lock = -math.inf, asyncio.Lock()

    async def create_token(self, name: str, scope: Scope = "operator", source: str | None = None) -> str:
        """Create and return a token called `name`. For the scope "source", `source` defaults to `name`.

        Raises MalformedRequest if the name is in use.
        """
        token = _PREFIX + secrets.token_urlsafe(32)
        source = (source or name) if scope == "source" else None
        row = TokenRow(name, hash_token(token), int(self._index.clock()), scope, source)
        if not await self._db.run_write_transaction("tokens", token_store.insert_token, row):
            raise MalformedRequest(f"there is a token named {format_truncated_repr(name)} already")
        return token

    async def remove_token(self, name: str) -> None:
        """Delete the token called `name`. Raises NotFound if there is none."""
        if not await self._db.run_write_transaction("tokens", token_store.delete_token, name):
            raise NotFound(f"there is no token named {format_truncated_repr(name)}")

    async def list_tokens(self) -> list[TokenRow]:
        """Return all tokens, ordered by name."""
        return await self._db.run_read_transaction(token_store.list_tokens)

    async def authorize_token(self, token: str | None, *other_scopes: Scope) -> TokenRow:
        """Return the row of `token` if its scope is "operator" or one of `other_scopes`.

        Raises Unauthorized, with status 401 if `token` is missing or unknown and 403 for another scope.
        """
        row = await self._db.run_read_transaction(token_store.get_token, hash_token(token)) if token else None
        if row is None:
            raise Unauthorized(
                "an operator token is required; create one with `firsthop token new`", status=401
            )
        if row.scope not in ("operator", *other_scopes):
            raise Unauthorized(f"this token has the scope {row.scope}, and the scope operator is required")
        return row

    async def find_cached_token(self, token: str | None, scope: Scope) -> TokenRow | None:
        """Return the row of `token` if it has `scope`, from a cache that is at most one second old."""
        if not (token and token.startswith(_PREFIX)):
            return None
        digest = hash_token(token)
        # The short miss interval makes a new token usable at once, and bounds the reads for unknown ones.
        max_age_seconds = _HIT_CACHE_SECONDS if digest in self._cached_tokens else _MISS_CACHE_SECONDS
        if self._cached_at < (cutoff := time.monotonic() - max_age_seconds):
            async with self._cache_lock:
                if self._cached_at < cutoff:
                    started_at = time.monotonic()
                    self._cached_tokens = {row.digest: row for row in await self.list_tokens()}
                    self._cached_at = started_at
        row = self._cached_tokens.get(digest)
        return row if row and row.scope == scope else None
