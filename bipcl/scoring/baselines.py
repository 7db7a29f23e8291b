"""A baseline without learning: a two-step walk on the item graph."""

import numpy as np
import torch

import bipcl_kernels as bk

from ..data.graph import cooccurrence_graph
from ..data.sequences import Sequences
from ..models.base import Histories
from .scorer import Ranker, Ranking

WINDOW, STARTS, DECAY, WALKERS = 5, 20, 0.8, 64


class WalkRanker(Ranker):
    """Starts on the last items of a history, recent ones more often. A score is the chance of being two steps away."""

    def __init__(self, train: Sequences, n_items: int) -> None:
        self.arrivals = cooccurrence_graph(train, n_items, WINDOW).transposed

    def rank(self, histories: Sequences, k: int, filter_seen: bool) -> Ranking:
        lists = [self._rank_some(histories.take(chunk), k, filter_seen) for chunk in histories.chunks(WALKERS)]
        scores, items = (torch.cat(parts).numpy() for parts in zip(*lists, strict=True))
        return scores, items

    def _rank_some(self, histories: Sequences, k: int, filter_seen: bool) -> tuple[torch.Tensor, torch.Tensor]:
        items, offsets = torch.as_tensor(np.append(histories.items, 0)), torch.as_tensor(histories.offsets)
        recent, present = Histories.ending_at(items, offsets[:-1], offsets[1:], STARTS)
        starts = torch.zeros(self.arrivals.shape[0], len(histories))
        starts.scatter_add_(0, recent.T, (present * DECAY ** torch.arange(STARTS)).T)
        chances = bk.propagate(self.arrivals, starts, hops=2).T.contiguous()
        if filter_seen:
            chances[torch.as_tensor(histories.owners()), items[:-1]] = 0
        scores, best = chances.topk(min(k, chances.shape[1]))
        return scores, best.masked_fill_(scores == 0, -1)
