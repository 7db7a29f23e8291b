"""The contrast in PyTorch: a strip of queries at a time, against a cache-sized tile of keys at a time.

A strip's tiles are kept until its softmax is final, so the gradients need no recomputed logits. Forward takes
them for equal row weights, as a mean or a sum gives: three products in all. Backward then only scales, or scans
again if the weights turn out to differ. Tiles are [groups, keys, queries], the layout that multiplies fastest.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..precision import product_dtype, sum_dtype
from ..products import add_product, product
from .problem import SMALLEST_NORM, Problem

SMALL_ELEMENTS = 1 << 18
TILE_ELEMENTS = 1 << 20
STRIP_QUERIES = 512
MAX_STRIP_ELEMENTS = 1 << 25
GPU_ELEMENTS = 1 << 26
"""A GPU pays for launches, so there a strip is one large tile."""


def forward(queries: Tensor, keys: Tensor, problem: Problem, training: bool) -> tuple[Tensor, ...]:
    """Returns the losses and, if `training`, what `backward` takes."""
    return _scan(queries, keys, problem, training)


def allocate(queries: Tensor, keys: Tensor, problem: Problem) -> list[Tensor]:
    return [x.new_empty(x.shape, dtype=sum_dtype(x)) for x in (queries, keys)]


def backward(
    grad_losses: Tensor, problem: Problem, queries: Tensor, keys: Tensor, grad_queries: Tensor, grad_keys: Tensor
) -> tuple[Tensor, ...]:
    if grad_losses.shape[1] == 0:
        return grad_queries.clone(), grad_keys.clone()
    if grad_losses.stride(1) == 0 or grad_losses.shape[1] == 1:
        weight = grad_losses[:, :1, None]
        return grad_queries * weight, grad_keys * weight
    return _scan(queries, keys, problem, True, grad_losses)[1:]


def _scan(
    queries: Tensor, keys: Tensor, problem: Problem, training: bool, weights: Tensor | None = None
) -> tuple[Tensor, ...]:
    """The losses and, if `training`, the gradients of their sum under `weights`."""
    work, wide, n_queries = product_dtype(queries), sum_dtype(queries), queries.shape[1]
    if problem.normalize:
        units, factor = _unit_rows(queries, keys, problem.valid, wide)
        queries, keys = units.split_with_sizes([n_queries, keys.shape[1]], dim=1)
    valid = None if problem.valid is None else problem.valid[:, :n_queries]
    if valid is not None:
        weights = valid if weights is None else weights * valid

    small = SMALL_ELEMENTS if queries.is_cpu else GPU_ELEMENTS
    in_batch = problem.ids is None and problem.first_negative == 0
    solve = _at_once if in_batch and 0 < len(keys) * n_queries * keys.shape[1] <= small else _by_strips
    losses, gradients = solve(queries, keys, problem, training, weights, work)
    if gradients and problem.normalize:
        joined = torch.cat(gradients, dim=1).to(wide)
        joined.addcmul_(units, torch.linalg.vecdot(joined, units)[:, :, None], value=-1).mul_(factor)
        gradients = joined.split_with_sizes([n_queries, keys.shape[1]], dim=1)
    return (losses if valid is None else losses.mul_(valid)), *gradients


def _at_once(
    queries: Tensor, keys: Tensor, problem: Problem, training: bool, weights: Tensor | None, work: torch.dtype
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """For in-batch problems so small that the number of calls decides the time."""
    wide, queries, keys = sum_dtype(queries), queries.to(work), keys.to(work)
    logits = torch.bmm(queries, keys.mT).div_(problem.temperature)
    if problem.valid is not None:
        logits += torch.where(problem.valid, 0, -1e30).to(work)[:, None]
    logits = torch.log_softmax(logits, 2, out=logits)
    own = logits.diagonal(0, 1, 2)
    losses = own.neg().to(wide)
    if not training:
        return losses, ()
    missed = own.expm1()  # Subtracting 1 from a probability near 1 would leave only rounding error.
    logits.mul_(math.log2(math.e)).exp2_()
    own.copy_(missed)
    logits *= 1 / problem.temperature if weights is None else (weights / problem.temperature).to(work)[:, :, None]
    return losses, (torch.bmm(logits, keys), torch.bmm(logits.mT, queries))


def _by_strips(
    queries: Tensor, keys: Tensor, problem: Problem, training: bool, weights: Tensor | None, work: torch.dtype
) -> tuple[Tensor, tuple[Tensor, ...]]:
    wide, n_queries = sum_dtype(queries), queries.shape[1]
    queries, positives = queries.to(wide), keys[:, :n_queries].to(wide)
    losses = queries.new_empty(queries.shape[:2])
    gradients = (torch.empty_like(queries), torch.zeros_like(keys, dtype=wide)) if training else ()
    strip = _Strip(keys[:, problem.first_negative :].to(work), n_queries, problem, training)
    for groups, rows in strip.cuts:
        own_queries, own_keys = queries[groups, rows], positives[groups, rows]
        own, rest, pull = strip.softmax(own_queries, own_keys, groups, rows)
        losses[groups, rows] = F.softplus(rest.log().sub_(own, alpha=math.log(2)))
        if gradients and pull is not None:
            grad_queries, grad_keys = gradients
            share = own.exp2_().add_(rest).mul_(problem.temperature).reciprocal_()
            share = (share if weights is None else share.mul_(weights[groups, rows]))[:, :, None]
            rest, shared_queries = rest[:, :, None], own_queries * share
            torch.addcmul(pull, rest, own_keys, value=-1, out=grad_queries[groups, rows]).mul_(share)
            strip.push(shared_queries, grad_keys[groups, problem.first_negative :])
            grad_keys[groups, rows].addcmul_(rest, shared_queries, value=-1)
    return losses, gradients


class _Strip:
    """Holds the exponentiated logits of the current strip. Small groups share a strip."""

    def __init__(self, negatives: Tensor, n_queries: int, problem: Problem, training: bool) -> None:
        self.negatives, self.problem, self.training = negatives, problem, training
        self.scale = math.log2(math.e) / problem.temperature
        self.tiles: list[tuple[int, Tensor, Tensor | None]] = []  # First key, exponentials, and their shift.

        n_groups, width = len(negatives), max(negatives.shape[1], 1)
        tile, strip = (TILE_ELEMENTS, MAX_STRIP_ELEMENTS) if negatives.is_cpu else (GPU_ELEMENTS, GPU_ELEMENTS)
        self.height = max(1, min(n_queries, max(STRIP_QUERIES, tile // width), strip // width))
        self.depth = max(1, min(n_groups, tile // (self.height * width)))
        self.tile_keys = max(1, tile // self.height)
        kept_keys = width if training else min(width, self.tile_keys)
        self.room = negatives.new_empty(self.depth * self.height * kept_keys)
        self.cuts = [
            (slice(group, group + self.depth), slice(row, min(row + self.height, n_queries)))
            for group in range(0, n_groups, self.depth)
            for row in range(0, n_queries, self.height)
        ]
        # Transposing the keys pays when several strips use them.
        parts = [keys.mT for keys in negatives.split(self.tile_keys, dim=1)]
        self.transposed = [part.contiguous() for part in parts] if training and n_queries > self.height else parts

    def softmax(
        self, queries: Tensor, positives: Tensor, groups: slice, rows: slice
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """After a common shift: the positive's base-2 logit, the negatives' mass Σ e, and their pull Σ e · key."""
        negatives, scaled = self.negatives[groups], queries * self.scale
        own = (scaled * positives).sum(2)
        if negatives.shape[1] == 0:
            return torch.zeros_like(own), torch.zeros_like(own), torch.zeros_like(queries)
        scaled, rest, pull = scaled.to(negatives.dtype).mT, torch.zeros_like(own), None
        shift = None if self.problem.is_bounded else own.to(negatives.dtype)[:, None]
        self.tiles.clear()
        for start, transposed in zip(range(0, negatives.shape[1], self.tile_keys), self.transposed, strict=True):
            keys = negatives[:, start : start + self.tile_keys]
            shape, offset = (*keys.shape[:2], own.shape[1]), start * own.numel() if self.training else 0
            tile = product(keys, scaled, out=self.room[offset : offset + math.prod(shape)].view(shape))
            _mask(tile, groups, rows, self.problem.first_negative + start, self.problem)
            if shift is not None:
                previous, shift = shift, torch.maximum(shift, tile.amax(1, keepdim=True))
                tile -= shift
                if start:
                    decay = _ratio(previous, shift, own.dtype)
                    rest, pull = rest * decay[:, 0], None if pull is None else pull * decay
            rest += tile.exp2_().sum(1)
            if self.training:
                pull = add_product(pull, transposed[groups], tile, own.dtype)
                self.tiles.append((start, tile, shift))
        self.shift = shift
        return own if shift is None else own - shift[:, 0], rest, None if pull is None else pull.mT.to(own.dtype)

    def push(self, queries: Tensor, grad_negatives: Tensor) -> None:
        """Adds Σ e · query to each negative's gradient."""
        narrow = queries.to(self.negatives.dtype)
        for start, tile, shift in self.tiles:
            factors = narrow
            if shift is not None and self.shift is not None and shift is not self.shift:
                factors = (queries * _ratio(shift, self.shift, queries.dtype).mT).to(tile.dtype)
            add_product(grad_negatives[:, start : start + self.tile_keys], tile, factors, queries.dtype)


