"""The exception hierarchy, and its conversion to and from RFC 9457 problem documents."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any, ClassVar, NewType

import msgspec

PROBLEM_MEDIA_TYPE = "application/problem+json"
_TYPE_PREFIX = "urn:firsthop:problem:"
_STANDARD_MEMBERS = frozenset({"type", "title", "status", "code", "detail", "instance", "reason"})


class Reason(StrEnum):
    """The machine-readable cause of a Problem. Each member equals its wire value, a string."""

    # Network
    BLOCKED_ADDRESS = (
        "blocked-address"  # the address is in a blocked range, or plain http is used off loopback
    )
    CONNECTION = "connection"  # the connection was refused or closed early, or the response is not HTTP
    DNS = "dns"  # the DNS query failed or timed out
    NXDOMAIN = "nxdomain"  # the host name does not exist
    NO_ADDRESS = "no-address"  # the host name has no A or AAAA record
    TLS = "tls"  # the certificate or handshake was rejected
    TIMEOUT = "timeout"  # the operation exceeded its timeout
    TOO_LARGE = "too-large"  # the input exceeds a size limit
    MAIL = "mail"  # the SMTP server rejected the message, or none is configured

    # HTTP responses
    ABSENT = "absent"  # the document or DNS record does not exist
    PROTECTED = "protected"  # status 401 or 403
    REDIRECT = "redirect"  # a redirect that is not followed
    REFUSED = "refused"  # another status that carries no document
    SERVER_ERROR = "server-error"  # status 408, 429 or 5xx
    HTTP_STATUS = "http-status"  # an unexpected status from an index, proof host or API
    STATUS = "status"  # an unexpected status for a transparency log file
    NO_SUCH_PATH = "no-such-path"  # the server has no route for the path
    NO_SEARCH = "no-search"  # the index has no search endpoint
    BAD_REPLY = "bad-reply"  # the response is not a search result

    # Signatures and keys
    UNSIGNED = "unsigned"  # the document has no signature
    BAD_SIGNATURE = "bad-signature"  # the signature is malformed or does not verify
    BAD_ALGORITHM = "bad-algorithm"  # the signature algorithm is unsupported
    SMALL_ORDER_KEY = "small-order-key"  # the Ed25519 public key has small order
    SMALL_ORDER_R = "small-order-r"  # the signature's point R has small order
    LARGE_S = "large-s"  # the signature's scalar S is not reduced
    KEY_CHANGED = "key-changed"  # the signer is not the pinned key
    UNKNOWN_KEY = "unknown-key"  # the signer does not list the key id
    NO_KEY = "no-key"  # the index's key could not be obtained
    NO_KEYS = "no-keys"  # a signer's key document could not be fetched
    NOT_PINNED = "not-pinned"  # no key is pinned for the index
    BAD_DIGEST = "bad-digest"  # the expected digest is malformed
    DIGEST_MISMATCH = "digest-mismatch"  # the content does not match the expected digest

    # Documents and descriptors
    MALFORMED = "malformed"  # the document does not match its schema
    NOT_JSON = "not-json"  # the document is not valid JSON
    HTML = "html"  # the document is an HTML page
    DUPLICATE_MEMBER = "duplicate-member"  # a JSON object repeats a member name
    UNRELATED = "unrelated"  # the JSON is not a descriptor of the required kind
    NOT_A_DESCRIPTOR = "not-a-descriptor"  # the target URL does not serve a descriptor
    WRONG_TYPE = "wrong-type"  # the descriptor does not match the target's media type
    WRONG_SUBJECT = "wrong-subject"  # the document is about another subject or binding
    BAD_CREDENTIAL = "bad-credential"  # the verifiable credential is malformed
    BAD_MCP = "bad-mcp"  # the MCP server violated the protocol
    EVENT_STREAM = "event-stream"  # the URL serves server-sent events, not a document
    AMBIGUOUS = "ambiguous"  # several catalog entries fit the name
    TOO_DEEP = "too-deep"  # the catalogs exceed the nesting limit
    TOO_MANY = "too-many"  # there are too many linked catalogs, signers or signatures

    # Statements
    OTHER_INDEX = "other-index"  # the statement is addressed to another index
    CLOCK = "clock"  # issuedAt differs too much from the index's time
    SEQUENCE = "sequence"  # the sequence number is too low
    BARRED = "barred"  # the signing key is barred
    QUOTA = "quota"  # the write would exceed a quota
    OTHER_ACCOUNT = "other-account"  # another platform account owns the subject
    LISTING_CLOSED = "listing-closed"  # the index accepts no listings
    LISTING_UNSUPPORTED = "listing-unsupported"  # the binding was published, but the index cannot list it
    UNSUPPORTED = "unsupported"  # the subject type, key type or feature is unsupported
    BAD_TARGET_URL = "bad-target-url"  # targetUrl is not a valid URL for its targetType
    STATE_CHANGED = "state-changed"  # the request's precondition differs from the stored state

    # Form input
    BAD_IDENTITY = "bad-identity"  # the text is no identity of any type
    BAD_DOMAIN = "bad-domain"  # the text is not a registrable domain
    BAD_AGENT_NAME = "bad-agent-name"  # the text is not name@domain
    BAD_EMAIL = "bad-email"  # the text is not an email address
    TOKEN_NEEDED = "token-needed"  # the index is private, and the form has no token

    # Evidence
    EVIDENCE_NEEDED = "evidence-needed"  # the evidence does not authorize the signing key
    EVIDENCE_UNREACHABLE = "evidence-unreachable"  # the evidence check was inconclusive
    EVIDENCE_GONE = "evidence-gone"  # the evidence for an existing binding was removed
    UNREADABLE_PROOF = "unreadable-proof"  # the proof exists but cannot be parsed
    BAD_CODE = "bad-code"  # the mailed code is wrong or expired
    BAD_TOKEN = "bad-token"  # the OIDC token or JWT-SVID is invalid
    MAIL_LIMIT = "mail-limit"  # the mailbox was sent the maximum number of codes
    CREDENTIAL_SPENT = "credential-spent"  # the code or token was already used
    ISSUER = "issuer"  # the issuer's keys or the SPIFFE bundle could not be read

    # Resolution
    EXPIRED = "expired"  # the validity period has ended
    NOT_YET_VALID = "not-yet-valid"  # the validity period has not started
    SUPERSEDED = "superseded"  # a newer binding replaced this one
    OPERATOR = "operator"  # the operator suspended the subject
    ROLLBACK = "rollback"  # the revision or timestamp is older than one already seen
    UNSETTLED = "unsettled"  # the bindings changed during every attempt to resolve
    NO_INDEX = "no-index"  # the subject needs an index, and none is configured
    OFF_DOMAIN = "off-domain"  # a DNS record without DNSSEC points to another domain
    NO_STATEMENT = "no-statement"  # the target has no publisher statement
    STATEMENT_MISMATCH = "statement-mismatch"  # the target differs from its publisher statement
    WRONG_PUBLISHER = "wrong-publisher"  # the statement's signer is not the subject's key
    NOT_ADMITTED = "not-admitted"  # the subject's proof does not list the publisher's key
    BELOW_LOWEST_SEQUENCE = "below-lowest-sequence"  # the sequence is below the proof's minimum
    NOT_RECHECKABLE = "not-recheckable"  # the policy requires a recheck that is not possible
    NO_CAPABILITY = "no-capability"  # the verified descriptor lacks the skill or tool of a search match
    NO_ENDPOINT = "no-endpoint"  # the verified descriptor has no safe endpoint of the requested protocol

    # Catalogue and federation
    NO_DISCOVERY = "no-discovery"  # the host serves no discovery document
    BAD_DISCOVERY = "bad-discovery"  # the discovery document is invalid
    BAD_CATALOGUE = "bad-catalogue"  # the catalogue is invalid or exceeds a limit
    UNKNOWN_VERSION = "unknown-version"  # the protocol version is unsupported
    UNKNOWN_PROFILE = "unknown-profile"  # the signature profile is unsupported
    TOO_OLD = "too-old"  # the catalogue is older than the maximum age
    AHEAD = "ahead"  # the catalogue's timestamp is in the future
    CLOSED_ADMISSION = "closed-admission"  # the index does not accept announcements
    UNKNOWN_PEER = "unknown-peer"  # the URL is not a peer of the index
    SELF = "self"  # the peer is this index
    OWN_HOST = "own-host"  # the announced peer is on this index's host

    # Transparency log
    BAD_CHECKPOINT = "bad-checkpoint"  # the checkpoint is malformed
    BAD_TILE = "bad-tile"  # a tile does not match the checkpoint
    FORK = "fork"  # the checkpoint is inconsistent with an earlier one
    NO_QUORUM = "no-quorum"  # too few witnesses cosigned the checkpoint recently
    NOT_WITNESSED = "not-witnessed"  # the receipt is newer than the cosigned checkpoint
    NOT_INCLUDED = "not-included"  # the receipt is not in the log

    # Server state
    BUSY = "busy"  # a request queue is full
    DATABASE = "database"  # the database is unavailable
    NOT_WRITABLE = "not-writable"  # the database is full, read-only or locked
    SEARCH = "search"  # the search index or process is unavailable
    RESTORED = "restored"  # the index is locked until recovery from a backup is completed
    SIGNED_OUT = "signed-out"  # the console session is missing or expired

    # Command line
    USAGE = "usage"  # an argument or option is invalid
    FILE = "file"  # a local file could not be read or written
    MISSING_EXTRA = "missing-extra"  # an optional dependency is not installed


UnknownReason = NewType("UnknownReason", str)
"""A reason in another server's problem document that is not a member of Reason."""

