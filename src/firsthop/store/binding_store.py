"""Queries on the `bindings` and `known_domains` tables."""

from collections.abc import Collection, Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import msgspec

from firsthop.core.statements import to_comparable_url
from firsthop.core.subjects import Subject
from firsthop.core.targets import Status, Target, decode_stored_target
from firsthop.store.database import Connection, Row
from firsthop.store.table import Table, format_placeholders

OPERATOR = ""
"""The owner of an attested binding."""

CURRENT_BINDINGS_QUERY = """
SELECT subject, subject_type, status, not_before, expires_at, epoch, id, method, entry
FROM bindings WHERE is_current = 1 AND subject = ?"""
KNOWN_DOMAIN_QUERY = "SELECT domain FROM known_domains WHERE domain = ?"
LAST_REVISION_QUERY = "SELECT name, (SELECT max(revision) FROM bindings) FROM meta WHERE name = ?"
LAST_REVISION_KEY = "identity"
"""`Database.create_lookup` requires a key, and this `meta` row always exists."""

UNKNOWN_KEY = ""
"""The `successor_key` of a successor that was stored by release 0.1.0."""


class Role(IntEnum):
    """Who suspended a binding. The values are stored."""

    NOBODY, OWNER, DELEGATE = 0, 1, 2


class CurrentBindingRow(NamedTuple):
    """One result row of `CURRENT_BINDINGS_QUERY`."""

    subject: str
    subject_type: str
    status: Status
    not_before: int
    expires_at: int
    epoch: int
    id: str
    method: str
    entry: bytes


class Binding(msgspec.Struct, frozen=True, kw_only=True):
    """A signed target, with the private columns that record who may change it."""

    target: Target
    anchor: str
    domain: str | None
    owner: str
    is_current: bool = True
    suspended_by: Role = Role.NOBODY
    successor_key: str | None = None
    """The key that named the successor in a revocation."""
    ends_at: int | None = None
    """The expiry time that the publisher requested."""

    @property
    def subject(self) -> Subject:
        return Subject(self.target.subject_type, self.target.subject, self.domain)

    @property
    def publisher(self) -> str:
        return OPERATOR if self.owner == OPERATOR else self.target.publisher.identifier

    @property
    def is_live(self) -> bool:
        """Whether the binding is neither revoked nor superseded. It may still be suspended or expired."""
        return self.target.status not in ("revoked", "superseded")


_SELECT = """SELECT entry, anchor, domain, owner, is_current, suspended_by, successor_key, ends_at
FROM bindings WHERE """
_MUTABLE_COLUMNS = (
    "is_current", "status", "expires_at", "epoch", "revision", "suspended_by", "successor_key", "entry",
)  # fmt: skip
_SAVE = Table(
    "bindings",
    """id subject subject_type is_current status not_before expires_at epoch revision method target_url
    anchor domain owner publisher suspended_by successor_key ends_at entry""",
).build_upsert("id", update_columns=_MUTABLE_COLUMNS)


def _select_bindings(connection: Connection, where: str, *parameters: Any) -> list[Binding]:
    rows = connection.fetch_all(_SELECT + where, parameters)
    return [
        Binding(
            target=decode_stored_target(entry),
            anchor=anchor,
            domain=domain,
            owner=owner,
            is_current=bool(is_current),
            suspended_by=Role(suspended_by),
            successor_key=successor_key,
            ends_at=ends_at,
        )
        for entry, anchor, domain, owner, is_current, suspended_by, successor_key, ends_at in rows
    ]


def save_bindings(connection: Connection, signed: Iterable[tuple[Binding, bytes]], epoch: int) -> None:
    """Upsert each binding with its signed entry. `epoch` identifies the keys and URL that signed it."""

    def build_row(binding: Binding, entry: bytes) -> Row:
        target = binding.target
        return (
            *(target.id, target.subject, target.subject_type, int(binding.is_current), target.status),
            *(target.not_before, int(target.expires_at.timestamp()), epoch, target.revision),
            *(target.method, to_comparable_url(target.target_url), binding.anchor, binding.domain),
            *(binding.owner, binding.publisher, int(binding.suspended_by), binding.successor_key),
            *(binding.ends_at, entry),
        )

    connection.execute_many(_SAVE, [build_row(binding, entry) for binding, entry in signed])


