"""The caller's trusted keys and issuers for descriptor signatures."""

from collections.abc import Iterable

import msgspec

from firsthop.core.errors import MalformedRequest
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.keys import PublicKey, parse_did_key
from firsthop.core.subjects import parse_subject
from firsthop.core.urls import normalize_url
from firsthop.descriptors.did import create_ed25519_jwk
from firsthop.descriptors.json_documents import JsonObject, as_dict_list


class Trust:
    """The keys and issuers whose signatures on a descriptor the caller trusts."""

    def __init__(
        self,
        keys: Iterable[str | JsonObject] = (),
        issuers: Iterable[str] = (),
        require_signature: bool = False,
    ) -> None:
        """Parse the trusted keys and issuers.

        Args:
            keys: Each a JWK, a JWK set, a PEM public key, or an Ed25519 key as did:key or base64.
            issuers: Each a did:web, a did:key, or the https URL of a site or of its JWK set.
            require_signature: Require a signature by one of these or, if both are empty, by the subject.

        Raises:
            MalformedRequest: A key or an issuer cannot be parsed.
        """
        self.keys = tuple(jwk for key in keys for jwk in _parse_jwks(key))
        self.issuers = frozenset(_normalize_issuer(issuer.strip()) for issuer in issuers)
        self.require_signature = require_signature


def _normalize_issuer(text: str) -> str:
    if text.lower().startswith("https://"):
        return normalize_url(text).rstrip("/")
    if text.lower().startswith("did:web:"):
        return parse_subject(text).name
    if text.startswith("did:key:"):
        return parse_did_key(text).did
    raise MalformedRequest(
        f"the issuer {format_truncated_repr(text)} is not a did:web, a did:key or an https URL"
    )


def _parse_jwks(key: str | JsonObject) -> list[JsonObject]:
    if isinstance(key, dict):
        jwks = as_dict_list(key["keys"]) if "keys" in key else [key]
        if not jwks or any(jwk.get("kty") not in ("OKP", "EC", "RSA") for jwk in jwks):
            raise MalformedRequest("a trusted key must be a JWK of type OKP, EC or RSA, or a set of such")
        # Use the public part of a private JWK, whose `key_ops` would permit only "sign".
        return [{name: jwk[name] for name in jwk if name not in ("d", "key_ops")} for jwk in jwks]
    text = key.strip()
    if text.startswith("{"):
        try:
            return _parse_jwks(msgspec.json.decode(text))
        except ValueError as error:
            raise MalformedRequest(f"a trusted key is not JSON: {error}") from None
    return [_parse_pem_key(text) if "-----BEGIN" in text else create_ed25519_jwk(PublicKey.parse(text).raw)]


def _parse_pem_key(text: str) -> JsonObject:
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric import ec, rsa
    from cryptography.hazmat.primitives.serialization import load_pem_public_key
    from joserfc import errors, jwk

    try:
        key = load_pem_public_key(text.encode())
        is_rsa, is_ec = isinstance(key, rsa.RSAPublicKey), isinstance(key, ec.EllipticCurvePublicKey)
        key_class = jwk.RSAKey if is_rsa else jwk.ECKey if is_ec else jwk.OKPKey
        return dict(key_class.import_key(text).as_dict())
    except ValueError, UnsupportedAlgorithm, errors.JoseError:
        raise MalformedRequest("a trusted key in PEM must be an RSA, EC or Ed25519 PUBLIC KEY") from None
