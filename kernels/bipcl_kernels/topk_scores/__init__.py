"""Each query's best items by dot product, in bounded memory."""

from typing import Any

import torch
from torch import Tensor

from .. import trial
from ..backends import Slower, triton_row_obstacle, trusted_kernel_plan
from ..checks import FLOATS, INDICES, check_count, check_floats, check_optional, check_shape, check_tensor
from ..op import ByAutograd, Plan, Request, is_traced
from ..precision import autocast_inputs, in_autocast, sum_dtype, without_autocast
from ..trial import KernelOp
from . import reference
from .fallback import FallbackPlan
from .inputs import Adjust, Inputs, Options

MIN_KERNEL_SCORES = 1 << 23
"""With fewer, a product and torch's own top-k take less time than the kernels' launches."""


def topk_scores(
    queries: Tensor,
    items: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    exclude: tuple[Tensor, Tensor] | None = None,
    add: tuple[Tensor, Tensor, Tensor] | None = None,
    adjust: Adjust | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns (scores, indices), both [N, min(k, V)], best first. Exact; the scores carry no gradient.

    Scores are summed and returned in fp32 (fp64 for fp64 inputs).
    A query with fewer than k items left has its list filled up with score -inf and index -1.

    Args:
        queries: [N, d].
        items: [V, d].
        k: how many items to return for each query.
        bias: [V], added to each item's score for every query.
        exclude: (query indices [E], item indices [E]), the pairs that must not be returned.
        add: (query indices [E], item indices, values), terms that are added to those pairs' scores. The last two are
            [E], or [E, L] for L terms to each query index. A pair may have several terms.
        adjust: called as `adjust(scores, which)` with the contiguous scores [V, n] of `queries[which]`, for a few
            queries at a time. It may change them in place before the best are chosen. It needs the scores in memory,
            so it takes the fallback. Under `torch.compile` it gets all queries at once.
        backend: "torch", "triton", or None for the fastest that can run.
    """
    if exclude is not None and (not isinstance(exclude, tuple) or len(exclude) != 2):
        raise TypeError("exclude must be a tuple (query indices, item indices)")
    if add is not None and (not isinstance(add, tuple) or len(add) != 3):
        raise TypeError("add must be a tuple (query indices, item indices, values)")
    inputs = Inputs(queries, items, bias, *(exclude or (None, None)), *(add or ()))
    options = Options(k, backend, adjust is not None)
    if any(getattr(x, "requires_grad", False) for x in (queries, items, bias, inputs.added_values)):
        inputs = Inputs._make(x.detach() if isinstance(x, Tensor) else x for x in inputs)
    if is_traced(queries):
        return _traced(inputs, options, adjust)
    if adjust is None and not in_autocast(queries):
        return _eager(inputs, options, None)
    check_tensor("queries", queries, FLOATS, None)
    inputs = autocast_inputs(inputs, OP.autocast)
    with torch.no_grad(), without_autocast(queries):
        return _eager(inputs, options, adjust)


def _eager(inputs: Inputs, options: Options, adjust: Adjust | None) -> tuple[Tensor, Tensor]:
    plan = OP.plan(inputs, options, NO_GRADIENT)
    if isinstance(plan, ByAutograd):
        return _traced(inputs, options, adjust)
    best, indices = plan.forward(inputs) if adjust is None else plan.forward(inputs, adjust)
    return best, indices


def _traced(inputs: Inputs, options: Options, adjust: Adjust | None) -> tuple[Tensor, Tensor]:
    if adjust is None:
        return OP(inputs, options)
    inputs = autocast_inputs(inputs, OP.autocast)
    options = OP.check(inputs, options)
    with without_autocast(inputs.queries):
        return OP.formula(inputs, options, adjust)


def _triton_obstacle(x: Tensor) -> str | None:
    return triton_row_obstacle(x, max_width=512 // x.element_size())


BACKENDS = {"triton": _triton_obstacle}
NO_GRADIENT = Request(frozenset())


class TopkScores(KernelOp):
    name = "topk_scores"
    inputs_type = Inputs
    options_type = Options
    n_outputs = 2
    autocast = ("queries", "items")
    is_capturable = False

    def check(self, inputs: Any, options: Options) -> Options:
        queries, items = inputs.queries, inputs.items
        check_floats(queries=queries, items=items)
        if queries.ndim != 2 or items.ndim != 2 or queries.shape[1] != items.shape[1]:
            shapes = f"{list(queries.shape)} and {list(items.shape)}"
            raise ValueError(f"queries and items must have shapes [N, d] and [V, d], got {shapes}")
        check_optional("bias", inputs.bias, FLOATS, queries.device, items.shape[:1])
        for kind, which, indices in (
            ("excluded", inputs.excluded_queries, inputs.excluded_items),
            ("added", inputs.added_queries, inputs.added_items),
        ):
            if which is not None or indices is not None:
                check_tensor(f"the {kind} queries", which, INDICES, queries.device)
                check_tensor(f"the {kind} items", indices, INDICES, queries.device)
                check_shape(f"the {kind} queries", which, (which.numel(),))
                row = indices.shape[1:2] if kind == "added" else ()
                check_shape(f"the {kind} items", indices, (which.numel(), *row))
        if inputs.added_items is not None:
            check_tensor("the added values", inputs.added_values, FLOATS, queries.device)
            check_shape("the added values", inputs.added_values, inputs.added_items.shape)
        return options._replace(k=check_count("k", options.k, 1))

    def make_plan(self, inputs: Inputs, options: Options, request: Request) -> Plan:
        def obstacle(x: Tensor) -> str | None:
            if options.has_adjust:
                return "`adjust` needs the scores in memory; pass the terms as `add`"
            is_small = len(inputs.queries) * len(inputs.items) < MIN_KERNEL_SCORES
            return _triton_obstacle(x) or (Slower("on few scores the fallback is faster") if is_small else None)

        has_work = inputs.queries.numel() * inputs.items.numel() > 0
        plan = trusted_kernel_plan(self, obstacle, inputs, options, request, has_work)
        return plan or FallbackPlan(inputs, min(options.k, len(inputs.items)), options.has_adjust)

    def allocate(self, inputs: Inputs, options: Options, request: Request) -> list[Tensor]:
        queries = inputs.queries
        shape = (queries.shape[0], torch.sym_min(options.k, inputs.items.shape[0]))
        return [queries.new_empty(shape, dtype=sum_dtype(queries)), queries.new_empty(shape, dtype=torch.int64)]

    def kernel_plan(self, inputs: Inputs, options: Options, request: Request) -> Plan:
        from .kernel import KernelPlan

        return KernelPlan(inputs, min(options.k, len(inputs.items)))

    def variant(self, inputs: Inputs, options: Options) -> tuple[int, bool]:
        has_pairs = any(x is not None and x.numel() for x in (inputs.excluded_items, inputs.added_items))
        return inputs.queries.shape[1], has_pairs

    def sample(self, inputs: Inputs, options: Options, generator: torch.Generator) -> tuple[Inputs, Options]:
        dim, has_pairs = self.variant(inputs, options)
        n_queries, n_items, n_pairs = 9, 2 * trial.STREAMED_ROWS + 500, 300 * has_pairs
        queries, items = (torch.randn(rows, dim, generator=generator) for rows in (n_queries, n_items))
        excluded_queries, added_queries = torch.randint(n_queries, (2, n_pairs), generator=generator)
        excluded_items, added_items = torch.randint(n_items, (2, n_pairs), generator=generator)
        values = torch.randn(n_pairs, generator=generator) * dim**0.5
        bias = torch.randn(n_items, generator=generator)
        sample = Inputs(queries, items, bias, excluded_queries, excluded_items, added_queries, added_items, values)
        return sample, options._replace(k=8)

    def formula(self, inputs: Inputs, options: Options, adjust: Adjust | None = None) -> tuple[Tensor, Tensor]:
        queries, items = (x.to(sum_dtype(x)) for x in (inputs.queries, inputs.items))
        bias = None if inputs.bias is None else inputs.bias.to(queries.dtype)
        return reference.topk_scores(queries, items, options.k, inputs.exclude, adjust, inputs.add, bias)


OP = TopkScores()
