"""Ranks items by a network's dot products plus the terms that are counted from events."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..data.sequences import Integers, Sequences
from ..models.base import Histories, Model
from ..progress import tracked
from .baselines import PopularRanker
from .blend import LIFTED, Best, Blend, blend_features, dots_of
from .bonus import Bonus, Weights
from .catalogue import Catalogue
from .counts import Counts
from .features import in_chunks
from .ranker import OfFirstItems, Ranker, Ranking, concatenated
from .search import merged, search
from .text import Donors

ENCODED_PLACES, GPU_ENCODED_PLACES = 1 << 13, 1 << 19
"""How many places of history are encoded at a time. On a CPU their activations stay in the cache."""
RANKED_TERMS, MOST_RANKED_TERMS, GPU_RANKED_TERMS = 1 << 20, 1 << 22, 1 << 24
"""How many of the bonus's terms are held at a time."""
TERMS_PER_ITEM = 32
"""Each call copies a large catalogue, so its chunks grow with it. On a GPU, each waits for the device."""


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
    blend: Blend | None = None

    @property
    def n_items(self) -> int:
        """Those that the network has learnt come first. Any others are known by their text alone."""
        return len(self.popular.counts)

    @property
    def text(self) -> Counts | None:
        return self.bonus.text if self.bonus else None

    @cached_property
    def item_vectors(self) -> Tensor:
        """[items, d]."""
        return self._donors.extend(self.model.item_vectors) if self._donors else self.model.item_vectors

    @cached_property
    def stand_ins(self) -> Tensor | None:
        """[items]: what the network reads for each. None if it has learnt them all."""
        return self._donors.stand_ins(self.model.n_items) if self._donors else None

    def among(self, candidates: Integers | None) -> "Scorer":
        if candidates is None:
            return self
        return dataclasses.replace(self, popular=PopularRanker(self.popular.counts, candidates))

    def with_weights(self, weights: Weights, alone: Weights | None = None) -> "Scorer":
        """Without the blend, which belongs to the weights that it was fitted with."""
        bonus = self.bonus and self.bonus.weighted(weights)
        return dataclasses.replace(self, bonus=bonus, weights_alone=alone, blend=None)

    def network_alone(self) -> Ranker:
        """It neither reads nor lists the items that it has not learnt."""
        n_learnt = self.model.n_items
        return OfFirstItems(Scorer(self.model, PopularRanker(self.popular.counts[:n_learnt])), n_learnt)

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
            return self.rank_known(histories, k, filter_seen)
        scores, items = self.popular.rank(histories, k, filter_seen=False)
        if len(known := np.flatnonzero(histories.lengths)):
            scores[known], items[known] = self.rank_known(histories.take(known), k, filter_seen)
        return scores, items

    def rank_known(self, histories: Sequences, k: int, filter_seen: bool, users: Tensor | None = None) -> Ranking:
        """No history is empty. A caller who has their `user_vectors` can pass them as `users`."""
        most_events, width = (self.bonus.settings.lags, self.bonus.width) if self.bonus else (1, 256)
        terms = min(max(TERMS_PER_ITEM * self.n_items, RANKED_TERMS), MOST_RANKED_TERMS)
        places = (terms if self._is_on_cpu else GPU_RANKED_TERMS) // width
        parts = _cut_up(histories, most_events, places)
        if len(parts) == 1:
            return self._rank_chunk(histories, k, filter_seen, users)
        own_users = [None] * len(parts) if users is None else users.split([len(part) for part in parts])
        pairs = tracked(zip(parts, own_users, strict=True), len(parts))
        return concatenated([self._rank_chunk(part, k, filter_seen, own) for part, own in pairs])

    def recent(self, histories: Sequences) -> Histories:
        """The events that the network sees, on its device. No history is empty."""
        items, offsets = self._tensor(histories.items), self._tensor(histories.offsets)
        items = items if self.stand_ins is None else self.stand_ins[items]
        width = min(self.model.settings.max_history, int(histories.lengths.max()))
        return Histories.ending_at(items, offsets[:-1], offsets[1:], width)

    @torch.inference_mode()
    def user_vectors(self, histories: Sequences) -> Tensor:
        """The network's, [histories, K, d]. Most models have one vector for a history. Without a network, d is 0."""
        if not self.has_network:
            return self.model.item_vectors.new_zeros(len(histories), 1, 0)
        places = ENCODED_PLACES if self._is_on_cpu else GPU_ENCODED_PLACES
        parts = _cut_up(histories, self.model.settings.max_history, places)
        vectors = torch.cat([self.model.user_vectors(self.recent(part)) for part in parts])
        return vectors.view(len(vectors), -1, vectors.shape[-1])

    @cached_property
    def _catalogue(self) -> Catalogue:
        return Catalogue.of(self._searched_vectors, self.item_gains, self.popular.candidates)

    @cached_property
    def _whole_catalogue(self) -> Catalogue:
        return Catalogue.of(self._searched_vectors, self.item_gains, None)

    @property
    def _searched_vectors(self) -> Tensor:
        return self.item_vectors if self.has_network else self.model.item_vectors.new_zeros(self.n_items, 0)

    @cached_property
    def _donors(self) -> Donors | None:
        return Donors.of(self.text, self.model.n_items) if self.text and self.n_items > self.model.n_items else None

    @property
    def _is_on_cpu(self) -> bool:
        return self.model.item_vectors.is_cpu

    @torch.inference_mode()
    def _rank_chunk(self, histories: Sequences, k: int, filter_seen: bool, users: Tensor | None) -> Ranking:
        users = self.user_vectors(histories) if users is None else users
        if self.bonus is None:
            return self._catalogue.ranking(*search(self._catalogue, users, None, histories, k, filter_seen))
        events = self.bonus.events_of(histories)
        terms, blend = self.bonus.terms(*events), self.blend
        if blend is None:
            return self._catalogue.ranking(*search(self._catalogue, users, terms, histories, k, filter_seen))

        # Which items the blend lifts does not depend on what is asked for, so an item's score never does.
        candidates, whole = self.popular.candidates, self._whole_catalogue
        is_one_search = candidates is None and filter_seen == blend.skips_seen
        depth = max(k, LIFTED) if is_one_search else LIFTED
        scores, items = search(whole, users, terms, histories, depth, blend.skips_seen)
        chunks = [(slice(1), *events)] if len(histories) == 1 else in_chunks(self.bonus, histories)
        for rows, recent, record in chunks:
            lifted = items[rows, :LIFTED]
            best = Best(lifted, scores[rows, :LIFTED], dots_of(users[rows], whole.vectors, lifted))
            scores[rows, :LIFTED] += blend.layers.lifts(blend_features(self.bonus, recent, record, best))
        if is_one_search:
            scores, order = scores.sort(descending=True, stable=True)
            return whole.ranking(scores[:, :k], items.gather(1, order[:, :k]))

        # A lifted item is in both lists, and its higher score counts.
        lifted_scores, lifted_items = whole.ranking(scores, items)
        is_wanted = self._catalogue.holds(lifted_items) & ~(filter_seen & histories.holds(lifted_items))
        wanted = self._catalogue.ranking(*search(self._catalogue, users, terms, histories, k, filter_seen))
        lists = [wanted, (np.where(is_wanted, lifted_scores, -np.inf), lifted_items)]
        scores, items = merged([(torch.from_numpy(values), torch.from_numpy(ids)) for values, ids in lists])
        return scores.numpy(), items.numpy()

    def _tensor(self, array: Integers) -> Tensor:
        return torch.as_tensor(array, device=self.model.item_vectors.device)


def _cut_up(histories: Sequences, most_events: int, places: int) -> list[Sequences]:
    """Each has about so many places, counting at most `most_events` for a history."""
    if len(histories) * most_events <= places:
        return [histories]
    chunks = histories.lengths.clip(max=most_events).cumsum() // places
    return [histories.take(rows) for rows in np.split(np.arange(len(histories)), np.flatnonzero(np.diff(chunks)) + 1)]
