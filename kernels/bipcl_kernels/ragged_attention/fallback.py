"""Ragged attention in PyTorch: short sequences as sparse pairs, and the others in dense buckets."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..op import Gradients, Plan, Request
from ..precision import sum_dtype
from .buckets import Buckets
from .inputs import Inputs, Options, check_offsets
from .pairs import Pairs

MAX_PAIRS_LENGTH = 24
"""Longer sequences are faster as dense products."""


class Division(NamedTuple):
    pairs: Pairs | None
    buckets: Buckets | None


@functools.lru_cache(4)
def divide(bounds: tuple[int, ...], n_tokens: int, heads: int, max_length: int, causal: bool) -> Division:
    """Divides the sequences between the two methods. Backward and a model's other layers find the result cached."""
    offsets = torch.tensor(bounds, device="cpu")
    lengths = check_offsets(offsets, n_tokens, max_length)
    is_short = lengths <= MAX_PAIRS_LENGTH
    pairs = Pairs(offsets, is_short, n_tokens, heads, causal) if (lengths * is_short).any() else None
    if is_short.all():
        return Division(pairs, None)
    long_lengths, order = lengths.topk(len(lengths) - int(is_short.sum()))
    return Division(
        pairs,
        Buckets(offsets[order], long_lengths, long_lengths.tolist(), n_tokens, heads, causal, bounds_are_exact=True),
    )


def _may_read(offsets: Tensor) -> bool:
    return offsets.is_cpu


class FallbackPlan(Plan):
    def __init__(self, inputs: Inputs, options: Options, request: Request) -> None:
        self.n_tokens, self.heads, self.dim = inputs.q.shape
        self.options, self.traced = options, request.traced
        self.dtype = sum_dtype(inputs.q)

    def forward(self, inputs: Inputs) -> Sequence[Tensor | None]:
        pairs, buckets = self._divide(inputs.offsets)
        q, k, v = (self._to_rows(x) for x in (inputs.q, inputs.k, inputs.v))
        out, weights = (torch.zeros_like(q), None) if pairs is None else pairs.forward(q, k, v)
        if buckets is not None:
            buckets.forward(q, k, v, out)
        out = self._from_rows(out, inputs.q)
        if self.traced:  # The kernel's log-sum-exps have a place among the results.
            return out, out.new_zeros((self.heads, self.n_tokens), dtype=torch.float32)
        return out, q, k, v, weights

    def backward(self, inputs: Inputs, saved: Sequence[Any], grad_outputs: Sequence[Tensor]) -> Gradients:
        pairs, buckets = self._divide(inputs.offsets)
        if self.traced:
            q, k, v = (self._to_rows(x) for x in (inputs.q, inputs.k, inputs.v))
            weights: Any = None if pairs is None else pairs.weights(q, k)
        else:
            _, q, k, v, weights = saved
        grad_out = self._to_rows(*grad_outputs)
        if pairs is None:
            gradients = [torch.zeros_like(q) for _ in range(3)]
        else:
            gradients = pairs.backward(q, k, v, weights, grad_out)
        if buckets is not None:
            buckets.backward(q, k, v, grad_out, gradients)
        return *(self._from_rows(gradient, inputs.q) for gradient in gradients), None

    def _divide(self, offsets: Tensor) -> Division:
        max_length, causal = self.options.max_length, self.options.causal
        if _may_read(offsets):
            return divide(tuple(offsets.tolist()), self.n_tokens, self.heads, max_length, causal)
        # A GPU's offsets are not read, so every sequence is padded to `max_length`.
        lengths = offsets.diff()
        torch._assert_async((lengths <= max_length).all(), "a sequence is longer than max_length")
        bounds = [max_length] * len(lengths) if max_length else []
        return Division(
            None, Buckets(offsets[:-1], lengths, bounds, self.n_tokens, self.heads, causal, bounds_are_exact=False)
        )

    def _to_rows(self, x: Tensor) -> Tensor:
        """[heads · tokens + 1, e]. The spare row holds zeros, for padding."""
        rows = x.new_empty((self.heads * self.n_tokens + 1, self.dim), dtype=self.dtype)
        rows[:-1].view(self.heads, self.n_tokens, self.dim).copy_(x.transpose(0, 1))
        rows[-1].zero_()
        return rows

    def _from_rows(self, rows: Tensor, like: Tensor) -> Tensor:
        by_head = rows[:-1].view(self.heads, self.n_tokens, self.dim)
        return like.new_empty(like.shape).copy_(by_head.transpose(0, 1))
