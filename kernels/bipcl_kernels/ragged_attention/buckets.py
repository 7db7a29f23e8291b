"""Attention by dense products, for buckets of sequences that are padded to one length. Rows are [heads · tokens, e].

A bucket's scores fit the cache, and backward computes them again.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

BUCKET_SCORES = 1 << 19
GPU_BUCKET_SCORES = 1 << 25


class Bucket(NamedTuple):
    rows: Tensor
    """[sequences · heads, length]: each place's row. Padding has the spare row after the last, which holds zeros."""
    key_bias: Tensor | None
    """[sequences · heads, 1, length]: very negative for padding, if there is any."""


class Buckets:
    def __init__(
        self,
        starts: Tensor,
        lengths: Tensor,
        bounds: list[int],
        n_tokens: int,
        heads: int,
        causal: bool,
        bounds_are_exact: bool,
    ) -> None:
        """`bounds` does not rise, and has for each sequence a length that it does not exceed."""
        self.causal, self.spare_row = causal, heads * n_tokens
        self.buckets = []
        budget = (BUCKET_SCORES if starts.is_cpu else GPU_BUCKET_SCORES) // heads
        head_starts = torch.arange(heads, device=starts.device)[:, None] * n_tokens
        first = 0
        while first < len(bounds):
            length = bounds[first]
            taken = slice(first, first := first + max(1, budget // length**2))
            places = torch.arange(length, device=starts.device)
            is_real = (places < lengths[taken, None, None]).expand(-1, heads, -1).flatten(0, 1)
            rows = (starts[taken, None, None] + head_starts + places).flatten(0, 1).where(is_real, self.spare_row)
            # Under a causal mask no real query sees the padding.
            needs_bias = not causal and not (bounds_are_exact and bounds[taken][-1] == length)
            self.buckets.append(Bucket(rows, torch.where(is_real, 0.0, -1e30)[:, None] if needs_bias else None))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
        """Writes the buckets' rows of `out`. All four have the spare row."""
        for bucket in self.buckets:
            queries, keys, values = (_gather(x, bucket) for x in (q, k, v))
            _scatter(out, bucket, torch.bmm(self._weights(bucket, queries, keys), values))

    def backward(self, q: Tensor, k: Tensor, v: Tensor, grad_out: Tensor, gradients: list[Tensor]) -> None:
        grad_q, grad_k, grad_v = gradients
        scale = q.shape[1] ** -0.5
        for bucket in self.buckets:
            queries, keys, values, incoming = (_gather(x, bucket) for x in (q, k, v, grad_out))
            weights = self._weights(bucket, queries, keys)
            _scatter(grad_v, bucket, torch.bmm(weights.mT, incoming))
            grad_scores = torch.bmm(incoming.mul_(scale), values.mT)
            torch._softmax_backward_data(grad_scores, weights, 2, weights.dtype, grad_input=grad_scores)
            _scatter(grad_q, bucket, torch.bmm(grad_scores, keys))
            _scatter(grad_k, bucket, torch.bmm(grad_scores.mT, queries))

    def _weights(self, bucket: Bucket, queries: Tensor, keys: Tensor) -> Tensor:
        _, length, dim = queries.shape
        scores = torch.bmm(queries * dim**-0.5, keys.mT)
        if self.causal:
            scores += scores.new_full((length, length), -math.inf).triu_(1)
        elif bucket.key_bias is not None:
            scores += bucket.key_bias
        return torch.softmax(scores, 2, out=scores)


def _gather(x: Tensor, bucket: Bucket) -> Tensor:
    return x.index_select(0, bucket.rows.view(-1)).view(*bucket.rows.shape, -1)


def _scatter(x: Tensor, bucket: Bucket, padded: Tensor) -> None:
    x.index_copy_(0, bucket.rows.view(-1), padded.flatten(0, 1))
