"""A softmax that meets its logits a tile at a time, and the masking of a tile. Logits are in base 2."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...precision import LOG2_E, cast

DENSE_ID_ELEMENTS = 1 << 15
"""In a larger tile on the CPU, finding the few equal ids costs less than comparing all pairs."""


class Shares(NamedTuple):
    """Each query's gradient of its weighted loss, [N, 1]."""

    negatives: Tensor
    """Times a negative's exponential, this is the gradient of that negative's logit."""
    positive: Tensor


class OnlineSoftmax:
    """For queries whose positives' logits are `own` [N, 1]. Exponentials are taken after subtracting `shift`."""

    def __init__(self, own: Tensor, is_bounded: bool, dtype: torch.dtype) -> None:
        self.own = own
        self.shift = None if is_bounded else own.clamp(min=torch.finfo(dtype).min)  # -inf − -inf would be NaN.
        self.negatives: Any = None
        """The sum of the negatives' exponentials."""

    def raise_shift(self, logits: Tensor) -> Tensor:
        """Makes the shift cover a new tile. Returns the factor by which that shrinks all earlier exponentials."""
        assert self.shift is not None
        previous, self.shift = self.shift, torch.maximum(self.shift, logits.amax(1, keepdim=True))
        decay = (previous - self.shift).exp2_()
        if self.negatives is not None:
            self.negatives *= decay
        return decay

    def add(self, exponentials: Tensor) -> None:
        sums = exponentials.sum(1, keepdim=True)
        self.negatives = cast(sums, self.own.dtype) if self.negatives is None else self.negatives.add_(sums)

    def losses(self, sums_positive: bool = True) -> Tensor:
        """[N, 1] in base e, once all tiles have been added."""
        own = self.own if self.shift is None else self.own - self.shift
        positive = own.exp2()
        self.total = positive + self.negatives if sums_positive else self.negatives
        if self.shift is None:  # The total may then be far from 1, and a difference of logarithms would cancel.
            odds = self.negatives / positive
            return odds.log1p_() if sums_positive else odds.log_()
        return self.total.log().sub_(own, alpha=1 / LOG2_E)

    def shares(self, weights: Tensor) -> Shares:
        """After `losses`, for their weights [N, 1]."""
        share = weights / self.total
        return Shares(negatives=share, positive=(self.negatives * share).neg_())


def longest(rows: Tensor) -> float:
    return torch.linalg.vector_norm(rows, dim=-1).max().item()


def positive_logits(scaled_queries: Tensor, positives: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """[N, 1] in `dtype`, rounded exactly as a tile's logits are. A negative that equals the positive then ties."""
    work = scaled_queries.dtype
    if work != dtype:
        scaled_queries, positives = cast(scaled_queries, dtype), cast(positives, work).to(dtype)
        bias = None if bias is None else cast(bias, work)
    own = (scaled_queries * positives).sum(1, keepdim=True)
    if bias is not None:
        own += bias.unsqueeze(1)
    return own if work == dtype else cast(own, work).to(dtype)


class IdMask:
    """Leaves out the pairs of equal ids in the tiles of one block of keys."""

    def __init__(self, key_ids: Tensor) -> None:
        self.key_ids = key_ids
        self.sorted: Any = None

    def apply(self, logits: Tensor, query_ids: Tensor) -> None:
        if not logits.is_cpu or logits.numel() <= DENSE_ID_ELEMENTS:
            logits.masked_fill_(query_ids.unsqueeze(1) == self.key_ids, -math.inf)
            return
        self.sorted = self.sorted or self.key_ids.long().sort()
        ordered, order = self.sorted
        query_ids = query_ids.long().contiguous()
        first, stop = (torch.searchsorted(ordered, query_ids, right=right) for right in (False, True))
        counts = stop - first  # A query's equals are ordered[first:stop].
        rows = torch.repeat_interleave(counts)
        places = torch.arange(len(rows), device=rows.device) + (stop - counts.cumsum(0))[rows]
        logits[rows, order[places]] = -math.inf
