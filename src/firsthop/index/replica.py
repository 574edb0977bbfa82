"""The view of an index for services that read from a PostgreSQL standby."""

from firsthop.core.errors import NotFound
from firsthop.index.context import Index
from firsthop.index.identity import Identity
from firsthop.store.database import Connection
from firsthop.store.postgres_replica import ReplicaDatabase


class ReplicaIndex(Index):
    """`primary`, with its reads sent to the standby at `url`. It cannot write."""

    db: ReplicaDatabase

    def __init__(self, primary: Index, url: str) -> None:
        self.settings, self.limits, self.clock = primary.settings, primary.limits, primary.clock
        self.key_store, self.was_created = primary.key_store, False
        self.db, self._primary = ReplicaDatabase(url, primary.db), primary

    @property
    def identity(self) -> Identity:  # type: ignore[override]
        """The primary's cached identity, so that a standby never starts or ends a hold."""
        return self._primary.identity

    def read_identity(self, connection: Connection) -> Identity:
        """Return the identity as of the transaction on `connection`. Raises NotFound if none is stored."""
        if identity := self.key_store.load_identity(connection):
            return identity
        raise NotFound("the standby holds no index")

    def limit_feed_position(self, revision: int) -> int:
        """Return `revision`, or the primary's if that is lower: a client may send its next lookup there."""
        return min(revision, self.db.primary_revision)
