"""Ragged attention in PyTorch.

The CPU takes short sequences as sparse pairs, and the others in dense buckets. A GPU runs the formula, which pads every
sequence to `max_length` and so does not have to wait for the offsets.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import compat
from ..nested_autograd import output_and_gradients
from ..op import Gradients, Plan, Request
from ..precision import sum_dtype
from . import reference
from .buckets import MIN_DENSE_LENGTH, Attended, Buckets, FullRows
from .inputs import Inputs, Options, check_offsets
from .pairs import Pairs

MAX_PAIRS_LENGTH = 32
"""Longer sequences are faster as dense products."""
MIN_PAIRS_SHARE = 0.7
"""Fewer short sequences than this go into buckets too, since each method pays for passes over all tokens."""


class Division(NamedTuple):
    pairs: Pairs | None
    buckets: Buckets | FullRows | None


@functools.lru_cache(4)
def divide(bounds: tuple[int, ...], n_tokens: int, heads: int, max_length: int, causal: bool) -> Division:
    """Divides the sequences between the two methods. Backward and a model's other layers find the result cached."""
    offsets = torch.tensor(bounds, device="cpu")
    lengths = check_offsets(offsets, n_tokens, max_length)
    length = n_tokens // max(len(lengths), 1)
    if length >= MIN_DENSE_LENGTH and bounds == tuple(range(0, n_tokens + 1, length)) and bounds[-1] == n_tokens:
        return Division(None, FullRows(length, causal))
    is_long = lengths > MAX_PAIRS_LENGTH
    if is_long.sum() > (1 - MIN_PAIRS_SHARE) * lengths.count_nonzero():
        is_long = lengths > 0
    pairs = Pairs(offsets, ~is_long, n_tokens, heads, causal) if (lengths * ~is_long).any() else None
    buckets = Buckets(offsets[:-1][is_long], lengths[is_long], n_tokens, causal) if is_long.any() else None
    return Division(pairs, buckets)


def fallback_plan(inputs: Inputs, options: Options, request: Request) -> Plan:
    return DividedPlan(inputs, options, request) if inputs.q.is_cpu else PaddedPlan(options)


class DividedPlan(Plan):
    def __init__(self, inputs: Inputs, options: Options, request: Request) -> None:
        self.n_tokens, self.heads, self.dim = inputs.q.shape
        self.options, self.traced = options, request.traced
        self.dtype = sum_dtype(inputs.q)  # In bf16, the backward pass of torch's kernel takes several times as long.

    def forward(self, inputs: Inputs) -> Sequence[Tensor | None]:
        out, *kept = self._attend(inputs)
        return (out, _no_lse(out)) if self.traced else (out, *kept)

    def _attend(self, inputs: Inputs) -> list[Any]:
        """The result, the pairs' q, k, v and weights, and what the buckets keep."""
        pairs, buckets = self._divide(inputs.offsets)
        qkv, outs = (inputs.q, inputs.k, inputs.v), []
        kept: list[Tensor | None] = [None] * 4
        if pairs is not None:
            q, k, v = map(self._by_head, qkv)
            kept = [q, k, v, weights := pairs.weights(q, k)]
            outs.append(self._by_token(pairs.mix(weights, v), inputs.q))
        if buckets is not None:
            out, for_buckets = buckets.forward(*(x.to(self.dtype) for x in qkv))
            outs.append(out)
            kept += itertools.chain(*for_buckets)
        return [_total(outs, inputs.q), *kept]

    def backward(self, inputs: Inputs, saved: Sequence[Any], grad_outputs: Sequence[Tensor]) -> Gradients:
        pairs, buckets = self._divide(inputs.offsets)
        _, q, k, v, weights, *for_buckets = self._attend(inputs) if self.traced else saved
        (grad_out,), found = grad_outputs, []
        if pairs is not None:
            found.append(
                [self._by_token(x, grad_out) for x in pairs.backward(q, k, v, weights, self._by_head(grad_out))]
            )
        if buckets is not None:
            kept = map(Attended._make, zip(*[iter(for_buckets)] * len(Attended._fields), strict=True))
            found.append(buckets.backward(list(kept), grad_out.to(self.dtype)))
        return *(_total([gradients[which] for gradients in found], grad_out) for which in range(3)), None

    def _divide(self, offsets: Tensor) -> Division:
        return divide(tuple(offsets.tolist()), self.n_tokens, self.heads, self.options.max_length, self.options.causal)

    def _by_head(self, x: Tensor) -> Tensor:
        """From [tokens, heads, e] to [heads · tokens, e]."""
        rows = x.new_empty((self.heads, self.n_tokens, self.dim), dtype=self.dtype)
        return rows.copy_(x.transpose(0, 1)).view(-1, self.dim)

    def _by_token(self, rows: Tensor, like: Tensor) -> Tensor:
        return like.new_empty(like.shape).copy_(rows.view(self.heads, self.n_tokens, self.dim).transpose(0, 1))


class PaddedPlan(Plan):
    def __init__(self, options: Options) -> None:
        self.options = options

    def _formula(self, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> Tensor:
        max_length = self.options.max_length
        compat.assert_on_device((offsets.diff() <= max_length).all(), "a sequence is longer than max_length")
        return reference.ragged_attention(q, k, v, offsets, max(max_length, 1), causal=self.options.causal)

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        return self._formula(*inputs).clone(), _no_lse(inputs.q)

    def backward(self, inputs: Inputs, saved: Sequence[Tensor], grad_outputs: Sequence[Tensor]) -> Gradients:
        formula = functools.partial(self._formula, offsets=inputs.offsets)
        _, gradients = output_and_gradients(formula, (inputs.q, inputs.k, inputs.v), *grad_outputs)
        return *gradients, None


def _total(parts: list[Tensor], like: Tensor) -> Tensor:
    """Each method's part is 0 for the other's tokens."""
    return functools.reduce(Tensor.add_, parts).to(like.dtype) if parts else like.new_zeros(like.shape)


def _no_lse(q: Tensor) -> Tensor:
    """The kernel's log-sum-exps have a place among the results that the compiler is promised."""
    return q.new_zeros((q.shape[1], q.shape[0]), dtype=torch.float32)
