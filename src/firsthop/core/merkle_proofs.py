"""RFC 6962 inclusion and consistency proofs, computed from the tiles of a tree."""

from collections.abc import Callable, Sequence

from firsthop.core.transparency_log import TILE_WIDTH, compute_merkle_root, hash_leaf

type TileReader = Callable[[int, int], Sequence[bytes]]
"""Returns the hashes of the tile with a given level and number."""

_TILE_HEIGHT = TILE_WIDTH.bit_length() - 1


def build_inclusion_proof(read_tile: TileReader, leaf_index: int, size: int) -> list[bytes]:
    """Return the hashes that link `leaf_index` to the root at `size`, from the leaf's sibling upward."""
    return [_compute_subtree_root(read_tile, *sibling) for sibling in _list_siblings(leaf_index, size)]


def compute_root_from_proof(entry: bytes, leaf_index: int, size: int, proof: Sequence[bytes]) -> bytes | None:
    """Return the root that `proof` yields for `entry`, or None if its shape does not fit the position."""
    if not 0 <= leaf_index < size or len(siblings := _list_siblings(leaf_index, size)) != len(proof):
        return None
    root = hash_leaf(entry)
    for (start, _), sibling in zip(siblings, proof, strict=True):
        root = compute_merkle_root([root, sibling] if start > leaf_index else [sibling, root])
    return root


def build_consistency_proof(read_tile: TileReader, old_size: int, size: int) -> list[bytes]:
    """Return the hashes that prove that the tree at `size` extends the tree at `old_size`."""
    if old_size in (0, size):
        return []
    start, end, subtrees = 0, size, []
    while end != old_size:
        split = _get_split(start, end)
        if old_size <= split:
            subtrees.append((split, end))
            end = split
        else:
            subtrees.append((start, split))
            start = split
    if start:  # otherwise this subtree is the old tree, whose root the verifier has
        subtrees.append((start, end))
    return [_compute_subtree_root(read_tile, *subtree) for subtree in reversed(subtrees)]


def _get_split(start: int, end: int) -> int:
    """Return the end of the left child of the subtree with the leaves `start` to `end`."""
    return start + (1 << (end - start - 1).bit_length() - 1)


def _list_siblings(leaf_index: int, size: int) -> list[tuple[int, int]]:
    """Return the leaf range of each sibling on the path from `leaf_index` to the root."""
    start, end, siblings = 0, size, []
    while end - start > 1:
        split = _get_split(start, end)
        if leaf_index < split:
            siblings.append((split, end))
            end = split
        else:
            siblings.append((start, split))
            start = split
    return siblings[::-1]


def _compute_subtree_root(read_tile: TileReader, start: int, end: int) -> bytes:
    leaf_count = end - start
    if leaf_count.bit_count() > 1:
        split = _get_split(start, end)
        return compute_merkle_root(
            [_compute_subtree_root(read_tile, start, split), _compute_subtree_root(read_tile, split, end)]
        )
    level, height = divmod(leaf_count.bit_length() - 1, _TILE_HEIGHT)
    number, offset = divmod(start // TILE_WIDTH**level, TILE_WIDTH)
    return compute_merkle_root(read_tile(level, number)[offset : offset + (1 << height)])
