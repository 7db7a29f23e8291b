"""Items that were taken together, and the task of completing a few of them.

Where a log has no baskets, a visit's next events stand in for the rest of a basket.
"""

import numpy as np
from numpy.typing import NDArray

from .holdout import Holdout
from .interactions import Interactions
from .sequences import Integers, Sequences

SHOWN = (1, 3)
"""How many items a case shows: one as on a product page, or three as in a cart."""
LEAST_BASKET = 4
"""A log has baskets if half of its events are in baskets of at least so many items."""
VISIT_GAP, LEAST_QUICK_SHARE = np.timedelta64(30, "m"), 0.2
"""A longer pause ends a visit, unless fewer than this share of the events follow so quickly on another."""
NEXT_EVENTS = 5


def baskets_of(events: Interactions) -> Sequences:
    """The distinct items of each basket, in the order of `events.basket_bounds()`."""
    return Sequences(events.sequences.items, events.basket_bounds()).distinct()


def has_baskets(events: Interactions) -> bool:
    if events.times is None:
        return False
    sizes = baskets_of(events).lengths
    return bool(2 * sizes[sizes >= LEAST_BASKET].sum() >= sizes.sum())


def visit_bounds(events: Interactions) -> Integers:
    """As `basket_bounds`, for visits. Where times do not tell visits apart, all of a user's events are one."""
    is_bound = np.zeros(len(events) + 1, bool)
    is_bound[events.sequences.offsets] = True
    if events.times and (dates := events.times.dates()) is not None:
        follows_quickly = ~is_bound[1:-1] & (np.diff(dates) <= VISIT_GAP)
        if np.count_nonzero(follows_quickly) >= LEAST_QUICK_SHARE * len(events):
            is_bound[1:-1] = ~follows_quickly
    return np.flatnonzero(is_bound)


def completion_cases(
    events: Interactions, is_held_out: NDArray[np.bool_], by_baskets: bool, most: int, rounds: int = 1
) -> dict[int, Holdout]:
    """For each number in SHOWN, at most `most` cases whose targets are held out. They are always the same ones.

    A basket gives a case in each of the `rounds`, shuffled anew.
    """
    rng = np.random.default_rng(0)
    if by_baskets:
        baskets = baskets_of(events.keep(is_held_out))
        return {shown: _basket_cases(baskets, shown, most, rounds, rng) for shown in SHOWN}
    visits = Sequences(events.sequences.items, visit_bounds(events))
    return {shown: _visit_cases(visits, is_held_out, shown, most, rng) for shown in SHOWN}


def _basket_cases(baskets: Sequences, shown: int, most: int, rounds: int, rng: np.random.Generator) -> Holdout:
    """Shows some of a basket's items, chosen at random, and asks for the others."""
    chosen = baskets.take(rng.permutation(np.tile(np.flatnonzero(baskets.lengths > shown), rounds))[:most])
    order = np.lexsort((rng.random(len(chosen.items)), chosen.owners()))
    return Holdout.cut(Sequences(chosen.items[order], chosen.offsets), np.full(len(chosen), shown), chosen.lengths)


def _visit_cases(
    visits: Sequences, is_held_out: NDArray[np.bool_], shown: int, most: int, rng: np.random.Generator
) -> Holdout:
    """Shows the events just before a held-out one, and asks for the other items among the next few."""
    owners, places = visits.owners(), visits.places()
    firsts = rng.permutation(np.flatnonzero(is_held_out & (places >= shown)))[:most]
    owners, starts = owners[firsts], places[firsts]
    histories = visits.take(owners, starts - shown, starts)
    stops = np.minimum(starts + NEXT_EVENTS, visits.lengths[owners])
    may_be_asked = Sequences(is_held_out.view(np.int8), visits.offsets).take(owners, starts, stops).items > 0
    targets = visits.take(owners, starts, stops).keep(may_be_asked).distinct()
    targets = targets.keep(~np.isin(targets.pair_keys(), histories.pair_keys()))
    return Holdout(owners, histories, targets, targets.lengths).take(np.flatnonzero(targets.lengths))
