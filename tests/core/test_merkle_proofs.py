"""Proofs from tiles, against the recursive definitions of RFC 6962."""

from functools import cache

from hypothesis import example, given, settings
from hypothesis import strategies as st

from firsthop.core.merkle_proofs import (
    build_consistency_proof,
    build_inclusion_proof,
    compute_root_from_proof,
)
from firsthop.core.transparency_log import compute_merkle_root, hash_leaf

MAX_SIZE = 70_000
LEAVES = [hash_leaf(b"%d" % leaf_index) for leaf_index in range(MAX_SIZE)]
SIZES = st.integers(1, 600) | st.sampled_from([65_535, 65_536, 65_537, MAX_SIZE])


@cache
def compute_range_root(start, end):
    return compute_merkle_root(LEAVES[start:end])


def create_tile_reader(size):
    def read_tile(level, number):
        span = 256**level
        starts = range(number * 256 * span, min((number + 1) * 256 * span, size - span + 1), span)
        return [compute_range_root(start, start + span) for start in starts]

    return read_tile


def compute_rfc_subproof(old_size, start, end, is_complete):
    if old_size == end - start:
        return [] if is_complete else [compute_range_root(start, end)]
    left_size = max(2**height for height in range(20) if 2**height < end - start)
    split = start + left_size
    if old_size <= left_size:
        return [*compute_rfc_subproof(old_size, start, split, is_complete), compute_range_root(split, end)]
    return [*compute_rfc_subproof(old_size - left_size, split, end, False), compute_range_root(start, split)]


@settings(max_examples=60)
@given(SIZES, SIZES)
@example(256, 512)
def test_consistency_proof_matches_rfc_definition(first_size, second_size):
    old_size, size = sorted([first_size, second_size])
    proof = build_consistency_proof(create_tile_reader(size), old_size, size)
    assert proof == compute_rfc_subproof(old_size, 0, size, True)


@settings(max_examples=60)
@given(SIZES, st.integers(0, MAX_SIZE))
def test_inclusion_proof_verifies_only_for_its_leaf(size, offset):
    leaf_index, root = offset % size, compute_range_root(0, size)
    entry, proof = b"%d" % leaf_index, build_inclusion_proof(create_tile_reader(size), offset % size, size)
    assert compute_root_from_proof(entry, leaf_index, size, proof) == root
    assert compute_root_from_proof(b"other", leaf_index, size, proof) != root
    assert compute_root_from_proof(entry, leaf_index + 1, size, proof) != root
    assert compute_root_from_proof(entry, leaf_index, size, [*proof, root]) is None
