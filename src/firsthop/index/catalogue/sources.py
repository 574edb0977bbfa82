"""Imports catalogue entries from files and URLs, and refreshes those from URLs on a schedule."""

import asyncio
import codecs
import logging
from collections.abc import Iterable, Sequence
from io import BytesIO

import msgspec
from nacl.encoding import HexEncoder
from nacl.secret import SecretBox

from firsthop.core.errors import MalformedRequest, NotFound, Problem
from firsthop.core.formatting import format_time, format_truncated_repr
from firsthop.core.urls import normalize_url, parse_origin
from firsthop.index.catalogue import local_entries
from firsthop.index.catalogue.document_reader import DocumentReader, ParsedSource
from firsthop.index.catalogue.local_entries import CatalogueUpdateResult
from firsthop.index.catalogue.source_storage import SourceContent, StagingResult, stage_sources
from firsthop.index.catalogue.update import CatalogueUpdate, open_update
from firsthop.index.catalogue.url_reader import SourceOptions, read_url
from firsthop.index.context import Index
from firsthop.net.http import Fetcher
from firsthop.store import entry_store, source_store
from firsthop.store.database import Connection
from firsthop.store.source_store import SourceRow

log = logging.getLogger(__name__)

_MAX_URL_LENGTH = 2000
_DEFAULT_OPTIONS = "{}"  # the column's default


class SourceStatus(msgspec.Struct, rename="camel"):
    """The state of a URL source, as shown to the operator."""

    url: str
    entries: int
    refresh_seconds: float | None
    read_at: str
    error: str | None
    """The error of the last refresh. The affected entries are those of an earlier one."""


