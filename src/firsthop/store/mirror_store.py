"""The registries that this index mirrors. Writers must hold `entry_store.LOCK`."""

import msgspec

from firsthop.store.database import Connection
from firsthop.store.table import Table


class MirrorResult(msgspec.Struct, frozen=True, rename="camel"):
    """The counts of one run, in versions."""

    read: int = 0
    changed: int = 0
    skipped: int = 0
    notices: tuple[str, ...] = ()
    """The first few causes of skipped versions and withheld values."""


class Walk(msgspec.Struct, frozen=True):
    """The progress of an unfinished walk through a registry's list."""

    updated_since: str
    """The filter of this walk; "" if it reads everything."""
    cursor: str = ""
    watermark_limit: float = 0
    """Changes after this Unix time may have been missed."""
    watermark: float = 0
    """The latest change that was read."""


class Mirror(msgspec.Struct, frozen=True, kw_only=True):
    """The configuration and the state of one mirror. Times are Unix times."""

    url: str
    added_at: float
    is_trusted: bool
    """True if the operator entered the URL on the command line, which permits a private address."""
    refresh_seconds: float | None
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    publish_values: bool = False
    encrypted_token: bytes = b""
    updated_since: str = ""
    """The filter of the next incremental walk."""
    full_walk_at: float = 0
    walk: Walk | None = None
    due_at: float | None = 0
    retry_at: float = 0
    """The registry's Retry-After, which also applies to a manual refresh."""
    run_id: str = ""
    """Identifies the run that may store pages. A later run or a new configuration replaces it."""
    read_at: float | None = None
    failure_count: int = 0
    error: str | None = None
    result: MirrorResult = MirrorResult()


_MIRRORS = Table("catalogue_mirrors", "url state")
_decode_mirror = msgspec.json.Decoder(Mirror).decode


def list_mirrors(connection: Connection) -> list[Mirror]:
    """Return all mirrors, in the order in which they were added."""
    mirrors = [_decode_mirror(state) for _, state in connection.fetch_all(_MIRRORS.select)]
    return sorted(mirrors, key=lambda mirror: (mirror.added_at, mirror.url))


def get_mirror(connection: Connection, url: str) -> Mirror | None:
    row = connection.fetch_one(f"{_MIRRORS.select} WHERE url = ?", (url,))
    return _decode_mirror(row[1]) if row else None


def save_mirror(connection: Connection, mirror: Mirror) -> None:
    connection.execute(_MIRRORS.build_upsert("url"), (mirror.url, msgspec.json.encode(mirror)))


def delete_mirror(connection: Connection, url: str) -> bool:
    return connection.execute("DELETE FROM catalogue_mirrors WHERE url = ?", (url,)).rowcount == 1
