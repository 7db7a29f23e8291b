"""Attention for longer sequences on the CPU: torch's own tiled kernel, on buckets of nearly equal lengths."""

import bisect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

SHORTEST_SHARE = 0.8
"""A bucket's sequences are at least this share of its longest."""
MIN_DENSE_LENGTH = 16
"""In rows shorter than a vector, torch's kernel turns a query of NaN into zeros."""

_attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_attend_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


class Bucket(NamedTuple):
    tokens: Tensor
    """[sequences, length]: each place's token. Padding repeats its sequence's last."""
    is_real: Tensor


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

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The result, and for each bucket its padded q, k, v and result, and its log-sum-exps."""
        outs, kept = [], []
        for bucket, *qkv in zip(self.buckets, *map(self._pad, (q, k, v)), strict=True):
            out, lse = _attend(*qkv, is_causal=self.causal, attn_mask=self._mask(bucket, q))
            outs.append(out)
            kept += [*qkv, out, lse]
        return self._unpad(outs), kept

    def backward(self, kept: Sequence[Tensor], grad_out: Tensor) -> list[Tensor]:
        found = []
        for index, (bucket, incoming) in enumerate(zip(self.buckets, self._pad(grad_out), strict=True)):
            incoming *= bucket.is_real[:, None, :, None].to(incoming.dtype)
            own = kept[5 * index : 5 * index + 5]
            found.append(_attend_backward(incoming, *own, 0.0, self.causal, attn_mask=self._mask(bucket, incoming)))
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
        rows = [part.transpose(1, 2).flatten(0, 1) for part in parts]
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
