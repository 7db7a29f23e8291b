"""Which events a model learns from, and which are held out."""

import contextlib
import dataclasses
import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..errors import InputError
from .holdout import Holdout
from .ids import positions_in
from .interactions import Interactions
from .sequences import Integers, Sequences

ENOUGH_RETURNING = 200
"""A period needs this many returning users, or a quarter of all users, for the split by time to be the default."""
LEAST_RETURNING_SHARE = 0.05
"""Of a period's users. Below it, the few who return do not stand for the log: they may be sessions that span a cut."""


@dataclass(frozen=True, eq=False)
class Split:
    events: Interactions
    train: Sequences
    """For each user, the first events, or none."""
    before_test: Sequences
    """For each user, those and the validation events."""
    valid: Holdout
    test: Holdout
    kind: str
    """"last", "users" or "time". A benchmark's own split is "given" if by user, as the papers', or "given events"."""
    held_out: str
    """The same in a sentence."""

    @classmethod
    def of(
        cls,
        events: Interactions,
        kind: str,
        train_stops: Integers,
        valid_stops: Integers,
        valid: Holdout,
        test: Holdout,
        held_out: str,
    ) -> "Split":
        if not len(valid) or not len(test):
            raise InputError(f"The log is too small to hold events out. {_NEEDS[kind]}{_basket_hint(events, kind)}")
        users = np.arange(len(train_stops))
        train, before_test = (events.sequences.take(users, 0, stops) for stops in (train_stops, valid_stops))
        return cls(events, train, before_test, valid, test, kind, held_out)

    @cached_property
    def train_events(self) -> Interactions:
        """`train`, with its times."""
        return self.events.first(self.train.lengths)

    def is_valid_event(self) -> NDArray[np.bool_]:
        return ~self.events.sequences.is_among_first(self.train.lengths) & ~self.is_test_event()

    def is_test_event(self) -> NDArray[np.bool_]:
        return ~self.events.sequences.is_among_first(self.before_test.lengths)

    def keeps_seen(self, setting: str) -> bool:
        """Whether the papers' protocol decides the metrics, given the setting `seen`."""
        return self.kind == "given" and setting == "auto"

    def fingerprint(self) -> int:
        """Tells apart two splits of the same events. Checkpoints hold it, so it must not change."""
        return zlib.crc32(np.concatenate([self.train.offsets, self.test.users, self.test.histories.offsets]).data)

    def trained_items(self) -> pd.Index:
        return catalogue_of(self.train, self.events.item_ids)

    def in_catalogue(self, item_ids: pd.Index) -> "Split":
        """With items numbered by their place in `item_ids`; others are dropped."""
        codes = positions_in(item_ids, self.events.item_ids)
        return dataclasses.replace(
            self,
            events=self.events.in_catalogue(item_ids),
            train=self.train.recoded(codes),
            before_test=self.before_test.recoded(codes),
            valid=self.valid.recoded(codes),
            test=self.test.recoded(codes),
        )


_NEEDS = {
    "last": "The split by last events needs a user with four events.",
    "users": "The split by user needs three users with two events each.",
    "given": "valid.txt and test.txt each need a user with two events.",
    "given events": "It needs a user with three events in train.txt, and one with events in test.txt too.",
    "time": "The split by time needs users with earlier events in each of the last two tenths of the log.",
}


def _basket_hint(events: Interactions, kind: str) -> str:
    if kind == "time" or not _has_baskets(events):
        return ""
    return " Events with one time count as one basket; to cut through those, use --set baskets=false."


def catalogue_of(train: Sequences, item_ids: pd.Index) -> pd.Index:
    """The training items' ids, in an order that held-out events cannot affect.

    It is shuffled: threads split the graph by rows, and the first items to appear are its hubs.
    """
    return item_ids[np.random.default_rng(0).permutation(pd.unique(train.items))]


def split_log(events: Interactions, kind: str, baskets: bool = True) -> Split:
    """With `baskets`, no cut parts a user's events of one time."""
    if kind == "time":
        return _by_time(events)
    if kind == "auto" and (split := _by_time_if_users_return(events)):
        return split
    bounds = events.basket_bounds() if baskets else np.arange(len(events) + 1)
    if kind != "auto":
        return {"last": _by_last, "users": _by_random_users}[kind](events, bounds)
    splits = []
    for split_by in (_by_last, _by_random_users):
        with contextlib.suppress(InputError):
            splits.append(split_by(events, bounds))
    return max(splits, key=lambda split: len(split.test)) if splits else _by_last(events, bounds)