type ProblemReason = Reason | UnknownReason


class Problem(Exception):
    """The base class of all firsthop errors. The class attribute `code` identifies the error type.

    Args:
        detail: A human-readable message that names the cause.
        reason: A machine-readable cause that is more specific than `code`.
        status: The HTTP status, if it differs from the default of the class.
        **members: Extension members of the problem document. None values are omitted.
    """

    code: ClassVar[str] = "internal-error"
    title: ClassVar[str] = "Internal error"
    status: int = 500

    def __init__(
        self,
        detail: str,
        /,
        *,
        reason: ProblemReason | None = None,
        status: int | None = None,
        **members: Any,
    ) -> None:
        super().__init__(detail)
        self.detail = detail
        self.reason = reason
        self.members = {name: value for name, value in members.items() if value is not None}
        if status is not None:
            self.status = status

    def document(self) -> dict[str, Any]:
        """Return this error as an RFC 9457 problem document."""
        return {
            "type": _TYPE_PREFIX + self.code,
            "title": self.title,
            "status": self.status,
            "code": self.code,
            # The detail may quote input with a lone surrogate, which cannot be encoded as UTF-8.
            "detail": self.detail.encode(errors="backslashreplace").decode(),
            **({"reason": str(self.reason)} if self.reason else {}),
            **self.members,
        }

    def parse_members[T: msgspec.Struct](self, struct_type: type[T]) -> T | None:
        """Return `members` as a `struct_type`, or None if a required member is missing or invalid."""
        try:
            return msgspec.convert(self.members, struct_type)
        except msgspec.ValidationError:
            return None


