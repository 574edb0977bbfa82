"""Queries on the `erased_withdrawals` table. A key is the fingerprints of a subject and of a target."""

from typing import NamedTuple

from firsthop.core.targets import WithdrawnStatus
from firsthop.store.database import Connection
from firsthop.store.table import Table


class ErasedWithdrawal(NamedTuple):
    """The state of a withdrawn target at the time that its subject was erased."""

    binding_id: str
    status: WithdrawnStatus
    by_operator: int


_TABLE = Table("erased_withdrawals", "binding_id status by_operator subject_fingerprint target_fingerprint")
_KEY_CONDITION = "subject_fingerprint = ? AND target_fingerprint = ?"


def get_withdrawal(connection: Connection, key: tuple[bytes, bytes]) -> ErasedWithdrawal | None:
    """Return the row `key`, or None."""
    row = connection.fetch_one(f"{_TABLE.select} WHERE {_KEY_CONDITION}", key)
    return ErasedWithdrawal(*row[:3]) if row else None


def has_withdrawals(connection: Connection, subject_fingerprint: bytes) -> bool:
    """Return whether any row has `subject_fingerprint`."""
    query = "SELECT 1 FROM erased_withdrawals WHERE subject_fingerprint = ? LIMIT 1"
    return connection.fetch_one(query, (subject_fingerprint,)) is not None


def save_withdrawal(
    connection: Connection, key: tuple[bytes, bytes], withdrawal: ErasedWithdrawal | None
) -> None:
    """Replace the row `key` with `withdrawal`, or delete it if that is None."""
    connection.execute(f"DELETE FROM erased_withdrawals WHERE {_KEY_CONDITION}", key)
    if withdrawal:
        connection.execute(_TABLE.insert, (*withdrawal, *key))
