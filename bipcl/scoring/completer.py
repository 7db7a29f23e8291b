"""The ranker behind `complete`: what goes with a few given items.

It is the scorer of `recommend` with weights of its own. On a log of baskets it also has counts of its own and no
network, so the order of the given items does not matter.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np
import torch

from ..data.interactions import Interactions
from ..data.sequences import Integers, Sequences
from .basket_counts import BASKET_LINKS, LARGEST_BASKET, count_baskets
from .bonus import REPEATS, Bonus, Weights, with_text_guess
from .counts import POPULARITIES, Counts
from .ranker import Ranker, Ranking, concatenated
from .scorer import Scorer
from .variety import crowding_penalties

LINKS_WITHOUT_BONUS = 96
"""How many basket links an item keeps if the setting `links` is 0."""
TEXT_SHARE = 0.25
"""How much the text counts in the first guess for baskets, against that for a history's newest event."""


@dataclass(frozen=True, eq=False)
class Completer(Ranker):
    """Two scorers that share their counts and their network."""

    page: Scorer
    """For one item."""
    cart: Scorer
    """For several."""
    most_share: float | None = None
    """Of the lists for one item: the most that any item may be in."""

    @property
    def by_baskets(self) -> bool:
        return not self.cart.has_network

    def among(self, candidates: Integers | None) -> "Completer":
        return Completer(self.page.among(candidates), self.cart.among(candidates), self.most_share)

    def limited_to(self, most_share: float | None) -> "Completer":
        """With the penalties that keep to that share. It must have none yet."""
        penalties = None if most_share is None else crowding_penalties(self.page, most_share)
        return Completer(dataclasses.replace(self.page, penalties=penalties), self.cart, most_share)

    def recounted(self, scorer: Scorer, train: Interactions) -> "Completer":
        """The same weights, with the network and the counts of `scorer` and of its training events."""
        start = counted_basket_scorer(scorer, train) if self.by_baskets else scorer
        page, cart = (start.with_weights(old.bonus.weights) if old.bonus else start for old in (self.page, self.cart))
        return Completer(page, cart).limited_to(self.most_share)

    def rank(self, histories: Sequences, k: int, filter_seen: bool) -> Ranking:
        is_page = histories.lengths == 1
        if is_page.all() or not is_page.any():
            return (self.page if is_page.any() else self.cart).rank(histories, k, filter_seen)
        parts = ((self.page, np.flatnonzero(is_page)), (self.cart, np.flatnonzero(~is_page)))
        scores, items = concatenated([scorer.rank(histories.take(rows), k, filter_seen) for scorer, rows in parts])
        order = np.concatenate([rows for _, rows in parts]).argsort()
        return scores[order], items[order]


def counted_basket_scorer(scorer: Scorer, train: Interactions) -> Scorer:
    return basket_scorer(scorer, count_baskets(train, scorer.model.settings.links or LINKS_WITHOUT_BONUS))


def basket_scorer(scorer: Scorer, counts: Counts) -> Scorer:
    """Its weights are a first guess."""
    device = scorer.model.item_vectors.device
    settings = dataclasses.replace(scorer.model.settings, lags=LARGEST_BASKET, repeats=LARGEST_BASKET)
    links = torch.zeros(LARGEST_BASKET, len(BASKET_LINKS))
    links[:, BASKET_LINKS.index("selling")] = 1
    guess = Weights(
        links=links,
        scales=torch.arange(1.0, LARGEST_BASKET + 1).rsqrt(),
        repeats=torch.zeros(len(REPEATS)),
        popularities=torch.zeros(len(POPULARITIES)),
        short_links=torch.zeros(len(BASKET_LINKS)),
    )
    if scorer.text:
        guess = with_text_guess(guess, torch.full((LARGEST_BASKET,), TEXT_SHARE))
    bonus = Bonus(counts, Weights(*(x.to(device) for x in guess)), settings, scorer.text)
    return Scorer(scorer.model, scorer.popular, bonus.mapped(lambda x: x.to(device)), has_network=False)
