"""The fetch state of listings. Writers must hold `entry_store.LOCK`, so that revocations never wait."""

from typing import NamedTuple

from firsthop.store.database import Connection
from firsthop.store.listing_store import IS_VISIBLE, Listing, select_listings
from firsthop.store.table import Table

SOURCE_PREFIX = "listing:"
"""Followed by a listing's ID, this is the `source` and the `product_id` of its entries."""


class FetchState(NamedTuple):
    """One row of the `listing_fetches` table."""

    listing_id: str
    binding_id: str
    """The binding for which the latest fetch started."""
    due_at: float
    fetched_at: float | None = None
    entry_count: int = 0
    omitted_count: int = 0
    etag: str | None = None
    last_modified: str | None = None
    body_digest: str | None = None
    failing_since: float | None = None
    error: str | None = None


_FETCHES = Table("listing_fetches", " ".join(FetchState._fields))
_SAVE = _FETCHES.build_upsert("listing_id")
_IS_DUE = f"""{IS_VISIBLE} AND NOT EXISTS (SELECT 1 FROM listing_fetches WHERE listing_id = listings.id
AND listing_fetches.binding_id = listings.binding_id AND due_at > ? AND due_at < ?)"""


def get_state(connection: Connection, listing_id: str) -> FetchState | None:
    row = connection.fetch_one(f"{_FETCHES.select} WHERE listing_id = ?", (listing_id,))
    return FetchState(*row) if row else None


def save_state(connection: Connection, state: FetchState) -> None:
    connection.execute(_SAVE, state)


def delete_state(connection: Connection, listing_id: str) -> None:
    connection.execute("DELETE FROM listing_fetches WHERE listing_id = ?", (listing_id,))


def list_due(
    connection: Connection, now: float, max_delay: float, only_id: str | None = None
) -> list[Listing]:
    """Return the visible listings that must be fetched, or only `only_id`. Those never fetched come first.

    A due time more than `max_delay` seconds ahead was set by a wrong clock, and counts as reached.
    """
    parameters = int(now), now, now + max_delay
    if only_id:
        return select_listings(connection, f"id = ? AND {_IS_DUE}", only_id, *parameters)
    due_at = "SELECT due_at FROM listing_fetches WHERE listing_id = listings.id"
    return select_listings(
        connection, f"{_IS_DUE} ORDER BY coalesce(({due_at}), 0), requested_at", *parameters
    )


def list_hidden_ids(connection: Connection, now: float) -> list[str]:
    """Return the IDs of the ended or inactive listings whose entries are still stored."""
    query = f"""SELECT listing_id FROM listing_fetches
    WHERE NOT EXISTS (SELECT 1 FROM listings WHERE listings.id = listing_id AND {IS_VISIBLE})"""
    return [listing_id for (listing_id,) in connection.fetch_all(query, (int(now),))]


def list_stored_ids(connection: Connection) -> list[str]:
    """Return the IDs of all listings that have or may get entries."""
    return [listing_id for (listing_id,) in connection.fetch_all("SELECT listing_id FROM listing_fetches")]
