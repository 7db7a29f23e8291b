"""Rankers that only count. A model is worth its cost where it beats them."""

from abc import abstractmethod
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from ..data.graph import pruned_graph
from ..data.interactions import Interactions
from ..data.likeness import DETAILS
from ..data.sequences import Integers, Sequences
from ..data.sparse import by_chunks, incidence, largest
from .counts import Counts
from .ranker import Ranker, Ranking, concatenated, places_in
from .text import TEXT_LINKS

RECENT_SHARE = 0.1
"""Of the training events: the newest so many are recent."""

NOW_SHARE, NOW_EVENTS = 0.02, 500
"""For what sells now, an event counts half once this share of the log, and at least so many events, have followed."""

WINDOW, STARTS, DECAY, BRANCHES = 5, 20, 0.8, 64
"""The walk's graph, how many events it starts on and how their weight falls, and the edges that an item keeps."""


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
            recent = sequences.items[sequences.ages() == 0]
        else:
            recent = sequences.items[moments >= np.quantile(moments, 1 - RECENT_SHARE, method="lower")]
        overall = np.bincount(sequences.items, minlength=n_items)
        return cls(np.bincount(recent, minlength=n_items) + overall / (overall.max() + 1))

    @classmethod
    def now(cls, train: Interactions) -> "PopularRanker":
        """By a count in which older events fade. Without a shared clock, all events count alike."""
        if (newer := train.newer_shares()) is None:
            return cls.of(train.sequences, len(train.item_ids))
        half_life = max(NOW_SHARE, NOW_EVENTS / len(train))
        return cls(np.bincount(train.sequences.items, 0.5 ** (newer / half_life), len(train.item_ids)))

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


class SparseRanker(Ranker):
    """Scores only a few items for each history."""

    n_items: int

    @abstractmethod
    def scores(self, histories: Sequences) -> csr_array:
        """[histories, items]."""

    def rank(self, histories: Sequences, k: int, filter_seen: bool) -> Ranking:
        def rank_some(rows: slice) -> Ranking:
            some = histories.take(np.arange(rows.start, rows.stop))
            return _best_of(self.scores(some), some, min(k, self.n_items), filter_seen)

        return concatenated(by_chunks(len(histories), rank_some))


class WalkRanker(SparseRanker):
    """Starts on the last items of a history, recent ones more often. A score is the chance of being two steps away.

    Each step goes on from only the likeliest places, and along only the strongest edges.
    """

    def __init__(self, train: Sequences, n_items: int) -> None:
        self.n_items, self.graph = n_items, pruned_graph(train, n_items, WINDOW, BRANCHES)

    def scores(self, histories: Sequences) -> csr_array:
        return largest(_starts(histories, self.n_items) @ self.graph, 2 * BRANCHES) @ self.graph


class AlikeRanker(SparseRanker):
    """Sums the cosines between an item's text and that of a history's last items, of which recent ones count more."""

    def __init__(self, text: Counts) -> None:
        n_items, width = text.targets.shape
        cosines = text.strengths[:, TEXT_LINKS.index("name")] + DETAILS * text.strengths[:, TEXT_LINKS.index("details")]
        entries = (x.flatten().cpu().numpy() for x in (cosines.float(), text.targets))
        self.cosines = csr_array((*entries, np.arange(n_items + 1) * width), (n_items, n_items))
        self.n_items = n_items

    def scores(self, histories: Sequences) -> csr_array:
        return _starts(histories, self.n_items) @ self.cosines


class CosineRanker(SparseRanker):
    """Sums, over a history's items, the cosine between the sets of baskets that they and an item are in."""

    def __init__(self, baskets: Sequences, n_items: int) -> None:
        roots = np.sqrt(np.bincount(baskets.items, minlength=n_items))
        self.by_basket = incidence(baskets, n_items, 1 / roots[baskets.items])
        self.n_items, self.by_item = n_items, self.by_basket.T.tocsr()

    def scores(self, histories: Sequences) -> csr_array:
        return incidence(histories.distinct(), self.n_items) @ self.by_item @ self.by_basket


def _starts(histories: Sequences, n_items: int) -> csr_array:
    """[histories, items]: the weight of each history's last items."""
    ages, pairs = histories.ages(), (histories.owners(), histories.items)
    weights = np.where(ages < STARTS, DECAY ** ages.clip(max=STARTS), 0)
    starts = csr_array((weights, pairs), (len(histories), n_items), np.float32)
    starts.eliminate_zeros()
    return starts


def _best_of(matrix: csr_array, histories: Sequences, k: int, filter_seen: bool) -> Ranking:
    """From a row of scores for each history."""
    if filter_seen:
        matrix = matrix - matrix.multiply(incidence(histories.distinct(), matrix.shape[1]))
    best = largest(matrix, k)
    scores, items = np.full((len(histories), k), -np.inf), np.full((len(histories), k), -1)
    is_listed = np.arange(k) < np.diff(best.indptr)[:, None]
    scores[is_listed], items[is_listed] = best.data, best.indices
    return scores, items