def list_current(connection: Connection, subject: Subject) -> list[Binding]:
    """Return the current bindings of `subject`, most recently published first."""
    # Filter by type in Python. A partial index uses subject_type, so binding it as a parameter would
    # make SQLite replan the query on every call.
    same_name = _select_bindings(connection, "subject = ? AND is_current = 1", subject.name)
    bindings = [binding for binding in same_name if binding.target.subject_type == subject.type]
    return sorted(bindings, key=lambda binding: binding.target.id, reverse=True)


def list_all_by_subject(connection: Connection, names: Sequence[str]) -> list[Binding]:
    """Return all past and current bindings, of any subject type, whose subject is in `names`."""
    return _select_bindings(connection, f"subject IN ({format_placeholders(len(names))})", *names)


def get_binding(connection: Connection, id: str) -> Binding | None:
    return next(iter(_select_bindings(connection, "id = ?", id)), None)


def get_latest_by_url(connection: Connection, subject: Subject, url: str) -> Binding | None:
    """Return the most recent binding of `subject` whose target is `url`."""
    where = "subject = ? AND subject_type = ? AND target_url = ? ORDER BY id DESC LIMIT 1"
    return next(
        iter(_select_bindings(connection, where, subject.name, subject.type, to_comparable_url(url))), None
    )


def get_latest_by_key(connection: Connection, subject: Subject, key: str) -> Binding | None:
    """Return the most recent binding of `subject` whose owner or publisher is `key`."""
    where = "subject = ? AND subject_type = ? AND ? IN (owner, publisher) ORDER BY id DESC LIMIT 1"
    return next(iter(_select_bindings(connection, where, subject.name, subject.type, key)), None)


def list_by_key(connection: Connection, key: str, after: str, limit: int) -> list[Binding]:
    """Return a page of the current bindings whose owner or publisher is `key`, ordered by ID."""
    page = " AND is_current = 1 AND id > ? ORDER BY id LIMIT ?"
    owned = _select_bindings(connection, "owner = ? AND owner <> ''" + page, key, after, limit)
    published = _select_bindings(connection, "publisher = ? AND publisher <> owner" + page, key, after, limit)
    return sorted(owned + published, key=lambda binding: binding.target.id)[:limit]


def has_live_binding(connection: Connection, key: str) -> bool:
    """Return whether `key` is the owner or the publisher of a live binding."""
    query = "SELECT 1 FROM bindings WHERE is_current = 1 AND status <> 'revoked' AND {} LIMIT 1"
    conditions = "owner = ? AND owner <> ''", "publisher = ? AND publisher <> owner"
    return any(connection.fetch_one(query.format(condition), (key,)) for condition in conditions)


def list_by_anchor(connection: Connection, anchor: str, after: str, limit: int) -> list[Binding]:
    """Return a page of the live bindings that depend on the evidence for `anchor`, ordered by ID."""
    where = (
        "anchor = ? AND owner <> '' AND is_current = 1 AND status <> 'revoked' AND id > ? ORDER BY id LIMIT ?"
    )
    return _select_bindings(connection, where, anchor, after, limit)


def list_names_under_domain(connection: Connection, domain: str) -> list[Subject]:
    """Return the other subjects that `domain` anchors and that have a current binding, proven or attested."""
    query = """SELECT DISTINCT subject_type, subject FROM bindings
WHERE domain = ? AND is_current = 1 AND subject_type IN ('agent-name', 'uri', 'urn') ORDER BY subject"""
    return [
        Subject(subject_type, name, domain) for subject_type, name in connection.fetch_all(query, (domain,))
    ]


