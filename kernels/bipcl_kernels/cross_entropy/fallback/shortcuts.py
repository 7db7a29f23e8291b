"""Small losses on the CPU, as a few of torch's own autograd operations.

Their time goes to dispatch, and a backward pass in Python cannot keep up with torch's. A shortcut returns None for
values that only the fallback's methods get right, such as a row of zeros.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...op import refuse_second_order
from ...precision import sum_dtype
from ..problem import SMALLEST_NORM, Inputs, Pairing, Problem, check_targets
from .method import exclude_equal_ids

MAX_WORK = 1 << 23
MAX_TWO_WAY_LOGITS = 1 << 15
"""Past this many multiply-adds, or this many logits with a softmax both ways, the methods are faster."""

REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}
cross_entropy: Any = torch._C._nn.cross_entropy_loss
"""`F.cross_entropy` without its Python wrapper, which is a twentieth of a small loss."""


def find_shortcut(problem: Problem, inputs: Inputs, n_logits: int) -> Callable[[Inputs], Tensor | None] | None:
    queries = inputs.queries
    if not queries.is_cpu or not 0 < n_logits * queries.shape[-1] <= MAX_WORK:
        return None
    if (
        problem.n_groups != 1
        or inputs.valid is not None
        or (inputs.negatives is not None and inputs.negatives.ndim > 2)
    ):
        return None
    if problem.cosine:
        is_plain = queries.ndim == 2 and inputs.negatives is None and inputs.ids is None
        if not is_plain or (problem.is_two_way and n_logits > MAX_TWO_WAY_LOGITS):
            return None
    loss = _cosines if problem.cosine else _targets if problem.pairing is Pairing.TARGETS else _sampled
    dtype = sum_dtype(queries)
    is_ready = queries.ndim == 2 and all(x is None or x.dtype in (dtype, torch.int64) for x in inputs)
    return partial(loss, problem) if is_ready else partial(_converted, loss, problem, dtype)


def _converted(loss: Callable[..., Tensor | None], problem: Problem, dtype: torch.dtype, inputs: Any) -> Tensor | None:
    """The loss of inputs that are not yet matrices in fp32 or wider."""
    wide: Any = Inputs._make(x if x is None else x.to(dtype if x.is_floating_point() else torch.int64) for x in inputs)
    rows = {
        name: x.reshape(-1, x.shape[-1]) for name in ("queries", "positives") if (x := getattr(wide, name)) is not None
    }
    values = {name: x.flatten() for name in ("ids", "positive_log_q") if (x := getattr(wide, name)) is not None}
    result = loss(problem, wide._replace(**rows, **values))
    return result if result is None or problem.reduction != "none" else result.view(problem.loss_shape)


def _targets(problem: Problem, inputs: Any) -> Tensor:
    logits = F.linear(inputs.queries, inputs.negatives, inputs.bias)
    reduction = REDUCTIONS[problem.reduction]
    try:
        return cross_entropy(logits, inputs.ids, None, reduction, problem.ignore_index, problem.smoothing)
    except IndexError:
        check_targets(problem, inputs.ids, None)  # Its message is the same at every size.
        raise


def _sampled(problem: Problem, inputs: Any) -> Tensor | None:
    queries, ids, negative_ids = inputs.queries, inputs.ids, inputs.negative_ids
    if ids is not None and (
        check_targets(problem, ids, None) or (negative_ids is not None and negative_ids.min().item() < 0)
    ):
        return None
    if inputs.temperature is not None or problem.temperature != 1:
        queries = queries / (problem.temperature if inputs.temperature is None else inputs.temperature)
    own = (queries * inputs.positives).sum(1, keepdim=True)
    if inputs.positive_log_q is not None:
        own = own - inputs.positive_log_q.unsqueeze(1)
    others = F.linear(queries, inputs.negatives, None if inputs.negative_log_q is None else -inputs.negative_log_q)
    if ids is not None:
        exclude_equal_ids(others.detach(), ids, negative_ids)  # A logit of -inf gets no gradient anyway.
    first = queries.new_zeros(problem.n_rows, dtype=torch.int64)
    return _first_order(cross_entropy(torch.cat([own, others], 1), first, None, REDUCTIONS[problem.reduction]))


def _cosines(problem: Problem, inputs: Any) -> Tensor | None:
    a, b, n_rows = inputs.queries, inputs.positives, problem.n_rows
    partners = torch.arange(n_rows, device=a.device)
    length = problem.temperature**-0.5  # Two rows of this length have their logit as their product.
    if problem.pairing is Pairing.VIEWS:
        a = b = _rescaled(torch.cat([a, b]), length)
        partners = torch.cat([partners + n_rows, partners])
    else:
        a, b = _rescaled(a, length), _rescaled(b, length)
    if a is None or b is None:
        return None

    logits = F.linear(a if inputs.temperature is None else a / inputs.temperature, b)
    if problem.pairing is Pairing.VIEWS:
        logits.detach().fill_diagonal_(-math.inf)
    elif problem.pairing is Pairing.SYMMETRIC:
        logits, partners = torch.cat([logits, logits.T]), torch.cat([partners, partners])
    loss = cross_entropy(logits, partners, None, REDUCTIONS[problem.reduction])
    return _first_order(loss if problem.sum_factor == 1 else loss * problem.sum_factor)


def _rescaled(x: Tensor, length: float) -> Tensor | None:
    """Weight normalisation scales rows to a length in one operation, where `F.normalize` takes twenty."""
    rows, norms = torch._weight_norm_interface(x.contiguous(), x.new_full((x.shape[0], 1), length))
    return rows if norms.min().item() > SMALLEST_NORM else None


def _first_order(loss: Tensor) -> Tensor:
    """A loss refuses `create_graph=True` at every size. Weight normalisation would get it wrong."""
    if loss.grad_fn is not None:
        loss.grad_fn.register_prehook(lambda _: refuse_second_order("This loss"))
    return loss
