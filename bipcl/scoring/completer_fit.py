"""Fits the completer on validation's baskets or visits, and measures it beside two baselines."""

import dataclasses
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..data.baskets import baskets_of, completion_cases, has_baskets, visit_bounds
from ..data.holdout import Holdout
from ..data.interactions import Interactions
from ..data.sequences import Sequences
from ..data.split import Split
from .baselines import CosineRanker, PopularRanker
from .basket_counts import LARGEST_BASKET
from .bonus_fit import BonusFit, fit_short_links
from .completer import Completer, counted_basket_scorer
from .ranker import Ranker
from .scorer import Scorer
from .variety import LIST_LENGTH

CASES, ROUNDS = 3000, 2
"""The most cases of each size that the fit looks at, and how many of those one basket may give."""
MOST_SHARES = (0.13, 0.4)
"""The limits to try on an item's share of the lists for one item. The first leaves room to stay under a fifth."""
VARIETY_COST = 0.1
"""The share of the precision that the loosest limit may cost, while it stays ahead of the cosine."""
LONGEST_VISIT = 32
"""For the cosine baseline, a longer visit counts as several."""


class Measure(NamedTuple):
    precisions: NDArray[np.floating]
    """For each case."""
    top_item_share: float
    """The share of the lists that hold the most listed item."""


def fit_completer(scorer: Scorer, split: Split) -> tuple[Scorer, Completer]:
    """Returns `scorer` with weights for short histories, which the same cases teach, and the completer."""
    train = split.train_events
    by_baskets = scorer.model.settings.baskets and has_baskets(train)
    pages, carts = completion_cases(split.events, split.is_valid_event(), by_baskets, CASES, ROUNDS).values()
    start = counted_basket_scorer(scorer, train) if by_baskets else scorer
    completer = Completer(_fitted(start, pages, by_age=False), _fitted(start, carts, by_age=not by_baskets))
    if len(pages):
        completer = _with_variety(completer, pages, completion_baselines(train, by_baskets))
    return fit_short_links(scorer, split.valid, Holdout.joined([pages, carts]).sample(CASES), by_baskets), completer


def completion_baselines(train: Interactions, by_baskets: bool) -> dict[str, Ranker]:
    if by_baskets:
        groups = baskets_of(train).cut_to(LARGEST_BASKET)
    else:
        groups = Sequences(train.sequences.items, visit_bounds(train)).cut_to(LONGEST_VISIT).distinct()
    return {"cosine": CosineRanker(groups, len(train.item_ids)), "bestsellers": PopularRanker.recently(train)}


def measure_lists(ranker: Ranker, cases: Holdout) -> Measure:
    _, lists = ranker.rank_distributed(cases.histories, LIST_LENGTH, filter_seen=True)
    top_count = np.bincount(lists[lists >= 0]).max(initial=0)
    return Measure(cases.hits(lists).sum(1) / LIST_LENGTH, float(top_count / len(lists)))


def _fitted(start: Scorer, cases: Holdout, by_age: bool) -> Scorer:
    """The regression maximises a likelihood, so it can be less precise than its first guess, which then stays."""
    if not len(cases) or start.bonus is None:
        return start
    # The fit weighs a hit by its share of the targets, as recall does. For precision, all hits weigh the same.
    fitted = BonusFit(start, dataclasses.replace(cases, target_counts=np.ones(len(cases), np.int64)), by_age).finished()
    return max((fitted, start), key=lambda scorer: _precision(scorer, cases))


def _with_variety(completer: Completer, pages: Holdout, baselines: dict[str, Ranker]) -> Completer:
    """Under the tightest limit that keeps half of the lead over the best baseline, or else the loosest if cheap."""
    unlimited = _precision(completer, pages)
    others = {name: _precision(ranker, pages) for name, ranker in baselines.items()}
    least = (unlimited + max(others.values())) / 2
    for share in MOST_SHARES:
        limited = completer.limited_to(share)
        if (precision := _precision(limited, pages)) >= least:
            return limited
    return limited if precision >= max((1 - VARIETY_COST) * unlimited, others["cosine"]) else completer


def _precision(ranker: Ranker, cases: Holdout) -> float:
    return float(measure_lists(ranker, cases).precisions.mean())
