"""The signed change feed and per-binding status, which clients use to invalidate their caches."""

from msgspec.structs import replace

from firsthop.core.errors import NotFound
from firsthop.core.formatting import to_utc_datetime
from firsthop.core.limits import DEFAULT_LIMITS
from firsthop.core.targets import BindingChange, BindingStatus, Feed, sign_notice
from firsthop.index.context import Index
from firsthop.index.identity import require_recovery_complete
from firsthop.store import binding_store
from firsthop.store.database import Connection


class ChangeFeed:
    """Reads the changes of `index`. Every method raises Unavailable while a recovery is pending."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._query_last_revision = index.db.create_lookup(binding_store.LAST_REVISION_QUERY)

    async def get_position(self) -> int:
        """Return the latest revision."""
        require_recovery_complete(self._index.identity)
        [(_, last_revision)] = await self._query_last_revision(binding_store.LAST_REVISION_KEY)
        return max(self._index.limit_feed_position(last_revision or 0), self._index.identity.feed_start)

    async def get_signed_feed(self, since: int | None) -> tuple[int, bytes]:
        """Return the latest revision and the signed feed of changes after the revision `since`."""
        return await self._index.db.run_read_transaction(self._read_feed, since)

    async def get_signed_status(self, binding_id: str) -> bytes:
        """Return the signed status of `binding_id`. Raises NotFound if there is no such binding."""
        return await self._index.db.run_read_transaction(self._read_status, binding_id)

    def _read_feed(self, connection: Connection, since: int | None) -> tuple[int, bytes]:
        identity, max_changes = self._index.read_identity(connection), self._index.limits.feed_changes
        require_recovery_complete(identity)
        last_revision = self._index.limit_feed_position(binding_store.get_last_revision(connection))
        position = max(last_revision, identity.feed_start)
        changes, related, gap = [], [], False
        if since is not None and since != position:
            changes = binding_store.list_changes(connection, since, max_changes + 1)
            gap = len(changes) > max_changes or not identity.feed_start <= since <= position
            related = [] if gap else binding_store.list_sibling_ids(connection, since)
        feed = Feed(
            since=since,
            position=position,
            gap=gap,
            changes=[] if gap else [BindingChange(*change) for change in changes],
            related=related,
            issued_at=to_utc_datetime(self._index.clock()),
        )
        body = sign_notice(feed, identity.keys)
        if len(body) > min(self._index.limits.answer_bytes, DEFAULT_LIMITS.answer_bytes):
            # A client would reject the response, and never advance its position.
            body = sign_notice(replace(feed, gap=True, changes=[], related=[]), identity.keys)
        return position, body

    def _read_status(self, connection: Connection, binding_id: str) -> bytes:
        identity, now = self._index.read_identity(connection), self._index.clock()
        require_recovery_complete(identity)
        row = binding_store.get_status(connection, binding_id)
        if row is None:
            raise NotFound("no binding has this id")
        status, expires_at, revision = row
        if status == "active" and expires_at <= now:
            status = "expired"
        return sign_notice(
            BindingStatus(id=binding_id, status=status, revision=revision, issued_at=to_utc_datetime(now)),
            identity.keys,
        )
