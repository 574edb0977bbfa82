"""Console sessions and one-time messages. Both are stored in encrypted cookies, so they work on every node.

Removing the operator token that created a session invalidates it.
"""

import secrets
from typing import Literal

import msgspec
from nacl.exceptions import CryptoError
from nacl.secret import SecretBox

from firsthop.core.keys import decode_base64url, encode_base64url
from firsthop.index.context import Index
from firsthop.index.operator_tokens import OperatorTokens, hash_token
from firsthop.store import replay_store, token_store
from firsthop.store.database import Connection
from firsthop.web.http import Request
from firsthop.web.pages.rendering import PageRenderer
from firsthop.web.rate_limit import RateLimiter

type Header = tuple[str, str]
type Variant = Literal["success", "warning", "failure"]

_MESSAGE_SUFFIX = "-message"
_MESSAGE_LIFETIME_SECONDS = 60
_MAX_MESSAGE_LENGTH = 600
"""Browsers drop a cookie of over 4,096 bytes."""


class Message(msgspec.Struct):
    """The result of an action, shown once on the page to which the action redirects."""

    text: str
    variant: Variant = "success"


class Session(msgspec.Struct, array_like=True):
    """The plaintext of a session cookie."""

    token_digest: bytes
    expires_at: float
    csrf: str
    """The CSRF token in each form of this session. It is also the session id."""
    message: Message | None = None
    """The message for the current request. It is None in the cookie."""


class SessionManager:
    """Creates, verifies and revokes the console sessions of `index`."""

    def __init__(self, index: Index, renderer: PageRenderer, tokens: OperatorTokens) -> None:
        self._index, self._tokens = index, tokens
        self._box = SecretBox(index.key_store.derive_secret("console sessions"))
        self._sign_in_limiter = RateLimiter(index.limits.sign_ins_per_minute, "sign-ins")
        is_https = index.identity.url.startswith("https:")
        # Cookies are not scoped by port, so indexes on the same host need distinct cookie names.
        self._cookie_name = (
            "__Secure-" * is_https + "firsthop-" + index.key_store.derive_secret("console cookie").hex()[:8]
        )
        path = renderer.build_url("/console")
        self._cookie_attributes = f"Path={path}; HttpOnly; SameSite=Strict" + "; Secure" * is_https

    async def create_session(self, client: str, token: str) -> Header:
        """Return the Set-Cookie header of a new session.

        Raise Unauthorized if `token` is not an operator token, or RateLimited if `client` has reached
        the sign-in limit.
        """
        self._sign_in_limiter.consume_token(client)
        await self._tokens.authorize_token(token)
        lifetime = self._index.limits.session_lifetime
        session = Session(hash_token(token), self._index.clock() + lifetime, secrets.token_urlsafe(24))
        return self._build_cookie_header("", session, lifetime)

    async def find_session(self, request: Request) -> Session | None:
        """Return the session in the cookie of `request`, or None if it is missing or invalid."""
        session = self._decrypt_cookie(request, "", Session)
        if session is None:
            return None
        is_valid = await self._index.db.run_read_transaction(self._is_valid_session, session)
        return session if is_valid else None

    async def revoke_session(self, session: Session) -> Header:
        """Invalidate every copy of the cookie of `session`, and return the header that deletes it."""
        await self._index.db.run_write_transaction(
            "tokens", replay_store.consume_credential, hash_token(session.csrf), session.expires_at
        )
        return self._build_cookie_header("", None, 0)

    def find_message(self, request: Request) -> Message | None:
        """Return the message in the cookie of `request`, or None."""
        return self._decrypt_cookie(request, _MESSAGE_SUFFIX, Message)

    def build_message_header(self, message: Message | None) -> Header:
        """Return the Set-Cookie header that stores `message`, or deletes the stored one for None."""
        if message is None:
            return self._build_cookie_header(_MESSAGE_SUFFIX, None, 0)
        truncated = Message(message.text[:_MAX_MESSAGE_LENGTH], message.variant)
        return self._build_cookie_header(_MESSAGE_SUFFIX, truncated, _MESSAGE_LIFETIME_SECONDS)

    def _is_valid_session(self, connection: Connection, session: Session) -> bool:
        return (
            self._index.clock() < session.expires_at
            and token_store.get_token(connection, session.token_digest) is not None
            and not replay_store.is_credential_consumed(connection, hash_token(session.csrf))
        )

    def _decrypt_cookie[T](self, request: Request, suffix: str, schema: type[T]) -> T | None:
        # An HTTP/2 client can split its cookies over several Cookie headers.
        for cookie in ";".join(request.headers.get_all("cookie")).split(";"):
            name, _, value = cookie.strip().partition("=")
            if name == self._cookie_name + suffix:
                try:
                    return msgspec.json.decode(self._box.decrypt(decode_base64url(value)), type=schema)
                except ValueError, CryptoError:
                    return None
        return None

    def _build_cookie_header(self, suffix: str, content: Session | Message | None, lifetime: int) -> Header:
        value = encode_base64url(self._box.encrypt(msgspec.json.encode(content))) if content else ""
        name = self._cookie_name + suffix
        return "set-cookie", f"{name}={value}; Max-Age={lifetime}; {self._cookie_attributes}"