class MalformedRequest(Problem):
    """The input is invalid. `detail` names the member and the cause."""

    code, title, status = "malformed-request", "Malformed request", 400


class ConfigurationError(MalformedRequest):
    """A setting or the local environment is invalid. Subclasses identify common causes."""

    code, title = "configuration-error", "Configuration error"


class FileError(ConfigurationError):
    """A local file is missing, or cannot be read, decoded or written."""

    code, title = "file-error", "File error"


class MissingDependency(ConfigurationError):
    """The command needs a package that is not installed."""

    code, title = "missing-dependency", "Missing dependency"


class DamagedDatabase(ConfigurationError):
    """A database or a backup is corrupt."""

    code, title = "damaged-database", "Damaged database"


class Unauthorized(Problem):
    """A token is missing (401), or the signing key is not authorized (403)."""

    code, title, status = "unauthorized", "Not authorised", 403


class NotFound(Problem):
    """The resource does not exist. Only this error makes a resolver query the next registry."""

    code, title, status = "not-found", "Not found", 404


class Suspended(Problem):
    """The binding exists, but its publisher or the operator has suspended it."""

    code, title, status = "suspended", "Suspended", 409


class Stale(Problem):
    """The data is outside its validity period, or older than data already seen."""

    code, title, status = "stale", "Stale", 409


class Unverifiable(Problem):
    """A signature, proof or digest failed verification. A resolver never falls back after this error."""

    code, title, status = "unverifiable", "Unverifiable", 409


class Revoked(Problem):
    """The owner revoked the binding."""

    code, title, status = "revoked", "Revoked", 410

    @property
    def successor(self) -> str | None:
        """The subject that replaces the revoked one, if the publisher named one."""
        return self.members.get("successor")


class RateLimited(Problem):
    """A rate limit was exceeded. The member `retryAfter` is in seconds."""

    code, title, status = "rate-limited", "Too many requests", 429


class Unavailable(Problem):
    """A host or service failed, timed out or is blocked. The state of the subject is unknown."""

    code, title, status = "unavailable", "Unavailable", 503


_ERROR_TYPES_BY_CODE = {error_type.code: error_type for error_type in Problem.__subclasses__()}


def parse_problem_document(document: Mapping[str, Any], status: int) -> Problem | None:
    """Convert `document`, received with the HTTP `status`, to an error. Return None for an unknown code."""
    error_type = _ERROR_TYPES_BY_CODE.get(str(document.get("code")))
    if error_type is None:
        return None
    return error_type(
        str(document.get("detail") or error_type.title),
        reason=_parse_reason(document.get("reason")),
        status=status,
        **{name: value for name, value in document.items() if name not in _STANDARD_MEMBERS},
    )


def parse_problem_body(body: bytes, status: int) -> Problem | None:
    """Like `parse_problem_document`, for the encoded `body`. Return None if it is not a JSON object."""
    try:
        return parse_problem_document(msgspec.json.decode(body, type=dict[str, Any]), status)
    except ValueError, RecursionError:
        return None


def _parse_reason(value: object) -> ProblemReason | None:
    if not isinstance(value, str):
        return None
    return Reason(value) if value in Reason else UnknownReason(value)
