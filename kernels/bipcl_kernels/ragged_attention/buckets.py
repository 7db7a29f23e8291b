"""Attention for longer sequences on the CPU: torch's own tiled kernel, on buckets of nearly equal lengths."""

import bisect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import compat

SHORTEST_SHARE = 0.8
"""A bucket's sequences are at least this share of its longest."""
MIN_DENSE_LENGTH = 16
"""In rows shorter than a vector, torch's kernel turns a query of NaN into zeros."""


class Bucket(NamedTuple):
    tokens: Tensor
    """[sequences, length]: each place's token. Padding repeats its sequence's last."""
    is_real: Tensor


class Attended(NamedTuple):
    """A dense batch [sequences, heads, length, e], with what its backward pass needs."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    logsumexp: Tensor | None


def _attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None) -> Attended:
    return Attended(q, k, v, *compat.attention_forward(q, k, v, is_causal=causal, attn_mask=mask))


def _attend_backward(attended: Attended, grad_out: Tensor, causal: bool, mask: Tensor | None) -> Sequence[Tensor]:
    return compat.attention_backward(grad_out, *attended, dropout_p=0.0, is_causal=causal, attn_mask=mask)


def _by_token(dense: Tensor) -> Tensor:
    return dense.transpose(1, 2).flatten(0, 1)


class FullRows:
    """Sequences of one length that fill all tokens are a dense batch as they lie."""

    def __init__(self, length: int, causal: bool) -> None:
        self.length, self.causal = length, causal

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, list[Attended]]:
        attended = _attend(self._dense(q), self._dense(k), self._dense(v), self.causal, None)
        return _by_token(attended.out).data, [attended]  # Autograd restricts outputs that are views; `data` is none.

    def backward(self, kept: Sequence[Attended], grad_out: Tensor) -> list[Tensor]:
        return [_by_token(x) for x in _attend_backward(kept[0], self._dense(grad_out), self.causal, None)]

    def _dense(self, x: Tensor) -> Tensor:
        x = x if x.stride(2) == 1 else x.contiguous()
        return x.unflatten(0, (-1, self.length)).transpose(1, 2)


class Buckets:
    def __init__(self, starts: Tensor, lengths: Tensor, n_tokens: int, causal: bool) -> None:
        self.causal = causal
        self.buckets = _fill_buckets(starts, lengths)
        tokens = torch.cat([bucket.tokens.flatten() for bucket in self.buckets])
        is_real = torch.cat([bucket.is_real.flatten() for bucket in self.buckets])
        # Each token's place when the buckets lie end to end. Those of no bucket have a place of zeros after the last.
        real_places = is_real.nonzero()[:, 0]
        self.places = tokens.new_full((n_tokens,), len(tokens))
        self.places[tokens[real_places]] = real_places

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, list[Attended]]:
        padded = zip(self.buckets, self._pad(q), self._pad(k), self._pad(v), strict=True)
        kept = [_attend(q, k, v, self.causal, self._mask(bucket, q)) for bucket, q, k, v in padded]
        return self._unpad([attended.out for attended in kept]), kept

    def backward(self, kept: Sequence[Attended], grad_out: Tensor) -> list[Tensor]:
        found = []
        for bucket, attended, incoming in zip(self.buckets, kept, self._pad(grad_out), strict=True):
            incoming *= bucket.is_real[:, None, :, None].to(incoming.dtype)
            found.append(_attend_backward(attended, incoming, self.causal, self._mask(bucket, incoming)))
        return [self._unpad(parts) for parts in zip(*found, strict=True)]

    def _mask(self, bucket: Bucket, like: Tensor) -> Tensor | None:
        if self.causal or bucket.is_real.all():  # No real query sees the padding.
            return None
        return torch.where(bucket.is_real, 0.0, -math.inf).to(like.dtype)[:, None, None]

    def _pad(self, x: Tensor) -> list[Any]:
        """From [tokens, heads, e] to [sequences, heads, length, e] for each bucket."""
        rows = x.flatten(1)
        return [
            rows.index_select(0, tokens.flatten()).view(*tokens.shape, *x.shape[1:]).transpose(1, 2)
            for tokens, _ in self.buckets
        ]

    def _unpad(self, parts: Sequence[Tensor]) -> Tensor:
        rows = [_by_token(part) for part in parts]
        return torch.cat([*rows, torch.zeros_like(rows[0][:1])]).index_select(0, self.places)


def _fill_buckets(starts: Tensor, lengths: Tensor) -> list[Bucket]:
    lengths, order = lengths.sort()
    starts, rising = starts[order], lengths.tolist()
    buckets, stop = [], len(rising)
    while stop:
        longest = max(rising[stop - 1], MIN_DENSE_LENGTH)
        first = bisect.bisect_left(rising, SHORTEST_SHARE * longest) if longest > MIN_DENSE_LENGTH else 0
        places, own_lengths = torch.arange(longest, device="cpu"), lengths[first:stop, None]
        buckets.append(Bucket(starts[first:stop, None] + places.minimum(own_lengths - 1), places < own_lengths))
        stop = first
    return buckets
