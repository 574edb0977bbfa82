"""Replay protection and quotas. Rows are keyed by keyed hashes, and remain after an erasure."""

import msgspec

from firsthop.store.database import Connection
from firsthop.store.table import Table


class SequenceCounter(msgspec.Struct, frozen=True):
    """The last accepted statement: its sequence number, its digest and its range of log leaves."""

    sequence: int
    statement_digest: str
    first_event: int
    end_event: int


_COUNTERS = Table("counters", "fingerprint sequence statement_digest first_event end_event")
_SAVE_COUNTER = _COUNTERS.build_upsert("fingerprint")


def get_counter(connection: Connection, fingerprint: bytes) -> SequenceCounter | None:
    row = connection.fetch_one(f"{_COUNTERS.select} WHERE fingerprint = ?", (fingerprint,))
    return SequenceCounter(*row[1:]) if row else None


def save_counter(connection: Connection, fingerprint: bytes, counter: SequenceCounter) -> None:
    connection.execute(_SAVE_COUNTER, (fingerprint, *msgspec.structs.astuple(counter)))


def increment_quota(connection: Connection, fingerprint: bytes, now: float, window: int) -> tuple[int, int]:
    """Count one use in a fixed window of `window` seconds. Return the count and the window's end time."""
    [(used, ends_at)] = connection.fetch_all(
        """INSERT INTO quotas (fingerprint, ends_at, used) VALUES (?, ?, 1)
        ON CONFLICT (fingerprint) DO UPDATE SET
        used = CASE WHEN quotas.ends_at <= ? THEN 1 ELSE quotas.used + 1 END,
        ends_at = CASE WHEN quotas.ends_at <= ? THEN excluded.ends_at ELSE quotas.ends_at END
        RETURNING used, ends_at""",
        (fingerprint, int(now) + window, int(now), int(now)),
    )
    return used, ends_at


def consume_credential(connection: Connection, fingerprint: bytes, forget_at: float) -> bool:
    """Record a single-use credential until `forget_at`. Return False if it was already used."""
    insert = "INSERT INTO spent (fingerprint, forget_at) VALUES (?, ?) ON CONFLICT DO NOTHING"
    return connection.execute(insert, (fingerprint, int(min(forget_at, 2**53)))).rowcount == 1


def is_credential_consumed(connection: Connection, fingerprint: bytes) -> bool:
    return connection.fetch_one("SELECT 1 FROM spent WHERE fingerprint = ?", (fingerprint,)) is not None


def delete_expired(connection: Connection, before: float) -> None:
    connection.execute("DELETE FROM spent WHERE forget_at < ?", (int(before),))
    connection.execute("DELETE FROM quotas WHERE ends_at < ?", (int(before),))
