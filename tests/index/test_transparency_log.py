"""Compares the stored Merkle tree with the recursive definition in RFC 6962."""

import hashlib
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firsthop.core import transparency_log as log_format
from firsthop.core.errors import NotFound, Unverifiable
from firsthop.core.transparency_log import Tile, VerifiedTree
from firsthop.index import transparency_log

ENTRIES = [b"entry %d" % number for number in range(66_000)]


def compute_reference_root(entries):
    if len(entries) < 2:
        return hashlib.sha256(b"\0" + entries[0] if entries else b"").digest()
    split = 1 << (len(entries) - 1).bit_length() - 1
    return hashlib.sha256(
        b"\1" + compute_reference_root(entries[:split]) + compute_reference_root(entries[split:])
    ).digest()


@pytest.fixture
def log_connection(open_index):
    """A connection to a log of ENTRIES, appended in batches of varying sizes."""
    db, random_generator, size = open_index().db, random.Random(1), 0
    with db.write() as connection:
        while size < len(ENTRIES):
            batch = ENTRIES[size : size + random_generator.choice([0, 1, 1, 2, 100, 255, 256, 257, 5000])]
            assert transparency_log.append_entries(connection, batch) == size
            size += len(batch)
    with db.read() as connection:
        yield connection


def read_proof_tiles(connection, size, positions):
    return {
        tile: b"".join(transparency_log.read_tile_hashes(connection, tile))
        for tile in log_format.list_proof_tiles(size, positions)
    }


def test_historical_roots_match_rfc6962(log_connection):
    assert transparency_log.get_tree_size(log_connection) == len(ENTRIES)
    for size in (0, 1, 2, 3, 255, 256, 257, 511, 512, 513, 65_535, 65_536, 65_537, 65_792, 66_000):
        assert transparency_log.compute_tree_root(log_connection, size) == compute_reference_root(
            ENTRIES[:size]
        ), size


def test_tiles_prove_inclusion_and_consistency(log_connection):
    sizes = (1, 2, 255, 256, 257, 512, 700, 65_535, 65_536, 65_537, 65_792, 66_000)
    for size in sizes:
        for earlier_size in (earlier_size for earlier_size in sizes if earlier_size <= size):
            proven = VerifiedTree(
                size,
                transparency_log.compute_tree_root(log_connection, size),
                read_proof_tiles(log_connection, size, [earlier_size - 1]),
            )
            assert proven.compute_root_at(earlier_size) == transparency_log.compute_tree_root(
                log_connection, earlier_size
            )
            assert proven.contains_entry(earlier_size - 1, ENTRIES[earlier_size - 1])
            assert not proven.contains_entry(earlier_size - 1, b"another")


def test_modified_tile_fails_verification(log_connection):
    valid_tiles, root = (
        read_proof_tiles(log_connection, 66_000, [300]),
        transparency_log.compute_tree_root(log_connection, 66_000),
    )
    assert len(valid_tiles) == 5
    for tile, data in valid_tiles.items():
        for corrupted_data in (
            bytes([data[0] ^ 1]) + data[1:],
            data[:-1] + bytes([data[-1] ^ 1]),
            data[:-32],
            data * 2,
        ):
            with pytest.raises(Unverifiable):
                VerifiedTree(66_000, root, valid_tiles | {tile: corrupted_data})


def test_failed_transaction_appends_no_entry(open_index):
    db = open_index().db
    with pytest.raises(InterruptedError), db.write() as connection:
        transparency_log.append_entries(connection, ENTRIES[:300])
        raise InterruptedError
    with db.write() as connection:
        assert transparency_log.append_entries(connection, ENTRIES[:1]) == 0


@given(st.integers(1, 10**15), st.data())
def test_proof_needs_at_most_two_tiles_per_level(size, data):
    position = data.draw(st.integers(0, size - 1))
    assert len(log_format.list_proof_tiles(size, [position])) <= 2 * len(size.to_bytes(8).lstrip(b"\0"))


@given(st.integers(0, 7), st.integers(0, 10**15), st.integers(1, 256))
def test_tile_path_round_trips(level, number, width):
    tile = Tile(level, number, width)
    assert log_format.parse_tile_path(tile.format_path()) == (tile, False)


def test_tile_path_matches_specification():
    assert Tile(0, 1234067).format_path() == "tile/0/x001/x234/067"
    assert Tile(0, 5, 7).format_path(entries=True) == "tile/entries/005.p/7"


@pytest.mark.parametrize(
    "path", ["0/5", "0/x000/005", "0/000.p/0", "0/000.p/256", "0/000.p/257", "0/000.p/01", "00/000", "0/٠٠٠"]
)
def test_rejects_noncanonical_tile_path(path):
    with pytest.raises(NotFound):
        log_format.parse_tile_path("tile/" + path)
