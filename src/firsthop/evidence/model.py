"""The EvidenceProvider interface and its data types."""

from typing import Protocol

import msgspec

from firsthop.core.subjects import Subject
from firsthop.core.urls import normalize_index_url


class Claim(msgspec.Struct, frozen=True):
    """An unverified assertion that `key` is authorized for `anchor` at the index whose URL is `index`."""

    anchor: Subject
    key: str
    index: str
    credential: str | None = None
    """A mailed code or a bearer token."""


class Grant(msgspec.Struct, frozen=True):
    """Authorizes `key` to sign statements for `index` with a sequence of at least `lowest_sequence`."""

    key: str
    index: str | None = None
    """None if the evidence is valid for any index."""
    lowest_sequence: int = 0


class ProofStep(msgspec.Struct, frozen=True, omit_defaults=True):
    """An instruction for providing evidence: publish `content` at the location `where`."""

    kind: str
    """One of file, dns-txt, did-document, mail-code and token."""
    where: str
    content: str
    summary: str


class Proof(msgspec.Struct, frozen=True, kw_only=True):
    """The conclusive result of an evidence check. Empty `grants` means that no key is authorized."""

    type: str
    """The value of the target's `authority.type`."""
    grants: tuple[Grant, ...] = ()
    """All grants in the evidence, including those for other keys and indexes."""
    lifetime: int = 0
    """In seconds."""
    evidence_url: str | None = None
    finding: str = ""
    """A diagnostic for an unauthorized publisher: the location checked, and the actual and expected value."""
    findings: tuple[str, ...] = ()
    """The parts of `finding`, one for each location checked, without the expected values."""
    account: str | None = None
    """The owner, if it is not a key: a platform's issuer and numeric id, or a SPIFFE ID."""
    single_use: tuple[str, float] | None = None
    """A credential id to consume in the write's transaction, and the time until which it must be stored."""

    def find_grant(self, key: str, index: str) -> Grant | None:
        """Return the grant for `key` at `index` with the highest `lowest_sequence`, or None."""
        matches = [grant for grant in self.grants if grant.key == key and grant.index in (None, index)]
        return max(matches, key=lambda grant: grant.lowest_sequence, default=None)


class EvidenceProvider(Protocol):
    """Verifies claims with one type of evidence."""

    async def check_claim(self, claim: Claim, now: float) -> Proof:
        """Fetch or verify the evidence for `claim` at the Unix time `now`.

        Raises:
            Unavailable: The check was inconclusive.
            Unauthorized: `claim.credential` is invalid.
            RateLimited: Too many codes were requested.
        """

    def list_steps(self, claim: Claim, current: Proof | None = None) -> list[ProofStep]:
        """Return alternative instructions for proving `claim` that retain the grants in `current`."""


def build_token_audience(index_url: str, key_did: str) -> str:
    """Return the JWT audience that binds a token to the index `index_url` and the key `key_did`."""
    return f"{normalize_index_url(index_url)}#{key_did}"
