"""The formula."""

import math
from collections.abc import Callable

from torch import Tensor

Adjust = Callable[[Tensor, slice], None]


def topk_scores(
    queries: Tensor, items: Tensor, k: int, exclude: tuple[Tensor, Tensor] | None = None, adjust: Adjust | None = None
) -> tuple[Tensor, Tensor]:
    scores = queries @ items.T
    if adjust is not None:
        by_item = scores.T.contiguous()
        adjust(by_item, slice(0, queries.shape[0]))
        scores = by_item.T
    if exclude is not None:
        scores[exclude] = -math.inf
    best, indices = scores.topk(min(k, items.shape[0]))
    return best, indices.masked_fill(best == -math.inf, -1)
