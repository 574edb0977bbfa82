"""Verifies third-party JWS signatures with public keys. The caller decides which keys to trust."""

from typing import Any

import msgspec

from firsthop.core.errors import MalformedRequest, Reason, Unverifiable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.keys import PublicKey, decode_base64url, encode_base64url
from firsthop.core.limits import DEFAULT_LIMITS
from firsthop.descriptors.json_documents import JsonObject, as_dict, decode_json, get_string

# The key type and curve of each algorithm. HMAC is excluded, since its verifier can also sign.
_ALGORITHMS = {
    "EdDSA": ("OKP", "Ed25519"),
    "Ed25519": ("OKP", "Ed25519"),
    "ES256": ("EC", "P-256"),
    "ES256K": ("EC", "secp256k1"),
    "ES384": ("EC", "P-384"),
    "ES512": ("EC", "P-521"),
    **{f"{family}{bits}": ("RSA", None) for family in ("RS", "PS") for bits in (256, 384, 512)},
}
_PUBLIC_MEMBERS = ("kty", "crv", "x", "y", "n", "e")
_MIN_MODULUS_LENGTH = 342  # 2048 bits, in base64


class Signature(msgspec.Struct, frozen=True):
    """The protected header and signature value of a JWS, without its payload."""

    protected: str
    header: JsonObject
    value: bytes

    @property
    def kid(self) -> str:
        """The header's key id, or ""."""
        return get_string(self.header, "kid")

    def is_compatible_key(self, jwk: JsonObject) -> bool:
        """Return True if the type, curve, size and declared use of `jwk` permit the header's `alg`."""
        algorithm, operations = get_string(self.header, "alg"), jwk.get("key_ops", ["verify"])
        key_type = _ALGORITHMS.get(algorithm)
        return (
            key_type == (jwk.get("kty"), jwk.get("crv"))
            and (jwk["kty"] == "OKP" or jwk.get("alg", algorithm) == algorithm)
            and (jwk["kty"] != "RSA" or len(get_string(jwk, "n")) >= _MIN_MODULUS_LENGTH)
            and jwk.get("use", "sig") == "sig"
            and isinstance(operations, list)
            and "verify" in operations
        )

    def verify_payload(self, payload: bytes, jwk: JsonObject) -> bool:
        """Return True if the signature is valid for `payload` under `jwk`."""
        # RFC 7515 requires rejecting unsupported `crit` extensions, and none is supported.
        if not self.is_compatible_key(jwk) or "crit" in self.header:
            return False
        signed = f"{self.protected}.{encode_base64url(payload)}".encode()
        try:
            if jwk["kty"] != "OKP":
                return _verify_with_joserfc(self.header["alg"], signed, self.value, jwk)
            PublicKey(decode_base64url(get_string(jwk, "x"))).verify(signed, self.value)
        except Unverifiable, MalformedRequest, ValueError:
            return False
        return True


def _verify_with_joserfc(algorithm: str, signed: bytes, value: bytes, jwk: JsonObject) -> bool:
    from joserfc import errors, jws
    from joserfc.jwk import import_key

    try:
        key = import_key({name: jwk[name] for name in _PUBLIC_MEMBERS if name in jwk})
        return bool(jws.JWSRegistry(algorithms=[algorithm]).get_alg(algorithm).verify(signed, value, key))
    except errors.JoseError:
        return False


def read_signature(protected: str, value: str) -> Signature:
    """Parse the first and last segments of a JWS. Raises Unverifiable if either is malformed."""
    try:
        header: Any = decode_json(decode_base64url(protected), DEFAULT_LIMITS, signed=True)[0]
        return Signature(protected, as_dict(header), decode_base64url(value))
    except (ValueError, MalformedRequest) as error:
        raise Unverifiable(f"a signature is not a JWS: {error}", reason=Reason.BAD_SIGNATURE) from None


def check_algorithm(signature: Signature) -> None:
    """Raise Unverifiable unless the header's `alg` is a supported public-key algorithm."""
    if get_string(signature.header, "alg") not in _ALGORITHMS:
        raise Unverifiable(
            f"the algorithm {format_truncated_repr(signature.header.get('alg'))} "
            "is not a supported public-key signature",
            reason=Reason.BAD_ALGORITHM,
        )
