"""The tiled softmax cross-entropy under all four losses. Not public.

    loss_i = log(exp(s_i) + Σ_j exp(s_ij)) − s_i,     s_ij = query_i · key_j / temperature + bias_j

s_i is the logit of query i's positive, and the sum runs over its negatives. Every backend keeps the positive apart
from that sum, so that a nearly solved query keeps its small loss and gradient.
"""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from ..backends import triton_row_obstacle, trusted_kernel_plan
from ..checks import FLOATS, INDICES, check_floats, check_optional, check_shape, check_temperature
from ..op import Plan, Request
from ..precision import sum_dtype
from ..trial import KernelOp
from . import traced
from .fallback import FallbackPlan
from .problem import Inputs, Pairing, Problem

__all__ = ["CrossEntropyOp", "Inputs", "Pairing", "Problem", "check_common", "check_pairs"]

BACKENDS = {"triton": triton_row_obstacle}


def check_common(inputs: Inputs, temperature: Any, reduction: str) -> float:
    """Checks the temperature, in either form, and the reduction. Returns the number."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    check_optional("temperature", inputs.temperature, FLOATS, inputs.queries.device, (), (1,))
    return check_temperature(temperature)


def check_pairs(inputs: Any, ranks: int = 1) -> None:
    """Checks the two sides `a` and `b` of a loss on cosines, and what they have for each pair of rows."""
    a, b = inputs.queries, inputs.positives
    check_floats(a=a, b=b)
    if a.ndim not in (2, 3) or a.shape[-1] == 0:
        raise ValueError(f"a must have shape [N, d] or [G, N, d] with d ≥ 1, got {list(a.shape)}")
    check_shape("b", b, (*a.shape[:-2], ranks * a.shape[-2], a.shape[-1]))
    check_optional("ids", inputs.ids, INDICES, a.device, b.shape[-2:-1], b.shape[:-1])
    check_optional("valid", inputs.valid, (torch.bool,), a.device, b.shape[-2:-1], b.shape[:-1])


class CrossEntropyOp(KernelOp):
    """A loss adds its options, its checks and its formula, and says which `Problem` a call is."""

    inputs_type = Inputs
    autocast = ("queries", "positives", "negatives")

    @abstractmethod
    def problem(self, inputs: Inputs, options: Any) -> Problem: ...

    def make_plan(self, inputs: Inputs, options: Any, request: Request) -> Plan:
        problem = self.problem(inputs, options)
        plan = trusted_kernel_plan(self, BACKENDS["triton"], inputs, options, request)
        plan = plan or FallbackPlan(problem, inputs, request.needs_gradient)
        if not request.traced:
            return plan
        if request.needs_gradient and traced.can_take_gradients_early(problem, inputs, request):
            return traced.EarlyGradients(plan, request)
        return traced.Recomputed(self.make_plan(inputs, options, Request(frozenset())), plan)

    def allocate(self, inputs: Inputs, options: Any, request: Request) -> list[Tensor]:
        problem = self.problem(inputs, options)
        loss = inputs.queries.new_empty(problem.loss_shape, dtype=sum_dtype(inputs.queries))
        if not traced.can_take_gradients_early(problem, inputs, request):
            return [loss]
        needed = [getattr(inputs, name) for name in sorted(request.needs_gradient)]
        return [loss, *(x.new_empty(x.shape) for x in needed)]

    def kernel_plan(self, inputs: Inputs, options: Any, request: Request) -> Plan:
        from .kernel import make_plan

        problem = self.problem(inputs, options)
        has_negatives = problem.n_negatives or problem.pairing not in (Pairing.SEPARATE, Pairing.TARGETS)
        if not (inputs.queries.numel() and has_negatives):  # There is no product to take.
            return FallbackPlan(problem, inputs, request.needs_gradient)
        return make_plan(problem, inputs, request.needs_gradient)

    def variant(self, inputs: Inputs, options: Any) -> tuple[Any, ...]:
        problem = self.problem(inputs, options)
        flags = problem.is_bounded(inputs), problem.smoothing > 0
        return inputs.queries.shape[-1], problem.size_unit, problem.pairing, problem.reduction, *flags

    def sample(self, inputs: Inputs, options: Any, generator: torch.Generator) -> tuple[Inputs, Any]:
        problem, dim = self.problem(inputs, options), inputs.queries.shape[-1]
        groups = (2,) if problem.cosine else ()
        n_rows, n_negatives = (150, 300) if problem.size_unit == 1 else (144, 304)  # Several tiles, the last ragged.
        rows, negatives = (*groups, n_rows), (*groups, n_negatives)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator)

        ids = torch.randint(300, rows, generator=generator)
        if problem.ignore_index is not None:
            ids[::7] = problem.ignore_index
        queries = normal(*rows, dim)
        sample = Inputs(
            queries=queries,
            positives=(0.1 * queries + normal(*rows, dim)) / dim**0.5,
            negatives=normal(*negatives, dim) / dim**0.5,
            temperature=torch.tensor(0.25),
            bias=normal(*negatives),
            positive_log_q=normal(*rows),
            negative_log_q=normal(*negatives),
            ids=ids,
            negative_ids=torch.randint(300, negatives, generator=generator),
            valid=normal(*rows) < 1,
        )
        if "fixed_temperature" in options._fields:
            needs_low_temperature = problem.cosine and not problem.is_bounded(inputs)
            options = options._replace(fixed_temperature=0.035 if needs_low_temperature else 0.25)
        return sample, options
