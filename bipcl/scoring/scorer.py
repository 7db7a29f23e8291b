"""Ranks items by a network's dot products plus the terms that are counted from events."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

import bipcl_kernels as bk

from ..data.sequences import Integers, Sequences
from ..models.base import Histories, Model
from .baselines import PopularRanker
from .bonus import Bonus, Weights
from .ranker import Ranker, Ranking, concatenated, places_in

ENCODED_PLACES = 1 << 14
"""How many places of history are encoded at a time."""
RANKED_PLACES = 1 << 12
"""How many are ranked at a time, which bounds the memory of their bonus."""


@dataclass(frozen=True, eq=False)
class Scorer(Ranker):
    """An empty history gets the items of `popular`, whose candidates hold for all histories."""

    model: Model
    popular: PopularRanker
    bonus: Bonus | None = None
    weights_alone: Weights | None = None
    """The bonus's best weights without the network, for showing what each of the two does."""
    has_network: bool = True
    penalties: Tensor | None = None
    """[items]: taken off each item's score."""

    def among(self, candidates: Integers | None) -> "Scorer":
        if candidates is None:
            return self
        return dataclasses.replace(self, popular=PopularRanker(self.popular.counts, candidates))

    def with_weights(self, weights: Weights, alone: Weights | None = None) -> "Scorer":
        return dataclasses.replace(self, bonus=self.bonus and self.bonus.weighted(weights), weights_alone=alone)

    def network_alone(self) -> "Scorer":
        return Scorer(self.model, self.popular)

    def counts_alone(self) -> "Scorer":
        bonus = self.bonus.weighted(self.weights_alone) if self.bonus and self.weights_alone else self.bonus
        return Scorer(self.model, self.popular, bonus, has_network=False)

    @cached_property
    def item_gains(self) -> Tensor | None:
        """The bonus's term for popularity less the penalties, if that is not all zeros."""
        gains = None if self.bonus is None else self.bonus.item_gains()
        if self.penalties is not None:
            gains = -self.penalties if gains is None else gains - self.penalties
        return gains if gains is not None and gains.any() else None

    def rank(self, histories: Sequences, k: int, filter_seen: bool) -> Ranking:
        if len(histories) and histories.lengths.all():
            return self._rank_in_chunks(histories, k, filter_seen)
        scores, items = self.popular.rank(histories, k, filter_seen=False)
        if len(known := np.flatnonzero(histories.lengths)):
            scores[known], items[known] = self._rank_in_chunks(histories.take(known), k, filter_seen)
        return scores, items

    def recent(self, histories: Sequences) -> Histories:
        """The events that the network sees, on its device. No history is empty."""
        items, offsets = self._tensor(histories.items), self._tensor(histories.offsets)
        width = min(self.model.settings.max_history, int(histories.lengths.max()))
        return Histories.ending_at(items, offsets[:-1], offsets[1:], width)

    @torch.inference_mode()
    def user_vectors(self, histories: Sequences) -> Tensor:
        """The network's, [histories, K, d]. Most models have one vector for a history."""
        parts = _in_chunks(histories, self.model.settings.max_history, ENCODED_PLACES)
        vectors = torch.cat([self.model.user_vectors(self.recent(part)) for part in parts])
        return vectors.view(len(vectors), -1, vectors.shape[-1])

    def _rank_in_chunks(self, histories: Sequences, k: int, filter_seen: bool) -> Ranking:
        parts = _in_chunks(histories, self.bonus.settings.lags if self.bonus else 1, RANKED_PLACES)
        rankings = [self._rank_known(part, k, filter_seen) for part in parts]
        return rankings[0] if len(rankings) == 1 else concatenated(rankings)

    @torch.inference_mode()
    def _rank_known(self, histories: Sequences, k: int, filter_seen: bool) -> Ranking:
        gains, candidates = self.item_gains, self.popular.candidates
        vectors = self.model.item_vectors if self.has_network else self.model.item_vectors[:, :0]
        users = self.user_vectors(histories) if self.has_network else vectors.new_zeros(len(histories), 1, 0)
        terms = self.bonus.terms(histories) if self.bonus else None
        if candidates is not None:
            places = places_in(candidates, len(vectors))
            rows, histories = self._tensor(candidates), histories.recoded(places)
            vectors, gains = vectors[rows], None if gains is None else gains[rows]
            terms = _among(terms, self._tensor(places)) if terms and len(candidates) else None
        seen = (self._tensor(histories.owners()), self._tensor(histories.items)) if filter_seen else None
        lists = [bk.topk_scores(one, vectors, k, bias=gains, exclude=seen, add=terms) for one in users.unbind(1)]
        scores, items = (result.cpu().numpy() for result in (lists[0] if len(lists) == 1 else _merged(lists)))
        return scores, items if candidates is None else np.append(candidates, -1)[items]

    def _tensor(self, array: Integers) -> Tensor:
        return torch.as_tensor(array, device=self.model.item_vectors.device)


def _in_chunks(histories: Sequences, most_events: int, places: int) -> list[Sequences]:
    """Each has about so many places, counting at most `most_events` for a history."""
    if len(histories) * most_events <= places:
        return [histories]
    chunks = histories.lengths.clip(max=most_events).cumsum() // places
    return [histories.take(rows) for rows in np.split(np.arange(len(histories)), np.flatnonzero(np.diff(chunks)) + 1)]


def _among(terms: tuple[Tensor, Tensor, Tensor], places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    owners, items, gains = terms
    items = places[items]
    return owners, items.clamp(min=0), gains * (items >= 0)


def _merged(lists: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """One list of the same length, in which an item has the best of its scores."""
    scores, items = (torch.cat(parts, dim=1) for parts in zip(*lists, strict=True))
    scores, order = scores.sort(descending=True)
    items, order = items.gather(1, order).sort(stable=True)
    scores = scores.gather(1, order)
    scores[:, 1:].masked_fill_(items[:, 1:] == items[:, :-1], -torch.inf)
    best, places = scores.topk(lists[0][0].shape[1])
    return best, items.gather(1, places).masked_fill_(best == -torch.inf, -1)
