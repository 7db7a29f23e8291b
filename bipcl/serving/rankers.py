"""From histories of item codes to ranked lists."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import bipcl_kernels as bk

from ..data.sequences import Integers, Sequences
from ..models.base import Histories, Model

Ranking = tuple[NDArray[np.floating], Integers]
"""Scores and items, both [histories, k], best first. A list that runs out is filled up with item -1."""

ENCODED_PLACES = 1 << 14
"""How many places of history are encoded at a time."""


class Ranker(ABC):
    @abstractmethod
    def rank(self, histories: Sequences, k: int, filter_seen: bool) -> Ranking: ...


class PopularRanker(Ranker):
    """Scores an item by its number of training events."""

    def __init__(self, counts: Integers) -> None:
        self.counts = counts
        self.order = np.argsort(-counts, kind="stable")
        self.places = np.argsort(self.order)

    @classmethod
    def of(cls, train: Sequences, n_items: int) -> "PopularRanker":
        return cls(np.bincount(train.items, minlength=n_items))

    def rank(self, histories: Sequences, k: int, filter_seen: bool) -> Ranking:
        k = min(k, len(self.counts))
        places = np.tile(np.arange(k), (len(histories), 1))
        if filter_seen:
            # The j-th seen place, less j, is the number of unseen places before it. Every later entry moves down.
            keys = np.unique(histories.recoded(self.places).pair_keys())
            owners = keys >> 32
            unseen_before = (keys & 0xFFFFFFFF) - (np.arange(len(keys)) - np.searchsorted(owners, owners))
            shifts = np.zeros((len(histories), k + 1), np.int64)
            np.add.at(shifts, (owners, np.minimum(unseen_before, k)), 1)
            places += shifts[:, :k].cumsum(1)
        items = np.append(self.order, -1)[np.minimum(places, len(self.order))]
        return np.where(items >= 0, self.counts[items], -np.inf), items


class ModelRanker(Ranker):
    """Ranks by the model. An empty history gets the popular items."""

    def __init__(self, model: Model, popular: PopularRanker) -> None:
        self.model, self.popular = model, popular

    def rank(self, histories: Sequences, k: int, filter_seen: bool) -> Ranking:
        if len(histories) and histories.lengths.all():
            return self._rank_known(histories, k, filter_seen)
        scores, items = self.popular.rank(histories, k, filter_seen=False)
        if len(known := np.flatnonzero(histories.lengths)):
            scores[known], items[known] = self._rank_known(histories.take(known), k, filter_seen)
        return scores, items

    @torch.inference_mode()
    def user_vectors(self, histories: Sequences) -> Tensor:
        items, offsets = self._tensor(histories.items), self._tensor(histories.offsets)
        width = self.model.settings.max_history
        size = max(1, ENCODED_PLACES // width)
        chunks = zip(offsets[:-1].split(size), offsets[1:].split(size), strict=True)
        return torch.cat([self.model.user_vectors(Histories.ending_at(items, *chunk, width)) for chunk in chunks])

    def _rank_known(self, histories: Sequences, k: int, filter_seen: bool) -> Ranking:
        seen = (self._tensor(histories.owners()), self._tensor(histories.items)) if filter_seen else None
        scores, items = bk.topk_scores(self.user_vectors(histories), self.model.item_vectors, k, exclude=seen)
        return scores.cpu().numpy(), items.cpu().numpy()

    def _tensor(self, array: Integers) -> Tensor:
        return torch.as_tensor(array, device=self.model.item_vectors.device)
