"""Row-wise work on sparse matrices of counts."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from scipy.sparse import csr_array

from ..progress import tracked
from .sequences import Integers, Sequences, stable_order

T = TypeVar("T")

ROWS = 256
"""So many rows at a time, whose entries stay in cache."""
MOST_CHUNKS = 512
"""Each sparse product clears a buffer as long as a row, so chunks of a fixed size would take quadratic time."""
PAIRS = 1 << 23
"""So many pairs of events are counted at a time."""


def pair_counts(sequences: Sequences, n_items: int, weights: list[float]) -> csr_array:
    """From earlier to later items: a pair at distance d adds `weights[d - 1]`. An item does not pair with itself."""
    items, total = sequences.items, csr_array((n_items, n_items), dtype=np.float32)
    ages, row_starts = sequences.ages().astype(np.int32), items.astype(np.int64) * n_items
    distance_bits, by_distance = len(weights).bit_length(), np.array([0, *weights], np.float32)
    pending: list[Integers] = []
    for distance in range(1, len(weights) + 1):
        is_pair = (ages[:-distance] >= distance) & (items[:-distance] != items[distance:])
        cells = (row_starts[:-distance] + items[distance:])[is_pair]
        pending.append(cells << distance_bits | distance)  # One plain sort then orders the cells with their distances.
        if distance == len(weights) or sum(map(len, pending)) > PAIRS:
            keys, pending = np.concatenate(pending), []
            keys.sort()
            values = by_distance[keys & (1 << distance_bits) - 1]
            total = total + _summed(np.right_shift(keys, distance_bits, out=keys), values, n_items)
    return total


def _summed(cells: Integers, values: np.ndarray, size: int) -> csr_array:
    """A square matrix, from values at sorted places in its flattened form. Those at one place add up."""
    index_type = np.int32 if len(cells) < 2**31 else np.int64
    offsets = np.searchsorted(cells, np.arange(size + 1) * size).astype(index_type)
    columns = cells - np.repeat(np.arange(size) * size, np.diff(offsets))
    matrix = csr_array((values, columns.astype(index_type), offsets), (size, size))
    matrix.sum_duplicates()
    return matrix


def incidence(sequences: Sequences, n_items: int, values: np.ndarray | float = 1.0) -> csr_array:
    """[sequences, items], with one of `values` for each entry. A sequence's items are distinct."""
    data = np.full(len(sequences.items), values, np.float32)
    return csr_array((data, sequences.items, sequences.offsets), (len(sequences), n_items), copy=True)


def by_chunks(n_rows: int, work: Callable[[slice], T]) -> list[T]:
    """On torch's number of threads."""
    size = max(ROWS, n_rows // MOST_CHUNKS)
    chunks = [slice(first, min(first + size, n_rows)) for first in range(0, n_rows, size)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(tracked(pool.map(work, chunks), len(chunks)))


def entry_rows(matrix: csr_array) -> Integers:
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def largest(matrix: csr_array, count: int) -> csr_array:
    """Each row's `count` largest entries, largest first. Positive floats order as their bits do, and 20 are enough."""
    rows, bits = entry_rows(matrix), matrix.data.astype(np.float32).view(np.int32) >> 11
    kept = stable_order((rows << 20) - bits)[np.arange(len(rows)) - matrix.indptr[rows] < count]
    offsets = np.append(0, np.diff(matrix.indptr).clip(max=count).cumsum()).astype(matrix.indptr.dtype)
    return csr_array((matrix.data[kept], matrix.indices[kept], offsets), matrix.shape)


def without_diagonal(rows: csr_array, first_row: int) -> csr_array:
    """In place, for the rows of a square matrix from `first_row` on."""
    rows.data[rows.indices == entry_rows(rows) + first_row] = 0
    rows.eliminate_zeros()
    return rows


def normalized(matrix: csr_array) -> csr_array:
    """In place, so that each row sums to 1."""
    matrix.data /= np.repeat(matrix.sum(1), np.diff(matrix.indptr))
    return matrix


def values_at(matrix: csr_array, rows: Integers, columns: Integers) -> np.ndarray:
    """0 where there is no entry."""
    return matrix[rows, columns] if len(rows) else np.zeros(0, matrix.dtype)
