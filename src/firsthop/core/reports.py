"""The response bodies of POST /statements."""

from typing import Literal

import msgspec

from firsthop.core.listings import ListingReport
from firsthop.core.receipts import Receipt
from firsthop.core.statements import AwareDatetime
from firsthop.core.subjects import SubjectType
from firsthop.core.targets import Status, Target

StatusCause = Literal[
    "revoked", "replaced", "operator-suspension", "owner-suspension", "suspension", "evidence-gone",
    "not-admitted", "not-yet-valid", "attestation", "validity-period", "delegation", "account-token",
    "credential", "recheck-failed", "proof",
]  # fmt: skip
"""What causes a binding's status or, for an active or expired one, what ends it."""


class WriteResult(msgspec.Struct, frozen=True, omit_defaults=True):
    """The response to a statement that changes state."""

    bindings: list[Target]
    """The bindings that were created or updated. For a retry, the subject's current bindings."""
    receipts: list[Receipt]
    listing: ListingReport | None = None
    """The listing of the published binding, if it has one."""


class BindingReport(msgspec.Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    """The status of one binding or pending claim, as reported to its publisher."""

    subject: str
    subject_type: SubjectType
    target_type: str
    target_url: str
    status: Status | Literal["pending"]
    live: bool
    """True if the binding currently resolves."""
    explanation: str
    next_step: str | None = None
    expires_at: AwareDatetime
    target: Target | None = None
    listing: ListingReport | None = None
    """None unless the binding is listed."""
    cause: StatusCause | None = None
    """The machine-readable form of `explanation` and `next_step`."""
    actions: list[str] = []
    """In a StatusReport, the actions that the key may apply to this binding or claim with an effect."""


class DelegationReport(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """The status of one delegation from `owner` to `delegate`."""

    subject: str
    owner: str
    delegate: str
    status: Literal["active", "expired", "unverifiable"]
    expires_at: AwareDatetime


class StatusReport(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """One page of the response to a `status` statement."""

    key: str
    barred: bool
    bindings: list[BindingReport]
    delegations: list[DelegationReport]
    replaced: list[BindingReport] = []
    """Bindings that another key's publish superseded, among the latest 200 events of this key."""
    after: str | None = None
    """The cursor for the next page, or None on the last page."""


class ControlReport(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """One page of the response to a `control` statement."""

    other_keys: list[str]
    """The other keys that the proof authorizes."""
    bindings: list[BindingReport]
    """The unrevoked bindings under the proof that belong to other keys, including removed ones."""
    replacement_steps: list[dict[str, str]] = []
    """Instructions for a proof without `other_keys`."""
    after: str | None = None


class RecheckReport(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """The response to a `recheck` statement."""

    anchor: str
    """The domain or did:web whose proof was fetched."""
    result: Literal["found", "removed", "missing", "unknown"]
    """With "missing", the host returned status 403 or an HTML page. With "unknown", the check failed."""
    finding: str
    keys: list[str] = []
    """The keys that the proof authorizes at this index."""
    removed_at: AwareDatetime | None = None
    """When a proof that stays "missing" counts as removed."""


class HistoryPage(msgspec.Struct, frozen=True):
    """One page of the response to a `history` statement."""

    receipts: list[Receipt]
    after: str | None = None


class EventRecord(msgspec.Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    """The event that `Receipt.record` encodes as JSON."""

    event: str
    time: AwareDatetime
    subject: str | None = None
    subject_type: SubjectType | None = None
    owner: str | None = None
    publisher: str | None = None
    binding: str | None = None
    status: Status | None = None
    revision: int | None = None
    target_type: str | None = None
    target_url: str | None = None
    successor: str | None = None
    statement_digest: str | None = None
    """The digest of the causing statement. None for operator actions and scheduled jobs."""
    note: str | None = None
