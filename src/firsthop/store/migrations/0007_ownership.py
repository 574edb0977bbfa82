"""Derives each subject's ownership from its bindings, its events and its erasure tombstone."""

import json
from collections.abc import Iterator
from datetime import datetime
from itertools import batched, groupby

from firsthop.core.subjects import Subject
from firsthop.store.database import Connection, Row

_BATCH_SIZE = 1000
_INSERT = """INSERT INTO ownership (subject, owners, generation, changed_at, first_binding_id)
VALUES (?, ?, ?, ?, ?)"""


def migrate_data(connection: Connection) -> None:
    """Fill `ownership` and `bindings.successor_key`, and drop the columns that they replace."""
    for rows in batched(_iterate_ownership_rows(connection), _BATCH_SIZE, strict=False):
        connection.execute_many(_INSERT, rows)
    tombstones = connection.fetch_all(
        "SELECT fingerprint, erased_owner, owner_changed_at FROM marks WHERE erased_owner IS NOT NULL"
    )
    connection.execute_many(
        _INSERT,
        [
            (f"#{subject.hex()}", json.dumps([[f"#{owner.hex()}"]]), 2 if changed_at else 1, changed_at, "")
            for subject, owner, changed_at in tombstones
        ],
    )
    connection.execute("ALTER TABLE marks DROP COLUMN erased_owner")
    connection.execute("ALTER TABLE marks DROP COLUMN owner_changed_at")
    revoked = connection.stream_rows(
        "SELECT id, entry FROM bindings WHERE status = 'revoked' AND subject <> ''"
    )
    connection.execute_many(
        "UPDATE bindings SET successor_key = '' WHERE id = ?",
        [(id,) for id, entry in revoked if "successor" in json.loads(entry)["data"]],
    )


def _iterate_ownership_rows(connection: Connection) -> Iterator[Row]:
    query = """SELECT subject, subject_type, domain, id, owner, is_current, entry FROM bindings
    WHERE owner <> '' AND subject > ? AND subject <= ? ORDER BY subject, subject_type, id"""
    page_query = "SELECT subject FROM bindings WHERE subject > ? ORDER BY subject LIMIT ?"
    after = ""
    while names := connection.fetch_all(page_query, (after, _BATCH_SIZE)):
        bindings = connection.fetch_all(query, (after, names[-1][0]))
        for (name, subject_type, domain), group in groupby(bindings, key=lambda row: row[:3]):
            yield _build_row(connection, str(Subject(subject_type, name, domain)), [row[3:] for row in group])
        after = names[-1][0]


def _build_row(connection: Connection, subject: str, bindings: list[Row]) -> Row:
    change_times = {id: json.loads(entry)["data"].get("ownerChangedAt") for id, _, _, entry in bindings}
    last_id, last_owner, _, _ = bindings[-1]
    # If an attestation replaced every proven binding, the last publisher is still the owner.
    owners = sorted({owner for _, owner, is_current, _ in bindings if is_current} or {last_owner})
    if (change_time := change_times[last_id]) is None:
        return subject, json.dumps([[owner] for owner in owners]), 1, None, ""
    first_event = connection.fetch_scalar(
        "SELECT max(position) FROM events WHERE subject = ? AND record LIKE ?",
        (subject, '{"event":"owner-changed"%'),
    )
    return (
        subject,
        json.dumps([[owner, first_event or 0] for owner in owners]),
        1 + len(set(change_times.values()) - {None}),
        int(datetime.fromisoformat(change_time).timestamp()),
        min(id for id, time in change_times.items() if time == change_time),
    )
