"""Rankers that only count. A model is worth its cost where it beats them."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

import bipcl_kernels as bk

from ..data.graph import cooccurrence_graph
from ..data.interactions import Interactions
from ..data.sequences import Integers, Sequences
from ..models.base import Histories
from .ranker import Ranker, Ranking, places_in

RECENT_SHARE = 0.1
"""Of the training events: the newest so many are recent."""

WINDOW, STARTS, DECAY, WALKERS = 5, 20, 0.8, 64
"""The walk's graph, how many events it starts on and how their weight falls, and the histories that walk at a time."""


class PopularRanker(Ranker):
    """Scores an item by its number of training events. Given `candidates`, it ranks only those."""

    def __init__(self, counts: NDArray[np.number], candidates: Integers | None = None) -> None:
        self.counts, self.candidates = counts, candidates

    @cached_property
    def order(self) -> Integers:
        items = np.arange(len(self.counts)) if self.candidates is None else self.candidates
        return items[np.argsort(-self.counts[items], kind="stable")]

    @classmethod
    def of(cls, train: Sequences, n_items: int) -> "PopularRanker":
        return cls(np.bincount(train.items, minlength=n_items))

    @classmethod
    def recently(cls, train: Interactions) -> "PopularRanker":
        """By recent events, and then by all. Without a shared clock, each user's last event is a recent one."""
        sequences, n_items, moments = train.sequences, len(train.item_ids), train.shared_clock()
        if moments is None:
            recent = sequences.items[sequences.offsets[1:][sequences.lengths > 0] - 1]
        else:
            recent = sequences.items[moments >= np.quantile(moments, 1 - RECENT_SHARE, method="lower")]
        overall = np.bincount(sequences.items, minlength=n_items)
        return cls(np.bincount(recent, minlength=n_items) + overall / (overall.max() + 1))

    def rank(self, histories: Sequences, k: int, filter_seen: bool) -> Ranking:
        k = min(k, len(self.order))
        places = np.tile(np.arange(k), (len(histories), 1))
        if filter_seen:
            # The j-th seen place, less j, is the number of unseen places before it. Every later entry moves down.
            keys = np.unique(histories.recoded(places_in(self.order, len(self.counts))).pair_keys())
            owners = keys >> 32
            unseen_before = (keys & 0xFFFFFFFF) - (np.arange(len(keys)) - np.searchsorted(owners, owners))
            shifts = np.zeros((len(histories), k + 1), np.int64)
            np.add.at(shifts, (owners, np.minimum(unseen_before, k)), 1)
            places += shifts[:, :k].cumsum(1)
        items = np.append(self.order, -1)[np.minimum(places, len(self.order))]
        return np.where(items >= 0, self.counts[items], -np.inf), items


class OwnItemsRanker(Ranker):
    """A history's own items by their count in it, the newer first among equals, and then those of `filler`."""

    def __init__(self, filler: PopularRanker) -> None:
        self.filler = filler

    def rank(self, histories: Sequences, k: int, filter_seen: bool) -> Ranking:
        _, others = self.filler.rank(histories, k, filter_seen=True)
        keys, ages, counts = np.unique(histories.pair_keys()[::-1], return_index=True, return_counts=True)
        order = np.lexsort((ages, -counts, keys >> 32))[: 0 if filter_seen else None]
        owners, own_items = keys[order] >> 32, keys[order] & 0xFFFFFFFF
        n_own = np.bincount(owners, minlength=len(histories))
        places = np.arange(len(owners)) - np.searchsorted(owners, owners)

        items = np.take_along_axis(others, (np.arange(others.shape[1]) - n_own[:, None]).clip(min=0), axis=1)
        scores, fits = np.where(items >= 0, 0, -np.inf), places < others.shape[1]
        items[owners[fits], places[fits]] = own_items[fits]
        scores[owners[fits], places[fits]] = counts[order][fits]
        return scores, items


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