def split_by_users(
    events: Interactions,
    valid_users: Integers,
    test_users: Integers,
    kind: str = "given",
    bounds: Integers | None = None,
) -> Split:
    """The papers' protocol: a held-out user's first 80% of events are the history, and the rest the targets."""
    sequences = events.sequences
    cuts = history_lengths(sequences.lengths)
    if bounds is not None:
        cuts = np.maximum(bound_before(bounds, sequences, cuts), bound_after(bounds, sequences, cuts.clip(max=1)))
    train_stops, parts = sequences.lengths.copy(), []
    for users in (valid_users, test_users):
        starts = np.zeros_like(cuts)
        starts[users], train_stops[users] = cuts[users], 0
        parts.append(Holdout.cut(sequences, starts, sequences.lengths))
    valid, test = parts
    valid_stops = sequences.lengths.copy()
    valid_stops[test_users] = 0
    held_out = f"the last fifth of the events of {len(test):,} users who were not learnt from."
    return Split.of(events, kind, train_stops, valid_stops, valid, test, f"Held out for the test: {held_out}")


def history_lengths(lengths: Integers) -> Integers:
    """How many of a held-out user's events the papers take as the history."""
    return lengths * 4 // 5


def bound_before(bounds: Integers, sequences: Sequences, cuts: Integers) -> Integers:
    """Each user's cut, moved back to where its basket begins."""
    firsts = sequences.offsets[:-1]
    return bounds[np.searchsorted(bounds, firsts + cuts.clip(min=0), "right") - 1] - firsts


def bound_after(bounds: Integers, sequences: Sequences, cuts: Integers) -> Integers:
    """Each user's cut, moved on to where the next basket begins, unless one begins there."""
    firsts = sequences.offsets[:-1]
    return bounds[np.searchsorted(bounds, firsts + cuts)] - firsts


def _by_last(events: Interactions, bounds: Integers) -> Split:
    sequences, lengths = events.sequences, events.sequences.lengths
    test_starts = bound_before(bounds, sequences, lengths - 1)
    valid_starts = bound_before(bounds, sequences, test_starts - 1)
    is_long = valid_starts >= 2  # Two events stay, to learn from.
    train_stops, valid_stops = np.where(is_long, valid_starts, lengths), np.where(is_long, test_starts, lengths)
    valid, test = Holdout.cut(sequences, train_stops, valid_stops), Holdout.cut(sequences, valid_stops, lengths)
    unit = "basket" if (lengths - valid_stops).max() > 1 else "event"
    held_out = f"Held out for the test: the last {unit} of each of {len(test):,} users."
    if events.shared_clock() is not None:
        held_out += " Later events of other users were learnt, so production may be harder."
    return Split.of(events, "last", train_stops, valid_stops, valid, test, held_out)


def _by_random_users(events: Interactions, bounds: Integers) -> Split:
    n_baskets = np.diff(np.searchsorted(bounds, events.sequences.offsets))
    eligible = np.random.default_rng(0).permutation(np.flatnonzero(n_baskets >= 2))
    tenth = max(1, len(eligible) // 10) if len(eligible) >= 3 else 0
    return split_by_users(events, eligible[:tenth], eligible[tenth : 2 * tenth], "users", bounds)


def _by_time(events: Interactions) -> Split:
    if events.times is None:
        raise InputError("The split by time needs a log with a time column.")
    sequences, moments = events.sequences, events.times.moments()
    places = [int(share * len(events)) for share in (0.8, 0.9)]
    valid_begins, test_begins = np.partition(moments, places)[places]
    train_stops, valid_stops = (sequences.keep(moments < moment).lengths for moment in (valid_begins, test_begins))
    valid, test = (
        Holdout.cut(sequences, train_stops, valid_stops),
        Holdout.cut(sequences, valid_stops, sequences.lengths),
    )
    period = events.times.take(moments >= test_begins).span()
    held_out = f"Held out for the test: all that {len(test):,} returning users did {period}, the log's last tenth."
    return Split.of(events, "time", train_stops, valid_stops, valid, test, held_out)


def _by_time_if_users_return(events: Interactions) -> Split | None:
    if events.shared_clock() is None:
        return None
    try:
        split = _by_time(events)
    except InputError:
        return None
    later_users = np.count_nonzero(split.train.lengths < events.sequences.lengths) / 2  # In each of the two periods.
    least = max(min(ENOUGH_RETURNING, len(events.user_ids) / 4), LEAST_RETURNING_SHARE * later_users)
    return split if min(len(split.valid), len(split.test)) >= least else None


def _has_baskets(events: Interactions) -> bool:
    return len(events.basket_bounds()) <= len(events)
