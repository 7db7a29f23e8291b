"""The item co-occurrence graph (BIPCL, equation 2)."""

import numpy as np
import scipy.sparse
import torch
from scipy.sparse import csr_array

from bipcl_kernels import CsrGraph

from .sequences import Sequences
from .sparse import by_chunks, largest, normalized, pair_counts

ALIKE_EVENTS = 5
"""For an item with so many events, its alike items weigh half as much as those that it occurs with."""


def cooccurrence_graph(
    sequences: Sequences, n_items: int, window: int, edges: int = 0, alike: csr_array | None = None
) -> CsrGraph:
    """Rows sum to 1. Unless `edges` is 0, each item keeps only so many of its strongest, and gains `alike` ones."""
    if edges:
        matrix = pruned_graph(sequences, n_items, window, edges)
        if alike is not None:
            matrix = _with_alike_items(matrix, alike, np.bincount(sequences.items, minlength=n_items))
        graph = _holding(matrix, matrix.data)
        graph.transposed = _holding(transposed := matrix.T.tocsr(), transposed.data)
        return graph

    # The counts are symmetric, so the transpose shares the graph's indices and differs only in its divisors.
    counts = _counts(sequences, n_items, window)
    totals = counts @ np.ones(n_items, np.float32)
    by_row, by_column = np.repeat(totals, np.diff(counts.indptr)), totals[counts.indices]
    graph = _holding(counts, np.divide(counts.data, by_row, out=by_row))
    graph.transposed = _holding(counts, np.divide(counts.data, by_column, out=by_column))
    return graph


def pruned_graph(sequences: Sequences, n_items: int, window: int, edges: int) -> csr_array:
    counts = _counts(sequences, n_items, window)
    strongest = scipy.sparse.vstack(by_chunks(n_items, lambda rows: largest(counts[rows], edges)), format="csr")
    strongest.sort_indices()
    return normalized(strongest)


def _with_alike_items(graph: csr_array, alike: csr_array, events: np.ndarray) -> csr_array:
    weights = (ALIKE_EVENTS / (events + ALIKE_EVENTS)).astype(np.float32)
    mixed = graph + csr_array(alike * weights[:, None])
    mixed.sort_indices()
    return normalized(mixed)


def _counts(sequences: Sequences, n_items: int, window: int) -> csr_array:
    """Items at distance d in a sequence add `window − d`, both ways. The diagonal is 1."""
    onward = pair_counts(sequences, n_items, [window - distance for distance in range(1, window)])
    onward = onward + scipy.sparse.eye_array(n_items, dtype=np.float32, format="csr") / 2
    return onward + onward.T


def _holding(pattern: csr_array, values: np.ndarray) -> CsrGraph:
    offsets, columns = (torch.from_numpy(array).int() for array in (pattern.indptr, pattern.indices))
    return CsrGraph.holding(offsets, columns, torch.from_numpy(values).float(), pattern.shape)
