"""Top-k in PyTorch, a strip of queries against a block of items at a time.

Selection costs more than the product, so it is done in stages. A vectorised maximum gives the best score of
each group of items. The best k items lie in the best k groups, so only those are searched.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..op import Gradients, Plan
from ..precision import sum_dtype
from ..products import THIN_ROWS, Pieces, cut, product, size_unit, uses_onednn
from .inputs import Adjust, Inputs, check_pairs

STRIP_QUERIES = 256
"""The least, so that the small searches of a strip are spread over threads."""
STRIP_SCORES = 3 << 20
"""A strip gets more queries while its scores stay in the last cache."""
BLOCK_SCORES = 7 << 20
"""The allocator reuses blocks of up to 32 MiB, and maps larger ones afresh."""
LARGE_CATALOGUE, THIN_STRIP_QUERIES = BLOCK_SCORES // STRIP_QUERIES, 64
"""More items would take several blocks, each with a search of its own, so they get thinner strips instead."""
MAX_SCORES = 1 << 26
"""The most that are held where `adjust` needs all items at once, or on a GPU."""
MIN_GROUP_SIZE, GROUP_SIZE = 3, 8
MANY_QUERIES = 256
"""From this many, the best groups are found by groups of groups. With fewer, the extra calls cost more."""
MIN_GROUPED_SCORES = 1 << 17
GPU_MIN_GROUPED_SCORES = 1 << 25
"""Fewer scores are searched directly."""


class Block(NamedTuple):
    """Some of the items, and then rows of zeros."""

    items: Tensor
    bias: Tensor | None
    first: int
    n_items: int


class ForwardOnly(Plan):
    def backward(self, inputs: Any, saved: Sequence[Any], grad_outputs: Sequence[Any]) -> Gradients:
        return [None] * len(inputs)


class FallbackPlan(ForwardOnly):
    def __init__(self, inputs: Inputs, k: int, has_adjust: bool) -> None:
        n_queries, n_items, is_cpu = len(inputs.queries), max(len(inputs.items), 1), inputs.queries.is_cpu
        self.k, self.dtype = k, sum_dtype(inputs.queries)  # Half-precision scores would tie and overflow.
        height = max(STRIP_QUERIES, STRIP_SCORES // n_items) if is_cpu else max(n_queries, 1)
        dim = inputs.items.shape[1]
        self.is_rounded = uses_onednn(inputs.queries, max(n_queries, THIN_ROWS) * n_items * max(dim, 1))
        # oneDNN must get a rounded number of items. That takes a copy of them or of the scores, whichever is smaller.
        self.pads_items = self.is_rounded and n_queries > 2 * dim
        self.is_thin = self.pads_items and n_items > LARGE_CATALOGUE
        height = THIN_STRIP_QUERIES if self.is_thin else height
        block_items = max(BLOCK_SCORES // max(1, min(height, n_queries)), 64 * k)
        block_items = min(block_items, n_items) if is_cpu and not has_adjust else n_items
        self.strips = cut(max(n_queries, 1), max(1, min(height, MAX_SCORES // block_items)), self.is_rounded)
        self.blocks = cut(n_items, block_items, self.pads_items, sizes_per_octave=16 if self.is_thin else 8)
        self.least_grouped = MIN_GROUPED_SCORES if is_cpu else GPU_MIN_GROUPED_SCORES

    def forward(self, inputs: Inputs, adjust: Adjust | None = None) -> Sequence[Tensor]:
        check_pairs(inputs)
        if self.is_thin and inputs.bias is not None:
            inputs = _with_bias_as_feature(inputs, self.dtype)
        queries, blocks = inputs.queries.to(self.dtype), self._blocks(inputs)
        if self.strips.number == 1:
            best, indices = self._rank_blocks(queries, blocks, inputs.exclude, inputs.add, adjust, first_query=0)
        else:
            firsts = range(0, len(queries), self.strips.size)
            excludes, adds = (_by_strip(pairs, firsts) for pairs in (inputs.exclude, inputs.add))
            # Small results kept between large blocks of scores would fragment the heap, so they have their places now.
            best = queries.new_empty(len(queries), self.k)
            indices = torch.empty_like(best, dtype=torch.int64)
            for first, exclude, add in zip(firsts, excludes, adds, strict=True):
                rows = slice(first, first + firsts.step)
                best[rows], indices[rows] = self._rank_blocks(queries[rows], blocks, exclude, add, adjust, first)
        return best, indices.masked_fill_(best.isneginf(), -1)

    def _blocks(self, inputs: Inputs) -> list[Block]:
        items, bias, (number, size) = inputs.items.to(self.dtype), inputs.bias, self.blocks
        bias = None if bias is None else bias.to(self.dtype)
        if number == 1 and not self.pads_items:
            return [Block(items, bias, 0, items.shape[0])]
        split = self.blocks.split if self.pads_items else lambda x: x.split(size)
        biases: Sequence[Any] = [None] * number if bias is None else split(bias)
        parts = zip(split(items), biases, range(0, len(items), size), strict=True)
        return [Block(rows, own_bias, first, min(size, len(items) - first)) for rows, own_bias, first in parts]

    def _rank_blocks(
        self, queries: Tensor, blocks: list[Block], exclude: Any, add: Any, adjust: Adjust | None, first_query: int
    ) -> tuple[Tensor, Tensor]:
        if len(blocks) == 1:
            return self._rank(queries, blocks[0], exclude, add, adjust, first_query)
        bests, candidates = [], []
        for block in blocks:
            best, indices = self._rank(queries, block, _in_block(exclude, block), _in_block(add, block), None, 0)
            bests.append(best)
            candidates.append(indices.add_(block.first))
        best, places = torch.cat(bests, 1).topk(self.k)
        return best, torch.cat(candidates, 1).gather(1, places)

    def _scores(self, queries: Tensor, block: Block) -> Tensor:
        if not self.is_rounded:
            return F.linear(queries, block.items, block.bias)
        padded = Pieces(1, self.strips.size).pad(queries)
        if self.is_thin:  # oneDNN repacks its right operand in every call, so that must be the small one.
            return product(block.items, padded.T).T[: queries.shape[0], : block.n_items]
        if self.pads_items:
            return product(padded, block.items.T, block.bias)[: queries.shape[0], : block.n_items]
        rounded = block.n_items - block.n_items % size_unit(block.n_items)
        most = product(padded, block.items[:rounded].T)[: queries.shape[0]]
        scores = torch.cat([most, F.linear(queries, block.items[rounded:])], 1)
        return scores if block.bias is None else scores.add_(block.bias)

    def _rank(
        self, queries: Tensor, block: Block, exclude: Any, add: Any, adjust: Adjust | None, first_query: int
    ) -> tuple[Tensor, Tensor]:
        n_queries, scores = queries.shape[0], self._scores(queries, block)
        if adjust is not None:
            scores = scores.T.contiguous().T
        if add is not None and scores.numel():
            (which, added_items, values), (query_stride, item_stride) = add, scores.stride()
            span = (n_queries - 1) * query_stride + (block.n_items - 1) * item_stride + 1
            starts = (which if added_items.ndim == 1 else which[:, None]).long() * query_stride
            places = starts.add(added_items, alpha=item_stride).flatten()
            scores.as_strided((span,), (1,)).scatter_add_(0, places, values.to(self.dtype).flatten())
        if adjust is not None:
            adjust(scores.T, slice(first_query, first_query + n_queries))
        if exclude is not None:
            scores[exclude] = -math.inf
        k = min(self.k, block.n_items)
        return scores.topk(k) if scores.numel() < self.least_grouped else _select(scores, k)


def _with_bias_as_feature(inputs: Inputs, dtype: torch.dtype) -> Inputs:
    """A product adds a bias only to its columns, and a thin strip has the items as its rows."""
    assert inputs.bias is not None
    items = torch.cat([inputs.items.to(dtype), inputs.bias.to(dtype)[:, None]], 1)
    return inputs._replace(queries=F.pad(inputs.queries, (0, 1), value=1), items=items, bias=None)


def _select(scores: Tensor, k: int, is_sorted: bool = True) -> tuple[Tensor, Tensor]:
    """`scores.topk(k)`. Group g is the items g, g + n_groups, and so on. The few left over are always searched."""
    n_queries, n_items = scores.shape
    is_transposed = scores.stride(1) != 1
    nests = n_queries >= MANY_QUERIES or is_transposed
    group_size = min(n_items // max(2 * k, 1), GROUP_SIZE if nests else math.isqrt(n_items // max(k, 1)))
    if group_size < MIN_GROUP_SIZE:
        return scores.topk(k, sorted=is_sorted)
    n_groups = n_items // group_size
    n_grouped = n_groups * group_size
    grouped = scores[:, :n_grouped].unflatten(1, (group_size, n_groups))
    # The maximum is vectorised only if its result has the layout of the scores.
    maxima = grouped.permute(1, 2, 0).amax(0).T if is_transposed else grouped.amax(1)
    _, groups = _select(maxima, k, is_sorted=False) if nests else maxima.topk(k, sorted=False)

    candidates = (groups[:, None] + torch.arange(0, n_grouped, n_groups, device=scores.device)[:, None]).flatten(1)
    if n_grouped < n_items:
        left_over = torch.arange(n_grouped, n_items, device=scores.device).expand(n_queries, -1)
        candidates = torch.cat([candidates, left_over], 1)
    best, places = scores.gather(1, candidates).topk(k, sorted=is_sorted)
    return best, candidates.gather(1, places)


def _by_strip(pairs: Sequence[Tensor] | None, firsts: range) -> Sequence[Any]:
    """For each strip its pairs, whose queries count from the strip's first."""
    if pairs is None:
        return [None] * len(firsts)
    queries, order = pairs[0].sort(stable=True)
    sizes = torch.bincount(queries // firsts.step, minlength=len(firsts)).tolist()
    strips = zip(firsts, queries.split(sizes), order.split(sizes), strict=True)
    return [(which - first, *(x.index_select(0, taken) for x in pairs[1:])) for first, which, taken in strips]


def _in_block(pairs: Sequence[Tensor] | None, block: Block) -> Any:
    """The pairs with an item in the block, from whose first they then count."""
    if pairs is None:
        return None
    queries, items, *values = pairs
    taken = ((items >= block.first) & (items < block.first + block.n_items)).nonzero(as_tuple=True)
    return queries[taken[0]], items[taken] - block.first, *(x[taken] for x in values)
