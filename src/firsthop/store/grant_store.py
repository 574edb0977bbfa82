"""Queries on grants, delegations and the schedule of evidence rechecks."""

from typing import Any

import msgspec

from firsthop.store.database import Connection
from firsthop.store.table import Table


class StoredGrant(msgspec.Struct, frozen=True):
    """The authorization of `owner` for `anchor`, as established by the last evidence check."""

    anchor: str
    owner: str
    type: str
    index_url: str
    evidence_url: str | None
    lowest_sequence: int
    checked_at: float
    expires_at: int
    invalid_reason: str | None = None
    """Why the evidence no longer authorizes `owner`. None while it does."""
    reminder_digest: str | None = None
    """The digest of the renewal link that was mailed; after its use, with USED_REMINDER_PREFIX."""

    def is_valid_at(self, now: float) -> bool:
        """Return whether the grant is neither invalidated nor expired at `now`."""
        return self.invalid_reason is None and now < self.expires_at


class Delegation(msgspec.Struct, frozen=True):
    """The authorization of `delegate` to publish `subject` on behalf of `owner`."""

    subject: str
    delegate: str
    anchor: str
    owner: str
    signer: str
    sequence: int
    expires_at: int
    token: str


USED_REMINDER_PREFIX = "used:"
_GRANTS = Table(
    "grants", "anchor owner type index_url evidence_url lowest_sequence checked_at expires_at gone reminder"
)
_DELEGATIONS = Table("delegations", "subject delegate anchor owner signer sequence expires_at token")
_SAVE_GRANT = _GRANTS.build_upsert("anchor", "owner")
_SAVE_RECHECK = Table("rechecks", "anchor due_at failures finding").build_upsert("anchor")


def _select_grants(connection: Connection, where: str, *parameters: Any) -> list[StoredGrant]:
    return [StoredGrant(*row) for row in connection.fetch_all(f"{_GRANTS.select} WHERE {where}", parameters)]


def get_grants_by_anchor(connection: Connection, anchor: str) -> dict[str, StoredGrant]:
    """Return the grants for `anchor`, keyed by owner."""
    return {grant.owner: grant for grant in _select_grants(connection, "anchor = ?", anchor)}


def save_grant(connection: Connection, grant: StoredGrant) -> None:
    connection.execute(_SAVE_GRANT, msgspec.structs.astuple(grant))


def delete_grants(connection: Connection, anchor: str) -> None:
    """Delete all grants for `anchor`, and cancel its recheck."""
    connection.execute("DELETE FROM grants WHERE anchor = ?", (anchor,))
    cancel_recheck(connection, anchor)


def list_grants_to_remind(connection: Connection, now: float, notice: float, limit: int) -> list[StoredGrant]:
    """Return email grants that expire within `notice` seconds and have had no renewal reminder."""
    where = (
        "anchor LIKE 'mailto:%' AND expires_at BETWEEN ? AND ? AND gone IS NULL "
        f"AND (reminder IS NULL OR reminder LIKE '{USED_REMINDER_PREFIX}%') LIMIT ?"
    )
    return _select_grants(connection, where, int(now), int(now + notice), limit)


def set_reminder(connection: Connection, grant: StoredGrant, reminder_digest: str | None) -> None:
    """Store the digest of a renewal link, unless `grant` was renewed since it was read."""
    connection.execute(
        "UPDATE grants SET reminder = ? WHERE anchor = ? AND owner = ? AND expires_at = ?",
        (reminder_digest, grant.anchor, grant.owner, grant.expires_at),
    )


def get_grant_by_reminder(connection: Connection, reminder_digest: str) -> StoredGrant | None:
    return next(iter(_select_grants(connection, "reminder = ?", reminder_digest)), None)


def schedule_recheck(
    connection: Connection, anchor: str, due_at: float, failure_count: int, failure_detail: str | None
) -> None:
    connection.execute(_SAVE_RECHECK, (anchor, int(due_at), failure_count, failure_detail))


