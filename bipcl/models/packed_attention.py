"""Self-attention over many short packed sequences on the CPU.

Dense attention would run thousands of tiny padded products. Here the (query, key) pairs are the entries of one
block-diagonal sparse matrix: a sampled product gives the scores, and `embedding_bag` mixes the values.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

import bipcl_kernels as bk
from bipcl_kernels.precision import SAFE_EXPONENT, sum_dtype
from bipcl_kernels.propagate.fallback import hop


class Pairs(NamedTuple):
    """The pattern, in CSR order. It is symmetric: pair `mirrors[p]` is pair p with query and key swapped."""

    offsets: Tensor
    queries: Tensor
    keys: Tensor
    mirrors: Tensor

    @classmethod
    def within(cls, lengths: Tensor) -> "Pairs":
        """All pairs of tokens that share a sequence."""
        owners = torch.repeat_interleave(lengths)
        starts, widths = (lengths.cumsum(0) - lengths)[owners], lengths[owners]
        offsets = F.pad(widths.cumsum(0), (1, 0))
        queries = torch.repeat_interleave(widths)
        keys = (starts - offsets[:-1]).index_select(0, queries) + torch.arange(len(queries))
        mirrors = (offsets[:-1] - starts).index_select(0, keys) + queries
        return cls(offsets.int(), queries.int(), keys.int(), mirrors.int())

    def repeated(self, times: int) -> "Pairs":
        n_tokens, n_pairs = len(self.offsets) - 1, len(self.keys)
        steps = torch.arange(times, dtype=torch.int32)[:, None]
        by_tokens, by_pairs = steps * n_tokens, steps * n_pairs
        offsets = F.pad((self.offsets[1:] + by_pairs).flatten(), (1, 0))
        shifted = (self.queries + by_tokens, self.keys + by_tokens, self.mirrors + by_pairs)
        return Pairs(offsets, *(indices.flatten() for indices in shifted))

    def matrix(self, values: Tensor) -> bk.CsrGraph:
        return bk.CsrGraph(self.offsets, self.keys, values, (len(self.offsets) - 1,) * 2)

    def dots(self, left: Tensor, right: Tensor, scale: float) -> Tensor:
        """scale · left[query] · right[key], for each pair."""
        pattern = self.matrix(left.new_zeros(len(self.keys))).to_torch()
        return torch.sparse.sampled_addmm(pattern, left, right.T, alpha=scale, out=pattern).values()

    def mix(self, weights: Tensor, rows: Tensor) -> Tensor:
        return hop(self.matrix(weights), rows)

    def per_query(self, values: Tensor, reduction: str) -> Tensor:
        """For each pair, the reduction of the values of its query's pairs."""
        return torch.segment_reduce(values, reduction, offsets=self.offsets, unsafe=True).index_select(0, self.queries)


def packed_attention(qkv: Tensor, pairs: Pairs) -> Tensor:
    """[n, 3, heads, e] to [n, heads · e]."""
    return _PackedAttention.apply(qkv, pairs.repeated(qkv.shape[2]))


def _copy_as(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, memory_format=torch.contiguous_format, copy=True)


class _PackedAttention(torch.autograd.Function):
    """Works on rows in the order [heads, n]."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, pairs: Pairs) -> Tensor:
        n_tokens, _, heads, size = qkv.shape
        queries, keys, values = _copy_as(qkv.permute(1, 2, 0, 3), sum_dtype(qkv)).view(3, -1, size)
        weights = pairs.dots(queries, keys, size**-0.5 * math.log2(math.e))
        if weights.abs().max() > SAFE_EXPONENT:
            weights -= pairs.per_query(weights, "max")
        weights /= pairs.per_query(weights.exp2_(), "sum")
        ctx.save_for_backward(queries, keys, values, weights)
        ctx.pairs, ctx.heads = pairs, heads
        mixed = pairs.mix(weights, values).view(heads, n_tokens, size)
        return _copy_as(mixed.transpose(0, 1), qkv.dtype).flatten(1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        queries, keys, values, weights = ctx.saved_tensors
        pairs, size = ctx.pairs, queries.shape[1]
        into_mixed = _copy_as(gradient.unflatten(1, (ctx.heads, size)).transpose(0, 1), queries.dtype)
        rows = into_mixed.view(-1, size)
        into_scores = pairs.dots(rows, values, size**-0.5).mul_(weights)
        into_scores.addcmul_(weights, pairs.per_query(into_scores, "sum"), value=-1)
        gradients = (
            pairs.mix(into_scores, keys),
            pairs.mix(into_scores.index_select(0, pairs.mirrors), queries),
            pairs.mix(weights.index_select(0, pairs.mirrors), rows),
        )
        grad_qkv = gradient.new_empty(len(gradient), 3, ctx.heads, size)
        for place, part in zip(grad_qkv.unbind(1), gradients, strict=True):
            place.copy_(part.view_as(into_mixed).transpose(0, 1))
        return grad_qkv, None
