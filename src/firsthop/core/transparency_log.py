"""Transparency log formats: the RFC 6962 Merkle tree, C2SP tlog-tiles, and C2SP signed-note checkpoints."""

import base64
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import NamedTuple
from urllib.parse import quote

from firsthop.core.errors import NotFound, Reason, Unverifiable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.keys import PrivateKey, PublicKey

HASH_BYTES = 32
TILE_WIDTH = 256

_TILE_PATH = re.compile(r"tile/([0-7]|entries)/((?:x[0-9]{3}/){0,5}[0-9]{3})(?:\.p/([0-9]{1,3}))?")
_ED25519_ALGORITHM_ID = b"\1"
_CONTROL_CHARACTER = re.compile("[\x00-\x09\x0b-\x1f]")
_SIGNATURE_LINE = re.compile(r"— ([^\s+]+) ([A-Za-z0-9+/]+=*)")
_CHECKPOINT_TEXT = re.compile(r"(.+)\n(0|[1-9][0-9]{0,17})\n([A-Za-z0-9+/]{43}=)\n(?:.+\n)*")


def hash_leaf(entry: bytes) -> bytes:
    """Return the Merkle leaf hash of `entry`."""
    return sha256(b"\0" + entry).digest()


def compute_merkle_root(hashes: Sequence[bytes]) -> bytes:
    """Return the root over `hashes`, the roots of equal-height subtrees. Only the last may be incomplete."""
    if not hashes:
        return sha256().digest()
    while len(hashes) > 1:
        pairs = zip(hashes[::2], hashes[1::2], strict=False)
        unpaired = hashes[len(hashes) & ~1 :]
        hashes = [*(sha256(b"\1" + left + right).digest() for left, right in pairs), *unpaired]
    return hashes[0]


