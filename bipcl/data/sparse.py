"""Row-wise work on sparse matrices of counts."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from scipy.sparse import csr_array

from .sequences import Integers, Sequences, stable_order

T = TypeVar("T")

ROWS = 256
"""So many rows at a time, whose entries stay in cache."""
PAIRS = 1 << 24
"""So many pairs of events are counted at a time."""


def pair_counts(sequences: Sequences, n_items: int, weights: list[float]) -> csr_array:
    """From earlier to later items: a pair at distance d adds `weights[d - 1]`. An item does not pair with itself."""
    items, total = sequences.items, csr_array((n_items, n_items), dtype=np.float32)
    ages = sequences.ages().astype(np.int32)
    pending: list[tuple[np.ndarray, ...]] = []
    for distance, weight in enumerate(weights, 1):
        earlier, later = items[:-distance], items[distance:]
        is_pair = (ages[:-distance] >= distance) & (earlier != later)
        pending.append((earlier[is_pair], later[is_pair], np.full(np.count_nonzero(is_pair), weight, np.float32)))
        if distance == len(weights) or sum(len(part[0]) for part in pending) > PAIRS:
            rows, columns, values = map(np.concatenate, zip(*pending, strict=True))
            pending = []
            total = total + csr_array((values, (rows, columns)), shape=total.shape)
    return total


def incidence(sequences: Sequences, n_items: int, values: np.ndarray | float = 1.0) -> csr_array:
    """[sequences, items], with one of `values` for each entry. A sequence's items are distinct."""
    data = np.full(len(sequences.items), values, np.float32)
    return csr_array((data, sequences.items, sequences.offsets), (len(sequences), n_items), copy=True)


def by_chunks(n_rows: int, work: Callable[[slice], T]) -> list[T]:
    """On torch's number of threads."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(work, [slice(first, min(first + ROWS, n_rows)) for first in range(0, n_rows, ROWS)]))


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
    """0 where there is no entry. The matrix's rows are sorted."""
    keys, wanted = entry_rows(matrix) << 32 | matrix.indices, rows << 32 | columns
    places = np.searchsorted(keys, wanted)
    return np.where(np.append(keys, -1)[places] == wanted, np.append(matrix.data, 0)[places], 0)
