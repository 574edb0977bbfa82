"""Stores unit vectors as 8-bit integers, and finds the nearest ones by the signs of their components."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float32]
RowIndexes = NDArray[np.intp]
QuantizedVectors = NDArray[Any]
"""A structured array that has the fields of `get_vector_fields`."""

_MAX_COMPONENT = 127


def get_vector_fields(dimensions: int) -> list[tuple[Any, ...]]:
    """Return the dtype fields of a quantized vector. A `scale` of 0 means that it is not computed yet."""
    return [("scale", "f4"), ("vector", "i1", (dimensions,))]


def normalize_vectors(vectors: Vector) -> Vector:
    """Scale `vectors` to unit length along the last axis. A zero vector is unchanged."""
    lengths: Vector = np.sqrt(np.vecdot(vectors, vectors, keepdims=True))
    return vectors / np.maximum(lengths, 1e-12)


def store_vectors(table: QuantizedVectors, rows: RowIndexes, vectors: Vector) -> None:
    """Quantize `vectors` into `rows` of `table`."""
    scales = np.maximum(np.abs(vectors).max(axis=1) / _MAX_COMPONENT, 1e-12)
    table["scale"][rows] = scales
    table["vector"][rows] = np.rint(vectors / scales[:, np.newaxis])


def compute_cosines(table: QuantizedVectors, vector: Vector) -> Vector:
    """Return the dot product of `vector` with each row of `table`."""
    cosines: Vector = table["vector"].astype(np.float32) @ vector * table["scale"]
    return cosines


def pack_sign_bits(vectors: Vector | NDArray[np.int8]) -> NDArray[np.uint64]:
    """Pack the sign of each dimension into one bit. The dimension count must be a multiple of 64."""
    return np.packbits(vectors > 0, axis=-1).view(np.uint64)


def find_nearest_rows(
    signs: NDArray[np.uint64], allowed: NDArray[np.bool], vector: Vector, count: int
) -> RowIndexes:
    """Return the `count` `allowed` rows nearest to `vector` by Hamming distance, a proxy for the angle.

    `signs` is the transposed result of `pack_sign_bits`.
    """
    if not vector.any():
        return np.empty(0, np.intp)
    if np.count_nonzero(allowed) <= count:
        return np.flatnonzero(allowed)
    distances = ~allowed * np.uint16(len(vector) + 1)
    for column, bits in zip(signs, pack_sign_bits(vector), strict=True):
        distances += np.bitwise_count(column ^ bits)
    threshold = np.partition(distances, count)[count]
    nearest_rows = np.flatnonzero(distances < threshold), np.flatnonzero(distances == threshold)
    return np.concatenate(nearest_rows)[:count]
