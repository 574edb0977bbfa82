"""The stored Merkle tree of the transparency log, and its tiles.

Hashing is deferred until a tile is full, so most appends are a single insert.
"""

from collections.abc import Sequence

from firsthop.core import transparency_log as log_format
from firsthop.core.errors import NotFound
from firsthop.core.transparency_log import TILE_WIDTH, Tile
from firsthop.store import log_store
from firsthop.store.database import Connection


def get_tree_size(connection: Connection) -> int:
    """Return the number of leaves."""
    return log_store.get_log_size(connection)


def append_entries(connection: Connection, entries: Sequence[bytes]) -> int:
    """Append `entries` and return the leaf index of the first. The caller must hold the registry lock."""
    first_leaf_index = get_tree_size(connection)
    runs: list[tuple[int, int, bytes]] = []
    level, start, pending_items = 0, first_leaf_index, list(entries)
    while pending_items:
        partial_width = start % TILE_WIDTH
        if partial_width and partial_width + len(pending_items) >= TILE_WIDTH:
            pending_items = (
                read_tile_items(connection, Tile(level, start // TILE_WIDTH, partial_width)) + pending_items
            )
            log_store.delete_runs(connection, level, start - partial_width, start)
            start -= partial_width
        roots = []
        for offset in range(0, len(pending_items), TILE_WIDTH):
            run = pending_items[offset : offset + TILE_WIDTH]
            runs.append(
                (
                    level,
                    start + offset + len(run),
                    b"".join(run) if level else log_format.encode_entry_bundle(run),
                )
            )
            if len(run) == TILE_WIDTH:
                roots.append(log_format.compute_merkle_root(_hash_tile_items(level, run)))
        level, start, pending_items = level + 1, start // TILE_WIDTH, roots
    log_store.insert_runs(connection, runs)
    return first_leaf_index


def read_tile_hashes(connection: Connection, tile: Tile) -> list[bytes]:
    """Return the hashes in `tile`."""
    return _hash_tile_items(tile.level, read_tile_items(connection, tile))


def compute_tree_root(connection: Connection, tree_size: int) -> bytes:
    """Return the root hash at `tree_size`, which may be the current size or any earlier one."""
    return log_format.compute_edge_root(
        read_tile_hashes(connection, tile) for tile in log_format.list_edge_tiles(tree_size)
    )


def read_tile_items(connection: Connection, tile: Tile) -> list[bytes]:
    """Return the items of `tile`: entries at level 0, and hashes at higher levels."""
    data = log_store.read_items(
        connection, tile.level, tile.number * TILE_WIDTH, (tile.number + 1) * TILE_WIDTH
    )
    return (log_format.split_hashes(data) if tile.level else log_format.decode_entry_bundle(data))[
        : tile.width
    ]


def _hash_tile_items(level: int, run: list[bytes]) -> list[bytes]:
    return run if level else list(map(log_format.hash_leaf, run))


def encode_tile(connection: Connection, tile: Tile, entries: bool) -> bytes:
    """Return the hashes of `tile`, or its entry bundle if `entries`, at any current or earlier width.

    Raises NotFound if the log is too small to contain `tile`.
    """
    if tile.width > Tile.from_tree_size(get_tree_size(connection), tile.level, tile.number).width:
        raise NotFound(f"the log has not reached {tile.format_path(entries=entries)}")
    return (
        log_format.encode_entry_bundle(read_tile_items(connection, tile))
        if entries
        else b"".join(read_tile_hashes(connection, tile))
    )