class Tile(NamedTuple):
    """The coordinates of a tile: `width` consecutive hashes at tile index `number` of `level`."""

    level: int
    number: int
    width: int = TILE_WIDTH

    @classmethod
    def from_tree_size(cls, size: int, level: int, number: int) -> Tile:
        """Return tile `number` of `level`, with the width that it has in a tree of `size` leaves."""
        return cls(level, number, max(0, min(TILE_WIDTH, size // TILE_WIDTH**level - number * TILE_WIDTH)))

    def format_path(self, *, entries: bool = False) -> str:
        """Return the relative URL of this tile, or of its entry bundle if `entries` is true."""
        *leading_groups, last_group = (group.zfill(3) for group in f"{self.number:,}".split(","))
        number = "".join(f"x{group}/" for group in leading_groups) + last_group
        width_suffix = f".p/{self.width}" if self.width < TILE_WIDTH else ""
        return f"tile/{'entries' if entries else self.level}/{number}{width_suffix}"


def parse_tile_path(path: str) -> tuple[Tile, bool]:
    """Return the tile at `path` and whether it is an entry bundle. Raise NotFound unless it is canonical."""
    if match := _TILE_PATH.fullmatch(path):
        is_bundle = match[1] == "entries"
        level, number = 0 if is_bundle else int(match[1]), int(re.sub("[x/]", "", match[2]))
        tile = Tile(level, number, int(match[3] or TILE_WIDTH))
        if tile.width and tile.format_path(entries=is_bundle) == path:
            return tile, is_bundle
    raise NotFound(f"{format_truncated_repr(path)} is not the path of a tile")


def encode_entry_bundle(entries: Iterable[bytes]) -> bytes:
    """Concatenate `entries`, each with a 16-bit big-endian length prefix."""
    return b"".join([len(entry).to_bytes(2) + entry for entry in entries])


def decode_entry_bundle(data: bytes) -> list[bytes]:
    """Split the entry bundle `data` into its entries."""
    entries, end = [], 0
    while end < len(data):
        start = end + 2
        end = start + int.from_bytes(data[end:start])
        entries.append(data[start:end])
    return entries


def split_hashes(data: bytes) -> list[bytes]:
    """Split the tile content `data` into its hashes."""
    return [data[start : start + HASH_BYTES] for start in range(0, len(data), HASH_BYTES)]


def list_edge_tiles(size: int) -> list[Tile]:
    """Return the partial tiles of a tree of `size` leaves, lowest level first. They determine the root."""
    levels = range((size.bit_length() + 7) // 8)
    tiles = (Tile.from_tree_size(size, level, size // TILE_WIDTH ** (level + 1)) for level in levels)
    return [tile for tile in tiles if tile.width]


def compute_edge_root(edge_hashes: Iterable[Sequence[bytes]]) -> bytes:
    """Return the tree's root from `edge_hashes`, the hashes of each tile in `list_edge_tiles`."""
    lower_roots: list[bytes] = []
    for hashes in edge_hashes:
        lower_roots = [compute_merkle_root([*hashes, *lower_roots])]
    return compute_merkle_root(lower_roots)


def list_proof_tiles(size: int, leaf_indexes: Iterable[int]) -> set[Tile]:
    """Return the tiles that prove inclusion of `leaf_indexes` in a tree of `size` leaves."""
    tiles = set(list_edge_tiles(size))
    for number in {leaf_index // TILE_WIDTH for leaf_index in leaf_indexes}:
        tile = Tile.from_tree_size(size, 0, number)
        while tile.width == TILE_WIDTH and tile not in tiles:
            tiles.add(tile)
            tile = Tile.from_tree_size(size, tile.level + 1, tile.number // TILE_WIDTH)
    return tiles


class VerifiedTree:
    """A subset of a tree's tiles, verified against its root hash."""

    def __init__(self, size: int, root: bytes, tiles: Mapping[Tile, bytes]) -> None:
        """Verify `tiles`, as selected by `list_proof_tiles`, against `size` and `root`.

        Raise Unverifiable if a tile has the wrong length or hash.
        """
        for tile, data in tiles.items():
            if len(data) != tile.width * HASH_BYTES:
                raise Unverifiable(
                    f"the log's {tile.format_path()} has {len(data)} bytes", reason=Reason.BAD_TILE
                )
        self._tiles = {(tile.level, tile.number): data for tile, data in tiles.items()}
        if self.compute_root_at(size) != root:
            raise Unverifiable("the log's tiles do not hash to its checkpoint", reason=Reason.BAD_TILE)
        for tile, data in tiles.items():
            if tile.width != TILE_WIDTH:
                continue
            if compute_merkle_root(split_hashes(data)) != self._get_hash(tile.level + 1, tile.number):
                raise Unverifiable(
                    f"the log's {tile.format_path()} is not part of its tree", reason=Reason.BAD_TILE
                )

    def contains_entry(self, leaf_index: int, entry: bytes) -> bool:
        """Return whether the leaf at `leaf_index` is the hash of `entry`."""
        return self._get_hash(0, leaf_index) == hash_leaf(entry)

    def compute_root_at(self, size: int) -> bytes:
        """Return the root of the first `size` leaves. Requires the proof tiles of leaf `size - 1`."""
        return compute_edge_root(
            self.get_tile_hashes(tile.level, tile.number)[: tile.width] for tile in list_edge_tiles(size)
        )

    def get_tile_hashes(self, level: int, number: int) -> list[bytes]:
        """Return the hashes of tile `number` of `level`, which must be one of the verified tiles."""
        return split_hashes(self._tiles[level, number])

    def _get_hash(self, level: int, hash_index: int) -> bytes:
        number, offset = divmod(hash_index, TILE_WIDTH)
        return self._tiles[level, number][offset * HASH_BYTES : (offset + 1) * HASH_BYTES]


@dataclass(frozen=True)
class Checkpoint:
    """The size and root hash of the log named `origin`."""

    origin: str
    size: int
    root: bytes

    @property
    def text(self) -> str:
        """The note text that is signed."""
        return f"{self.origin}\n{self.size}\n{base64.b64encode(self.root).decode()}\n"


@dataclass(frozen=True)
class CosignedNotes:
    """Signed checkpoints with their witnesses' cosignatures, newest first."""

    checkpoints: list[str]


def get_log_origin(index_url: str) -> str:
    """Return the log origin and key name for `index_url`. It is percent-encoded because `+` is forbidden."""
    return quote(index_url.partition("://")[2], safe="/:%[]") + "/log"


def format_verifier_key(name: str, key: PublicKey) -> str:
    """Format `key`, named `name`, as a signed-note verifier key."""
    encoded_key = base64.b64encode(_ED25519_ALGORITHM_ID + key.raw).decode()
    return f"{name}+{_compute_log_key_id(name, key).hex()}+{encoded_key}"


def sign_checkpoint(checkpoint: Checkpoint, keys: Iterable[PrivateKey]) -> str:
    """Return `checkpoint` as a signed note with one signature line for each of `keys`."""
    name, text = checkpoint.origin, checkpoint.text
    signatures = (_compute_log_key_id(name, key.public) + key.sign(text.encode()) for key in keys)
    return text + "\n" + "".join(format_signature_line(name, signature) for signature in signatures)


def verify_note(note: str, name: str, key: PublicKey) -> str:
    """Return the text of `note`, ignoring signatures by other keys.

    Raise Unverifiable unless `key` signed it under the key name `name`.
    """
    text, signatures = parse_note(note)
    key_id = _compute_log_key_id(name, key)
    matching_signatures = {data[4:] for signer, data in signatures if signer == name and data[:4] == key_id}
    if not matching_signatures:
        raise Unverifiable(
            f"the note is not signed by the pinned key {key.base64}", reason=Reason.KEY_CHANGED
        )
    for signature in matching_signatures:
        key.verify(text.encode(), signature)
    return text


def verify_checkpoint(note: str, key: PublicKey) -> Checkpoint:
    """Return the checkpoint in `note`. Raise Unverifiable if it is malformed or not signed by `key`."""
    checkpoint = parse_unverified_checkpoint(note)
    verify_note(note, checkpoint.origin, key)
    return checkpoint


def parse_unverified_checkpoint(note: str) -> Checkpoint:
    """Parse a previously verified `note` without checking signatures. Raise Unverifiable if malformed."""
    match = _CHECKPOINT_TEXT.fullmatch(parse_note(note)[0])
    if not match:
        raise Unverifiable(
            "a checkpoint must contain an origin, a size and a root hash", reason=Reason.BAD_CHECKPOINT
        )
    return Checkpoint(match[1], int(match[2]), base64.b64decode(match[3]))


def compute_key_id(name: str, typed_key: bytes) -> bytes:
    """Return the key id of `typed_key`, a type byte followed by a public key, under the key name `name`."""
    return sha256(name.encode() + b"\n" + typed_key).digest()[:4]


def format_signature_line(name: str, data: bytes) -> str:
    """Return the note line for `data`, a key id followed by a signature, under the key name `name`."""
    return f"— {name} {base64.b64encode(data).decode()}\n"


def remove_cosignatures(note: str) -> str:
    """Return the checkpoint `note` with only the log's own signatures and its generation line."""
    origin = note.partition("\n")[0]
    own_prefixes = (f"— {origin} ", f"— {origin}/generation ")
    lines = note.splitlines(keepends=True)
    return "".join(line for line in lines if not line.startswith("— ") or line.startswith(own_prefixes))


def _compute_log_key_id(name: str, key: PublicKey) -> bytes:
    return compute_key_id(name, _ED25519_ALGORITHM_ID + key.raw)


def parse_note(note: str) -> tuple[str, list[tuple[str, bytes]]]:
    """Return the text of `note`, and the key name and decoded value of each signature line."""
    text, separator, signature_block = note.rpartition("\n\n")
    lines = [_SIGNATURE_LINE.fullmatch(line) for line in signature_block.split("\n")[:-1]]
    try:
        note.encode()  # raises for a lone surrogate
        is_well_formed = separator and signature_block.endswith("\n") and all(lines)
        if _CONTROL_CHARACTER.search(note) or not is_well_formed:
            raise ValueError("expected text, a blank line and signature lines")
        return text + "\n", [(line[1], base64.b64decode(line[2], validate=True)) for line in lines if line]
    except ValueError as error:
        raise Unverifiable(f"not a signed note: {error}", reason=Reason.BAD_CHECKPOINT) from None
