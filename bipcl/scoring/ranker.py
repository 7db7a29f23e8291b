"""What the scorer and the baselines have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from .. import distributed
from ..data.sequences import Integers, Sequences

Ranking = tuple[NDArray[np.floating], Integers]
"""Scores and items, both [histories, k], best first. A list that runs out is filled up with item -1."""


class Ranker(ABC):
    @abstractmethod
    def rank(self, histories: Sequences, k: int, filter_seen: bool) -> Ranking: ...

    def rank_distributed(self, histories: Sequences, k: int, filter_seen: bool) -> Ranking:
        """Each process ranks its share, and all get every list."""
        scores, items = in_shares(lambda share: self.rank(share, k, filter_seen), histories)
        return scores, items


class LimitedRepeats(Ranker):
    """The lists of another ranker, with only the best `most` of a history's own items in each."""

    def __init__(self, ranker: Ranker, most: int) -> None:
        self.ranker, self.most = ranker, most

    def rank(self, histories: Sequences, k: int, filter_seen: bool) -> Ranking:
        new_scores, new_items = self.ranker.rank(histories, k, filter_seen=True)
        if filter_seen or not self.most:
            return new_scores, new_items
        # A repeat that belongs in the limited list is also in the unlimited one.
        scores, items = self.ranker.rank(histories, k, filter_seen=False)
        is_repeat = histories.holds(items)
        stays = is_repeat & (is_repeat.cumsum(1) <= self.most)
        scores = np.hstack([np.where(stays, scores, -np.inf), new_scores])
        items = np.hstack([np.where(stays, items, -1), new_items])
        best = np.argsort(-scores, axis=1, kind="stable")[:, : new_items.shape[1]]
        return np.take_along_axis(scores, best, 1), np.take_along_axis(items, best, 1)


class OfFirstItems(Ranker):
    """For a ranker that knows only the first `n_items` of the catalogue."""

    def __init__(self, ranker: Ranker, n_items: int) -> None:
        self.ranker, self.n_items = ranker, n_items

    def rank(self, histories: Sequences, k: int, filter_seen: bool) -> Ranking:
        return self.ranker.rank(histories.keep(histories.items < self.n_items), k, filter_seen)


def limited(ranker: Ranker, max_repeats: int | None) -> Ranker:
    return ranker if max_repeats is None else LimitedRepeats(ranker, max_repeats)


def in_shares(work: Callable[[Sequences], tuple[np.ndarray, ...]], histories: Sequences) -> tuple[np.ndarray, ...]:
    """`work` gives arrays with a row for each history. Each process does its share, and all get every row."""
    if distributed.world_size == 1 or len(histories) < distributed.world_size:
        return distributed.from_rank_0(lambda: work(histories))
    own = np.array_split(np.arange(len(histories)), distributed.world_size)[distributed.rank]
    return tuple(map(np.concatenate, zip(*distributed.all_gather(work(histories.take(own))), strict=True)))


def concatenated(rankings: list[Ranking]) -> Ranking:
    scores, items = zip(*rankings, strict=True)
    return np.concatenate(scores), np.concatenate(items)


def places_in(items: Integers, n_items: int) -> Integers:
    """For each item of the catalogue, its place in `items`, or -1."""
    places = np.full(n_items, -1)
    places[items] = np.arange(len(items))
    return places
