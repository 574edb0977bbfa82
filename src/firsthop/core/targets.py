"""The documents that the index signs for resolvers: targets, the change feed, status and revocation checks.

A target is the wire form of a binding. The feed and status notices are public and contain no subject.
"""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

import msgspec

from firsthop.core import jws
from firsthop.core.errors import Reason, Unverifiable
from firsthop.core.keys import PrivateKey, PublicKey
from firsthop.core.statements import AwareDatetime, Method, NonNegativeInteger
from firsthop.core.subjects import SubjectType

TARGET_TYP = "firsthop-target+jws"
TARGET_MEDIA_TYPE = "application/agent-resolution-target+json"
ENVELOPE_MEDIA_TYPE = "application/ai-catalog+json"
ATTESTATION = "operator-attestation"

Status = Literal["active", "suspended", "unverifiable", "expired", "superseded", "revoked"]
WithdrawnStatus = Literal["revoked", "suspended"]

REVOCATION_CHECK_PATH = "/revocation-check"
MAX_CHECKED_TARGETS = 16


class ResolveRequest(msgspec.Struct, rename="camel", omit_defaults=True):
    """The body of POST /resolve."""

    identity: str
    identity_type: SubjectType | None = None
    max_results: Annotated[int, msgspec.Meta(ge=1)] | None = None
    accepted_methods: Annotated[list[Method], msgspec.Meta(min_length=1)] | None = None
    check_target: str | None = None
    """A URL from a direct path. If it was withdrawn, that is reported instead of any active binding."""
    optional: bool = False
    """The client may not need the result. Such a lookup can use only half of the miss limit."""


