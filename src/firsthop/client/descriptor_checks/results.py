"""The verified and the merely asserted facts about a descriptor."""

import msgspec


class Finding(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """One fact about a descriptor, with its signer or asserter."""

    what: str
    by: str
    """The signer of a verified fact, or the party that asserts an unverified one."""
    detail: str
    uncovered: tuple[str, ...] = ()
    """The members that the signature does not cover."""
    expires_at: float | None = None

    def __str__(self) -> str:
        suffix = f"; it leaves out {', '.join(self.uncovered)}" if self.uncovered else ""
        return f"{self.what}, by {self.by}: {self.detail}{suffix}"


class VerificationResult(msgspec.Struct, frozen=True):
    """The findings of one verification."""

    checked: tuple[Finding, ...] = ()
    asserted: tuple[Finding, ...] = ()

    @property
    def expires_at(self) -> float | None:
        """The earliest expiry among the `checked` findings, or None."""
        return min((item.expires_at for item in self.checked if item.expires_at is not None), default=None)
