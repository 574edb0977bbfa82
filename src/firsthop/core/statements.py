"""Statements: the signed requests with which a publisher performs every write and private read."""

import re
from datetime import datetime
from typing import Annotated, Literal

import msgspec

from firsthop.core import jws
from firsthop.core.errors import MalformedRequest, Reason
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.keys import PrivateKey, parse_did_key
from firsthop.core.subjects import MAX_SUBJECT_LENGTH, Subject, SubjectType, parse_subject
from firsthop.core.urls import normalize_url, parse_origin

STATEMENT_TYP = "firsthop-statement+jws"
DNS_AID_MEDIA_TYPE = "application/vnd.dns-aid+json"

Method = Literal["artifact", "gateway"]
Action = Literal[
    "publish", "renew", "suspend", "reactivate", "revoke", "delegate", "undelegate", "erase",
    "endorse", "discard", "bar", "status", "history", "control", "recheck",
]  # fmt: skip
AwareDatetime = Annotated[datetime, msgspec.Meta(tz=True)]
NonNegativeInteger = Annotated[int, msgspec.Meta(ge=0, le=2**53 - 1)]

_MEDIA_TYPE_TOKEN = r"[a-z0-9][a-z0-9!#$&^_.+-]{0,126}"
_MEDIA_TYPE = re.compile(rf"{_MEDIA_TYPE_TOKEN}/{_MEDIA_TYPE_TOKEN}")
_DNS_URI = re.compile(r"dns:(?:[a-z0-9_-]{1,63}\.)+[a-z0-9-]{1,63}\.?(?:\?[a-z0-9=;]+)?", re.I | re.ASCII)
_NORMALIZED_URL = re.compile(r"https://[a-z0-9.-]*[a-z](?:/\.?[\w~-][\w.~-]*)+", re.ASCII)
_TARGET_DIGEST = re.compile("sha256:[0-9a-f]{64}")
_REQUIRED_FIELDS: dict[Action, tuple[str, ...]] = {
    "publish": ("subject", "target_type", "target_url"),
    "delegate": ("subject", "delegate", "expires_at"),
    "undelegate": ("subject", "delegate"),
    "endorse": ("subject", "delegate"),
    "bar": (),
    "status": (),
    "history": (),
}


class Statement(
    msgspec.Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True, forbid_unknown_fields=True
):
    """A request to perform `action` at the index whose URL is `index`. See docs/wire-formats.md."""

    action: Action
    index: str
    issued_at: AwareDatetime
    sequence: NonNegativeInteger = 0
    subject: str | None = None
    subject_type: SubjectType | None = None
    method: Method = "artifact"
    target_type: str | None = None
    target_url: str | None = None
    target_digest: str | None = None
    ttl: NonNegativeInteger | None = None
    valid_from: AwareDatetime | None = None
    expires_at: AwareDatetime | None = None
    successor: str | None = None
    delegate: str | None = None
    after: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{1,32}\\Z")] | None = None
    """The pagination cursor for `status`, `history` and `control`."""


class SignedStatement(msgspec.Struct, frozen=True):
    """A valid statement with a verified signature. The signer is not yet authorized."""

    token: str
    key: str
    """The signer, as a did:key."""
    statement: Statement
    subject: Subject | None


class ExpectedBinding(msgspec.Struct, frozen=True):
    """The `id` and `status` of a binding, as the publisher last read them."""

    id: str
    status: str


class Submission(msgspec.Struct, omit_defaults=True):
    """The body of POST /statements."""

    statement: str
    credential: str | None = None
    """A mailed code or a bearer token. Not part of the statement, because statements are published."""
    listing: str | None = None
    """A listing statement for the publish in `statement`. Without one, the listing choice is unchanged."""
    unless_revoked: bool = msgspec.field(default=False, name="unlessRevoked")
    """Reject the publish in `statement` if it would end a revocation."""
    expected_binding: ExpectedBinding | None = msgspec.field(default=None, name="expectedBinding")
    """Reject the write if this binding was since replaced, suspended, reactivated or revoked."""


_decode_statement = msgspec.json.Decoder(Statement).decode


def sign_statement(key: PrivateKey, statement: Statement) -> str:
    """Return `statement` as a compact JWS signed with `key`."""
    return jws.sign_payload(key, STATEMENT_TYP, msgspec.json.encode(statement))


