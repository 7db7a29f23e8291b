"""From histories of item codes to ranked lists."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import bipcl_kernels as bk

from .. import distributed
from ..data.sequences import Integers, Sequences
from ..models.base import Histories, Model
from .bonus import Bonus

Ranking = tuple[NDArray[np.floating], Integers]
"""Scores and items, both [histories, k], best first. A list that runs out is filled up with item -1."""

ENCODED_PLACES = 1 << 14
"""How many places of history are encoded at a time."""
RANKED_PLACES = 1 << 16
"""How many are ranked at a time, which bounds the memory of their bonus."""


class Ranker(ABC):
    @abstractmethod
    def rank(self, histories: Sequences, k: int, filter_seen: bool) -> Ranking: ...

    def rank_distributed(self, histories: Sequences, k: int, filter_seen: bool) -> Ranking:
        """Each process ranks its share, and all get every list."""
        if distributed.world_size == 1 or len(histories) < distributed.world_size:
            return distributed.from_rank_0(lambda: self.rank(histories, k, filter_seen))
        share = histories.take(np.array_split(np.arange(len(histories)), distributed.world_size)[distributed.rank])
        scores, items = zip(*distributed.all_gather(self.rank(share, k, filter_seen)), strict=True)
        return np.concatenate(scores), np.concatenate(items)


class PopularRanker(Ranker):
    """Scores an item by its number of training events. Given `candidates`, it ranks only those."""

    def __init__(self, counts: Integers, candidates: Integers | None = None) -> None:
        self.counts, self.candidates = counts, candidates

    @cached_property
    def order(self) -> Integers:
        items = np.arange(len(self.counts)) if self.candidates is None else self.candidates
        return items[np.argsort(-self.counts[items], kind="stable")]

    @classmethod
    def of(cls, train: Sequences, n_items: int) -> "PopularRanker":
        return cls(np.bincount(train.items, minlength=n_items))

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


class Scorer(Ranker):
    """Ranks by the model and any bonus. An empty history gets the popular items, whose candidates hold for both."""

    def __init__(self, model: Model, popular: PopularRanker, bonus: Bonus | None = None) -> None:
        self.model, self.popular, self.bonus = model, popular, bonus

    def among(self, candidates: Integers) -> "Scorer":
        return Scorer(self.model, PopularRanker(self.popular.counts, candidates), self.bonus)

    def rank(self, histories: Sequences, k: int, filter_seen: bool) -> Ranking:
        if len(histories) and histories.lengths.all():
            return self._rank_in_chunks(histories, k, filter_seen)
        scores, items = self.popular.rank(histories, k, filter_seen=False)
        if len(known := np.flatnonzero(histories.lengths)):
            scores[known], items[known] = self._rank_in_chunks(histories.take(known), k, filter_seen)
        return scores, items

    def recent(self, histories: Sequences) -> Histories:
        """The events that count, on the model's device. No history is empty."""
        items, offsets = self._tensor(histories.items), self._tensor(histories.offsets)
        width = min(self.model.settings.max_history, int(histories.lengths.max()))
        return Histories.ending_at(items, offsets[:-1], offsets[1:], width)

    @torch.inference_mode()
    def user_vectors(self, recent: Histories) -> Tensor:
        """[histories, K, d]. Most models have one vector for a history."""
        size = max(1, ENCODED_PLACES // recent.items.shape[1])
        chunks = (recent.take(slice(first, first + size)) for first in range(0, len(recent.items), size))
        vectors = torch.cat([self.model.user_vectors(chunk) for chunk in chunks])
        return vectors.view(len(vectors), -1, vectors.shape[-1])

    def _rank_in_chunks(self, histories: Sequences, k: int, filter_seen: bool) -> Ranking:
        size = max(1, RANKED_PLACES // self.model.settings.max_history)
        if len(histories) <= size:
            return self._rank_known(histories, k, filter_seen)
        chunks = np.split(np.arange(len(histories)), range(size, len(histories), size))
        scores, items = zip(*(self._rank_known(histories.take(chunk), k, filter_seen) for chunk in chunks), strict=True)
        return np.concatenate(scores), np.concatenate(items)

    @torch.inference_mode()
    def _rank_known(self, histories: Sequences, k: int, filter_seen: bool) -> Ranking:
        recent, vectors, candidates = self.recent(histories), self.model.item_vectors, self.popular.candidates
        bonus, rows = self.bonus, None
        if candidates is not None:
            places = places_in(candidates, len(vectors))
            vectors, histories = vectors[self._tensor(candidates)], histories.recoded(places)
            rows = self._tensor(places)
        seen = (self._tensor(histories.owners()), self._tensor(histories.items)) if filter_seen else None
        terms = bonus.terms(recent, rows) if bonus is not None and len(vectors) else None
        interests = self.user_vectors(recent).unbind(1)
        lists = [bk.topk_scores(users, vectors, k, exclude=seen, add=terms) for users in interests]
        scores, items = (result.cpu().numpy() for result in (lists[0] if len(lists) == 1 else _merged(lists)))
        return scores, items if candidates is None else np.append(candidates, -1)[items]

    def _tensor(self, array: Integers) -> Tensor:
        return torch.as_tensor(array, device=self.model.item_vectors.device)


def _merged(lists: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """One list of the same length, in which an item has the best of its scores."""
    scores, items = (torch.cat(parts, dim=1) for parts in zip(*lists, strict=True))
    scores, order = scores.sort(descending=True)
    items, order = items.gather(1, order).sort(stable=True)
    scores = scores.gather(1, order)
    scores[:, 1:].masked_fill_(items[:, 1:] == items[:, :-1], -torch.inf)
    best, places = scores.topk(lists[0][0].shape[1])
    return best, items.gather(1, places).masked_fill_(best == -torch.inf, -1)


def places_in(items: Integers, n_items: int) -> Integers:
    """For each item of the catalogue, its place in `items`, or -1."""
    places = np.full(n_items, -1)
    places[items] = np.arange(len(items))
    return places
