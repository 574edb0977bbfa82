"""Publish requests that lack evidence. A claim reserves nothing; `status` reports why it failed."""

import msgspec

from firsthop.store.database import Connection
from firsthop.store.table import Table


class PendingClaim(msgspec.Struct, frozen=True):
    """A publish request that was refused for lack of evidence."""

    publisher: str
    subject: str
    target_type: str
    target_url: str
    failure_detail: str
    expires_at: int


_CLAIMS = Table("claims", "publisher subject target_type target_url finding expires_at")


def save_claim(connection: Connection, claim: PendingClaim, max_claims_per_key: int) -> None:
    """Insert or replace `claim`, unless its publisher already has `max_claims_per_key` other claims."""
    delete_claim(connection, claim.publisher, claim.subject)
    if (
        connection.fetch_scalar("SELECT count(*) FROM claims WHERE publisher = ?", (claim.publisher,))
        < max_claims_per_key
    ):
        connection.execute(_CLAIMS.insert, msgspec.structs.astuple(claim))


def list_by_key(connection: Connection, key: str, now: float) -> list[PendingClaim]:
    query = f"{_CLAIMS.select} WHERE publisher = ? AND expires_at > ? ORDER BY subject"
    return [PendingClaim(*row) for row in connection.fetch_all(query, (key, int(now)))]


def delete_claim(connection: Connection, key: str, subject: str) -> bool:
    """Delete the claim of `key` on `subject`, and return whether it existed."""
    return (
        connection.execute("DELETE FROM claims WHERE publisher = ? AND subject = ?", (key, subject)).rowcount
        > 0
    )


def delete_by_subject(connection: Connection, subject: str) -> None:
    connection.execute("DELETE FROM claims WHERE subject = ?", (subject,))


def delete_expired(connection: Connection, now: float) -> None:
    connection.execute("DELETE FROM claims WHERE expires_at <= ?", (int(now),))
