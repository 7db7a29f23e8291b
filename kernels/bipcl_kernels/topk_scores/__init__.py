"""Each query's best items by dot product, in bounded memory."""

import torch
from torch import Tensor

from ..backends import choose_backend
from ..checks import INDICES, check_count, check_range, check_shape, check_tensor, matching_floats
from ..precision import without_autocast
from . import fallback
from .reference import Adjust


def topk_scores(
    queries: Tensor,
    items: Tensor,
    k: int,
    *,
    exclude: tuple[Tensor, Tensor] | None = None,
    adjust: Adjust | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns (scores, indices), both [N, min(k, V)], best first. Exact; the scores carry no gradient.

    A query with fewer than k items left has its list filled up with score -inf and index -1.

    Args:
        queries: [N, d].
        items: [V, d].
        exclude: (query indices [E], item indices [E]), the pairs that must not be returned.
        adjust: called as `adjust(scores, which)` with the contiguous scores [V, n] of `queries[which]`, for a few
            queries at a time. It may change them in place before the best are chosen.
        backend: "torch" or None.
    """
    queries, items = matching_floats(queries=queries, items=items)
    if queries.ndim != 2 or items.ndim != 2 or queries.shape[1] != items.shape[1]:
        shapes = f"{list(queries.shape)} and {list(items.shape)}"
        raise ValueError(f"queries and items must have shapes [N, d] and [V, d], got {shapes}")
    check_count("k", k, 1)
    choose_backend(backend, queries)
    if exclude is not None:
        if not isinstance(exclude, tuple) or len(exclude) != 2:
            raise TypeError("exclude must be a tuple (query indices, item indices)")
        for name, indices, size in zip(("queries", "items"), exclude, (len(queries), len(items)), strict=True):
            check_tensor(f"the excluded {name}", indices, INDICES, queries.device)
            check_shape(f"the excluded {name}", indices, (exclude[0].numel(),))
            check_range(f"the excluded {name}", indices, size)
    with torch.no_grad(), without_autocast(queries):
        return fallback.topk_scores(queries, items, min(k, len(items)), exclude, adjust)
