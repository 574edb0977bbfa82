"""Converts an AI Catalog or ARD manifest to catalogue entries and records."""

import asyncio
from collections import Counter
from urllib.parse import urlsplit

from firsthop.core.errors import MalformedRequest, NotFound, Problem, Reason, Unverifiable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.limits import Limits
from firsthop.descriptors.ai_catalog import AiCatalog
from firsthop.descriptors.ai_catalog_traversal import (
    Fetch,
    LocatedCatalogEntry,
    get_release_sort_key,
    load_entry_descriptor,
    walk_catalog,
)
from firsthop.descriptors.card_conversion import convert_warnings, redact_descriptor, redact_document
from firsthop.descriptors.catalogue_entries import create_artifact_entry
from firsthop.descriptors.json_documents import encode_json
from firsthop.descriptors.model import Descriptor
from firsthop.descriptors.read_result import Notice, ReadResult, Record

_CARD_KINDS = ("a2a-agent-card", "mcp-server", "agentfacts")


async def convert_catalog(
    catalog: AiCatalog, url: str, fetch: Fetch | None, limits: Limits, publish_values: bool
) -> ReadResult:
    """Return a record for each release in `catalog`, and an entry for the newest release of each artifact."""
    result = ReadResult(notices=convert_warnings(catalog.name, catalog.warnings))
    releases: dict[str, list[LocatedCatalogEntry]] = {}
    reported_catalogs = {id(catalog): catalog}
    async for level in walk_catalog(catalog, url, fetch, limits):
        for located_entry in level:
            if located_entry.parent and id(located_entry.catalog) not in reported_catalogs:
                reported_catalogs[id(located_entry.catalog)] = located_entry.catalog
                result.notices += convert_warnings(
                    located_entry.parent.entry.identifier, located_entry.catalog.warnings
                )
            if located_entry.entry.kind != "ai-catalog" or (located_entry.url and not fetch):
                releases.setdefault(located_entry.entry.identifier, []).append(located_entry)
    newest_releases = [max(versions, key=get_release_sort_key) for versions in releases.values()]
    cards = await _load_cards(newest_releases, fetch, limits)
    names = Counter(release.entry.name for release in newest_releases)
    for newest, card in zip(newest_releases, cards, strict=True):
        artifact = newest.entry
        key = f"ard-entry:{artifact.identifier}"
        if isinstance(card, Problem):
            item = format_truncated_repr(artifact.identifier)
            result.notices.append(Notice("unreachable" if newest.url else "warning", item, card.detail))
            result.incomplete_keys |= {key} if newest.url and not isinstance(card, NotFound) else set()
            card = None
        elif card:
            card, notices = redact_descriptor(card, publish_values)
            result.notices += notices + convert_warnings(artifact.identifier, card.warnings)
        name = artifact.name if names[artifact.name] == 1 else artifact.identifier
        entry = create_artifact_entry(artifact, card, name, catalog.name or urlsplit(url).netloc)
        for release in releases[artifact.identifier]:
            document = release.entry.document | ({"url": release.url} if release.url else {})
            if not publish_values:
                document, notices = redact_document(document, artifact.identifier)
                result.notices += notices
            if release is newest and release.url:
                entry["descriptor_url"] = document["url"]
            result.records.append(
                Record(
                    kind="ard-entry",
                    key=key,
                    name=artifact.identifier,
                    version=release.entry.version,
                    is_latest=release is newest,
                    json=encode_json(document),
                )
            )
        result.entries.append(entry | {"record_key": key})
    return result


async def _load_cards(
    located_entries: list[LocatedCatalogEntry], fetch: Fetch | None, limits: Limits
) -> list[Descriptor | Problem | None]:
    """Return each entry's card, the Problem of loading it, or None if it has none. Raises Unverifiable."""
    cards: list[Descriptor | Problem | None] = [None] * len(located_entries)
    queue, fetch_count = enumerate(located_entries), 0

    async def load_card(located_entry: LocatedCatalogEntry) -> Descriptor:
        nonlocal fetch_count
        fetch_count += bool(located_entry.url)
        if located_entry.url and fetch_count > limits.source_pages:
            raise MalformedRequest(
                f"the catalog links to more than {limits.source_pages} cards", reason=Reason.TOO_MANY
            )
        card = await load_entry_descriptor(located_entry, fetch, limits)
        if card.kind not in _CARD_KINDS:
            raise MalformedRequest(f"it is listed as a card, but is {card.kind}", reason=Reason.UNRELATED)
        return card

    async def load_queued_cards() -> None:
        for entry_index, located_entry in queue:
            if located_entry.entry.kind in _CARD_KINDS and (fetch or not located_entry.url):
                try:
                    cards[entry_index] = await load_card(located_entry)
                except Problem as problem:
                    cards[entry_index] = problem

    await asyncio.gather(*(load_queued_cards() for _ in range(limits.crawl_concurrency)))
    if verification_error := next((card for card in cards if isinstance(card, Unverifiable)), None):
        raise verification_error
    return cards
