"""Each query's best items by dot product, in bounded memory."""

import torch
from torch import Tensor

from ..backends import Obstacle, choose_backend
from ..checks import INDICES, check_count, check_floats, check_range, check_shape, check_tensor
from ..op import is_traced
from ..operators import register
from ..precision import autocast, sum_dtype, without_autocast
from . import fallback, reference
from .reference import Adjust

BACKENDS: dict[str, Obstacle] = {}
EXCLUDED = ("the excluded queries", "the excluded items")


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

    Scores are summed and returned in fp32 (fp64 for fp64 inputs).
    A query with fewer than k items left has its list filled up with score -inf and index -1.

    Args:
        queries: [N, d].
        items: [V, d].
        exclude: (query indices [E], item indices [E]), the pairs that must not be returned.
        adjust: called as `adjust(scores, which)` with the contiguous scores [V, n] of `queries[which]`, for a few
            queries at a time. It may change them in place before the best are chosen.
            Under `torch.compile` it gets all queries at once.
        backend: "torch" or None.
    """
    queries, items = autocast(queries), autocast(items)
    check_floats(queries=queries, items=items)
    if queries.ndim != 2 or items.ndim != 2 or queries.shape[1] != items.shape[1]:
        shapes = f"{list(queries.shape)} and {list(items.shape)}"
        raise ValueError(f"queries and items must have shapes [N, d] and [V, d], got {shapes}")
    k = check_count("k", k, 1)
    if backend is not None:
        choose_backend(backend, queries, **BACKENDS)
    if exclude is not None:
        if not isinstance(exclude, tuple) or len(exclude) != 2:
            raise TypeError("exclude must be a tuple (query indices, item indices)")
        for name, indices in zip(EXCLUDED, exclude, strict=True):
            check_tensor(name, indices, INDICES, queries.device)
            check_shape(name, indices, (exclude[0].numel(),))
    queries, items = queries.detach(), items.detach()
    if not is_traced(queries):
        with without_autocast():
            return _best(queries, items, k, list(exclude or ()), adjust)
    if adjust is not None:
        with torch.autocast(queries.device.type, enabled=False):
            return reference.topk_scores(queries.to(sum_dtype(items)), items.to(sum_dtype(items)), k, exclude, adjust)
    return tuple(_operator(queries, items, k, list(exclude or ())))


def _best(
    queries: Tensor, items: Tensor, k: int, exclude: list[Tensor], adjust: Adjust | None = None
) -> tuple[Tensor, Tensor]:
    for name, indices, rows in zip(EXCLUDED, exclude, (queries, items), strict=False):
        check_range(name, indices, len(rows))
    return fallback.topk_scores(
        queries, items, min(k, len(items)), (exclude[0], exclude[1]) if exclude else None, adjust
    )


def _allocate(queries: Tensor, items: Tensor, k: int, exclude: list[Tensor]) -> list[Tensor]:
    shape = (queries.shape[0], torch.sym_min(k, items.shape[0]))
    return [queries.new_empty(shape, dtype=sum_dtype(queries)), queries.new_empty(shape, dtype=torch.int64)]


_operator = register("topk_scores", "Tensor queries, Tensor items, SymInt k, Tensor[] exclude", _best, _allocate)
