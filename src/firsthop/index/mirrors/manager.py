"""Adds, refreshes and removes mirrors."""

import asyncio
import logging
import math
import secrets
from collections.abc import Callable
from typing import Annotated

import msgspec
from msgspec.structs import replace
from nacl.secret import SecretBox

from firsthop.core.errors import MalformedRequest, NotFound, Problem, RateLimited
from firsthop.core.formatting import format_time
from firsthop.core.limits import HOUR
from firsthop.core.urls import normalize_index_url, parse_origin
from firsthop.index.catalogue import local_entries
from firsthop.index.catalogue.builds import publish_catalogue
from firsthop.index.catalogue.update import open_update
from firsthop.index.context import Index
from firsthop.index.mirrors.registry_client import SERVERS_PATH, RegistryClient
from firsthop.index.mirrors.run import RUN_LEASE_SECONDS, MirrorRun
from firsthop.index.mirrors.storage import MirrorStorage
from firsthop.index.servers.derivation import update_servers
from firsthop.index.servers.view import MIRROR_PREFIX
from firsthop.net.http import Fetcher
from firsthop.store import entry_store, mirror_store, source_store
from firsthop.store.database import Connection
from firsthop.store.entry_store import LOCAL
from firsthop.store.mirror_store import Mirror, MirrorResult

log = logging.getLogger(__name__)

_MAX_URL_LENGTH = 1000


