"""Stores the signed withdrawals that any process with the same home directory has seen."""

import hashlib
from typing import NamedTuple

from firsthop.client.home_database import HomeDatabase
from firsthop.core.statements import to_comparable_url
from firsthop.core.subjects import Subject
from firsthop.core.targets import Withdrawal

_UPSERT_WITHDRAWAL = """
INSERT INTO withdrawals (target, index_url, position, status, successor) VALUES (?, ?, ?, ?, ?)
ON CONFLICT DO UPDATE SET position = excluded.position, status = excluded.status,
successor = excluded.successor WHERE excluded.position >= position
"""


class StoredWithdrawal(NamedTuple):
    """A withdrawal that was in force at `index_url` at the feed position `position`."""

    index_url: str
    position: int
    withdrawal: Withdrawal


class WithdrawalStore:
    """The `withdrawals` table of `database`. Every method raises as `HomeDatabase.execute_sql` does."""

    def __init__(self, database: HomeDatabase) -> None:
        self._database = database

    def list_withdrawals(self, subject: Subject, url: str) -> list[StoredWithdrawal]:
        """Return the withdrawals of `url` as a target of `subject`, at most one for each index."""
        if not self._database.exists():
            return []
        query = "SELECT index_url, position, status, successor FROM withdrawals WHERE target = ?"
        rows = self._database.execute_sql(query, (_hash_target(subject, url),))
        return [StoredWithdrawal(index, position, Withdrawal(*fields)) for index, position, *fields in rows]

    def record_state(
        self, index_url: str, position: int, subject: Subject, url: str, withdrawal: Withdrawal | None
    ) -> None:
        """Store what `index_url` signed at `position`, unless a withdrawal at a later one is stored.

        A `withdrawal` of None deletes the stored one.
        """
        key = _hash_target(subject, url), index_url, position
        if withdrawal:
            self._database.execute_sql(_UPSERT_WITHDRAWAL, (*key, withdrawal.status, withdrawal.successor))
        elif self.list_withdrawals(subject, url):  # Read first, so that the usual case takes no write lock.
            statement = "DELETE FROM withdrawals WHERE target = ? AND index_url = ? AND position <= ?"
            self._database.execute_sql(statement, key)

    def delete_by_index(self, index_url: str) -> int:
        """Delete the withdrawals that `index_url` signed, and return their count."""
        if not self._database.exists():
            return 0
        statement = "DELETE FROM withdrawals WHERE index_url = ? RETURNING 1"
        return len(self._database.execute_sql(statement, (index_url,)))


def _hash_target(subject: Subject, url: str) -> bytes:
    # Hashed, so that the file is not a readable list of the subjects that were resolved.
    text = f"{subject.type} {subject.name} {to_comparable_url(url)}"
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=16).digest()
