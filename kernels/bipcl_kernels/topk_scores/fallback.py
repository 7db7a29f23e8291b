"""Top-k in PyTorch, a strip of queries at a time.

Selection costs more than the product, so it is done in two stages. The items are dealt into groups, and a
vectorised maximum gives each group's best score. The best k items lie in the best k groups, so only those
are searched.
"""

import math

import torch
from torch import Tensor

from ..precision import sum_dtype

CPU_STRIP_ELEMENTS = 1 << 22
MAX_STRIP_ELEMENTS = 1 << 26
MIN_STRIP_ROWS = 64


def topk_scores(
    queries: Tensor, items: Tensor, k: int, exclude: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor]:
    queries, items = queries.to(sum_dtype(queries)), items.to(sum_dtype(items))
    n_queries, n_items = len(queries), len(items)
    best = queries.new_empty(n_queries, k)
    indices = torch.empty_like(best, dtype=torch.int64)
    if best.numel() == 0:
        return best, indices

    height = max(1, MAX_STRIP_ELEMENTS // n_items)
    if queries.is_cpu:
        height = min(height, max(MIN_STRIP_ROWS, CPU_STRIP_ELEMENTS // n_items))
    starts = range(0, n_queries, height)
    if exclude is not None:
        excluded_queries, order = exclude[0].sort()
        excluded_items = exclude[1][order]
        edges = torch.arange(0, n_queries + height, height, device=queries.device)
        bounds = torch.searchsorted(excluded_queries, edges).tolist()

    room = queries.new_empty(min(height, n_queries), n_items)
    for strip, start in enumerate(starts):
        rows = slice(start, start + height)
        scores = torch.mm(queries[rows], items.T, out=room[: n_queries - start])
        if exclude is not None:
            pairs = slice(bounds[strip], bounds[strip + 1])
            scores[excluded_queries[pairs] - start, excluded_items[pairs]] = -math.inf
        best[rows], indices[rows] = _select(scores, k)
    return best, indices.masked_fill_(best == -math.inf, -1)


def _select(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`scores.topk(k)`. Group g holds the items g, g + n_groups, …; the few that are left over always compete."""
    n_rows, n_items = scores.shape
    size = math.isqrt(n_items // k) // 2
    if size < 4 or scores.numel() < 1 << 16:
        return scores.topk(k)
    n_groups = n_items // size
    grouped = n_groups * size
    groups = scores[:, :grouped].unflatten(1, (size, n_groups)).amax(1).topk(k, sorted=False).indices
    members = groups[:, None, :] + torch.arange(0, grouped, n_groups, device=scores.device)[:, None]
    left_over = torch.arange(grouped, n_items, device=scores.device).expand(n_rows, -1)
    candidates = torch.cat([members.flatten(1), left_over], dim=1)
    best, places = scores.gather(1, candidates).topk(k)
    return best, candidates.gather(1, places)
