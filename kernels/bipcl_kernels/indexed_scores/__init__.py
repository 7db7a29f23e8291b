"""Each query's dot products with its own rows of a table, without gathering those rows."""

from typing import Any

import torch
from torch import Tensor

from .. import trial
from ..backends import triton_row_obstacle, trusted_kernel_plan
from ..checks import INDICES, check_floats, check_tensor
from ..op import ByAutograd, Plan, Request
from ..precision import sum_dtype
from ..trial import KernelOp
from . import reference
from .fallback import FallbackPlan, check_ids
from .inputs import Inputs, Options

BACKENDS = {"triton": triton_row_obstacle}

FORMULA_ELEMENTS = 1 << 17
"""Up to this many gathered elements, the time goes to dispatch, and torch's own backward pass is the faster."""


def indexed_scores(queries: Tensor, table: Tensor, ids: Tensor, *, backend: str | None = None) -> Tensor:
    """Returns `(table[ids] * queries[..., None, :]).sum(-1)`, in fp32 (fp64 for fp64 inputs).

    BCE, BPR and a softmax over each query's own negatives are a line of plain torch on the result.

    Args:
        queries: [..., d].
        table: [V, d]. Its gradient is dense.
        ids: integers [..., M], each in [0, V). They may repeat.
        backend: "torch", "triton", or None for the fastest that can run.
    """
    return OP(Inputs(queries, table, ids), Options(backend))


class IndexedScores(KernelOp):
    name = "indexed_scores"
    inputs_type = Inputs
    options_type = Options
    autocast = ("queries", "table")

    def check(self, inputs: Inputs, options: Options) -> Options:
        queries, table, ids = inputs
        check_floats(queries=queries, table=table)
        if queries.ndim == 0 or queries.shape[-1] == 0:
            raise ValueError(f"queries must have shape [..., d] with d ≥ 1, got {list(queries.shape)}")
        if table.ndim != 2 or table.shape[1] != queries.shape[-1]:
            raise ValueError(f"table must have shape [V, {queries.shape[-1]}], got {list(table.shape)}")
        check_tensor("ids", ids, INDICES, queries.device)
        if ids.ndim != queries.ndim or ids.shape[:-1] != queries.shape[:-1]:
            shape = ", ".join([*map(str, queries.shape[:-1]), "M"])
            raise ValueError(f"ids must have shape [{shape}], got {list(ids.shape)}")
        return options

    def make_plan(self, inputs: Inputs, options: Options, request: Request) -> Plan | ByAutograd:
        n_gathered = inputs.ids.numel() * inputs.table.shape[1]
        if kernels := trusted_kernel_plan(self, triton_row_obstacle, inputs, options, request, n_gathered > 0):
            return kernels
        if n_gathered + inputs.table.numel() <= FORMULA_ELEMENTS and not request.traced:
            return ByAutograd(self.wide_formula(inputs, options))
        return FallbackPlan(request.needs_gradient)

    def allocate(self, inputs: Inputs, options: Options, request: Request) -> list[Tensor]:
        return [inputs.queries.new_empty(inputs.ids.shape, dtype=sum_dtype(inputs.queries))]

    def formula(self, inputs: Inputs, options: Options) -> tuple[Tensor]:
        check_ids(inputs)
        return (reference.indexed_scores(*inputs),)

    def kernel_plan(self, inputs: Inputs, options: Options, request: Request) -> Plan:
        from .kernel import KernelPlan

        return KernelPlan(inputs, request.needs_gradient)

    def variant(self, inputs: Inputs, options: Options) -> tuple[int]:
        return (inputs.queries.shape[-1],)

    def sample(self, inputs: Inputs, options: Options, generator: torch.Generator) -> tuple[Inputs, Any]:
        dim = inputs.queries.shape[-1]
        queries, table = torch.randn(9, dim, generator=generator), torch.randn(50, dim, generator=generator)
        ids = torch.randint(100, (9, trial.streamed_rows(dim) // 4), generator=generator)
        return Inputs(queries, table / dim**0.5, ids.clamp(max=48)), options  # One row is a hub, and one is unused.


OP = IndexedScores()
