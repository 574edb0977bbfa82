"""Rollback protection: stores the highest revision seen of each binding, and rejects older responses."""

import hashlib
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from cachetools import LRUCache

from firsthop.client.home_database import HomeDatabase
from firsthop.core.errors import NotFound, Reason, Stale
from firsthop.core.subjects import Subject
from firsthop.core.targets import BindingStatus, Target

type StatusFetcher = Callable[[str], Awaitable[BindingStatus]]
"""Returns the verified status of the binding with the given id."""

_BY_ID = ""
"""The `subject_type` of a record whose `target_type` is a binding id."""
_SELECT_RECORDS = "SELECT subject_type, target_type, revision, live_id FROM marks WHERE subject = ?"
_UPSERT_RECORD = """
INSERT INTO marks (subject, subject_type, target_type, revision, live_id) VALUES (?, ?, ?, ?, ?)
ON CONFLICT DO UPDATE
SET revision = excluded.revision, live_id = excluded.live_id WHERE excluded.revision >= revision
"""


class RevisionRecord(NamedTuple):
    """The highest revision seen for one subject type and target type."""

    subject_type: str
    target_type: str
    revision: int
    live_id: str | None = None
    """The binding's id, if it was active when last seen."""


class RollbackGuard:
    """Checks one response for `subject` against the revisions stored before its request was sent.

    Create it before sending the request: a revision that another process stores later does not make the
    response a rollback. `index_id` is the index's public key. Storage errors are those of `database`.
    """

    def __init__(self, database: HomeDatabase, index_id: str, subject: Subject) -> None:
        self._database, self._subject = database, subject
        # Hashed, so that the file is not a readable list of the subjects that were resolved.
        self._key = hashlib.blake2b(f"{index_id} {subject.name}".encode(), digest_size=16).digest()
        self._stored_records = [
            RevisionRecord(*row) for row in database.execute_sql(_SELECT_RECORDS, (self._key,))
        ]

    async def check_signed_targets(
        self, targets: Sequence[Target], get_feed_revision: Callable[[str], int], fetch_status: StatusFetcher
    ) -> None:
        """Record the revisions of `targets`. Raises Stale if the response is a rollback.

        `get_feed_revision` returns the revision that the feed reported for a binding id. `fetch_status` is
        called for each previously active binding that `targets` omits, and its errors are propagated.
        """
        subject_type = targets[0].subject_type
        if (
            self._subject.bare
            and subject_type == "email"
            and any(record.subject_type == "agent-name" for record in self._stored_records)
        ):
            raise _create_rollback_error("it is for a mailbox, but this name was resolved as an agent name")
        for target in targets:
            if target.revision < (feed_revision := get_feed_revision(target.id)):
                self._save_record(RevisionRecord(subject_type, target.target_type, feed_revision))
                raise _create_rollback_error(
                    f"it has revision {target.revision}, but the feed reported revision {feed_revision}"
                )
        self._check_revisions([RevisionRecord(_BY_ID, target.id, target.revision) for target in targets])
        self._check_and_record_revisions(
            [
                RevisionRecord(
                    subject_type,
                    target.target_type,
                    target.revision,
                    target.id if target.status == "active" else None,
                )
                for target in targets
            ]
        )
        target_types = {target.target_type for target in targets}
        for record in self._stored_records:
            if record.subject_type == subject_type and record.target_type not in target_types:
                await self._verify_missing_binding(record, fetch_status)

    def _check_and_record_revisions(self, records: Sequence[RevisionRecord]) -> None:
        self._check_revisions(records)
        for record in records:
            self._save_record(record)

    def _check_revisions(self, records: Sequence[RevisionRecord]) -> None:
        for record in records:
            for stored in self._stored_records:
                if (
                    stored.subject_type == record.subject_type
                    and stored.target_type == record.target_type
                    and record.revision < stored.revision
                ):
                    raise _create_rollback_error(
                        f"it has revision {record.revision}, but revision {stored.revision} was already seen"
                    )

    def has_status(self, binding_id: str, revision: object) -> bool:
        """Return whether a signed status of `binding_id` at `revision` was already recorded."""
        return (_BY_ID, binding_id, revision, None) in self._stored_records

    def record_status(self, status: BindingStatus) -> None:
        """Store the revision in the signed `status`, so that an earlier response cannot be replayed."""
        # A status names no subject, so it applies to a target type only if a signed target had its id.
        self._save_record(RevisionRecord(_BY_ID, status.id, status.revision))
        for record in self._stored_records:
            if record.live_id == status.id and status.status != "active":
                self._save_record(record._replace(revision=status.revision, live_id=None))

    async def _verify_missing_binding(self, record: RevisionRecord, fetch_status: StatusFetcher) -> None:
        """Raise Stale if the binding of `record` is still active, since the response then predates it."""
        if not record.live_id:
            return
        try:
            status = await fetch_status(record.live_id)
        except NotFound:
            return  # Possible after a restore. The response is unsigned, so the record stays.
        if status.status == "active":
            raise _create_rollback_error(f"it omits the {record.target_type} binding, which is still active")
        self._save_record(record._replace(revision=max(record.revision, status.revision), live_id=None))

    def _save_record(self, record: RevisionRecord) -> None:
        if record not in self._stored_records:
            self._database.execute_sql(_UPSERT_RECORD, (self._key, *record))


class SequenceGuard:
    """Rejects a lower `sequence` from an unsigned registry. It keeps up to `capacity` values in memory.

    They are never stored, because one forged value would otherwise block the subject permanently.
    """

    def __init__(self, capacity: int) -> None:
        self._sequences: LRUCache[tuple[Subject, str], int] = LRUCache(capacity)

    def check_sequence(self, subject: Subject, target_type: str, sequence: int) -> None:
        """Record `sequence`. Raises Stale if a higher one was seen for `subject` and `target_type`."""
        if sequence < (highest := self._sequences.get((subject, target_type), sequence)):
            raise _create_rollback_error(f"it has sequence {sequence}, but {highest} was already seen")
        self._sequences[subject, target_type] = sequence


def _create_rollback_error(cause: str) -> Stale:
    return Stale(f"{cause}: this is a rollback", reason=Reason.ROLLBACK)
