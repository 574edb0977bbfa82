"""Adds, lists and removes local catalogue entries. These functions block, so call them in a thread."""

from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from urllib.parse import quote

import msgspec

from firsthop.core.catalogue import SerializedEntry
from firsthop.core.errors import MalformedRequest, NotFound, Unavailable
from firsthop.core.formatting import format_truncated_repr
from firsthop.index.catalogue.builds import DATED_AHEAD_WARNING, is_dated_ahead, publish_catalogue
from firsthop.index.catalogue.update import MAX_HEADER_BYTES, CatalogueUpdate, open_update
from firsthop.index.context import Index
from firsthop.store import entry_store
from firsthop.store.database import Connection
from firsthop.store.entry_store import LOCAL
from firsthop.store.listing_fetch_store import SOURCE_PREFIX

_HUB_MAX_ENTRIES, _HUB_MAX_BYTES = 1000, 2_000_000


class SourceNotice(msgspec.Struct):
    """A `Notice` about an item of the file or URL `source`."""

    source: str
    kind: str
    item: str
    detail: str


class CatalogueUpdateResult(msgspec.Struct, omit_defaults=True, rename="camel"):
    """Entry counts of a catalogue update, and warnings for the operator."""

    added: int
    updated: int
    removed: int
    total: int
    warnings: list[str]
    notices: list[SourceNotice] = []
    has_stale_entries: bool = False
    """True if stored entries were kept because their linked descriptors were unreadable."""


class ListedEntry(msgspec.Struct):
    """A stored entry and its ID."""

    id: str
    entry: msgspec.Raw


class EntryList(msgspec.Struct):
    """One page of local entries, and the total entry count."""

    total: int
    entries: list[ListedEntry]


class EntrySummary(msgspec.Struct):
    """The members of an entry that identify it in listings."""

    name: str
    description: str
    server: str = ""
    product_id: str = ""


decode_entry_summary = msgspec.json.Decoder(EntrySummary).decode


def add_entries(index: Index, new_entries: Collection[SerializedEntry]) -> CatalogueUpdateResult:
    """Store `new_entries`, which have no source, and publish the catalogue.

    An entry replaces a stored one with the same identity, unless NameCollisionResolver gives it a suffix.
    Raises MalformedRequest if a catalogue limit would be exceeded.
    """
    with open_update(index) as update:
        update.add_entries(new_entries)
        with update.commit():
            pass
    return publish_changes(index, update)


def remove_entries(
    index: Index, names: Sequence[str], server: str | None = None, token_source: str | None = None
) -> CatalogueUpdateResult:
    """Remove the entries with the names or IDs in `names`, and publish the catalogue.

    `server` restricts the selection; with empty `names`, all its entries are removed. Raises NotFound if a
    name matches no entry and MalformedRequest if it matches several. Nothing is removed in either case.
    With `token_source`, the source of a scoped token, raises Unauthorized for an entry of another source.
    """
    with index.db.read() as connection:
        removed_ids = _select_entry_ids(entry_store.stream_entries(connection, LOCAL), names, server)
    with open_update(index) as update:
        if token_source is not None:
            update.require_source(removed_ids, encode_token_source(token_source))
        update.remove_entries(removed_ids)
        with update.commit():
            pass
    return publish_changes(index, update)


def list_entries(connection: Connection, offset: int = 0, limit: int = entry_store.NO_LIMIT) -> EntryList:
    """Return up to `limit` local entries, starting at `offset`."""
    origin = entry_store.get_origin(connection, LOCAL)
    page = [
        ListedEntry(entry.entry_id, msgspec.Raw(entry.body))
        for entry in entry_store.stream_entries(connection, LOCAL, offset, limit)
    ]
    return EntryList(origin.entry_count if origin else 0, page)


def publish_changes(index: Index, update: CatalogueUpdate) -> CatalogueUpdateResult:
    """Publish the catalogue, and return the result of the committed `update`.

    A failure to publish is a warning, because the changes are stored.
    """
    changes, warnings = update.changes, list(update.warnings)
    try:
        build = publish_catalogue(index)
    except (Unavailable, OSError) as error:
        warnings.append(
            f"The change is stored, but signing the catalogue failed: {error}. "
            "A running server retries within 5 seconds."
        )
        return CatalogueUpdateResult(*changes, update.entry_count, warnings)
    if is_dated_ahead(index, build):
        warnings.append(DATED_AHEAD_WARNING)
    if build.size + MAX_HEADER_BYTES > _HUB_MAX_BYTES:
        warnings.append(
            f"The catalogue has {build.size / 1e6:.1f} MB. Deployed hubs index nothing from one over 2 MB."
        )
    if build.entry_count > _HUB_MAX_ENTRIES:
        warnings.append(
            f"The catalogue has {build.entry_count:,} entries. Deployed hubs read only the first 1,000."
        )
    return CatalogueUpdateResult(*changes, build.entry_count, warnings)


def encode_token_source(token_source: str | None) -> str | None:
    """Return the stored source of a scoped token's entries, which cannot equal that of a file or URL."""
    return None if token_source is None else "token:" + quote(token_source, safe="")


def _select_entry_ids(
    stored_entries: Iterable[SerializedEntry], names: Sequence[str], server: str | None
) -> list[str]:
    requested_names: Sequence[str | None] = names or (None,)
    matches: dict[str | None, dict[str, EntrySummary]] = {name: {} for name in requested_names}
    has_listed_match = False
    for entry in stored_entries:
        summary = decode_entry_summary(entry.body)
        is_listed = summary.product_id.startswith(SOURCE_PREFIX)
        has_listed_match |= is_listed and (summary.name in matches or entry.entry_id in matches)
        if not is_listed and (server is None or server in (summary.server, summary.product_id)):
            for name in matches.keys() & {summary.name, entry.entry_id, None}:
                matches[name][entry.entry_id] = summary
    for name, summaries in matches.items():
        if not summaries:
            name_text = f" {format_truncated_repr(name)}" if name else ""
            raise NotFound(
                f"there is no entry{name_text}"
                + (f" of server {format_truncated_repr(server)}" if server else "")
                + "; to remove a publisher's listing, run `firsthop listings reject`" * has_listed_match
            )
        if name is not None and len(summaries) > 1:
            examples = ", ".join(
                f"{id_} of {format_truncated_repr(summary.server)}"
                for id_, summary in islice(summaries.items(), 5)
            )
            raise MalformedRequest(
                f"{len(summaries)} entries are named {format_truncated_repr(name)}; "
                f"specify a server, or an ID such as {examples}"
            )
    return list({entry_id for summaries in matches.values() for entry_id in summaries})
