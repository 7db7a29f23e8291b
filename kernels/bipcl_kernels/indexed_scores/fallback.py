"""The scores in PyTorch. The ids are the pattern of a sparse matrix [queries, V].

Forward is a product that is sampled at that pattern. The scores' gradient is a matrix with the same pattern, so the
inputs' gradients are two hops: over that matrix, and over its transpose.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import compat
from ..checks import check_range
from ..op import Gradients, Plan
from ..precision import cast, sum_dtype
from ..propagate.fallback import hop
from ..propagate.graph import MAX_INDEX, CsrGraph
from . import reference
from .inputs import Inputs

GATHERED_ELEMENTS = 1 << 26
"""How many elements are gathered at a time where no sampled product can run.

cuSPARSE's wants no repeated ids, and the CPU's crashes on a row with more ids than the table has rows.
"""


def check_ids(inputs: Inputs) -> None:
    ids, n_rows = inputs.ids, inputs.table.shape[0]
    if max(ids.numel(), n_rows) > MAX_INDEX:
        raise ValueError(f"indexed_scores takes at most {MAX_INDEX:,} ids and rows")
    if ids.is_cpu:
        check_range("ids", ids, n_rows)
    else:
        compat.assert_on_device(((ids >= 0) & (ids < n_rows)).all(), f"ids must lie in [0, {n_rows})")


def as_matrix(inputs: Inputs, values: Tensor) -> CsrGraph:
    """The sparse matrix that has `values` [..., M] at the ids."""
    ids, n_queries = inputs.ids, inputs.queries.shape[:-1].numel()
    offsets = torch.arange(n_queries + 1, dtype=torch.int32, device=ids.device) * ids.shape[-1]
    return CsrGraph(
        offsets, ids.flatten().int().contiguous(), values.flatten().contiguous(), (n_queries, len(inputs.table))
    )


class FallbackPlan(Plan):
    def __init__(self, needs_gradient: frozenset[str]) -> None:
        self.needs_gradient = needs_gradient

    def forward(self, inputs: Inputs) -> tuple[Tensor]:
        check_ids(inputs)
        queries, table = _wide_rows(inputs)
        scores = queries.new_zeros(inputs.ids.shape)
        if scores.numel() and scores.is_cpu and scores.shape[-1] <= len(table):
            pattern = as_matrix(inputs, scores).to_torch()  # Its values are the memory of `scores`.
            torch.sparse.sampled_addmm(pattern, queries, table.T, out=pattern)
        elif scores.numel():
            height = max(1, GATHERED_ELEMENTS // (scores.shape[-1] * table.shape[1]))
            rows = (x.reshape(len(queries), -1).split(height) for x in (queries, inputs.ids, scores))
            for own_queries, own_ids, own_scores in zip(*rows, strict=True):
                own_scores.copy_(reference.indexed_scores(own_queries, table, own_ids))
        return (scores,)

    def backward(self, inputs: Inputs, saved: Sequence[Tensor], grad_outputs: Sequence[Tensor]) -> Gradients:
        (queries, table), matrix = _wide_rows(inputs), as_matrix(inputs, *grad_outputs)
        grad_queries = hop(matrix, table).view(inputs.queries.shape) if "queries" in self.needs_gradient else None
        grad_table = hop(matrix.transposed, queries) if "table" in self.needs_gradient else None
        return grad_queries, grad_table, None


def _wide_rows(inputs: Inputs) -> tuple[Tensor, Tensor]:
    dtype, dim = sum_dtype(inputs.queries), inputs.table.shape[1]
    return cast(inputs.queries.reshape(-1, dim), dtype).contiguous(), cast(inputs.table, dtype).contiguous()
