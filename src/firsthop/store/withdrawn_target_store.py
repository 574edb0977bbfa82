"""Finds bindings by the URL that they withdrew."""

from collections.abc import Collection

from firsthop.core.statements import to_comparable_url
from firsthop.core.subjects import Subject
from firsthop.store.database import Connection
from firsthop.store.table import format_placeholders


def filter_known_domains(connection: Connection, domains: Collection[str]) -> set[str]:
    """Return those of `domains` that were ever proved or attested."""
    if not domains:
        return set()
    query = f"SELECT domain FROM known_domains WHERE domain IN ({format_placeholders(len(domains))})"
    return {domain for (domain,) in connection.fetch_all(query, list(domains))}


def list_subjects(connection: Connection, domain: str, url: str) -> list[Subject]:
    """Return the subjects under the proof of `domain` that have a revoked or suspended binding to `url`."""
    query = """SELECT DISTINCT subject_type, subject FROM bindings
    WHERE target_url = ? AND status IN ('revoked', 'suspended') AND anchor = ?"""
    rows = connection.fetch_all(query, (to_comparable_url(url), domain))
    return [Subject(subject_type, name, domain) for subject_type, name in rows]


def has_later_binding(connection: Connection, domain: str, url: str, binding_id: str) -> bool:
    """Return whether an owner of `domain` has a current binding to `url` that is newer than `binding_id`."""
    query = """SELECT 1 FROM bindings
    WHERE anchor = ? AND target_url = ? AND id > ? AND owner <> '' AND is_current = 1 LIMIT 1"""
    return connection.fetch_one(query, (domain, to_comparable_url(url), binding_id)) is not None
