"""The core under every loss: a masked log-sum-exp and its gradient. Not public.

    loss_i = log(exp(s_i) + Σ_j exp(s_ij)) − s_i,     s_ij = scale · query_i · key_j + bias_j

s_i is the logit of query i's positive. The sum runs over the keys whose id differs from the query's, and a bias of -inf
leaves a key out for every query. The positive stays apart from that sum, so that a nearly solved query keeps its small
gradient. A loss may also leave exp(s_i) out. In a two-way softmax the keys are queries too, and each tile of logits
serves its rows and its columns.

A loss says which rows are its queries, keys and positives, and how its rows are reduced. `Loss` then picks the route.
"""

from abc import abstractmethod
from typing import Any, NamedTuple

from torch import Tensor

from ..backends import triton_row_obstacle, trusted_kernel_plan
from ..op import ByAutograd, Plan, Request
from ..precision import product_dtype, sum_dtype
from ..trial import KernelOp
from . import one_pass
from .one_pass import LossAndGradients

BACKENDS = {"triton": triton_row_obstacle}

FORMULA_WORK = 15 << 20
"""Up to this many multiply-adds in a group, the time goes to dispatch, and torch's own backward pass is the faster."""
LOGIT_WORK = 64
"""A logit's softmax takes about as long as this many."""
FORMULA_QUERIES = 64
"""With so few queries in a group, the keys outweigh the logits, and tiles have nothing to save."""
MAX_FORMULA_LOGITS = 1 << 25
"""Of all groups together, unless they have so few queries."""


class Extent(NamedTuple):
    """The sizes that decide a loss's route."""

    n_groups: int
    n_queries: int
    n_keys: int
    """These two are counted within a group."""
    loss_shape: tuple[int, ...]


class Loss(KernelOp):
    """An op on the core. Its first input holds the queries, and its options have a `reduction`."""

    @abstractmethod
    def extent(self, inputs: Any, options: Any) -> Extent: ...

    @abstractmethod
    def by_tiles(self, inputs: Any, options: Any, needs_gradient: frozenset[str]) -> LossAndGradients:
        """The loss on the core's fallback."""

    def make_plan(self, inputs: Any, options: Any, request: Request) -> Plan | ByAutograd:
        extent = self.extent(inputs, options)
        has_work = extent.n_groups * extent.n_queries * extent.n_keys > 0
        if kernels := trusted_kernel_plan(self, triton_row_obstacle, inputs, options, request, has_work):
            if not request.traced:
                return kernels
            compute = one_pass.of_plan(kernels)
        elif has_work and _suits_tiles(extent, inputs[0], request):
            compute = self.by_tiles(inputs, options, request.needs_gradient)
        else:
            formula = self.wide_formula(inputs, options)
            if not request.traced:
                return ByAutograd(formula)
            compute = one_pass.of_formula(formula, request)
        return one_pass.OnePass(compute, request, one_pass.can_be_early(inputs, options, extent.loss_shape, request))

    def allocate(self, inputs: Any, options: Any, request: Request) -> list[Tensor]:
        loss_shape = self.extent(inputs, options).loss_shape
        loss = inputs[0].new_empty(loss_shape, dtype=sum_dtype(inputs[0]))
        if not one_pass.can_be_early(inputs, options, loss_shape, request):
            return [loss]
        needed = [getattr(inputs, name) for name in sorted(request.needs_gradient)]
        return [loss, *(x.new_empty(x.shape) for x in needed)]


def _suits_tiles(extent: Extent, queries: Tensor, request: Request) -> bool:
    n_logits = extent.n_queries * extent.n_keys
    work = n_logits * max(queries.shape[-1], LOGIT_WORK)
    if product_dtype(queries) != sum_dtype(queries) and extent.n_queries > 1 and work > FORMULA_WORK // 2:
        return True  # Tiles multiply in bf16, and the formula would not.
    is_large = work > FORMULA_WORK * (1 if request.needs_gradient else 2)
    return extent.n_queries > FORMULA_QUERIES and (is_large or extent.n_groups * n_logits > MAX_FORMULA_LOGITS)