class MirrorOptions(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    """A registry to mirror. `allow` and `deny` are glob patterns; a `refreshSeconds` of 0 means never."""

    url: str
    refresh_seconds: Annotated[float, msgspec.Meta(ge=0, le=1e10)] = HOUR
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    token: str | None = None
    """A bearer token for the registry. If null, a stored token is kept."""
    publish_values: bool = False


class MirrorStatus(msgspec.Struct, rename="camel"):
    """A mirror and the result of its last run, as shown to the operator."""

    url: str
    entries: int
    refresh_seconds: float | None
    allow: tuple[str, ...]
    deny: tuple[str, ...]
    has_token: bool
    is_complete: bool
    """False until the first walk has ended, and while another is unfinished."""
    read_at: str | None
    error: str | None
    last_run: MirrorResult


class MirrorManager:
    """The mirrors of `index`. A `url` is a registry's base URL, with or without `/v0.1/servers`."""

    def __init__(self, index: Index) -> None:
        self._index, self._db = index, index.db
        self._fetcher = Fetcher(index.settings.network, index.limits)
        self._secret_box = SecretBox(index.key_store.derive_secret("mirror tokens"))
        self._reconciled_version: int | None = None

    async def save_mirror(self, options: MirrorOptions, *, trusted: bool) -> MirrorStatus:
        """Add a mirror or replace its options, and make it due. Raises MalformedRequest.

        `trusted` permits a private address.
        """
        await self._db.run_write_transaction(entry_store.LOCK, self._save_options, options, trusted, 0)
        return await self.get_status(options.url)

    async def add_mirror(
        self, options: MirrorOptions, report_progress: Callable[[float], None] = lambda _: None
    ) -> MirrorStatus:
        """Save a trusted mirror and walk it now. Raises as `refresh_mirror` does.

        A new mirror is not kept if its first page fails without a Retry-After, since its URL may be wrong.
        """
        due_at = self._index.clock() + RUN_LEASE_SECONDS
        is_new = await self._db.run_write_transaction(
            entry_store.LOCK, self._save_options, options, True, due_at
        )
        try:
            return await self.refresh_mirror(options.url, report_progress=report_progress)
        except Problem as problem:
            if (
                is_new
                and "retryAfter" not in problem.members
                and not (await self.get_status(options.url)).last_run.read
            ):
                await asyncio.to_thread(self.remove_mirror, options.url)
            raise

    async def refresh_mirror(
        self, url: str, *, full: bool = False, report_progress: Callable[[float], None] = lambda _: None
    ) -> MirrorStatus:
        """Read the registry's changes now, or its whole list if `full` is true, and publish them.

        Raises:
            NotFound: `url` is not a mirror.
            RateLimited: The registry's Retry-After has not passed.
            Problem: The walk failed. What it has read is kept, and the next run resumes it.
        """
        mirror = await self._db.run_write_transaction(
            entry_store.LOCK, self._start_run, _normalize_url(url), full
        )
        token = self._secret_box.decrypt(mirror.encrypted_token).decode() if mirror.encrypted_token else ""
        run = MirrorRun(self._index, mirror, RegistryClient(self._index, self._fetcher, mirror, token))
        await asyncio.to_thread(update_servers, self._index)
        await run.execute(report_progress)
        if run.changed_count:
            await asyncio.to_thread(publish_catalogue, self._index)
            await asyncio.to_thread(update_servers, self._index)
        return await self.get_status(url)

    async def refresh_due_mirrors(self) -> None:
        """Run each mirror that is due. A failure is recorded and logged."""
        for mirror in await self._db.run_read_transaction(mirror_store.list_mirrors):
            # An earlier mirror may have run for a long time.
            current = await self._db.run_read_transaction(mirror_store.get_mirror, mirror.url)
            if current and current.due_at is not None and current.due_at <= self._index.clock():
                try:
                    await self.refresh_mirror(mirror.url)
                except Problem as problem:
                    log.warning(
                        "a mirror of %s was not refreshed (%s)", parse_origin(mirror.url)[1], problem.code
                    )

    def reconcile_names(self) -> None:
        """Remove the entries whose name a local server has taken, and restore freed ones. Blocks."""
        with self._db.read() as connection:
            mirrors, origin = mirror_store.list_mirrors(connection), entry_store.get_origin(connection, LOCAL)
        if not origin or origin.version == self._reconciled_version:
            return
        reconciled_version: int | None = origin.version
        for mirror in mirrors:
            update_servers(self._index)
            storage = MirrorStorage(self._index, mirror.url, lambda _: None)
            with open_update(self._index) as update:
                with self._db.read() as connection:
                    current = mirror_store.get_mirror(connection, mirror.url)
                    # A run caches the IDs of its entries, so it must be their only writer.
                    if current and current.walk and not current.error:
                        reconciled_version = None
                        continue
                    record_ids = storage.find_mismatched_record_ids(connection)
                storage.stage_entries(update, record_ids, {})
                with update.commit():
                    pass
        self._reconciled_version = reconciled_version

    def remove_mirror(self, url: str) -> local_entries.CatalogueUpdateResult:
        """Delete the mirror `url` with its servers. Blocks, and raises NotFound."""
        url = _normalize_url(url)
        with open_update(self._index) as update:
            update.replace_source((), MIRROR_PREFIX + url)
            update.store_records((), MIRROR_PREFIX + url, replace=True)
            with update.commit() as connection:
                if not mirror_store.delete_mirror(connection, url):
                    raise NotFound(f"{url} is not a mirror")
        return local_entries.publish_changes(self._index, update)

    async def list_statuses(self) -> list[MirrorStatus]:
        """Return the status of each mirror, in order of precedence."""
        return await self._db.run_read_transaction(_list_statuses)

    async def get_status(self, url: str) -> MirrorStatus:
        """Return the status of the mirror `url`. Raises NotFound."""
        for status in await self.list_statuses():
            if status.url == _normalize_url(url):
                return status
        raise NotFound(f"{url} is not a mirror")

    async def aclose(self) -> None:
        """Close the HTTP connections."""
        await self._fetcher.aclose()

    def _save_options(
        self, connection: Connection, options: MirrorOptions, trusted: bool, due_at: float
    ) -> bool:
        url = _normalize_url(options.url)
        if not (options.token or "").isprintable():
            raise MalformedRequest("the token contains a control character")
        stored = mirror_store.get_mirror(connection, url)
        mirror = stored or Mirror(
            url=url, added_at=self._index.clock(), is_trusted=trusted, refresh_seconds=None
        )
        if options.token is not None:
            encrypted_token = (
                bytes(self._secret_box.encrypt(options.token.encode())) if options.token else b""
            )
            mirror = replace(mirror, encrypted_token=encrypted_token)
        if (mirror.allow, mirror.deny, mirror.publish_values) != (
            options.allow,
            options.deny,
            options.publish_values,
        ):
            mirror = replace(mirror, walk=None, full_walk_at=0)
        mirror = replace(
            mirror,
            is_trusted=mirror.is_trusted or trusted,
            refresh_seconds=options.refresh_seconds or None,
            allow=options.allow,
            deny=options.deny,
            publish_values=options.publish_values,
            due_at=max(due_at, mirror.retry_at),
            run_id="",
        )
        mirror_store.save_mirror(connection, mirror)
        return stored is None

    def _start_run(self, connection: Connection, url: str, full: bool) -> Mirror:
        mirror, now = mirror_store.get_mirror(connection, url), self._index.clock()
        if mirror is None:
            raise NotFound(f"{url} is not a mirror")
        if mirror.retry_at > now:
            raise RateLimited(
                f"{url} sent a Retry-After that lasts until {format_time(mirror.retry_at)}",
                retryAfter=math.ceil(mirror.retry_at - now),
            )
        mirror = replace(mirror, run_id=secrets.token_hex(8), due_at=now + RUN_LEASE_SECONDS, error=None)
        if full:
            mirror = replace(mirror, walk=None, full_walk_at=0)
        mirror_store.save_mirror(connection, mirror)
        return mirror


def _list_statuses(connection: Connection) -> list[MirrorStatus]:
    return [
        MirrorStatus(
            mirror.url,
            len(source_store.get_entry_ids(connection, MIRROR_PREFIX + mirror.url)),
            mirror.refresh_seconds,
            mirror.allow,
            mirror.deny,
            bool(mirror.encrypted_token),
            mirror.read_at is not None and mirror.walk is None,
            format_time(mirror.read_at) if mirror.read_at else None,
            mirror.error,
            mirror.result,
        )
        for mirror in mirror_store.list_mirrors(connection)
    ]


def _normalize_url(text: str) -> str:
    url = normalize_index_url(text).removesuffix(SERVERS_PATH).removesuffix("/v0.1")
    if len(url) > _MAX_URL_LENGTH:
        raise MalformedRequest(f"the URL of a mirror has more than {_MAX_URL_LENGTH} characters")
    return url
