"""Queries against keys: a strip of queries at a time, against a tile of keys at a time.

A strip's exponentials are kept until its softmax is final, so the gradients need no recomputed logits: three products
in all. Padding that fills a strip has weight 0, and padding that fills a tile is left out.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...precision import LOG2_E, cast, is_bounded, sum_dtype
from ...products import WORK_PER_COPY, add_product, cut, product, uses_onednn
from ..reference import without_padding
from .softmax import IdMask, OnlineSoftmax, longest, positive_logits

TILE_ELEMENTS = 1 << 20
STRIP_QUERIES = 512
STRIP_ELEMENTS = 1 << 25
GPU_ELEMENTS = 1 << 26
"""A GPU pays for launches, so there a strip is one large tile."""
SKIPS_PADDING = True
"""Whether the CPU takes out the queries that are not valid before it multiplies."""


class Queries(NamedTuple):
    rows: Tensor
    positives: Tensor
    """Both [N, d]."""
    positive_bias: Tensor | None = None
    ids: Tensor | None = None
    """Without them, every key counts."""
    valid: Tensor | None = None
    """Other queries have loss 0 and give no gradient, whatever they hold."""


class Keys(NamedTuple):
    rows: Tensor
    """[M, d]."""
    bias: Tensor | None = None
    ids: Tensor | None = None
    """Without them, a key's id is its position."""
    needs_gradient: bool = True
    bias_needs_gradient: bool = False
    with_positive: bool = True
    """Whether the positive's logit joins the keys' in the log-sum-exp."""


class Result(NamedTuple):
    """The losses [N], and then the gradients of their weighted sum."""

    losses: Tensor
    queries: Any = None
    positives: Any = None
    positive_bias: Any = None
    keys: Any = None
    key_bias: Any = None


PER_QUERY = ("losses", "queries", "positives", "positive_bias")


def one_way(queries: Queries, keys: Keys, scale: Any, weights: Any, *, are_units: bool, work: torch.dtype) -> Result:
    """`weights` is a number, a tensor that broadcasts to [N], or None for no gradients.

    `scale` is a number, or on a GPU a tensor. `are_units` tells that no row is longer than 1. Products are taken in
    `work`.
    """
    valid, n_queries = queries.valid, queries.rows.shape[0]
    if weights is not None:
        weights = queries.rows.new_ones(n_queries, dtype=sum_dtype(queries.rows)).mul_(weights)
    if valid is None:
        return _Walk(queries, keys, scale, weights, are_units, work).run()

    if SKIPS_PADDING and valid.is_cpu and len(taken := valid.nonzero()[:, 0]):
        compact = Queries._make(x if x is None else x.index_select(0, taken) for x in queries._replace(valid=None))
        weights = None if weights is None else weights.index_select(0, taken)
        result = _Walk(compact, keys, scale, weights, are_units, work).run()
        found = {name: x for name in PER_QUERY if (x := getattr(result, name)) is not None}
        spread = {name: x.new_zeros(n_queries, *x.shape[1:]).index_copy_(0, taken, x) for name, x in found.items()}
        return result._replace(**spread)

    zeroed = Queries(
        rows=without_padding(queries.rows, valid),
        positives=without_padding(queries.positives, valid),
        positive_bias=None if queries.positive_bias is None else queries.positive_bias.where(valid, 0),
        ids=queries.ids,
    )
    weights = None if weights is None else weights.where(valid, 0)
    result = _Walk(zeroed, keys, scale, weights, are_units, work).run()
    grad_queries = None if weights is None else without_padding(result.queries, valid)  # A key may hold NaN.
    return result._replace(losses=result.losses.where(valid, 0), queries=grad_queries)


