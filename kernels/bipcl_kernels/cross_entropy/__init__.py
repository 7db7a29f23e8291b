"""The core under every loss: a masked log-sum-exp and its gradient. Not public.

    loss_i = log(exp(s_i) + Σ_j exp(s_ij)) − s_i,     s_ij = scale · query_i · key_j + bias_j

s_i is the logit of query i's positive. The sum runs over the keys whose id differs from the query's, and a bias of -inf
leaves a key out for every query. The positive stays apart from that sum, so that a nearly solved query keeps its small
gradient. In a two-way softmax the keys are queries too, and each tile of logits serves its rows and its columns.

A loss says which rows are its queries, keys and positives, and how its rows are reduced. `Loss` then picks the route.
"""

import functools
from abc import abstractmethod
from typing import Any, NamedTuple

from torch import Tensor

from ..backends import triton_row_obstacle, trusted_kernel_plan
from ..op import ByAutograd, Plan, Request
from ..precision import sum_dtype, widened
from ..trial import KernelOp
from . import one_pass
from .one_pass import LossAndGradients

BACKENDS = {"triton": triton_row_obstacle}

FORMULA_LOGITS = 1 << 13
"""Up to this many logits in a group, the time goes to dispatch, and torch's own backward pass is the faster."""
FORMULA_QUERIES = 16
"""With so few queries in a group, the logits are smaller than the keys, and tiles have nothing to save."""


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
        n_groups, n_queries, n_keys, loss_shape = self.extent(inputs, options)
        is_empty = n_groups * n_queries * n_keys == 0
        is_small = n_queries * n_keys <= FORMULA_LOGITS or n_queries <= FORMULA_QUERIES
        kernels = trusted_kernel_plan(self, triton_row_obstacle, inputs, options, request, has_work=not is_empty)

        if kernels is not None:
            if not request.traced:
                return kernels
            compute = one_pass.of_plan(kernels)
        elif is_small or is_empty:
            formula = functools.partial(self._wide_formula, options)
            if not request.traced:
                return ByAutograd(formula)
            compute = one_pass.of_formula(formula, request)
        else:
            compute = self.by_tiles(inputs, options, request.needs_gradient)
        return one_pass.OnePass(compute, request, one_pass.can_be_early(inputs, options, loss_shape, request))

    def allocate(self, inputs: Any, options: Any, request: Request) -> list[Tensor]:
        loss_shape = self.extent(inputs, options).loss_shape
        loss = inputs[0].new_empty(loss_shape, dtype=sum_dtype(inputs[0]))
        if not one_pass.can_be_early(inputs, options, loss_shape, request):
            return [loss]
        needed = [getattr(inputs, name) for name in sorted(request.needs_gradient)]
        return [loss, *(x.new_empty(x.shape) for x in needed)]

    def _wide_formula(self, options: Any, inputs: Any) -> Tensor:
        return self.formula(widened(inputs), options)[0]
