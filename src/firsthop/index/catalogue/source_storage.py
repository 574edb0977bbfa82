"""Stages the content of files, uploads and URLs in one catalogue update. Its functions block."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from firsthop.core.catalogue import SerializedEntry
from firsthop.core.formatting import format_truncated_repr
from firsthop.descriptors.read_result import Notice
from firsthop.index.catalogue.document_reader import ParsedSource
from firsthop.index.catalogue.local_entries import SourceNotice
from firsthop.index.catalogue.name_collisions import SuffixAllocator
from firsthop.index.catalogue.reconciliation import SourceReconciler
from firsthop.index.catalogue.update import CatalogueUpdate
from firsthop.store.source_store import SourceRow
from firsthop.store.spool import Spool


class SourceContent(NamedTuple):
    """What was read from one file, upload or URL."""

    label: str
    """Names the source in notices."""
    source: str | None
    """The value of the entries' `source` column."""
    parsed: ParsedSource
    row: SourceRow | None = None
    """Set for a URL, whose entries replace all its previous ones."""


class StagingResult(NamedTuple):
    """The notices of all sources, and the sources that kept entries whose descriptor was unreadable."""

    notices: list[SourceNotice]
    stale_sources: set[str | None]


def get_file_source(path: Path) -> str:
    """Return the `source` of the entries from the file `path`."""
    return hashlib.sha256(bytes(path.resolve())).hexdigest()[:16]


def stage_sources(
    update: CatalogueUpdate, contents: Sequence[SourceContent], *, is_restricted: bool = False
) -> StagingResult:
    """Stage the entries of `contents` in `update`. Raises as `CatalogueUpdate.add_entries` does."""
    result = StagingResult([], set())
    entry_lists: list[Collection[SerializedEntry]] = []
    obsolete_ids: set[str] = set()
    for content in contents:
        entries: Collection[SerializedEntry] = content.parsed.entries
        if content.source:
            with update.write.database.read() as connection:
                reconciler = SourceReconciler(connection, content.source, content.parsed)
            entries = _spool_entries(reconciler.iterate_entries()) if reconciler.changes_entries else entries
            obsolete_ids |= reconciler.stored_ids if content.row else reconciler.deleted_ids
            result.stale_sources.update([content.source] if reconciler.retained_entries else [])
        entry_lists.append(entries)
    if len(contents) > 1:
        entry_lists = _resolve_duplicate_ids(contents, entry_lists)
    for content, entries in zip(contents, entry_lists, strict=True):
        obsolete_ids -= update.add_entries(entries, content.source, is_restricted=is_restricted)
        update.store_records(content.parsed.records, content.source, replace=content.row is not None)
        result.notices.extend(
            SourceNotice(content.label, notice.kind, notice.item, notice.detail)
            for notice in content.parsed.notices
        )
    update.remove_entries(obsolete_ids)
    return result


def _resolve_duplicate_ids(
    contents: Sequence[SourceContent], entry_lists: list[Collection[SerializedEntry]]
) -> list[Collection[SerializedEntry]]:
    """An update changes each ID once. As in separate calls, a later entry replaces or gets a suffix."""
    last_indexes = {
        entry.entry_id: list_index for list_index, entries in enumerate(entry_lists) for entry in entries
    }
    allocator, used_ids, digests = SuffixAllocator(), set[str](), set[bytes]()
    resolved_lists: list[Collection[SerializedEntry]] = []
    for content, entries in zip(contents, entry_lists, strict=True):
        resolved_entries = Spool(SerializedEntry)
        for entry in entries:
            later_content = contents[last_indexes[entry.entry_id]]
            if later_content is not content and not (content.row and later_content.row):
                document = entry.document
                if document.get("product_id") or document.get("capability_id"):
                    detail = f"{later_content.label} has an entry with the same identity"
                    content.parsed.notices.append(
                        Notice("skipped", format_truncated_repr(document["name"]), detail)
                    )
                    continue
            if entry.digest in digests:
                continue
            digests.add(entry.digest)
            if entry.entry_id in used_ids:
                entry = allocator.assign_free_suffix(
                    entry, lambda other: other.entry_id in used_ids or other.entry_id in last_indexes
                )
            used_ids.add(entry.entry_id)
            resolved_entries.append(entry)
        resolved_lists.append(resolved_entries)
    return resolved_lists


def _spool_entries(entries: Iterable[SerializedEntry]) -> Spool[SerializedEntry]:
    spool = Spool(SerializedEntry)
    for entry in entries:
        spool.append(entry)
    return spool
