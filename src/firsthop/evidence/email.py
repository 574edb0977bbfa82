"""Evidence for an email address: a single-use code that is mailed to it."""

import hashlib
import hmac
import math
import secrets
from collections.abc import Awaitable, Callable
from typing import Protocol

from firsthop.core.errors import Problem, RateLimited, Reason, Unauthorized
from firsthop.core.limits import Limits
from firsthop.evidence.model import Claim, Grant, Proof, ProofStep

EMAIL_PROOF_TYPE = "email-challenge"

_CROCKFORD_ALPHABET = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
_CODE_NORMALIZATION = str.maketrans("OIL", "011", "-\u2010\u2011\u2013")
_MESSAGE_TEMPLATE = """\
Your code: {code}

Somebody asked the index {index}
to authorize this key to publish for {address}:

    {key}

If that was you, enter the code where you asked for it, or run the same
command again with --code. It works once, for {minutes} minutes, and with that key only.

If it was not you, ignore this message and do not share the code.
"""


class MailCodeStore(Protocol):
    """Storage for issued codes. All `bytes` arguments are HMAC digests."""

    async def add_code(self, code: bytes, claim: bytes, mailbox: bytes, now: float) -> float:
        """Store `code` for `claim` and return 0, or return the seconds until `mailbox` may get another."""

    async def remove_code(self, code: bytes) -> None:
        """Delete `code`, so that it does not count toward the mailbox's rate limit."""

    async def verify_code(self, code: bytes, claim: bytes, now: float) -> float | None:
        """Return the expiry time of a valid `code`. Otherwise count a failed attempt for `claim`."""


class EmailEvidence:
    """Authorizes a key whose holder presents a code that was mailed to the subject."""

    def __init__(
        self,
        send_mail: Callable[[str, str, str], Awaitable[None]],
        code_store: MailCodeStore,
        secret: bytes,
        limits: Limits,
    ) -> None:
        """`send_mail` takes the recipient, subject and text. `secret` is the HMAC key for `code_store`."""
        self._send_mail, self._code_store, self._secret, self._limits = send_mail, code_store, secret, limits

    async def check_claim(self, claim: Claim, now: float) -> Proof:
        """Verify the code in `claim.credential`. If there is none, mail a code and return no grants.

        Raise Unauthorized for an invalid code, RateLimited if the mailbox has had too many codes, and
        Unavailable if sending fails.
        """
        if not claim.credential:
            await self._send_code(claim, now)
            return Proof(type=EMAIL_PROOF_TYPE, finding=f"A code was mailed to {claim.anchor.name}.")
        code_hash = self._hash_code(claim, claim.credential)
        expires_at = await self._code_store.verify_code(code_hash, self._hash_claim(claim), now)
        if expires_at is None:
            raise Unauthorized(
                f"that code was not mailed to {claim.anchor.name} for this key, has expired, or was "
                f"invalidated by {self._limits.mail_code_tries} failed attempts. "
                "To get a new code, repeat the request without --code",
                reason=Reason.BAD_CODE,
            )
        return Proof(
            type=EMAIL_PROOF_TYPE,
            grants=(Grant(claim.key, claim.index),),
            lifetime=self._limits.email_lifetime,
            single_use=(code_hash.hex(), expires_at),
        )

    def list_steps(self, claim: Claim, current: Proof | None = None) -> list[ProofStep]:
        """Return the instruction to supply the code that was mailed to `claim.anchor`."""
        summary = "Supply the code that was mailed to this address"
        return [ProofStep("mail-code", claim.anchor.name, "", summary)]

    async def _send_code(self, claim: Claim, now: float) -> None:
        address = claim.anchor.name
        code = "-".join("".join(secrets.choice(_CROCKFORD_ALPHABET) for _ in range(5)) for _ in range(2))
        code_hash = self._hash_code(claim, code)
        # Addresses that differ only in their plus tag are distinct subjects, but share one rate limit.
        mailbox_hash = self._compute_hmac(
            address.partition("@")[0].partition("+")[0], str(claim.anchor.domain)
        )
        wait_seconds = await self._code_store.add_code(code_hash, self._hash_claim(claim), mailbox_hash, now)
        if retry_after := math.ceil(wait_seconds):
            raise RateLimited(
                f"{address} has been sent {self._limits.mails_per_address_per_hour} codes within an hour. "
                f"Use one of those, or try again in {retry_after} s",
                reason=Reason.MAIL_LIMIT,
                retryAfter=retry_after,
            )
        minutes = math.ceil(self._limits.mail_code_lifetime / 60)
        text = _MESSAGE_TEMPLATE.format(
            code=code, index=claim.index, address=address, key=claim.key, minutes=minutes
        )
        try:
            await self._send_mail(address, "Your firsthop code", text)
        except Problem:
            await self._code_store.remove_code(code_hash)
            raise

    def _hash_claim(self, claim: Claim) -> bytes:
        return self._compute_hmac(claim.anchor.name, claim.key, claim.index)

    def _hash_code(self, claim: Claim, code: str) -> bytes:
        normalized_code = "".join(code.split()).upper().translate(_CODE_NORMALIZATION)
        return self._compute_hmac(claim.anchor.name, claim.key, claim.index, normalized_code)

    def _compute_hmac(self, *parts: str) -> bytes:
        return hmac.digest(self._secret, "\n".join(parts).encode(errors="replace"), hashlib.sha256)