def verify_statement(token: str) -> SignedStatement:
    """Verify the JWS `token`. Raise Unverifiable for its signature, and MalformedRequest for its payload."""
    signer, payload = jws.verify_self_signed_jws(token, STATEMENT_TYP)
    try:
        statement = _decode_statement(payload)
    except ValueError as error:
        raise MalformedRequest(f"statement: {error}") from None
    return SignedStatement(token, signer.did, statement, validate_statement(statement))


def validate_statement(statement: Statement) -> Subject | None:
    """Return the parsed subject of `statement`, if any. Raise MalformedRequest for an invalid member."""
    for name in _REQUIRED_FIELDS.get(statement.action, ("subject",)):
        if getattr(statement, name) is None:
            wire_name = statement.__struct_encode_fields__[statement.__struct_fields__.index(name)]
            raise MalformedRequest(f"a {statement.action} statement needs {wire_name}")
    if (
        statement.target_type is not None
        and normalize_media_type(statement.target_type) != statement.target_type
    ):
        raise MalformedRequest("targetType must be in lower case, with no parameters")
    if statement.target_url is not None:
        try:
            validate_target_url(statement.target_url, statement.target_type)
        except MalformedRequest as error:
            raise MalformedRequest(error.detail, reason=Reason.BAD_TARGET_URL) from None
    if statement.target_digest is not None and not _TARGET_DIGEST.fullmatch(statement.target_digest):
        raise MalformedRequest("targetDigest must be sha256: and 64 lower-case hex digits")
    for name, timestamp in (("validFrom", statement.valid_from), ("expiresAt", statement.expires_at)):
        if timestamp and not 1971 <= timestamp.year <= 9000:
            raise MalformedRequest(f"{name} must be between the years 1971 and 9000")
    if statement.valid_from and statement.expires_at and statement.expires_at <= statement.valid_from:
        raise MalformedRequest("expiresAt must come after validFrom")
    if statement.delegate is not None:
        parse_did_key(statement.delegate)
    if statement.successor is not None:
        parse_subject(statement.successor)
    if statement.subject is None:
        return None
    subject = parse_subject(statement.subject, statement.subject_type)
    if subject.bare and statement.action not in ("status", "history"):
        raise MalformedRequest(
            f"subjectType must specify whether {subject.name} is an agent-name or an email"
        )
    return subject


def normalize_media_type(text: str) -> str:
    """Return the media type `text` in lower case without parameters. Raise MalformedRequest if invalid."""
    name = text.partition(";")[0].strip().lower()
    if not _MEDIA_TYPE.fullmatch(name):
        raise MalformedRequest(
            f"targetType {format_truncated_repr(text)} is not a media type such "
            "as application/a2a-agent-card+json"
        )
    return name


def validate_target_url(url: str, target_type: str | None) -> None:
    """Raise MalformedRequest unless `url` is https, or a dns: URI with the DNS-AID `target_type`."""
    if len(url) > MAX_SUBJECT_LENGTH:
        raise MalformedRequest(f"targetUrl is over {MAX_SUBJECT_LENGTH} characters")
    if url[:4].lower() == "dns:":
        if target_type != DNS_AID_MEDIA_TYPE or not _DNS_URI.fullmatch(url):
            raise MalformedRequest(
                "a dns: targetUrl needs the form dns:_index._agents.example.com and "
                f"targetType {DNS_AID_MEDIA_TYPE}"
            )
    elif url[:8].lower() != "https://":
        raise MalformedRequest(f"targetUrl {format_truncated_repr(url)} must start with https://")
    else:
        parse_origin(url)


def normalize_target_url(text: str, target_type: str) -> str:
    """Trim `text`, convert it to ASCII and validate it for `target_type`. Raise MalformedRequest."""
    url = text.strip()
    validate_target_url(url, target_type)
    return url if url.isascii() else normalize_url(url)


def to_comparable_url(url: str) -> str:
    """Return the canonical form of `url`, for matching a revoked target with a direct path result."""
    if _NORMALIZED_URL.fullmatch(url):
        return url
    if url[:4].lower() == "dns:":
        return url.lower().partition("?")[0].removesuffix(".")
    try:
        return normalize_url(url).partition("#")[0]
    except MalformedRequest:
        return url