def list_by_successor_key(connection: Connection, key: str) -> list[Binding]:
    """Return the bindings whose successor `key` named, or may have named because it had a grant."""
    has_grant = "EXISTS (SELECT 1 FROM grants WHERE grants.anchor = bindings.anchor AND grants.owner = ?)"
    return _select_bindings(connection, "successor_key = ?", key) + _select_bindings(
        connection, f"successor_key = ? AND {has_grant}", UNKNOWN_KEY, key
    )


def list_email_bindings(connection: Connection, domains: Sequence[str]) -> list[Binding]:
    """Return the active email bindings whose domain is in `domains`."""
    where = (
        f"domain IN ({format_placeholders(len(domains))}) AND subject_type = 'email' AND status = 'active'"
    )
    return _select_bindings(connection, where, *domains)


def list_expiring(connection: Connection, before: float, limit: int) -> list[Binding]:
    """Return up to `limit` active bindings that expire at or before `before`, earliest first."""
    where = "status = 'active' AND expires_at <= ? ORDER BY expires_at LIMIT ?"
    return _select_bindings(connection, where, int(before), limit)


def list_expired_early(connection: Connection, after: float, limit: int) -> list[Binding]:
    """Return up to `limit` bindings with the status expired whose expiry time is later than `after`."""
    return _select_bindings(connection, "status = 'expired' AND expires_at > ? LIMIT ?", int(after), limit)


def list_current_page(connection: Connection, after: str, limit: int) -> list[Binding]:
    return _select_bindings(connection, "id > ? AND is_current = 1 ORDER BY id LIMIT ?", after, limit)


def get_status(connection: Connection, id: str) -> tuple[Status, int, int] | None:
    """Return the status, expiry time and revision of the binding `id`."""
    return connection.fetch_one("SELECT status, expires_at, revision FROM bindings WHERE id = ?", (id,))


def get_last_revision(connection: Connection) -> int:
    return connection.fetch_scalar("SELECT max(revision) FROM bindings") or 0


def list_changes(connection: Connection, since: int, limit: int) -> list[tuple[str, Status, int]]:
    """Return the ID, status and revision of up to `limit` bindings with a revision above `since`."""
    query = "SELECT id, status, revision FROM bindings WHERE revision > ? ORDER BY revision LIMIT ?"
    return connection.fetch_all(query, (since, limit))


def list_sibling_ids(connection: Connection, since: int) -> list[str]:
    """Return the IDs of unchanged active bindings whose subject has a change after revision `since`."""
    query = """SELECT DISTINCT other.id FROM bindings changed CROSS JOIN bindings other
    WHERE changed.revision > ? AND other.subject = changed.subject AND other.is_current = 1
    AND other.status = 'active' AND other.revision + 0 <= ?"""  # "+ 0" keeps the planner on the subject index
    return [id for (id,) in connection.fetch_all(query, (since, since))]


def redact_bindings(connection: Connection, subject: Subject) -> None:
    """Erase the data of `subject`. IDs and statuses remain, for the feed and for revocation URLs."""
    connection.execute(
        """UPDATE bindings SET subject = '', is_current = 0, target_url = '', anchor = '', domain = NULL,
        owner = '', publisher = '', successor_key = NULL, entry = ?
        WHERE subject = ? AND subject_type = ?""",
        (b"", subject.name, subject.type),
    )


def is_known_domain(connection: Connection, domain: str) -> bool:
    return connection.fetch_one(KNOWN_DOMAIN_QUERY, (domain,)) is not None


def disambiguate_subject(connection: Connection, subject: Subject) -> Subject:
    """Type an unprefixed `x@y` as an agent-name if `y` is a known domain, and otherwise as an email."""
    if not subject.bare:
        return subject
    return subject.with_type("agent-name" if is_known_domain(connection, str(subject.domain)) else "email")


def insert_known_domains(connection: Connection, domains: Collection[str]) -> list[str]:
    """Insert `domains`, and return those that were not yet known."""
    if not domains:
        return []
    values = ", ".join(["(?)"] * len(domains))
    insert = f"INSERT INTO known_domains (domain) VALUES {values} ON CONFLICT DO NOTHING"
    return [domain for (domain,) in connection.fetch_all(insert + " RETURNING domain", sorted(domains))]
