"""Ranks items by a network's dot products plus the terms that are counted from events."""

import numpy as np
import torch
from torch import Tensor

import bipcl_kernels as bk

from ..data.sequences import Integers, Sequences
from ..models.base import Histories, Model
from .baselines import PopularRanker
from .bonus import Bonus
from .ranker import Ranker, Ranking, concatenated, places_in

ENCODED_PLACES = 1 << 14
"""How many places of history are encoded at a time."""
RANKED_PLACES = 1 << 16
"""How many are ranked at a time, which bounds the memory of their bonus."""


class Scorer(Ranker):
    """Ranks by the model and any bonus. An empty history gets the popular items, whose candidates hold for both."""

    def __init__(self, model: Model, popular: PopularRanker, bonus: Bonus | None = None) -> None:
        self.model, self.popular, self.bonus = model, popular, bonus

    @classmethod
    def of(cls, model: Model, train: Sequences) -> "Scorer":
        """Counts all that the score takes from events directly. The bonus starts with weights of 0."""
        links, device = model.settings.links, model.item_vectors.device
        bonus = Bonus.of(train, model.n_items, links).to(device) if links else None
        return cls(model, PopularRanker.of(train, model.n_items), bonus)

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
        return concatenated([self._rank_known(histories.take(rows), k, filter_seen) for rows in histories.chunks(size)])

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
