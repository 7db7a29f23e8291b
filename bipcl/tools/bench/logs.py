"""Generated event logs of the paper's sizes. They are for timing; accuracy on them says nothing of real data."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.special

from ...data.interactions import Interactions
from ...data.sequences import Sequences
from ...data.split import Split, split_by_users


class Size(NamedTuple):
    users: int
    items: int
    events: int


PAPER_SIZES = {
    "beauty": Size(22_363, 12_101, 198_502),
    "yelp": Size(19_242, 14_142, 201_237),
    "retailrocket": Size(33_708, 81_635, 356_840),
    "gowalla": Size(165_506, 174_605, 2_061_264),
    "books": Size(603_668, 367_982, 8_898_041),
}
SIZES = PAPER_SIZES | {
    "books-tenth": Size(60_367, 36_798, 889_804),
    "tiny": Size(2_000, 1_000, 20_000),
    "toy": Size(10, 8, 50),
}


def books_popularity(n_items: int) -> np.ndarray:
    """Relative event counts, highest first, with the skew of Amazon Books.

    Fitted to its 367,982 items: the top 0.01%, 0.1%, 1%, 10% and 50% hold 1.3%, 5.7%, 19%, 52% and 86% of the
    events there, and within a fortieth of each of those shares here.
    """
    return 5 + np.exp(1.7314 - 1.6103 * scipy.special.ndtri((np.arange(n_items) + 0.5) / n_items))


def generate_log(size: Size, seed: int = 0) -> Interactions:
    """Items lie on a ring, each with an arc as long as its popularity, and a user walks along it.

    Seven steps in ten go some hundred items onward, which is the structure to learn; the others jump anywhere.
    Every place on the ring stays equally likely, so items occur as often as their popularity says.
    """
    rng = np.random.default_rng(seed)
    activity = rng.lognormal(0, 1.2, size.users)
    lengths = 5 + rng.multinomial(size.events - 5 * size.users, activity / activity.sum())
    steps = rng.exponential(100 / size.items, size.events)
    jumps = rng.random(size.events) < 0.3
    jumps[np.cumsum(lengths) - lengths] = True
    steps[jumps] = rng.random(np.count_nonzero(jumps))
    arcs = np.cumsum(rng.permutation(books_popularity(size.items)))
    items = np.searchsorted(arcs / arcs[-1], np.cumsum(steps) % 1)
    return Interactions(pd.RangeIndex(size.users), pd.RangeIndex(size.items), Sequences.from_lengths(items, lengths))


def generate_split(size: Size) -> Split:
    """Users split 8:1:1, with the whole catalogue in shuffled order, as training numbers it."""
    events = generate_log(size)
    valid, test = np.array_split(np.arange(size.users * 8 // 10, size.users), 2)
    split = split_by_users(events, valid, test)
    return split.in_catalogue(events.item_ids[np.random.default_rng(0).permutation(size.items)])
