"""The formula."""

import math

from torch import Tensor


def topk_scores(
    queries: Tensor, items: Tensor, k: int, exclude: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    scores = queries @ items.T
    if exclude is not None:
        scores[exclude] = -math.inf
    best, indices = scores.topk(min(k, len(items)))
    return best, indices.masked_fill(best == -math.inf, -1)
