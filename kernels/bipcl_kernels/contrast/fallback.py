"""The contrast in PyTorch, a strip of query rows at a time.

A strip holds whole rows of logits, so its softmax is final and the gradients can be taken while it is still
in cache. Forward does that for equal row weights, as a mean or a sum gives: three products in all, none
recomputed. Backward then only scales, or scans again if the weights turn out to differ.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..precision import add_product, product_dtype, sum_dtype
from .problem import SMALLEST_NORM, Problem

STRIP_ELEMENTS = 1 << 20
MIN_STRIP_ROWS = 128  # Thinner strips spend their time on reading keys.
MAX_STRIP_ELEMENTS = 1 << 24
SAFE_EXPONENT = 40  # Base-2 logits within ±this need no shift by the row's maximum.


def forward(queries: Tensor, keys: Tensor, problem: Problem, training: bool) -> tuple[Tensor | None, ...]:
    """Returns the losses, then what `backward` takes."""
    losses, grad_queries, grad_keys = _scan(queries, keys, problem, 1.0 if training else None)
    return losses, queries, keys, grad_queries, grad_keys


def backward(
    grad_losses: Tensor,
    problem: Problem,
    queries: Tensor,
    keys: Tensor,
    grad_queries: Tensor,
    grad_keys: Tensor,
) -> tuple[Tensor | None, ...]:
    if grad_losses.shape[1] == 0:
        return grad_queries, grad_keys
    if grad_losses.stride(1) == 0 or grad_losses.shape[1] == 1:
        weight = grad_losses[:, :1, None]
        return grad_queries * weight, grad_keys * weight
    return _scan(queries, keys, problem, grad_losses[:, :, None])[1:]


def _scan(
    queries: Tensor, keys: Tensor, problem: Problem, weights: Tensor | float | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The losses and, given `weights`, the gradients of Σ weights · losses."""
    work, wide = product_dtype(queries), sum_dtype(queries)
    n_groups, n_queries, _ = queries.shape
    queries, keys = queries.to(wide), keys.to(wide)
    if problem.normalize:
        queries, query_scale = _unit_rows(queries, problem.valid)
        keys, key_scale = _unit_rows(keys, problem.valid)
    scale = math.log2(math.e) / problem.temperature
    positives, negatives = keys[:, :n_queries], keys[:, problem.first_negative :].to(work)
    scaled_queries = queries * scale
    own = (scaled_queries * positives).sum(2, keepdim=True)
    needs_shift = not (problem.normalize and scale <= SAFE_EXPONENT)
    if negatives.shape[1] == 0:
        own, needs_shift = torch.zeros_like(own), False

    # `own` is the positive's logit less the shift; `rest` is the negatives' mass after the same shift.
    rest = torch.empty_like(own)
    if weights is not None:
        weights = own.new_full((), 1 / problem.temperature) * weights
        weights = (
            weights.expand_as(own) if problem.valid is None else weights * problem.valid[:, :n_queries, None]
        )
        pull, grad_keys = torch.empty_like(queries), torch.zeros_like(keys)
    for groups, rows, buffer in _strips(n_groups, n_queries, negatives):
        strip = torch.bmm(scaled_queries[groups, rows].to(work), negatives[groups].mT, out=buffer)
        _mask(strip, groups, rows, problem)
        own_rows = own[groups, rows]
        if needs_shift:
            shift = torch.maximum(strip.amax(2, keepdim=True), own_rows.to(work))
            strip -= shift
            own_rows -= shift
        rest[groups, rows] = strip.exp2_().sum(2, keepdim=True)
        if weights is not None:
            share = weights[groups, rows] / (rest[groups, rows] + own_rows.exp2())
            pull[groups, rows] = torch.bmm(strip, negatives[groups])
            shared_queries = (queries[groups, rows] * share).to(work)
            add_product(grad_keys[groups, problem.first_negative :], strip.mT, shared_queries)

    losses = F.softplus(rest.log().sub_(own, alpha=math.log(2))).squeeze(2)
    if problem.valid is not None:
        losses *= problem.valid[:, :n_queries]
    if weights is None:
        return losses, None, None
    share = weights / (rest + own.exp2())
    grad_queries = pull.addcmul_(rest, positives, value=-1).mul_(share)
    grad_keys[:, :n_queries].addcmul_(rest * share, queries, value=-1)
    if problem.normalize:
        _through_unit_rows(grad_queries, queries, query_scale)
        _through_unit_rows(grad_keys, keys, key_scale)
    return losses, grad_queries, grad_keys


def _strips(n_groups: int, n_queries: int, negatives: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each strip's groups, its rows, and room for its logits. Small groups share a strip."""
    width = negatives.shape[1]
    height = max(STRIP_ELEMENTS // max(width, 1), min(MIN_STRIP_ROWS, MAX_STRIP_ELEMENTS // max(width, 1)), 1)
    row_step = max(1, min(height, n_queries))
    group_step = max(1, min(STRIP_ELEMENTS // max(row_step * width, 1), n_groups))
    room = negatives.new_empty(group_step * row_step * width)
    for group in range(0, n_groups, group_step):
        for row in range(0, n_queries, row_step):
            shape = (min(group_step, n_groups - group), min(row_step, n_queries - row), width)
            yield (
                slice(group, group + shape[0]),
                slice(row, row + shape[1]),
                room[: math.prod(shape)].view(shape),
            )


def _mask(strip: Tensor, groups: slice, rows: slice, problem: Problem) -> None:
    """Sets the logits of keys that are no negatives to -inf. They are few, so they are found and written singly."""
    if problem.ids is None:
        strip.diagonal(rows.start - problem.first_negative, 1, 2).fill_(-math.inf)
    else:
        own_ids, key_ids = problem.ids[groups, rows], problem.ids[groups, problem.first_negative :]
        group, column = torch.isin(key_ids, own_ids).nonzero(as_tuple=True)
        hit, row = (own_ids[group] == key_ids[group, column, None]).nonzero(as_tuple=True)
        strip[group[hit], row, column[hit]] = -math.inf
    if problem.valid is not None:
        group, column = (~problem.valid[groups, problem.first_negative :]).nonzero(as_tuple=True)
        strip[group, :, column] = -math.inf


def _unit_rows(x: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor]:
    """The rows at unit length, and the factor that took them there. Invalid rows become zero."""
    if valid is not None:
        x = x.clone().index_put_((~valid[:, : x.shape[1]],), x.new_zeros(()))
    norm = torch.linalg.vector_norm(x, dim=2, keepdim=True)
    factor = torch.threshold_(norm, SMALLEST_NORM, math.inf).reciprocal_()
    return x * factor, factor


def _through_unit_rows(gradient: Tensor, units: Tensor, factor: Tensor) -> None:
    """Turns the gradient of the unit rows into that of the rows, in place."""
    gradient.addcmul_(units, (gradient * units).sum(2, keepdim=True), value=-1).mul_(factor)
