"""Ragged attention in PyTorch.

The CPU takes short sequences as sparse pairs, and the others in dense buckets. A GPU runs the formula, which pads every
sequence to `max_length` and so does not have to wait for the offsets.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import compat
from ..dropout import ByteDropout
from ..nested_autograd import output_and_gradients
from ..op import Gradients, Plan, Request
from ..precision import sum_dtype
from . import reference
from .buckets import MIN_DENSE_LENGTH, Buckets, FullRows
from .dense import Attended, Batch, Chunks, TorchKernel
from .inputs import Inputs, Options, by_formula, check_offsets, incoming_gradients
from .pairs import Kept, Pairs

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
        return Division(None, FullRows(length))
    is_long = lengths > MAX_PAIRS_LENGTH
    if is_long.sum() > (1 - MIN_PAIRS_SHARE) * lengths.count_nonzero():
        is_long = lengths > 0
    pairs = Pairs(offsets, ~is_long, n_tokens, heads, causal) if (lengths * ~is_long).any() else None
    buckets = Buckets(offsets[:-1][is_long], lengths[is_long], n_tokens, causal) if is_long.any() else None
    return Division(pairs, buckets)


def fallback_plan(inputs: Inputs, options: Options, request: Request) -> Plan:
    return DividedPlan(inputs, options, request) if inputs.q.is_cpu else PaddedPlan(options)


class Part(NamedTuple):
    """What one method gives. Its results are 0 for the other method's tokens."""

    out: Tensor
    lse: Tensor | None
    kept: Sequence[Tensor | None]


class DividedPlan(Plan):
    def __init__(self, inputs: Inputs, options: Options, request: Request) -> None:
        self.n_tokens, self.heads, self.dim = inputs.q.shape
        self.options, self.traced = options, request.traced
        self.dtype = sum_dtype(inputs.q)  # In bf16, the backward pass of torch's kernel takes several times as long.
        self.dropout = ByteDropout(options.dropout)
        self.dense = TorchKernel(options.causal) if _suits_torch(options) else Chunks(options.causal, self.dropout)

    def forward(self, inputs: Inputs) -> Sequence[Tensor | None]:
        results = self._attend(inputs)
        return results[:2] if self.traced else results

    def _attend(self, inputs: Inputs) -> list[Any]:
        """The two outputs, then what the pairs keep, then what each bucket keeps."""
        pairs, buckets = self._divide(inputs.offsets)
        parts = [] if pairs is None else [self._attend_pairs(pairs, inputs)]
        parts += [] if buckets is None else [self._attend_buckets(buckets, inputs)]
        out = _total([part.out for part in parts], inputs.q)
        lse = _no_lse(inputs.q)
        for part in parts:
            if part.lse is not None:
                lse += part.lse
        return [out, lse, *(x for part in parts for x in part.kept)]

    def _attend_pairs(self, pairs: Pairs, inputs: Inputs) -> Part:
        q, k, v = map(self._by_head, (inputs.q, inputs.k, inputs.v))
        weights, lse = pairs.softmax(q, k, self.options.return_lse)
        dropped = weights
        if inputs.draws is not None:
            dropped = self.dropout.factors(pairs.own_draws(inputs.draws), self.dtype).mul_(weights)
        out = self._by_token(pairs.mix(dropped, v), inputs.q)
        return Part(out, None if lse is None else lse.view(self.heads, -1), Kept(q, k, v, weights, dropped))

    def _attend_buckets(self, buckets: Buckets | FullRows, inputs: Inputs) -> Part:
        q, k, v = (buckets.pad(x.to(self.dtype)) for x in (inputs.q, inputs.k, inputs.v))
        draws: Sequence[Tensor | None] = [None] * len(q) if inputs.draws is None else buckets.pad(inputs.draws)
        batches = list(map(Batch, q, k, v, draws, buckets.masks(self.dtype)))
        results = [self.dense.forward(batch) for batch in batches]
        out = buckets.unpad([result.out for result in results])
        lse = buckets.unpad([result.lse for result in results]).T if self.options.return_lse else None
        return Part(out, lse, [x for batch, result in zip(batches, results, strict=True) for x in (*batch, *result)])

    def backward(self, inputs: Inputs, saved: Sequence[Any], grad_outputs: Sequence[Any]) -> Gradients:
        pairs, buckets = self._divide(inputs.offsets)
        kept = iter((self._attend(inputs) if self.traced else saved)[2:])
        grad_out, grad_lse = incoming_gradients(inputs, self.options, grad_outputs)
        found = []
        if pairs is not None:
            flat_grad_lse = None if grad_lse is None else grad_lse.flatten()
            gradients = pairs.backward(_take(Kept, kept), self._by_head(grad_out), flat_grad_lse)
            found.append([self._by_token(x, grad_out) for x in gradients])
        if buckets is not None:
            grad_outs = buckets.pad_with_zeros(grad_out.to(self.dtype))
            grad_lses: Sequence[Any] = (
                [None] * len(grad_outs) if grad_lse is None else buckets.pad_with_zeros(grad_lse.T)
            )
            by_bucket = [
                self.dense.backward(_take(Batch, kept), _take(Attended, kept), incoming)
                for incoming in map(Attended, grad_outs, grad_lses)
            ]
            found.append([buckets.unpad(parts) for parts in zip(*by_bucket, strict=True)])
        return *(_total([gradients[which] for gradients in found], grad_out) for which in range(3)), None, None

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

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        out, lse = self._formula(inputs)
        return out.clone(), lse

    def backward(self, inputs: Inputs, saved: Sequence[Tensor], grad_outputs: Sequence[Any]) -> Gradients:
        grad_out, grad_lse = incoming_gradients(inputs, self.options, grad_outputs)

        def weighted_sum(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            out, lse = self._formula(inputs._replace(q=q, k=k, v=v))
            return (out * grad_out).sum() + (0 if grad_lse is None else (lse * grad_lse).sum())

        _, gradients = output_and_gradients(weighted_sum, (inputs.q, inputs.k, inputs.v), 1.0)
        return *gradients, None, None

    def _formula(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        q, k, v, offsets, _ = inputs
        max_length, causal = self.options.max_length, self.options.causal
        compat.assert_on_device((offsets.diff() <= max_length).all(), "a sequence is longer than max_length")
        if _suits_torch(self.options):
            return reference.ragged_attention(q, k, v, offsets, max(max_length, 1), causal=causal), _no_lse(q)
        return by_formula(inputs, self.options)


def _suits_torch(options: Options) -> bool:
    """torch's attention takes no draws, and its log-sum-exps have no gradient."""
    return not options.dropout and not options.return_lse


def _take(kind: Any, tensors: Iterator[Tensor | None]) -> Any:
    """A NamedTuple of the next few tensors."""
    return kind._make(itertools.islice(tensors, len(kind._fields)))


def _total(parts: list[Tensor], like: Tensor) -> Tensor:
    return functools.reduce(Tensor.add_, parts).to(like.dtype) if parts else like.new_zeros(like.shape)


def _no_lse(q: Tensor) -> Tensor:
    """Zeros in the place of the log-sum-exps."""
    return q.new_zeros((q.shape[1], q.shape[0]), dtype=sum_dtype(q))
