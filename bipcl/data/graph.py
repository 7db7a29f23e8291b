"""The item co-occurrence graph (BIPCL, equation 2)."""

import numpy as np
import scipy.sparse
import torch

from bipcl_kernels import CsrGraph

from .sequences import Sequences


def cooccurrence_graph(sequences: Sequences, n_items: int, window: int) -> CsrGraph:
    """Items at distance d in a sequence add `window − d`, both ways. The diagonal is 1, and rows sum to 1."""
    onward = onward_counts(sequences, n_items, window)
    counts = onward + onward.T
    del onward

    # The counts are symmetric, so the transpose shares the graph's indices and differs only in its divisors.
    totals = counts @ np.ones(n_items, np.float32)
    offsets, columns = (torch.from_numpy(array).int() for array in (counts.indptr, counts.indices))
    by_row, by_column = np.repeat(totals, np.diff(counts.indptr)), totals[counts.indices]
    graph, transposed = (
        CsrGraph.holding(
            offsets, columns, torch.from_numpy(np.divide(counts.data, divisors, out=divisors)), counts.shape
        )
        for divisors in (by_row, by_column)
    )
    graph.transposed = transposed
    return graph


def onward_counts(sequences: Sequences, n_items: int, window: int) -> scipy.sparse.csr_array:
    """From earlier to later items, with half of the diagonal; the transpose brings the other half."""
    items, owners, size = sequences.items, sequences.owners(), n_items + (window - 1) * len(sequences.items)
    rows, columns, weights = np.empty(size, np.int32), np.empty(size, np.int32), np.empty(size, np.float32)
    rows[:n_items], columns[:n_items], weights[:n_items] = np.arange(n_items), np.arange(n_items), 0.5
    used = n_items
    for distance in range(1, window):
        earlier, later = items[:-distance], items[distance:]
        linked = (owners[:-distance] == owners[distance:]) & (earlier != later)
        part = slice(used, used := used + int(np.count_nonzero(linked)))
        rows[part], columns[part], weights[part] = earlier[linked], later[linked], window - distance
    return scipy.sparse.csr_array((weights[:used], (rows[:used], columns[:used])), shape=(n_items, n_items))
