"""The state shared by all services of an open index: settings, clock, database and identity."""

import time
from typing import Any

import msgspec

from firsthop.core.errors import ConfigurationError, MalformedRequest, NotFound
from firsthop.core.formatting import Clock
from firsthop.core.keys import PrivateKey
from firsthop.core.urls import normalize_index_url
from firsthop.index.identity import Identity, KeyStore, has_identity
from firsthop.index.settings import Settings
from firsthop.store import meta_store
from firsthop.store.database import Connection
from firsthop.store.engines import open_database
from firsthop.store.schema import migrate_database

DATABASE_FILE, SECRET_FILE = "index.db", "index.key"


class Index:
    """An open index. The constructor creates the data directory, database and keys if they are missing."""

    def __init__(self, settings: Settings, clock: Clock = time.time) -> None:
        """Open and migrate the database of `settings`. `clock` returns the time in Unix seconds.

        Raises Unavailable if the database is unreachable, and ConfigurationError if the secret file is
        missing or belongs to another index, or a restore is incomplete.
        """
        self.settings, self.limits, self.clock = settings, settings.limits, clock
        settings.data.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.db = open_database(settings.database or settings.data / DATABASE_FILE, settings.limits)
        migrate_database(self.db)
        with self.db.read() as connection:
            is_initialized = has_identity(connection)
        with self.db.read() if is_initialized else self.db.write("schema") as connection:
            self.was_created = not has_identity(connection)
            if self.was_created and meta_store.has_incomplete_restore(connection):
                raise ConfigurationError(
                    "a restore into this database did not finish; run `firsthop restore BACKUP` again"
                )
            self.key_store = KeyStore.open(settings.secret_file or settings.data / SECRET_FILE, connection)
            if self.was_created:
                url = normalize_index_url(settings.public_url or settings.listen_url)
                initial_identity = Identity(url, (PrivateKey.generate(),), 1, settings.public_url is not None)
                self.key_store.save_identity(connection, initial_identity)
            self.identity = self.read_identity(connection)

    def read_identity(self, connection: Connection) -> Identity:
        """Return the identity as of the transaction on `connection`, and cache it in `self.identity`.

        Sign with the return value; `self.identity` may be outdated. Raises NotFound if none is stored.
        """
        identity = self.key_store.load_identity(connection)
        if identity is None:
            raise NotFound("the database holds no index")
        self.identity = identity
        return identity

    def limit_feed_position(self, revision: int) -> int:
        """Return the highest revision up to `revision` that a lookup on any node is certain to reflect."""
        return revision

    def update_public_url(self, *, listening: bool) -> None:
        """Store `settings.public_url`; if `listening` and none was ever configured, store the listen URL."""
        configured_url = self.settings.public_url
        with self.db.read() as connection:
            identity = self.read_identity(connection)
        if not (configured_url or (listening and not identity.url_is_configured)):
            return
        url, is_configured = (
            normalize_index_url(configured_url or self.settings.listen_url),
            bool(configured_url),
        )
        if (identity.url, identity.url_is_configured) != (url, is_configured):
            # Urgent, because a server must be able to start on a full disk.
            with self.db.write(is_urgent=True) as connection:
                self._update_identity(connection, url=url, url_is_configured=is_configured)

    def announce_successor(self) -> Identity:
        """Generate a successor key and return the new identity. Raises MalformedRequest if one exists."""
        with self.db.write() as connection:
            keys = self.read_identity(connection).keys
            if len(keys) > 1:
                raise MalformedRequest(f"the successor {keys[1].public.base64} is already announced")
            return self._update_identity(connection, keys=(*keys, PrivateKey.generate()))

    def end_rotation(self, *, keep_successor: bool) -> Identity:
        """Drop the old key if `keep_successor`, otherwise the successor, and return the new identity.

        Raises MalformedRequest if no successor is announced.
        """
        with self.db.write() as connection:
            keys = self.read_identity(connection).keys
            if len(keys) == 1:
                raise MalformedRequest("no successor is announced; run `firsthop rotate announce` first")
            return self._update_identity(connection, keys=(keys[keep_successor],))

    def mark_recovery_pending(self, connection: Connection) -> None:
        """Disable lookups and writes on the database of `connection`."""
        self._update_identity(connection, recovery_pending=True)

    def mark_recovery_complete(self, connection: Connection) -> None:
        """Enable lookups and writes. The feed reports a gap, since clients may have seen lost changes."""
        meta_store.delete_value(connection, meta_store.INCOMPLETE_RESTORE)
        self._update_identity(connection, recovery_pending=False, feed_start=int(self.clock() * 1_000_000))

    def _update_identity(self, connection: Connection, **changes: Any) -> Identity:
        previous = self.read_identity(connection)
        updated = msgspec.structs.replace(previous, **changes)
        if (updated.url, updated.keys) != (previous.url, previous.keys):
            updated = msgspec.structs.replace(updated, epoch=previous.epoch + 1)
        if updated != previous:
            self.key_store.save_identity(connection, updated)
        return self.read_identity(connection)
