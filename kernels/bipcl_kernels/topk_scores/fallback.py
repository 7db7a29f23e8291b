"""Top-k in PyTorch, a strip of queries at a time.

Selection costs more than the product, so it is done in two stages. A vectorised maximum gives the best score of
each group of neighbouring items. The best k items lie in the best k groups, so only those are searched.
"""

import math

import torch
from torch import Tensor

from ..precision import sum_dtype
from . import reference

SMALL_ELEMENTS = 1 << 17
SMALL_GPU_ELEMENTS = 1 << 25
CPU_TILE_ELEMENTS = 1 << 20
MAX_STRIP_ELEMENTS = 1 << 26
CPU_STRIP_QUERIES = 128


def topk_scores(
    queries: Tensor, items: Tensor, k: int, exclude: tuple[Tensor, Tensor] | None, adjust: reference.Adjust | None
) -> tuple[Tensor, Tensor]:
    n_queries, n_items = len(queries), len(items)
    queries, items = queries.to(sum_dtype(items)), items.to(sum_dtype(items))  # Half-precision scores would tie.
    if n_queries * n_items <= (SMALL_ELEMENTS if queries.is_cpu else SMALL_GPU_ELEMENTS):
        return reference.topk_scores(queries, items, k, exclude, adjust)
    height = max(1, min(MAX_STRIP_ELEMENTS // n_items, CPU_STRIP_QUERIES if queries.is_cpu else n_queries, n_queries))
    if exclude is not None:
        excluded_queries, order = exclude[0].sort()
        excluded_items = exclude[1][order]
        edges = torch.arange(0, n_queries + height, height, device=queries.device)
        bounds = torch.searchsorted(excluded_queries, edges).tolist()

    # Scores are [items, queries], and -inf in the rows that fill up the last group.
    group_size = max(1, math.isqrt(n_items // k))
    n_slots = -(-n_items // group_size) * group_size
    buffer, lists = queries.new_empty(n_slots * height), []
    tile = max(1, CPU_TILE_ELEMENTS // height) if queries.is_cpu else n_items
    for number, strip in enumerate(queries.split(height)):
        scores = buffer[: n_slots * len(strip)].view(n_slots, -1)
        scores[n_items:] = -math.inf
        for some_items, their_scores in zip(items.split(tile), scores[:n_items].split(tile), strict=True):
            torch.mm(some_items, strip.T, out=their_scores)
        if adjust is not None:
            adjust(scores[:n_items], slice(number * height, number * height + len(strip)))
        if exclude is not None:
            pairs = slice(bounds[number], bounds[number + 1])
            scores[excluded_items[pairs], excluded_queries[pairs] - number * height] = -math.inf
        lists.append(_select(scores, k, group_size))
    best, indices = (torch.cat(parts) for parts in zip(*lists, strict=True))
    return best, indices.masked_fill_(best == -math.inf, -1)


def _select(scores: Tensor, k: int, group_size: int) -> tuple[Tensor, Tensor]:
    """`scores.T.topk(k)`."""
    groups = scores.unflatten(0, (-1, group_size)).amax(1).T.contiguous().topk(k, sorted=False).indices
    candidates = (groups[:, :, None] * group_size + torch.arange(group_size, device=scores.device)).flatten(1)
    best, places = scores.T.gather(1, candidates).topk(k)
    return best, candidates.gather(1, places)