class SourceManager:
    """Parses entry files, and adds, refreshes and removes the URL sources of `index`."""

    def __init__(self, index: Index) -> None:
        self._index, self._db = index, index.db
        self._secret_box = SecretBox(index.key_store.derive_secret("source options"))
        self._fetcher = Fetcher(index.settings.network, index.limits)

    async def parse_lines(
        self, lines: Iterable[bytes], server: str | None, *, publish_values: bool = False
    ) -> ParsedSource:
        """Return the content of a file's `lines`, without fetching any linked document.

        `server` is the default for entries without one. `publish_values` keeps header, environment and
        query values. Raises MalformedRequest if the file is invalid or empty.
        """
        reader = DocumentReader(self._index.limits, server=server, publish_values=publish_values)
        await asyncio.to_thread(reader.add_lines, lines)
        parsed = await reader.finish_source()
        if not (len(parsed.entries) or len(parsed.records)):
            causes = "".join(f"; {notice.item}: {notice.detail}" for notice in parsed.notices[:3])
            raise MalformedRequest(f"it contains no entries{causes}")
        return parsed

    async def add_upload(
        self, body: bytes, server: str | None, token_source: str | None = None
    ) -> CatalogueUpdateResult:
        """Store the content of a request `body`. Raises as `parse_lines` and `store_sources` do.

        With `token_source`, the source of a scoped token, raises Unauthorized if an entry of another source
        would be replaced.
        """
        parsed = await self.parse_lines(BytesIO(body.removeprefix(codecs.BOM_UTF8)), server)
        content = SourceContent("the request", local_entries.encode_token_source(token_source), parsed)
        return await asyncio.to_thread(self.store_sources, [content], is_restricted=token_source is not None)

    async def fetch_source(
        self, url: str, refresh_seconds: float | None, options: SourceOptions, *, trusted: bool
    ) -> SourceContent:
        """Return the content of `url`, for `store_sources`. Raises a Problem if it is unreachable or invalid.

        A `refresh_seconds` of None keeps an existing schedule, and 0 removes it. Stored credentials are kept
        if `options` has none. `trusted` permits a private address.
        """
        url, now = _normalize_source_url(url), self._index.clock()
        if stored := await self._db.run_read_transaction(source_store.get_source, url):
            refresh_seconds = stored.refresh_seconds if refresh_seconds is None else refresh_seconds
            options = SourceOptions(
                options.credentials or self._decrypt_options(stored.options).credentials,
                options.publish_values,
            )
        row = SourceRow(
            url, int(trusted), refresh_seconds or None, now, now, None, self._encrypt_options(options)
        )
        return await self._fetch_content(row)

    async def add_source(
        self, url: str, refresh_seconds: float | None, *, trusted: bool
    ) -> CatalogueUpdateResult:
        """Fetch and store `url`. See `fetch_source`."""
        content = await self.fetch_source(url, refresh_seconds, SourceOptions(), trusted=trusted)
        return await asyncio.to_thread(self.store_sources, [content])

    def store_sources(
        self, contents: Sequence[SourceContent], *, is_restricted: bool = False
    ) -> CatalogueUpdateResult:
        """Store `contents`, all or none, and publish the catalogue. Blocks.

        Raises MalformedRequest if a catalogue limit would be exceeded, and Unauthorized if `is_restricted`
        is true and an entry of another source would be replaced.
        """
        with open_update(self._index) as update:
            result = _commit_sources(update, contents, is_restricted)
        return self._publish_update(update, result)

    async def refresh_due_sources(self) -> None:
        """Fetch each source that is due. A failure is recorded, and the source keeps its entries."""
        now, semaphore = self._index.clock(), asyncio.Semaphore(self._index.limits.crawl_concurrency)

        async def refresh_source(source: SourceRow) -> None:
            async with semaphore:
                try:
                    content = await self._fetch_content(
                        source._replace(read_at=now, attempted_at=now, error=None)
                    )
                    await asyncio.to_thread(self._store_refresh, source, content)
                except Problem as problem:
                    log.warning(
                        "a source on %s was not refreshed (%s)", parse_origin(source.url)[1], problem.code
                    )
                    error = problem.document()["detail"].replace("\0", "")
                    await self._db.run_write_transaction(
                        entry_store.LOCK, source_store.record_failure, source.url, now, error
                    )

        stored_sources = await self._db.run_read_transaction(source_store.list_sources)
        due_sources = [
            source
            for source in stored_sources
            if source.refresh_seconds and abs(now - source.attempted_at) >= source.refresh_seconds
        ]
        await asyncio.gather(*map(refresh_source, due_sources))

    def remove_source(self, url: str) -> CatalogueUpdateResult:
        """Delete the source `url` and its entries. Blocks, and raises NotFound for an unknown source."""
        url = _normalize_source_url(url)
        with open_update(self._index) as update:
            update.replace_source((), url)
            update.store_records((), url, replace=True)
            with update.commit() as connection:
                if not source_store.delete_source(connection, url):
                    raise NotFound(f"{url} is not a source")
        return local_entries.publish_changes(self._index, update)

    async def aclose(self) -> None:
        """Close the HTTP connections."""
        await self._fetcher.aclose()

    def _encrypt_options(self, options: SourceOptions) -> str:
        return self._secret_box.encrypt(msgspec.json.encode(options), encoder=HexEncoder).decode()

    def _decrypt_options(self, stored_options: str) -> SourceOptions:
        if stored_options == _DEFAULT_OPTIONS:
            return SourceOptions()
        plaintext = self._secret_box.decrypt(stored_options.encode(), encoder=HexEncoder)
        return msgspec.json.decode(plaintext, type=SourceOptions)

    async def _fetch_content(self, row: SourceRow) -> SourceContent:
        parsed = await read_url(
            self._fetcher, row.url, self._index.limits, bool(row.trusted), self._decrypt_options(row.options)
        )
        return SourceContent(row.url.partition("?")[0], row.url, parsed, row)

    def _store_refresh(self, previous_row: SourceRow, content: SourceContent) -> None:
        with open_update(self._index) as update:
            # The operator may have removed or re-added the source during the fetch.
            with self._db.read() as connection:
                if source_store.get_source(connection, previous_row.url) != previous_row:
                    return
            staging_result = _commit_sources(update, [content], is_restricted=False)
        result = self._publish_update(update, staging_result)
        if result.warnings and any(update.changes):
            log.warning(" ".join(result.warnings))
        if result.notices and any(update.changes):
            log.warning(
                "a source on %s has %d notices; `catalogue add` lists them",
                parse_origin(previous_row.url)[1],
                len(result.notices),
            )

    def _publish_update(
        self, update: CatalogueUpdate, staging_result: StagingResult
    ) -> CatalogueUpdateResult:
        result = local_entries.publish_changes(self._index, update)
        result.notices, result.has_stale_entries = staging_result.notices, bool(staging_result.stale_sources)
        return result


def _commit_sources(
    update: CatalogueUpdate, contents: Sequence[SourceContent], is_restricted: bool
) -> StagingResult:
    result = stage_sources(update, contents, is_restricted=is_restricted)
    with update.commit() as connection:
        for content in contents:
            if content.row:
                errors = (
                    f"{notice.item}: {notice.detail}".replace("\0", "")
                    for notice in content.parsed.notices
                    if notice.kind == "unreachable"
                )
                source_store.save_source(connection, content.row._replace(error=next(errors, None)))
    return result


def list_source_statuses(connection: Connection) -> list[SourceStatus]:
    """Return the status of each URL source."""
    entry_counts = source_store.get_entry_counts(connection)
    return [
        SourceStatus(
            source.url,
            entry_counts.get(source.url, 0),
            source.refresh_seconds,
            format_time(source.read_at),
            source.error,
        )
        for source in source_store.list_sources(connection)
    ]


def _normalize_source_url(text: str) -> str:
    url = normalize_url(text.strip()).partition("#")[0]
    if len(url) > _MAX_URL_LENGTH:
        raise MalformedRequest(f"{format_truncated_repr(url)} is longer than {_MAX_URL_LENGTH} characters")
    return url
