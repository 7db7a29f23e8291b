"""The scores in Triton. Backward is two of `propagate`'s full hops, as in the fallback.

Nothing uses atomics, so results repeat bit for bit, and nothing waits for the device.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from .. import backends
from ..launch import Launch, Launcher, Pointer, kernel, pointers_to
from ..op import Gradients, Plan
from ..propagate import segments
from ..tiles import block_of, ceil_div, load_tile
from ..tilings import padded_width
from .fallback import as_matrix, check_ids
from .inputs import Inputs

TILE_ELEMENTS = 4096
MOST_COLUMNS = 256


@kernel
def score_pairs(
    queries_ptr: tl.tensor,
    table_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    n_pairs: tl.int64,
    ids_per_query: tl.int32,
    n_table_rows: tl.int64,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """A program owns BLOCK_M pairs of a query and an id. Neighbours share their query, which the cache then holds."""
    pairs = block_of(tl.program_id(0), BLOCK_M)
    ids = tl.load(ids_ptr + pairs, pairs < n_pairs, other=0)
    is_row = (ids >= 0) & (ids < n_table_rows)
    tl.device_assert(is_row, "an id is out of range")
    is_pair = is_row & (pairs < n_pairs)

    products = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for start in range(0, DIM, BLOCK_D):
        features = start + tl.arange(0, BLOCK_D)
        queries = load_tile(queries_ptr, pairs // ids_per_query, is_pair, features, DIM).to(tl.float32)
        products += queries * load_tile(table_ptr, ids, is_pair, features, DIM).to(tl.float32)
    tl.store(scores_ptr + pairs, tl.sum(products, 1), pairs < n_pairs)


class KernelPlan(Plan):
    def __init__(self, inputs: Inputs, needs_gradient: frozenset[str]) -> None:
        self.needs_gradient = needs_gradient
        self.host_checks_ids = not backends.on_gpu(inputs.queries)
        (n_rows, dim), n_pairs = inputs.table.shape, inputs.ids.numel()
        width = min(padded_width(dim), MOST_COLUMNS)
        arguments: dict[str, Any] = {f"{name}_ptr": x for name, x in pointers_to(inputs)._asdict().items()}
        arguments |= {
            "scores_ptr": Pointer("scores", torch.float32),
            "n_pairs": n_pairs,
            "ids_per_query": inputs.ids.shape[-1],
            "n_table_rows": n_rows,
            "DIM": dim,
            "BLOCK_D": width,
            "BLOCK_M": TILE_ELEMENTS // width,
            "num_warps": 4,
            "debug": True,  # Without it, nothing is asserted.
        }
        launch = Launch(score_pairs, (ceil_div(n_pairs, arguments["BLOCK_M"]),), arguments)
        self.launch = Launcher(inputs.queries.device, (*Inputs._fields, "scores"), [launch])

    def forward(self, inputs: Inputs) -> tuple[Tensor]:
        if self.host_checks_ids:
            check_ids(inputs)
        scores = inputs.queries.new_empty(inputs.ids.shape, dtype=torch.float32)
        self.launch(*inputs, scores)
        return (scores,)

    def backward(self, inputs: Inputs, saved: Sequence[Tensor], grad_outputs: Sequence[Tensor]) -> Gradients:
        queries, table, _ = inputs
        matrix, grad_queries, grad_table = as_matrix(inputs, *grad_outputs), None, None
        if "queries" in self.needs_gradient:
            grad_queries = segments.hop(matrix, table).view(queries.shape)
        if "table" in self.needs_gradient:
            grad_table = segments.hop(matrix.transposed, queries.reshape(-1, table.shape[1]))
        return grad_queries, grad_table, None
