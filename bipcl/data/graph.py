"""The item co-occurrence graph (BIPCL, equation 2)."""

import numpy as np
import scipy.sparse
import torch

from bipcl_kernels import CsrGraph

from .sequences import Sequences


def cooccurrence_graph(sequences: Sequences, n_items: int, window: int) -> CsrGraph:
    """Items at distance d in a sequence add `window − d`, both ways. The diagonal is 1, and rows sum to 1."""
    items, owners = sequences.items, sequences.owners()
    # Half of the diagonal here, half from the transpose.
    onward = scipy.sparse.eye_array(n_items, dtype=np.float32, format="csr") * 0.5
    for distance in range(1, window):
        earlier, later = items[:-distance], items[distance:]
        linked = (owners[:-distance] == owners[distance:]) & (earlier != later)
        weights = np.full(np.count_nonzero(linked), window - distance, np.float32)
        onward += scipy.sparse.csr_array((weights, (earlier[linked], later[linked])), shape=onward.shape)
    counts = onward + onward.T
    del onward

    # The counts are symmetric, so the transpose shares the graph's indices and differs only in its divisors.
    totals = counts.sum(axis=1, dtype=np.float32)
    indices = [torch.from_numpy(array).int() for array in (counts.indptr, counts.indices)]
    by_row, by_column = (counts.data / np.repeat(totals, np.diff(counts.indptr)), counts.data / totals[counts.indices])
    graph, transposed = (
        CsrGraph(indices[0], indices[1], torch.from_numpy(v), counts.shape) for v in (by_row, by_column)
    )
    graph.transposed = transposed
    return graph
