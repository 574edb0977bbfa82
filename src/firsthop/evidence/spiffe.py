"""Evidence for a SPIFFE workload: a JWT-SVID, verified with the configured bundle of its trust domain."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from firsthop.core.errors import ConfigurationError, Reason, Unavailable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.limits import Limits
from firsthop.evidence.jwt import JwkSet, JwtClaims, UnverifiedJwt, build_token_error, parse_jwk_set
from firsthop.evidence.model import Claim, Grant, Proof, ProofStep, build_token_audience
from firsthop.files import open_utf8_file

if TYPE_CHECKING:
    from joserfc.jwk import Key

SPIFFE_PROOF_TYPE = "spiffe-jwt-svid"
# The account shares a database index with the full SPIFFE ID, and PostgreSQL limits the index row size.
_MAX_ACCOUNT_LENGTH = 512


class _SvidClaims(JwtClaims, kw_only=True):
    sub: str


class WorkloadEvidence:
    """Authorizes a key that is named in the audience of a workload's JWT-SVID."""

    def __init__(self, bundle_path: Path, limits: Limits) -> None:
        """Raise ConfigurationError if `bundle_path` is not a readable SPIFFE bundle."""
        self._bundle_path, self._limits = bundle_path, limits
        self._read_bundle()

    async def check_claim(self, claim: Claim, now: float) -> Proof:
        """Verify the JWT-SVID in `claim.credential`, or return no grants if there is none.

        Raise Unauthorized if it is invalid, and Unavailable if the bundle cannot be read.
        """
        if not claim.credential:
            audience = build_token_audience(claim.index, claim.key)
            finding = (
                f"No token was given. Expected a JWT-SVID of {claim.anchor} with the audience {audience}."
            )
            return Proof(type=SPIFFE_PROOF_TYPE, finding=finding)
        token, leeway = UnverifiedJwt(claim.credential, _SvidClaims), self._limits.token_leeway
        if token.header.typ not in (None, "JWT", "JOSE"):
            raise build_token_error(f"its typ is {format_truncated_repr(token.header.typ)}, not JWT or JOSE")
        try:
            # Not cached, because a trust domain may rotate its keys daily.
            keys = await asyncio.to_thread(self._read_bundle)
        except ConfigurationError:
            raise Unavailable(
                "the index cannot read this trust domain's bundle", reason=Reason.ISSUER
            ) from None
        svid = token.verify_claims(keys, claim, now, leeway)
        if svid.sub != claim.anchor.name:
            raise build_token_error(f"it is for {format_truncated_repr(svid.sub)}, not for {claim.anchor}")
        return Proof(
            type=SPIFFE_PROOF_TYPE,
            grants=(Grant(claim.key, claim.index),),
            lifetime=self._limits.token_lifetime,
            account=svid.sub[:_MAX_ACCOUNT_LENGTH],
            single_use=(token.digest, svid.exp + leeway),
        )

    def list_steps(self, claim: Claim, current: Proof | None = None) -> list[ProofStep]:
        """Return the instruction to supply a JWT-SVID with the audience for `claim`."""
        summary = "Supply the workload's JWT-SVID for this audience"
        return [ProofStep("token", claim.anchor.name, build_token_audience(claim.index, claim.key), summary)]

    def _read_bundle(self) -> list[Key]:
        try:
            with open_utf8_file(self._bundle_path) as file:
                document = file.read()
            jwks = msgspec.json.decode(document, type=JwkSet).keys
            # The Workload API returns only JWT keys, without `use`. In a full bundle, `use` is required.
            is_full_bundle = any("use" in jwk or "x5c" in jwk for jwk in jwks)
            return parse_jwk_set(document, uses=("jwt-svid",) if is_full_bundle else ("jwt-svid", None))
        except (OSError, ValueError, RecursionError) as error:
            raise ConfigurationError(
                f"--spiffe-bundle: {self._bundle_path} is not a SPIFFE bundle (a JWK set): {error}"
            ) from None
