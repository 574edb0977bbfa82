"""Queries on the `listings` and `listing_rules` tables. Writers must hold the registry lock."""

from collections.abc import Collection
from typing import Any, Literal, NamedTuple

from firsthop.store.database import Connection
from firsthop.store.table import Table, format_placeholders

Review = Literal["queued", "admitted", "approved", "rejected"]
"""`admitted` is automatic and counts on a quota; `approved` is the operator's decision for one subject."""

IS_VISIBLE = """listings.review IN ('admitted', 'approved') AND EXISTS (SELECT 1 FROM bindings
WHERE bindings.id = listings.binding_id AND bindings.status = 'active'
AND ? BETWEEN bindings.not_before AND bindings.expires_at - 1)"""
"""The SQL condition under which a listing's entries may be served. The parameter is integer Unix time."""

REJECTION = ""
"""The `owner` of a rule that rejects."""


class Listing(NamedTuple):
    """One row of the `listings` table."""

    id: str
    subject: str
    target_type: str
    target_url: str
    binding_id: str
    anchor: str
    domain: str | None
    owner: str
    party: str
    signer: str
    statement: str
    requested_at: float
    review: Review
    review_note: str


class ListingRule(NamedTuple):
    """One row of the `listing_rules` table."""

    scope: str
    owner: str
    quota: int
    note: str


_LISTINGS = Table("listings", " ".join(Listing._fields))
_RULES = Table("listing_rules", " ".join(ListingRule._fields))
_SAVE = _LISTINGS.build_upsert("subject", "target_type")
_IS_UNREVOKED = "(SELECT status FROM bindings WHERE bindings.id = listings.binding_id) <> 'revoked'"


def select_listings(connection: Connection, condition: str, *parameters: Any) -> list[Listing]:
    """Return the listings that match the SQL `condition`."""
    return [
        Listing(*row) for row in connection.fetch_all(f"{_LISTINGS.select} WHERE {condition}", parameters)
    ]


def get_listing(connection: Connection, subject: str, target_type: str) -> Listing | None:
    return next(
        iter(select_listings(connection, "subject = ? AND target_type = ?", subject, target_type)), None
    )


def list_by_subject(connection: Connection, subject: str) -> list[Listing]:
    return select_listings(connection, "subject = ? ORDER BY target_type", subject)


def list_by_domain(connection: Connection, domain: str | None) -> list[Listing]:
    """Return the listings under `domain` and its subdomains, or all for None, oldest first."""
    if domain is None:
        return select_listings(connection, "1 = 1 ORDER BY requested_at, id")
    condition = "(domain = ? OR domain LIKE ? ESCAPE '!') ORDER BY requested_at, id"
    return select_listings(connection, condition, domain, "%." + domain.replace("_", "!_"))


def list_visible(connection: Connection, listing_ids: Collection[str], now: float) -> list[Listing]:
    """Return those of `listing_ids` whose entries may be served at `now`."""
    if not listing_ids:
        return []
    condition = f"id IN ({format_placeholders(len(listing_ids))}) AND {IS_VISIBLE}"
    return select_listings(connection, condition, *listing_ids, int(now))


def count_by_party(connection: Connection, party: str, *reviews: Review) -> int:
    """Return the number of listings of `party` with one of `reviews` whose binding is not revoked."""
    condition = f"party = ? AND review IN ({format_placeholders(len(reviews))}) AND {_IS_UNREVOKED}"
    return int(connection.fetch_scalar(f"SELECT count(*) FROM listings WHERE {condition}", (party, *reviews)))


def count_queued(connection: Connection) -> int:
    return int(connection.fetch_scalar("SELECT count(*) FROM listings WHERE review = 'queued'"))


def save_listing(connection: Connection, listing: Listing) -> None:
    """Insert `listing`, or replace the one with its subject and target type."""
    connection.execute(_SAVE, listing)


def delete_listing(connection: Connection, listing_id: str) -> None:
    connection.execute("DELETE FROM listings WHERE id = ?", (listing_id,))


def delete_by_subject(connection: Connection, subject: str) -> None:
    connection.execute("DELETE FROM listings WHERE subject = ?", (subject,))


def delete_by_signer(connection: Connection, key: str) -> None:
    connection.execute("DELETE FROM listings WHERE signer = ?", (key,))


def list_rules(connection: Connection, *scopes: str) -> list[ListingRule]:
    query = f"{_RULES.select} WHERE scope IN ({format_placeholders(len(scopes))})"
    return [ListingRule(*row) for row in connection.fetch_all(query, scopes)]


def list_domain_rules(connection: Connection) -> list[ListingRule]:
    query = f"{_RULES.select} WHERE substr(scope, 1, 1) <> '#' ORDER BY scope, owner"
    return [ListingRule(*row) for row in connection.fetch_all(query)]


def replace_rules(connection: Connection, scope: str, *rules: ListingRule) -> None:
    """Make `rules` the only rules of `scope`."""
    connection.execute("DELETE FROM listing_rules WHERE scope = ?", (scope,))
    for rule in rules:
        connection.execute(_RULES.insert, rule)