def _ratio(old_shift: Tensor, new_shift: Tensor, dtype: torch.dtype) -> Tensor:
    return (old_shift.to(dtype) - new_shift).exp2_()


def _mask(tile: Tensor, groups: slice, rows: slice, first_key: int, problem: Problem) -> None:
    """Sets the logits of keys that are no negatives to -inf. They are few, so they are found and written singly."""
    keys = slice(first_key, first_key + tile.shape[1])
    if problem.ids is None:
        tile.diagonal(first_key - rows.start, 1, 2).fill_(-math.inf)
    else:
        own_ids, key_ids = problem.ids[groups, rows], problem.ids[groups, keys].contiguous()
        ordered = own_ids.sort().values
        nearest = ordered.gather(1, torch.searchsorted(ordered, key_ids).clamp_(max=tile.shape[2] - 1))
        group, key = (nearest == key_ids).nonzero(as_tuple=True)
        hit, query = (own_ids[group] == key_ids[group, key, None]).nonzero(as_tuple=True)
        tile[group[hit], key[hit], query] = -math.inf
    if problem.valid is not None:
        tile[(~problem.valid[groups, keys]).nonzero(as_tuple=True)] = -math.inf


def _unit_rows(queries: Tensor, keys: Tensor, valid: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The queries, then the keys, at unit length, and the factor that took them there. Invalid rows become zero."""
    rows = torch.cat([queries, keys], dim=1).to(dtype)
    if valid is not None:
        rows[torch.cat([valid[:, : queries.shape[1]], valid], dim=1).logical_not_().nonzero(as_tuple=True)] = 0
    factor = torch.threshold_(torch.linalg.vector_norm(rows, dim=2, keepdim=True), SMALLEST_NORM, math.inf)
    return rows.mul_(factor.reciprocal_()), factor
