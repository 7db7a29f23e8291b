"""Lays packed tokens out as dense batches [sequences, heads, length, ...] of nearly equal lengths, and back."""

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

SHORTEST_SHARE = 0.8
"""A bucket's sequences are at least this share of its longest."""
MIN_DENSE_LENGTH = 16
"""In rows shorter than a vector, torch's kernel turns a query of NaN into zeros."""


class Bucket(NamedTuple):
    tokens: Tensor
    """[sequences, length]: each place's token. Padding repeats its sequence's last."""
    is_real: Tensor


def _by_token(dense: Tensor) -> Tensor:
    return dense.transpose(1, 2).flatten(0, 1)


class FullRows:
    """Sequences of one length that fill all tokens are one dense batch as they lie."""

    def __init__(self, length: int) -> None:
        self.length = length

    def masks(self, dtype: torch.dtype) -> list[Tensor | None]:
        return [None]

    def pad(self, x: Tensor) -> list[Tensor]:
        x = x if x.stride(-1) == 1 else x.contiguous()
        return [x.unflatten(0, (-1, self.length)).transpose(1, 2)]

    pad_with_zeros = pad

    def unpad(self, parts: Sequence[Tensor]) -> Tensor:
        return _by_token(parts[0]).data  # Autograd restricts outputs that are views; `data` is none.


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

    def masks(self, dtype: torch.dtype) -> list[Tensor | None]:
        """For each bucket, what hides its padding from the real queries. Causal ones never see it."""
        return [
            None if self.causal or is_real.all() else torch.where(is_real, 0.0, -math.inf).to(dtype)[:, None, None]
            for _, is_real in self.buckets
        ]

    def pad(self, x: Tensor) -> list[Tensor]:
        """From [tokens, heads, ...] to a batch for each bucket."""
        rows = x.flatten(1)
        return [
            rows.index_select(0, tokens.flatten()).view(*tokens.shape, *x.shape[1:]).transpose(1, 2)
            for tokens, _ in self.buckets
        ]

    def pad_with_zeros(self, x: Tensor) -> list[Tensor]:
        parts = self.pad(x)
        for bucket, part in zip(self.buckets, parts, strict=True):
            _by_token(part).index_fill_(0, (~bucket.is_real).flatten().nonzero()[:, 0], 0)
        return parts

    def unpad(self, parts: Sequence[Tensor]) -> Tensor:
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
