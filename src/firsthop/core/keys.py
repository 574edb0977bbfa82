"""Ed25519 keys, their encodings, and strict signature verification (section 5.4 of the discovery draft)."""

import base64
import binascii
import secrets
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

import msgspec
from nacl import bindings as sodium
from nacl.exceptions import BadSignatureError

from firsthop.core.base58 import decode_base58, encode_base58
from firsthop.core.errors import MalformedRequest, Reason, Unverifiable
from firsthop.core.formatting import format_truncated_repr

_TO_URL_SAFE = bytes.maketrans(b"+/", b"-_")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_DID_PREFIX = "did:key:z"
_ED25519_MULTICODEC = b"\xed\x01"
_GROUP_ORDER = 2**252 + 27742317777372353535851937790883648493
_SMALL_ORDER_POINTS = frozenset(
    bytes.fromhex(point)
    for point in (
        "00" * 32,
        "01" + "00" * 31,
        "26e8958fc2b227b045c3f489f2ef98f0d5dfac05d3c63339b13802886d53fc05",
        "c7176a703d4dd84fba3c0b760d10670f2a2053fa2c39ccc64ec7fd7792ac037a",
        "ec" + "ff" * 30 + "7f",
        "ed" + "ff" * 30 + "7f",
        "ee" + "ff" * 30 + "7f",
    )
)


def encode_base64url(data: bytes) -> str:
    """Encode `data` as base64url with no padding."""
    return binascii.b2a_base64(data, newline=False).translate(_TO_URL_SAFE, b"=").decode()


def decode_base64url(text: str) -> bytes:
    """Decode `text`. Raise ValueError unless it is canonical, so that a signed value has one encoding."""
    data = _decode_base64(text)
    if encode_base64url(data) != text:
        raise ValueError("not canonical base64url")
    return data


def _decode_base64(text: str) -> bytes:
    """Decode the standard or URL-safe alphabet, with optional padding. Raise ValueError if invalid."""
    # Python 3.15 deprecates + and / together with `altchars`, so translate to the standard alphabet.
    data = text.encode().translate(_FROM_URL_SAFE)
    return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)


def _has_small_order(point: bytes) -> bool:
    return point[:31] + bytes([point[31] & 0x7F]) in _SMALL_ORDER_POINTS


@dataclass(frozen=True)
class PublicKey:
    """An Ed25519 public key.

    Args:
        raw: The 32-byte encoded point.

    Raises:
        MalformedRequest: `raw` has another length.
    """

    raw: bytes

    def __post_init__(self) -> None:
        if len(self.raw) != 32:
            raise MalformedRequest(f"an Ed25519 public key has 32 bytes, not {len(self.raw)}")

    @classmethod
    def parse(cls, text: str) -> PublicKey:
        """Parse a public key.

        Args:
            text: A did:key, or base64 in the standard or URL-safe alphabet, with optional padding.

        Raises:
            MalformedRequest: `text` is not an Ed25519 public key.
        """
        text = text.strip()
        if text.startswith("did:"):
            return parse_did_key(text)
        try:
            return cls(_decode_base64(text))
        except ValueError:
            raise MalformedRequest(
                f"{format_truncated_repr(text)} is not a public key in base64 or a did:key"
            ) from None

    @cached_property
    def base64(self) -> str:
        """The key in standard base64, with padding."""
        return base64.b64encode(self.raw).decode()

    @cached_property
    def did(self) -> str:
        """The key as a did:key."""
        return _DID_PREFIX + encode_base58(_ED25519_MULTICODEC + self.raw)

    def verify(self, message: bytes, signature: bytes) -> None:
        """Verify `signature` over `message`.

        Raises:
            Unverifiable: With the reason BAD_SIGNATURE, SMALL_ORDER_KEY, SMALL_ORDER_R or LARGE_S.
        """
        if len(signature) != 64:
            raise Unverifiable(f"a signature has 64 bytes, not {len(signature)}", reason=Reason.BAD_SIGNATURE)
        if _has_small_order(self.raw):
            raise Unverifiable(
                "the key has small order, so anyone can sign for it", reason=Reason.SMALL_ORDER_KEY
            )
        if _has_small_order(signature[:32]):
            raise Unverifiable("the signature's point R has small order", reason=Reason.SMALL_ORDER_R)
        if int.from_bytes(signature[32:], "little") >= _GROUP_ORDER:
            raise Unverifiable("the signature's scalar S is not below the group order", reason=Reason.LARGE_S)
        try:
            sodium.crypto_sign_open(signature + message, self.raw)
        except BadSignatureError:
            raise Unverifiable(
                f"the signature does not verify under key {self.base64}", reason=Reason.BAD_SIGNATURE
            ) from None


@lru_cache(maxsize=4096)
def parse_did_key(did: str) -> PublicKey:
    """Return the key that `did` encodes. Raise MalformedRequest unless it is an Ed25519 did:key."""
    # The length check rejects non-canonical base58 encodings of the same 34 bytes.
    if did.startswith(_DID_PREFIX) and len(did) == 56:
        try:
            decoded = decode_base58(did.removeprefix(_DID_PREFIX))
        except ValueError:
            decoded = b""
        if decoded.startswith(_ED25519_MULTICODEC):
            key = PublicKey(decoded[2:])
            vars(key)["did"] = did  # fills the cached property; base58 encoding is as slow as signing
            return key
    raise MalformedRequest(
        f"{format_truncated_repr(did)} is not an Ed25519 did:key (did:key:z6Mk…)", reason=Reason.UNSUPPORTED
    )


class _Jwk(msgspec.Struct):
    kty: str
    crv: str
    x: str
    d: str


class PrivateKey:
    """An Ed25519 private key. `public` is its PublicKey.

    Args:
        seed: The 32-byte secret seed.

    Raises:
        ValueError: `seed` has another length.
    """

    def __init__(self, seed: bytes) -> None:
        public, self._secret_key = sodium.crypto_sign_seed_keypair(seed)
        self.seed = seed
        self.public = PublicKey(public)

    def __repr__(self) -> str:
        return f"PrivateKey({self.public.did})"

    @classmethod
    def generate(cls) -> Self:
        """Return a new random key."""
        return cls(secrets.token_bytes(32))

    @classmethod
    def from_jwk(cls, text: str) -> Self:
        """Parse a private key.

        Args:
            text: A JWK (RFC 8037), the format of key files and of WebCrypto exports.

        Raises:
            MalformedRequest: `text` is not an Ed25519 private JWK, or its `x` does not match its `d`.
        """
        try:
            jwk = msgspec.json.decode(text, type=_Jwk)
            key = cls(decode_base64url(jwk.d))
        except ValueError as error:
            raise MalformedRequest(f"not an Ed25519 private key in JWK form: {error}") from None
        if (jwk.kty, jwk.crv, jwk.x) != ("OKP", "Ed25519", encode_base64url(key.public.raw)):
            raise MalformedRequest("not an Ed25519 JWK whose public key `x` matches its private key `d`")
        return key

    def to_jwk(self) -> str:
        """Return the key as an unencrypted JWK with a trailing newline."""
        jwk = _Jwk("OKP", "Ed25519", encode_base64url(self.public.raw), encode_base64url(self.seed))
        return msgspec.json.encode(jwk).decode() + "\n"

    def sign(self, message: bytes) -> bytes:
        """Return the 64-byte signature of `message`."""
        return sodium.crypto_sign(message, self._secret_key)[:64]
