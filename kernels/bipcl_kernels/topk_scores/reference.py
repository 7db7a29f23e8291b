"""The formula."""

import math

import torch
from torch import Tensor

from .inputs import Adjust


def topk_scores(
    queries: Tensor,
    items: Tensor,
    k: int,
    exclude: tuple[Tensor, Tensor] | None = None,
    adjust: Adjust | None = None,
    add: tuple[Tensor, Tensor, Tensor] | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    scores = queries @ items.T if bias is None else torch.addmm(bias, queries, items.T)
    if add is not None:
        which, added_items, values = add
        which = which if added_items.ndim == 1 else which[:, None]
        scores.index_put_((which, added_items), values.to(scores.dtype), accumulate=True)
    if adjust is not None:
        by_item = scores.T.contiguous()
        adjust(by_item, slice(0, queries.shape[0]))
        scores = by_item.T
    if exclude is not None:
        scores[exclude] = -math.inf
    best, indices = scores.topk(min(k, items.shape[0]))
    return best, indices.masked_fill(best == -math.inf, -1)
