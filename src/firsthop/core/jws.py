"""The JWS profile of firsthop's own signatures: EdDSA, one `typ` per purpose, and a did:key as `kid`.

Third-party tokens and signatures are verified with joserfc. This module does not use it, because it needs
the strict Ed25519 verification in `keys` and runs on every publish and resolve.
"""

from collections.abc import Iterable
from functools import lru_cache

import msgspec

from firsthop.core.errors import MalformedRequest, Reason, Unverifiable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.keys import PrivateKey, PublicKey, decode_base64url, encode_base64url, parse_did_key

_MAX_HEADER_LENGTH = 256


class _Header(msgspec.Struct, forbid_unknown_fields=True):
    alg: str
    kid: str
    typ: str


def sign_payload(key: PrivateKey, typ: str, payload: bytes, *, detached: bool = False) -> str:
    """Return a compact JWS of type `typ` over `payload`. If `detached`, the payload segment is empty."""
    header, body = _encode_header(key.public.did, typ), encode_base64url(payload)
    signature = encode_base64url(key.sign(f"{header}.{body}".encode()))
    return f"{header}.{'' if detached else body}.{signature}"


def verify_self_signed_jws(token: str, typ: str) -> tuple[PublicKey, bytes]:
    """Verify `token` under the key in its own header, and return that key and the payload.

    The caller must authorize the key. Raise Unverifiable if the signature is invalid or `typ` differs.
    """
    signer, signing_input, payload, signature = _parse_token(token, typ)
    signer.verify(signing_input.encode(), signature)
    return signer, payload


def verify_pinned_jws(
    tokens: Iterable[str], typ: str, pin: PublicKey, *, detached: bytes | None = None
) -> bytes:
    """Verify the token in `tokens` that `pin` signed, and return its payload, or `detached` if given.

    An index signs with two keys during a rotation. Raise Unverifiable on failure, with Reason.KEY_CHANGED
    if only other keys signed.
    """
    other_keys = []
    for token in tokens:
        signer, signing_input, payload, signature = _parse_token(token, typ)
        if signer != pin:
            other_keys.append(signer.base64)
        elif detached is None:
            pin.verify(signing_input.encode(), signature)
            return payload
        else:
            pin.verify((signing_input + encode_base64url(detached)).encode(), signature)
            return detached
    if not other_keys:
        raise Unverifiable("it has no signature", reason=Reason.UNSIGNED)
    raise Unverifiable(
        f"it is signed by key {other_keys[0]}, not by the pinned key {pin.base64}",
        reason=Reason.KEY_CHANGED,
        offeredKey=other_keys[0],
    )


@lru_cache(maxsize=64)
def _encode_header(did: str, typ: str) -> str:
    return encode_base64url(msgspec.json.encode(_Header("EdDSA", did, typ)))


@lru_cache(maxsize=4096)
def _parse_signer(encoded_header: str, typ: str) -> PublicKey:
    header = msgspec.json.decode(decode_base64url(encoded_header), type=_Header)
    if (header.alg, header.typ) != ("EdDSA", typ):
        raise ValueError(
            f"its header has alg {format_truncated_repr(header.alg)} "
            f"and typ {format_truncated_repr(header.typ)}"
        )
    return parse_did_key(header.kid)


def _parse_token(token: str, typ: str) -> tuple[PublicKey, str, bytes, bytes]:
    """Return the signer, signing input, payload and signature of `token`, without verifying it."""
    try:
        header, body, signature = token.split(".")
        if len(header) > _MAX_HEADER_LENGTH:
            raise ValueError("its header is too long")
        signing_input = token[: -len(signature) - 1]
        return _parse_signer(header, typ), signing_input, decode_base64url(body), decode_base64url(signature)
    except (ValueError, MalformedRequest) as error:
        raise Unverifiable(f"not a compact JWS of type {typ}: {error}", reason=Reason.BAD_SIGNATURE) from None
