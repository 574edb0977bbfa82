"""The encoded local catalogue. It is stored in the database so that all nodes serve identical bytes."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from firsthop.store.database import Connection
from firsthop.store.entry_store import LOCAL
from firsthop.store.staged_write import StagedWrite
from firsthop.store.table import Table
from firsthop.store.versioned_tables import BLOCKS

_BUILDS = Table("catalogue_edition", "origin version entry_count size digest identity_stamp generated_ms")
BUILD_QUERY = f"{_BUILDS.select} WHERE origin = ?"
"""Selects the origin, followed by the fields of `CatalogueBuild`."""


class CatalogueBuild(NamedTuple):
    """Metadata of the encoded catalogue."""

    version: int
    """The `Origin.version` of the local entries that were built."""
    entry_count: int
    size: int
    digest: str
    identity_stamp: str
    generated_ms: int


def get_build(connection: Connection) -> CatalogueBuild | None:
    row = connection.fetch_one(BUILD_QUERY, (LOCAL,))
    return CatalogueBuild(*row[1:]) if row else None


def require_build(connection: Connection) -> CatalogueBuild:
    """Return the stored build. The caller must have saved one; a build is never deleted."""
    [row] = connection.fetch_all(BUILD_QUERY, (LOCAL,))
    return CatalogueBuild(*row[1:])


def save_build(connection: Connection, build: CatalogueBuild) -> None:
    connection.execute("DELETE FROM catalogue_edition")
    connection.execute(_BUILDS.insert, (LOCAL, *build))


def stage_blocks(write: StagedWrite, blocks: Iterable[bytes]) -> None:
    """Add the replacement of all blocks to `write`."""
    with write.database.read() as connection:
        positions = connection.fetch_all("SELECT position FROM catalogue_blocks")
    write.delete_rows(BLOCKS, positions)
    write.insert_rows(BLOCKS, enumerate(blocks))


def iterate_blocks(connection: Connection) -> Iterator[bytes]:
    """Yield the compressed blocks in order, with one query each to bound memory use."""
    for position in range(connection.fetch_scalar("SELECT count(*) FROM catalogue_blocks")):
        yield connection.fetch_scalar("SELECT deflated FROM catalogue_blocks WHERE position = ?", (position,))
