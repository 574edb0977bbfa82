"""Reads the endpoint that the last fetch of a listing stored."""

import msgspec

from firsthop.core.formatting import format_time
from firsthop.core.targets import Target
from firsthop.descriptors.model import get_invoke_caution
from firsthop.index.search.matches import decode_searchable_entry
from firsthop.store import listing_fetch_store, listing_store, server_store
from firsthop.store.database import Connection


class StoredEndpoint(msgspec.Struct, kw_only=True, rename="camel", omit_defaults=True):
    """The endpoint in a listed descriptor when the index last read it. It may have changed since."""

    url: str
    fetched_at: str
    protocol: str | None = None
    transport: str | None = None
    protocol_version: str | None = None
    tenant: str | None = None
    caution: str | None = None
    """If set, `url` must not be called as it is."""


def find_stored_endpoint(connection: Connection, target: Target, now: float) -> StoredEndpoint | None:
    """Return the endpoint of `target`, or None unless it is visibly listed and has exactly one."""
    listing_ids = [
        listing.id
        for listing in listing_store.list_by_subject(connection, target.subject)
        if listing.binding_id == target.id
    ]
    for listing in listing_store.list_visible(connection, listing_ids, now):
        state = listing_fetch_store.get_state(connection, listing.id)
        rows = server_store.stream_source_entries(connection, listing_fetch_store.SOURCE_PREFIX + listing.id)
        entries = [decode_searchable_entry(body) for _, body in rows]
        if len({(entry.invoke_url, entry.tenant) for entry in entries}) != 1:
            continue
        entry = entries[0]
        if state and state.fetched_at and entry.invoke_url and entry.descriptor_url == target.target_url:
            return StoredEndpoint(
                url=entry.invoke_url,
                fetched_at=format_time(state.fetched_at),
                protocol=entry.protocol,
                transport=entry.transport,
                protocol_version=entry.protocol_version,
                tenant=entry.tenant,
                caution=get_invoke_caution(entry.invoke_url, entry.transport),
            )
    return None
