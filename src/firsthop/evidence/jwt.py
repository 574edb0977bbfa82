"""Verification of third-party JWTs: OIDC tokens and SPIFFE JWT-SVIDs."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from firsthop.core.errors import Reason, Unauthorized
from firsthop.core.formatting import format_time, format_truncated_repr
from firsthop.core.keys import decode_base64url
from firsthop.evidence.model import Claim, build_token_audience

if TYPE_CHECKING:
    from joserfc.jwk import Key

_ALGORITHMS = [family + bits for family in ("RS", "PS", "ES") for bits in ("256", "384", "512")]
_PUBLIC_JWK_MEMBERS = {"RSA": ("kty", "kid", "alg", "n", "e"), "EC": ("kty", "kid", "alg", "crv", "x", "y")}
_NumericDate = Annotated[float, msgspec.Meta(ge=0, le=2**37)]


class JwtHeader(msgspec.Struct):
    """The header parameters that are used to select a key."""

    alg: str
    kid: str | None = None
    typ: str | None = None


class JwtClaims(msgspec.Struct, kw_only=True):
    """The registered claims that are validated for every token. Subclasses add their own."""

    aud: str | list[str]
    exp: _NumericDate
    nbf: _NumericDate = 0
    iat: _NumericDate = 0

    @property
    def audiences(self) -> list[str]:
        """`aud` as a list."""
        return [self.aud] if isinstance(self.aud, str) else self.aud


class JwkSet(msgspec.Struct):
    """A JWK set whose keys are not validated yet."""

    keys: list[dict[str, Any]]


def build_token_error(cause: str) -> Unauthorized:
    """Return the error for a token that is rejected because of `cause`."""
    return Unauthorized(f"the token is refused: {cause}", reason=Reason.BAD_TOKEN)


def parse_jwk_set(document: bytes | str, uses: Sequence[str | None]) -> list[Key]:
    """Return the RSA and EC public keys in `document` whose `use` is in `uses`. Raise ValueError if none."""
    from joserfc.errors import JoseError
    from joserfc.jwk import import_key

    keys = []
    for jwk in msgspec.json.decode(document, type=JwkSet).keys:
        if jwk.get("use") in uses and (members := _PUBLIC_JWK_MEMBERS.get(str(jwk.get("kty")))):
            # Invalid and unsupported keys are ignored (RFC 7517, section 5).
            with suppress(JoseError, KeyError, ValueError):
                keys.append(import_key({name: jwk[name] for name in members if name in jwk}))
    if not keys:
        raise ValueError(f"it contains no RSA or EC key whose use is {uses[0]}")
    return keys


class UnverifiedJwt[Claims: JwtClaims]:
    """A parsed JWT. Its verified claims come from `verify_claims`."""

    def __init__(self, text: str, claims_type: type[Claims]) -> None:
        """Parse `text` with the schema `claims_type`. Raise Unauthorized if it is malformed."""
        self._text = text.strip()
        try:
            header, payload, _ = self._text.split(".")
            self.header = msgspec.json.decode(decode_base64url(header), type=JwtHeader)
            self._claims = msgspec.json.decode(decode_base64url(payload), type=claims_type)
        except msgspec.ValidationError as error:
            raise build_token_error(f"a header parameter or claim is missing or invalid: {error}") from None
        except ValueError, RecursionError:
            raise build_token_error("it is not a JWT in compact form (header.payload.signature)") from None
        if self.header.alg not in _ALGORITHMS:
            raise build_token_error(
                f"its algorithm {format_truncated_repr(self.header.alg)} is not "
                f"one of {', '.join(_ALGORITHMS)}"
            )
        self.unverified_issuer = str(getattr(self._claims, "iss", ""))
        """The `iss` claim. Use it only to select among trusted key sets."""
        # The digest excludes the signature, because ECDSA signatures are malleable.
        self.digest = hashlib.sha256(f"{header}.{payload}".encode()).hexdigest()

    def select_candidate_keys(self, keys: Iterable[Key]) -> list[Key]:
        """Return the `keys` that match the header's `kid`, or all of them if it has none."""
        return [key for key in keys if self.header.kid in (None, key.kid)]

    def verify_claims(self, keys: Iterable[Key], claim: Claim, now: float, leeway: int) -> Claims:
        """Return the token's claims, or raise Unauthorized.

        One of `keys` must have signed the token, it must be valid within `leeway` seconds of `now`, and its
        audience must name `claim.index` and `claim.key`.
        """
        candidate_keys = self.select_candidate_keys(keys)
        if not candidate_keys:
            raise build_token_error(
                f"its key {format_truncated_repr(self.header.kid)} is not among those that this index trusts"
            )
        if not any(map(self._is_signed_by, candidate_keys)):
            raise build_token_error("its signature does not verify")
        _validate_claims(self._claims, build_token_audience(claim.index, claim.key), now, leeway)
        return self._claims

    def _is_signed_by(self, key: Key) -> bool:
        from joserfc import jws
        from joserfc.errors import JoseError

        registry = jws.JWSRegistry(algorithms=_ALGORITHMS, strict_check_header=False)
        try:
            jws.deserialize_compact(self._text, key, registry=registry)
        except JoseError, ValueError, TypeError:
            return False
        return True


def _validate_claims(claims: JwtClaims, audience: str, now: float, leeway: int) -> None:
    from joserfc.errors import ClaimError
    from joserfc.jwt import JWTClaimsRegistry

    # `now` is annotated as int, but truncating it would accept a token after its replay record expires.
    registry = JWTClaimsRegistry(now, leeway, aud={"essential": True, "value": audience})  # type: ignore[arg-type]
    try:
        registry.validate({"exp": claims.exp, "nbf": claims.nbf, "iat": claims.iat, "aud": claims.aud})
    except ClaimError as error:
        match error.claim:
            case "exp":
                cause = f"it expired at {format_time(claims.exp)}"
            case "aud":
                cause = f"its audience is {format_truncated_repr(claims.aud, 200)}, and must be {audience}"
            case _:
                cause = f"it is not valid before {format_time(max(claims.nbf, claims.iat))}"
        raise build_token_error(cause) from None
