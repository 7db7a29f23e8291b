"""What the scorer and the baselines have in common."""

from abc import ABC, abstractmethod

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
        if distributed.world_size == 1 or len(histories) < distributed.world_size:
            return distributed.from_rank_0(lambda: self.rank(histories, k, filter_seen))
        shares = np.array_split(np.arange(len(histories)), distributed.world_size)
        return concatenated(distributed.all_gather(self.rank(histories.take(shares[distributed.rank]), k, filter_seen)))


def concatenated(rankings: list[Ranking]) -> Ranking:
    scores, items = zip(*rankings, strict=True)
    return np.concatenate(scores), np.concatenate(items)


def places_in(items: Integers, n_items: int) -> Integers:
    """For each item of the catalogue, its place in `items`, or -1."""
    places = np.full(n_items, -1)
    places[items] = np.arange(len(items))
    return places