class Authority(msgspec.Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    """The type, issuer and expiry of the evidence for a target's subject."""

    type: str
    issuer: str
    evidence_url: str | None = None
    expires_at: AwareDatetime


class PublisherId(msgspec.Struct, frozen=True, rename="camel"):
    """The publisher of a target."""

    identifier: str
    """The did:key that signed the statement, or the index's URL for an attestation."""
    identity_type: Literal["did", "operator"]


class Target(msgspec.Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    """A binding as the index signed it: the Resolution Target Object.

    docs/wire-formats.md describes the fields, under their camel-case JSON names.
    """

    id: str
    """Random, and never derived from the subject: the feed is public."""
    subject: str
    subject_type: SubjectType
    method: Method
    target_type: str
    target_url: str
    target_digest: str | None = None
    authority: Authority
    revocation_url: str
    publisher: PublisherId
    status: Status
    ttl: int
    valid_from: AwareDatetime
    issued_at: AwareDatetime
    expires_at: AwareDatetime
    """The earliest of the publisher's end date, the evidence's expiry and the delegation's."""
    sequence: int
    revision: int
    """An index-wide counter that increases with every change. It is also the feed position."""
    successor: str | None = None
    owner_changed_at: AwareDatetime | None = None
    statement: str | None = None
    """The publisher's JWS. An operator's attestation has none."""
    delegation: str | None = None
    """The owner's JWS, if the publisher is a delegate."""
    signatures: tuple[str, ...] = ()

    @property
    def not_before(self) -> int:
        """The Unix time of a deferred `valid_from`, else 0, so that clock skew cannot hide a binding."""
        return int(self.valid_from.timestamp()) if self.valid_from > self.issued_at else 0


class TargetEntry(msgspec.Struct, rename="camel"):
    """An AI Catalog entry whose `data` is a target."""

    identifier: str
    display_name: str
    type: str
    data: Target


class Envelope(msgspec.Struct, rename="camel"):
    """The AI Catalog document in the response to POST /resolve."""

    spec_version: str
    entries: list[TargetEntry]


# With ASCII names, integers below 2**53 and no floats, this is RFC 8785.
_encode_canonical = msgspec.json.Encoder(order="sorted").encode
_encode_json = msgspec.json.Encoder().encode


def sign_target_entry(target: Target, keys: Sequence[PrivateKey], index_host: str) -> tuple[Target, bytes]:
    """Sign `target` with `keys`. Return it and its encoded entry, with `index_host` in the identifier."""
    payload = _encode_canonical(target)
    signatures = tuple([jws.sign_payload(key, TARGET_TYP, payload, detached=True) for key in keys])
    target = msgspec.structs.replace(target, signatures=signatures)
    identifier = f"urn:air:{index_host}:binding:{target.id}"
    return target, _encode_json(TargetEntry(identifier, target.subject, TARGET_MEDIA_TYPE, target))


_decode_entry = msgspec.json.Decoder(TargetEntry).decode


def decode_stored_target(entry: bytes) -> Target:
    """Decode an `entry` from `sign_target_entry` without verification. Only for the index's own rows."""
    return _decode_entry(entry).data


def encode_envelope(entries: Iterable[bytes]) -> bytes:
    """Wrap the encoded `entries` in an Envelope."""
    return b'{"specVersion":"1.0","entries":[%b]}' % b",".join(entries)


def verify_target(data: dict[str, Any], pin: PublicKey) -> Target:
    """Return the target in an entry's `data`. Raise Unverifiable unless `pin` signed all its members."""
    try:
        target = msgspec.convert(data, Target)
        payload = _encode_canonical({name: value for name, value in data.items() if name != "signatures"})
    except ValueError as error:
        raise Unverifiable(f"the response is not a signed target: {error}", reason=Reason.MALFORMED) from None
    jws.verify_pinned_jws(target.signatures, TARGET_TYP, pin, detached=payload)
    return target


class BindingChange(msgspec.Struct, frozen=True):
    """The current status and revision of a binding that changed."""

    id: str
    status: Status
    revision: int


class Feed(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """The binding changes after revision `since`, up to revision `position`."""

    since: int | None
    position: int
    gap: bool
    """True if the changes cannot be listed. The client must discard results cached before `position`."""
    changes: list[BindingChange]
    """Oldest first; a binding that changed twice is listed once, with its current status."""
    related: list[str]
    """The ids of unchanged bindings whose resolve response changed because a sibling binding did."""
    issued_at: AwareDatetime


class BindingStatus(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """The response of a target's `revocationUrl`."""

    id: str
    status: Status
    revision: int
    issued_at: AwareDatetime


class CheckedTarget(msgspec.Struct, frozen=True, rename="camel"):
    """A URL, and the subject for which it may have been withdrawn."""

    subject: str
    subject_type: SubjectType
    target_url: str


class RevocationCheckRequest(msgspec.Struct, frozen=True):
    """The body of POST /revocation-check."""

    targets: Annotated[list[CheckedTarget], msgspec.Meta(min_length=1, max_length=MAX_CHECKED_TARGETS)]
    nonce: Annotated[str, msgspec.Meta(max_length=64)]
    """Random. The response signs it, so an earlier response cannot be replayed."""


class Withdrawal(msgspec.Struct, frozen=True, omit_defaults=True):
    """The state of a withdrawn target."""

    status: WithdrawnStatus
    successor: str | None = None


class RevocationCheckResponse(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """The withdrawals that were in force at the feed position `position`."""

    request: RevocationCheckRequest
    position: NonNegativeInteger
    withdrawals: list[Withdrawal | None]
    """One for each target of `request`. None if the target is live or unknown."""
    issued_at: AwareDatetime


_NOTICE_TYPS = {
    Feed: "firsthop-feed+jws",
    BindingStatus: "firsthop-status+jws",
    RevocationCheckResponse: "firsthop-revocation-check+jws",
}


def sign_notice(notice: Feed | BindingStatus | RevocationCheckResponse, keys: Sequence[PrivateKey]) -> bytes:
    """Encode `notice` as JSON, with a detached signature by each of `keys`."""
    payload = _encode_canonical(notice)
    signatures = [jws.sign_payload(key, _NOTICE_TYPS[type(notice)], payload, detached=True) for key in keys]
    return msgspec.json.encode({**msgspec.to_builtins(notice), "signatures": signatures})


def verify_notice[Notice: (Feed, BindingStatus, RevocationCheckResponse)](
    body: bytes, notice_type: type[Notice], pin: PublicKey
) -> Notice:
    """Decode `body` as `notice_type`. Raise Unverifiable if it is malformed or not signed by `pin`."""
    try:
        document = msgspec.json.decode(body, type=dict[str, object])
        signatures = msgspec.convert(document.pop("signatures", []), list[str])
        notice = msgspec.convert(document, notice_type)
        payload = _encode_canonical(document)
    except (ValueError, RecursionError) as error:
        raise Unverifiable(f"not a signed {notice_type.__name__}: {error}", reason=Reason.MALFORMED) from None
    jws.verify_pinned_jws(signatures, _NOTICE_TYPS[notice_type], pin, detached=payload)
    return notice
