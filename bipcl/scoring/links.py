"""For each item, the items that a short walk over the training sequences most often reaches from it."""

from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

import numpy as np
import scipy.sparse
import torch
from numpy.typing import NDArray

from ..data.graph import onward_counts
from ..data.sequences import Sequences, stable_order

WINDOW = 10
BACKWARD = 0.3
"""What an item that came before counts, against one that came after."""
SECOND_STEP = 0.7
"""The chance that the walk takes a second step."""
BRANCHES = 32
"""A walk of two steps follows only this many of each item's likeliest edges."""
FAINT = 1e-3
"""Chances well below this add next to nothing to a score."""
ROWS = 256
"""So many items at a time, whose walks stay in cache."""


def strongest_links(train: Sequences, n_items: int, count: int) -> tuple[NDArray[np.int32], NDArray[np.float16]]:
    """Targets and strengths `log(1 + chance / FAINT)`, both [items, count]. Spare places have strength 0."""
    onward = _without_loops(onward_counts(train, n_items, WINDOW), 0)
    backward = onward.T.tocsr()
    parts = [slice(first, min(first + ROWS, n_items)) for first in range(0, n_items, ROWS)]

    def steps(rows: slice) -> scipy.sparse.csr_array:
        counts = onward[rows] + BACKWARD * backward[rows]
        counts.data /= np.repeat(counts.sum(1), np.diff(counts.indptr))
        return _largest(counts, max(count, BRANCHES))

    def finish(rows: slice, first_step: scipy.sparse.csr_array) -> None:
        chances = (1 - SECOND_STEP) * first_step + SECOND_STEP * branches[rows] @ branches
        links = _largest(_without_loops(chances, rows.start), count)
        is_link = np.arange(count) < np.diff(links.indptr)[:, None]
        targets[rows][is_link], strengths[rows][is_link] = links.indices, np.log1p(links.data / FAINT)

    targets, strengths = np.zeros((n_items, count), np.int32), np.zeros((n_items, count), np.float16)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        first_steps = list(pool.map(steps, parts))
        branches = scipy.sparse.vstack(list(pool.map(_largest, first_steps, repeat(BRANCHES))), format="csr")
        list(pool.map(finish, parts, first_steps))
    return targets, strengths


def _entry_rows(matrix: scipy.sparse.csr_array) -> NDArray[np.int64]:
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def _without_loops(matrix: scipy.sparse.csr_array, first_row: int) -> scipy.sparse.csr_array:
    matrix.data[matrix.indices == _entry_rows(matrix) + first_row] = 0
    matrix.eliminate_zeros()
    return matrix


def _largest(matrix: scipy.sparse.csr_array, count: int) -> scipy.sparse.csr_array:
    """Each row's `count` largest entries. Positive floats order as their bits do, and the first 20 are enough."""
    rows, bits = _entry_rows(matrix), matrix.data.astype(np.float32).view(np.int32) >> 11
    kept = stable_order((rows << 20) - bits)[np.arange(len(rows)) - matrix.indptr[rows] < count]
    offsets = np.append(0, np.diff(matrix.indptr).clip(max=count).cumsum())
    return scipy.sparse.csr_array((matrix.data[kept], matrix.indices[kept], offsets), matrix.shape)