def schedule_recheck_by(connection: Connection, anchor: str, due_at: float) -> None:
    """Schedule a recheck no later than `due_at`, and reset the state of earlier failures.

    An earlier due time is retained, so that frequent publishing cannot postpone the recheck
    indefinitely.
    """
    connection.execute(
        """INSERT INTO rechecks (anchor, due_at, failures, finding) VALUES (?, ?, 0, NULL)
        ON CONFLICT (anchor) DO UPDATE SET failures = 0, missing_since = NULL,
        finding = NULL, due_at = CASE WHEN rechecks.due_at < excluded.due_at THEN rechecks.due_at
        ELSE excluded.due_at END""",
        (anchor, int(due_at)),
    )


def get_missing_since(connection: Connection, anchor: str) -> float | None:
    """Return when the proof of `anchor` first appeared to be missing since its last successful check."""
    time: float | None = connection.fetch_scalar(
        "SELECT missing_since FROM rechecks WHERE anchor = ?", (anchor,)
    )
    return time


def save_missing_proof(connection: Connection, anchor: str, since: float, due_at: int, detail: str) -> None:
    """Store `since` and the failure `detail`, and make the recheck of `anchor` due no later than `due_at`."""
    connection.execute(
        """UPDATE rechecks SET missing_since = ?, finding = ?,
        due_at = CASE WHEN due_at < ? THEN due_at ELSE ? END WHERE anchor = ?""",
        (since, detail, due_at, due_at, anchor),
    )


def has_recheck_after(connection: Connection, time: float) -> bool:
    """Return whether any recheck is due later than `time`."""
    return connection.fetch_one("SELECT 1 FROM rechecks WHERE due_at > ? LIMIT 1", (int(time),)) is not None


def advance_rechecks(connection: Connection, after: float, due_at: float, limit: int) -> None:
    """Make up to `limit` rechecks that are due later than `after` due at `due_at`."""
    connection.execute(
        """UPDATE rechecks SET due_at = ?
        WHERE anchor IN (SELECT anchor FROM rechecks WHERE due_at > ? LIMIT ?)""",
        (int(due_at), int(after), limit),
    )


def cancel_recheck(connection: Connection, anchor: str) -> None:
    connection.execute("DELETE FROM rechecks WHERE anchor = ?", (anchor,))


def list_due_rechecks(connection: Connection, now: float, limit: int) -> list[tuple[str, int]]:
    """Return each anchor that is due, with its number of consecutive failures."""
    query = "SELECT anchor, failures FROM rechecks WHERE due_at <= ? ORDER BY due_at LIMIT ?"
    return connection.fetch_all(query, (int(now), limit))


def get_last_failure(connection: Connection, anchor: str) -> str | None:
    finding: str | None = connection.fetch_scalar("SELECT finding FROM rechecks WHERE anchor = ?", (anchor,))
    return finding


def _select_delegations(connection: Connection, where: str, *parameters: Any) -> list[Delegation]:
    return [
        Delegation(*row) for row in connection.fetch_all(f"{_DELEGATIONS.select} WHERE {where}", parameters)
    ]


def get_delegation(connection: Connection, subject: str, delegate: str) -> Delegation | None:
    return next(
        iter(_select_delegations(connection, "subject = ? AND delegate = ?", subject, delegate)), None
    )


def list_delegations_by_subject(connection: Connection, subject: str) -> list[Delegation]:
    return _select_delegations(connection, "subject = ?", subject)


def list_delegations_by_key(connection: Connection, key: str) -> list[Delegation]:
    return _select_delegations(connection, "signer = ? OR delegate = ? ORDER BY subject", key, key)


def has_valid_delegation(connection: Connection, anchor: str, now: float) -> bool:
    """Return whether any delegation under `anchor` is unexpired at `now`."""
    return bool(_select_delegations(connection, "anchor = ? AND expires_at > ? LIMIT 1", anchor, int(now)))


def save_delegation(connection: Connection, delegation: Delegation) -> None:
    delete_delegation(connection, delegation)
    connection.execute(_DELEGATIONS.insert, msgspec.structs.astuple(delegation))


def delete_delegation(connection: Connection, delegation: Delegation) -> None:
    connection.execute(
        "DELETE FROM delegations WHERE subject = ? AND delegate = ?",
        (delegation.subject, delegation.delegate),
    )
