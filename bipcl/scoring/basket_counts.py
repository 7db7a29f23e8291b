"""Links between items that share baskets, in the form of the score's other counts."""

import numpy as np
import torch

from ..data.baskets import baskets_of
from ..data.interactions import Interactions
from ..data.sequences import Sequences
from ..data.sparse import by_chunks, entry_rows, incidence, largest, without_diagonal
from .counts import Counts, count_popularities, empty_links, fill_links

BASKET_LINKS = ("selling", "cosine", "log cosine", "count", "lift", "same")
"""docs/bonus.md defines each. The last is an item's link to itself."""

LARGEST_BASKET = 256
"""A larger basket counts as several, which bounds its pairs."""
HALF_LIFE, SIZE_POWER = 0.3, -0.3
"""A basket's weight halves with each such share of the log's events that follows it, and goes with its size so."""
SALES_HALF_LIFE, SALES_POWER = 0.04, 0.2
"""How an item's recent sales are counted, and how much they raise a `selling` link to it."""
NEAREST, SOURCE_POWER, TARGET_POWER = 30, -0.5, -0.3
"""An item's closeness is the mean cosine of its nearest links. A `selling` link goes with both ends' closeness so."""
FAINT = 0.03
"""A cosine well below this adds next to nothing."""
PRIOR_BASKETS = 15
"""For the lift, every item is taken to have been in so many more baskets, all of them average."""


def count_baskets(train: Interactions, links: int) -> Counts:
    n_items = len(train.item_ids)
    baskets, ages = _baskets_and_ages(train)
    # A large basket says less about each of its pairs, and an old one less about today.
    weights = 0.5 ** (ages / HALF_LIFE) * baskets.lengths**SIZE_POWER
    weights /= np.average(weights, weights=baskets.lengths)
    by_item = incidence(baskets, n_items).T.tocsr()
    by_basket = incidence(baskets, n_items, weights[baskets.owners()])
    roots = np.sqrt(1 + by_item @ weights)
    chances = by_item @ (weights * baskets.lengths) / (weights @ baskets.lengths)
    sales = 0.3 + by_item @ 0.5 ** (ages / SALES_HALF_LIFE)
    selling = (sales / sales.mean()) ** SALES_POWER

    def link(rows: slice) -> None:
        together = without_diagonal(by_item[rows] @ by_basket, rows.start)
        together.data *= (selling / roots)[together.indices] / roots[rows][entry_rows(together)]
        best = largest(together, links)
        cosines = best.data / selling[best.indices]
        counts = cosines * roots[rows][entry_rows(best)] * roots[best.indices]
        found = {
            "selling": best.data,
            "cosine": cosines,
            "log cosine": np.log1p(cosines / FAINT),
            "count": np.log1p(counts),
            "lift": np.log1p(counts / (PRIOR_BASKETS * chances[best.indices])),
        }
        fill_links(targets[rows], strengths[rows], best, [found[name] for name in BASKET_LINKS[:-1]])

    links = min(links, n_items)
    targets, strengths = empty_links(n_items, len(BASKET_LINKS), links)
    by_chunks(n_items, link)
    _discount_close_items(targets, strengths)
    return Counts(*map(torch.from_numpy, (targets, strengths, count_popularities(train))))


def _discount_close_items(targets: np.ndarray, strengths: np.ndarray) -> None:
    """The high cosines within a tight family of items would drown the links of a cart's other items."""
    closeness = FAINT + strengths[:, BASKET_LINKS.index("cosine"), 1 : 1 + NEAREST].mean(1, dtype=np.float32)
    factors = (closeness**SOURCE_POWER)[:, None] * (closeness**TARGET_POWER)[targets]
    strengths[:, BASKET_LINKS.index("selling")] *= factors


def _baskets_and_ages(train: Interactions) -> tuple[Sequences, np.ndarray]:
    """An age is the share of the log's events that are later. Without a shared clock, all are 0."""
    whole = baskets_of(train)
    baskets = whole.cut_to(LARGEST_BASKET)
    if (newer := train.newer_shares()) is None:
        return baskets, np.zeros(len(baskets))
    return baskets, newer[train.basket_bounds()[whole.owners()[baskets.offsets[:-1]]]]
