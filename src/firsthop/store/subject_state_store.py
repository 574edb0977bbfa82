"""Operator suspensions, erasure tombstones and barred keys. These rows remain after an erasure."""

from collections.abc import Sequence

import msgspec

from firsthop.store.database import Connection
from firsthop.store.table import Table, format_placeholders


class SubjectState(msgspec.Struct, frozen=True):
    """The operator suspension and the erasure tombstone of one subject."""

    suspended_subject: str | None = None
    suspension_reason: str | None = None
    is_erased: int = 0


_STATES = Table("marks", "fingerprint held_subject hold_reason is_erased")


def get_subject_states(connection: Connection, fingerprints: Sequence[bytes]) -> dict[bytes, SubjectState]:
    """Return the stored states among `fingerprints`, keyed by fingerprint."""
    query = f"{_STATES.select} WHERE fingerprint IN ({format_placeholders(len(fingerprints))})"
    return {
        fingerprint: SubjectState(*fields)
        for fingerprint, *fields in connection.fetch_all(query, fingerprints)
    }


def save_subject_state(connection: Connection, fingerprint: bytes, state: SubjectState) -> None:
    """Store `state`, or delete the row if `state` is the default."""
    connection.execute("DELETE FROM marks WHERE fingerprint = ?", (fingerprint,))
    if state != SubjectState():
        connection.execute(_STATES.insert, (fingerprint, *msgspec.structs.astuple(state)))


def list_suspensions(connection: Connection, limit: int, offset: int) -> list[SubjectState]:
    """Return a page of the operator's suspensions, ordered by subject. Those of erased subjects are last."""
    query = f"""{_STATES.select} WHERE hold_reason IS NOT NULL
ORDER BY held_subject NULLS LAST, fingerprint LIMIT ? OFFSET ?"""
    return [SubjectState(*fields) for _, *fields in connection.fetch_all(query, (limit, offset))]


def count_suspensions(connection: Connection) -> int:
    return int(connection.fetch_scalar("SELECT count(*) FROM marks WHERE hold_reason IS NOT NULL"))


def is_key_barred(connection: Connection, key: str) -> bool:
    return connection.fetch_one("SELECT 1 FROM barred WHERE publisher = ?", (key,)) is not None


def bar_key(connection: Connection, key: str) -> bool:
    """Bar `key`. Return False if it was already barred."""
    return (
        connection.execute(
            "INSERT INTO barred (publisher) VALUES (?) ON CONFLICT DO NOTHING", (key,)
        ).rowcount
        == 1
    )
