"""Finds each history's best items by the sum of the score's terms."""

import torch
from torch import Tensor

import bipcl_kernels as bk

from ..data.sequences import Sequences
from .catalogue import Catalogue, Terms


def search(
    catalogue: Catalogue, users: Tensor, terms: Terms | None, histories: Sequences, k: int, filter_seen: bool
) -> tuple[Tensor, Tensor]:
    """Scores and rows of the catalogue, as `topk_scores` gives them. `users` is [histories, K, d]."""
    terms = terms and catalogue.own_terms(terms)
    seen = catalogue.own_pairs(histories) if filter_seen else None
    lists = [
        bk.topk_scores(one, catalogue.vectors, k, bias=catalogue.gains, exclude=seen, add=terms)
        for one in users.unbind(1)
    ]
    return lists[0] if len(lists) == 1 else merged(lists)


def merged(lists: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """One list as long as the first, in which an item has the best of its scores."""
    scores, items = (torch.cat(parts, dim=1) for parts in zip(*lists, strict=True))
    scores, order = scores.sort(descending=True)
    items, order = items.gather(1, order).sort(stable=True)
    scores = scores.gather(1, order)
    scores[:, 1:].masked_fill_(items[:, 1:] == items[:, :-1], -torch.inf)
    best, places = scores.topk(lists[0][0].shape[1])
    return best, items.gather(1, places).masked_fill_(best == -torch.inf, -1)
