"""Explains the status of a listing to its publisher and to the operator."""

from firsthop.core.formatting import format_count, format_time, to_utc_datetime
from firsthop.core.listings import ListingReport, ListingStatus
from firsthop.store import binding_store, listing_fetch_store, listing_store
from firsthop.store.binding_store import Binding
from firsthop.store.database import Connection
from firsthop.store.listing_fetch_store import FetchState
from firsthop.store.listing_store import Listing


def find_listing_report(connection: Connection, binding: Binding, now: float) -> ListingReport | None:
    """Return the report of the listing of `binding` at `now`, or None if it is not listed."""
    listing = listing_store.get_listing(connection, str(binding.subject), binding.target.target_type)
    if listing is None or listing.binding_id != binding.target.id:
        return None
    return build_listing_report(connection, listing, now)


def build_listing_report(connection: Connection, listing: Listing, now: float) -> ListingReport:
    """Return the status of `listing` at `now`."""

    def create_report(status: ListingStatus, *sentences: str) -> ListingReport:
        return ListingReport(status=status, explanation=" ".join(filter(None, sentences)))

    if listing.review == "rejected":
        return create_report("rejected", "The index's operator rejected it.", listing.review_note)
    binding_status = binding_store.get_status(connection, listing.binding_id)
    if binding_status and binding_status[0] != "active":
        return create_report("inactive", f"It is not in search, because its binding is {binding_status[0]}.")
    if listing.review == "queued":
        return create_report("queued", "It awaits the approval of the index's operator.", listing.review_note)
    if not listing_store.list_visible(connection, [listing.id], now):
        return create_report(
            "inactive", "It is not in search, because its binding is not valid at this time."
        )
    state = listing_fetch_store.get_state(connection, listing.id)
    if state is None or not (state.fetched_at or state.error):
        return create_report("queued", "It is approved, and the index is about to fetch its descriptor.")
    return ListingReport(
        status="failing" if state.error else "live",
        explanation=_explain_failure(state) if state.error else _explain_entries(state),
        entry_count=state.entry_count,
        fetched_at=to_utc_datetime(state.fetched_at) if state.fetched_at else None,
    )


def _explain_entries(state: FetchState) -> str:
    omissions = f" {state.omitted_count:,} more exceed the limits of a listing." * bool(state.omitted_count)
    return f"Search has {format_count(state.entry_count, 'entry', 'entries')} from it.{omissions}"


def _explain_failure(state: FetchState) -> str:
    effect = "Its earlier entries remain in search for now" if state.entry_count else "It is not in search"
    return (
        f"Its descriptor has been unusable since {format_time(state.failing_since or 0)}: {state.error}. "
        f"{effect}. The index retries at {format_time(state.due_at)}, or when it is published again."
    )
