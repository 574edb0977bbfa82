"""Decides at read time which local entries are hidden. Every interface that serves entries calls this.

A withdrawal therefore takes effect when it commits, and never waits for the catalogue to be rewritten.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import batched
from typing import Any

import msgspec

from firsthop.core.catalogue import SerializedEntry
from firsthop.core.errors import MalformedRequest
from firsthop.core.subjects import Subject
from firsthop.core.urls import parse_origin
from firsthop.index.listings.domains import list_enclosing_domains
from firsthop.index.registry.erased_targets import is_url_withdrawn
from firsthop.index.registry.revocation_check import find_withdrawal
from firsthop.index.registry.transaction import Fingerprinter
from firsthop.store import entry_store, listing_store, withdrawn_target_store
from firsthop.store.database import Connection
from firsthop.store.listing_fetch_store import SOURCE_PREFIX

_BATCH_SIZE = 200


class _DescriptorReference(msgspec.Struct):
    descriptor_url: Any = None


_decode_reference = msgspec.json.Decoder(_DescriptorReference).decode


def find_hidden_entry_ids(
    connection: Connection, fingerprinter: Fingerprinter, entries: Sequence[SerializedEntry], now: float
) -> set[str]:
    """Return the IDs of the local `entries` that must not be served at `now`.

    Those are the entries of a listing that is not visible, and an operator's entries whose descriptor is a
    withdrawn target of the domain that hosts it.
    """
    hidden_ids = set()
    for batch in batched(entries, _BATCH_SIZE, strict=False):
        states = entry_store.get_entry_states(
            connection, entry_store.LOCAL, [entry.entry_id for entry in batch]
        )
        sources_by_id: dict[str, set[str]] = {}
        for entry in batch:
            source = (state := states.get(entry.entry_id)) and state.source
            is_listed = source and source.startswith(SOURCE_PREFIX)
            descriptor_url = None if is_listed else _decode_reference(entry.body).descriptor_url
            sources_by_id[entry.entry_id] = {
                text for text in (source, descriptor_url) if isinstance(text, str)
            }
        if hidden := find_hidden_sources(
            connection, fingerprinter, set().union(*sources_by_id.values()), now
        ):
            hidden_ids |= {entry_id for entry_id, sources in sources_by_id.items() if sources & hidden}
    return hidden_ids


def find_hidden_sources(
    connection: Connection, fingerprinter: Fingerprinter, sources: set[str], now: float
) -> set[str]:
    """Return the hidden ones of up to 1,000 `sources`: entries' stored sources and descriptor URLs."""
    listing_ids = {
        source.removeprefix(SOURCE_PREFIX) for source in sources if source.startswith(SOURCE_PREFIX)
    }
    listing_ids -= {listing.id for listing in listing_store.list_visible(connection, listing_ids, now)}
    hidden_sources = {SOURCE_PREFIX + listing_id for listing_id in listing_ids}
    domains_by_url = {url: _list_hosting_domains(url) for url in sources if url.startswith("https://")}
    known_domains = withdrawn_target_store.filter_known_domains(
        connection, set().union(*domains_by_url.values())
    )
    for url, hosting_domains in domains_by_url.items():
        for domain in known_domains & hosting_domains:
            # The domain itself is always checked, since `list_subjects` omits it once it is erased.
            subjects = {
                Subject("domain", domain, domain),
                *withdrawn_target_store.list_subjects(connection, domain, url),
            }
            if is_url_withdrawn(connection, fingerprinter, domain, url) or any(
                find_withdrawal(connection, fingerprinter, subject, url) for subject in subjects
            ):
                hidden_sources.add(url)
    return hidden_sources


@lru_cache(maxsize=4096)
def _list_hosting_domains(url: str) -> frozenset[str]:
    with suppress(MalformedRequest):
        return frozenset(list_enclosing_domains(parse_origin(url)[1]))
    return frozenset()