class _Tile:
    """A block of keys, with its share of the current strip and its gradients so far."""

    def __init__(self, keys: Tensor, bias: Tensor | None, ids: Tensor | None, first: int, count: int) -> None:
        self.keys, self.bias = keys, bias
        self.first, self.count = first, count
        """Where it begins, and how many of its keys are no padding."""
        self.id_mask = None if ids is None else IdMask(ids)
        self.exponentials: Any = None
        self.shift: Tensor | None = None
        self.grad_keys: Any = None
        self.grad_bias: Any = None

    def logits(self, scaled_queries: Tensor, query_ids: Tensor | None) -> Tensor:
        self.exponentials = None  # The product below then reuses the last strip's memory while it is in the cache.
        logits = product(scaled_queries, self.keys.T, self.bias)
        if self.count < logits.shape[1]:
            logits[:, self.count :] = -math.inf
        if query_ids is not None and self.id_mask is not None:
            self.id_mask.apply(logits, query_ids)
        elif query_ids is not None:  # A query's id names one key, which is in this tile or not.
            columns = query_ids - self.first
            places = torch.arange(len(columns), device=columns.device), columns.clamp(0, self.count - 1)
            logits[places] = logits[places].masked_fill_(places[1] == columns, -math.inf)
        return logits


class _Walk:
    """One pass over the logits of queries that are all valid. `weights` is [N] or None."""

    def __init__(
        self, queries: Queries, keys: Keys, scale: Any, weights: Any, are_units: bool, work: torch.dtype
    ) -> None:
        (n_queries, dim), n_keys = queries.rows.shape, keys.rows.shape[0]
        self.wide, self.work = sum_dtype(queries.rows), work
        self.keys, self.scale, self.weights = keys, scale, weights
        self.queries, self.positives = cast(queries.rows, self.wide), cast(queries.positives, self.wide)
        self.query_ids = None if queries.ids is None else queries.ids.long()

        is_rounded = uses_onednn(keys.rows)
        tile, strip = (TILE_ELEMENTS, STRIP_ELEMENTS) if keys.rows.is_cpu else (GPU_ELEMENTS, GPU_ELEMENTS)
        self.strips = cut(n_queries, max(1, min(max(STRIP_QUERIES, tile // n_keys), strip // n_keys)), is_rounded)
        columns = cut(n_keys, max(1, tile >> (self.strips.size - 1).bit_length()), is_rounded)
        # The keys' gradient multiplies faster as [d, keys]. For few queries, turning it back costs more.
        if self.work == self.wide:
            self.sums_transposed = n_queries > dim or dim < WORK_PER_COPY
        else:
            self.sums_transposed = n_queries > 4 * dim

        key_bias, positive_bias = _centred(keys.bias, queries.positive_bias, self.wide, n_queries)
        self.scaled = (self.queries * (scale * LOG2_E)).to(self.work)
        self.own = positive_logits(self.scaled, self.positives, positive_bias, self.wide)
        self.is_bounded = self._is_bounded(are_units)

        parts = zip(
            columns.split(cast(keys.rows, self.work)),
            columns.split(None if key_bias is None else cast(key_bias, self.work)),
            columns.split(keys.ids, value=-1),
            range(0, n_keys, columns.size),
            strict=True,
        )
        self.tiles = [_Tile(*part, count=min(columns.size, n_keys - part[-1])) for part in parts]

    def _is_bounded(self, are_units: bool) -> bool:
        """Only the CPU can afford to ask. No key's bias is above 0."""
        if not self.own.is_cpu:
            return False
        longest_product = 1.0 if are_units else longest(self.queries) * longest(self.keys.rows)
        return is_bounded(longest_product * self.scale * LOG2_E, *map(float, torch.aminmax(self.own)))

    def run(self) -> Result:
        n_queries, weights = self.own.shape[0], None if self.weights is None else self.weights.unsqueeze(1)
        strips = map(self.strips.split, (self.queries, self.scaled, self.own, self.query_ids, weights))
        found = [self._strip(*strip) for strip in zip(*strips, strict=True)]
        losses, *gradients = (_joined(parts, n_queries) for parts in zip(*found, strict=True))
        if not gradients:
            return Result(losses.squeeze(1))

        grad_queries, grad_own = gradients
        grad_product = grad_own * self.scale
        n_keys, keys = self.keys.rows.shape[0], self.keys
        return Result(
            losses=losses.squeeze(1),
            queries=grad_queries.addcmul_(grad_product, self.positives),
            positives=self.queries * grad_product,
            positive_bias=grad_own.squeeze(1),
            keys=self._key_gradients(n_keys) if keys.needs_gradient else None,
            key_bias=_joined([tile.grad_bias[0] for tile in self.tiles], n_keys) if keys.bias_needs_gradient else None,
        )

    def _strip(self, queries: Tensor, scaled: Tensor, own: Tensor, ids: Tensor | None, weights: Any) -> list[Tensor]:
        """The losses and, given weights, the gradients for the queries through their keys and for `own`."""
        softmax = OnlineSoftmax(own, self.is_bounded, self.work)
        key_mix = None  # Σ exponential · key
        for tile in self.tiles:
            logits = tile.logits(scaled, ids)
            if softmax.shift is not None:
                decay = softmax.raise_shift(logits)
                key_mix = None if key_mix is None else key_mix.mul_(decay)
                logits -= cast(softmax.shift, self.work)
            softmax.add(logits.exp2_())
            if weights is not None:
                key_mix = add_product(key_mix, logits, tile.keys, self.wide)
                tile.exponentials, tile.shift = logits, softmax.shift

        losses = softmax.losses(self.keys.with_positive)
        if key_mix is None:
            return [losses]
        shares = softmax.shares(weights)
        self._add_to_keys(queries, shares.negatives, softmax.shift)
        return [losses, key_mix.mul_(shares.negatives * self.scale), shares.positive]

    def _add_to_keys(self, queries: Tensor, final_share: Tensor, final_shift: Any) -> None:
        """Adds Σ_i gradient_ij · query_i to each key's gradient, and Σ_i gradient_ij to its bias's."""
        queries = queries * self.scale
        if self.sums_transposed:
            queries = queries.T.contiguous().T
        for tile in self.tiles:
            share = final_share if tile.shift is final_shift else (tile.shift - final_shift).exp2_() * final_share
            if self.keys.needs_gradient:
                weighted = cast(queries * share, self.work)
                left, right = (
                    (weighted.T, tile.exponentials) if self.sums_transposed else (tile.exponentials.T, weighted)
                )
                tile.grad_keys = add_product(tile.grad_keys, left, right, self.wide)
            if self.keys.bias_needs_gradient:
                tile.grad_bias = add_product(tile.grad_bias, cast(share.T, self.work), tile.exponentials, self.wide)

    def _key_gradients(self, n_keys: int) -> Tensor:
        if not self.sums_transposed:
            return _joined([tile.grad_keys for tile in self.tiles], n_keys)
        gradient = self.queries.new_empty(n_keys, self.queries.shape[1])
        for tile in self.tiles:
            tile.exponentials = None
            gradient[tile.first : tile.first + tile.count] = tile.grad_keys.T[: tile.count]
        return gradient


def _centred(
    key_bias: Tensor | None, positive_bias: Tensor | None, dtype: torch.dtype, n_queries: int
) -> tuple[Tensor | None, Tensor | None]:
    """Both in base 2, less the keys' largest. That changes no loss, and a large bias would swamp a bf16 product."""
    positive_bias = None if positive_bias is None else cast(positive_bias, dtype) * LOG2_E
    if key_bias is None:
        return None, positive_bias
    key_bias = cast(key_bias, dtype) * LOG2_E
    largest = key_bias.max().nan_to_num_(neginf=0.0)
    return key_bias.sub_(largest), (-largest).expand(n_queries) if positive_bias is None else positive_bias - largest


def _joined(parts: Any, count: int) -> Tensor:
    whole = parts[0] if len(parts) == 1 else torch.cat(parts)
    return whole if whole.shape[0] == count else whole[:count]
