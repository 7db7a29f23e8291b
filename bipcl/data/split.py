"""Which events a model learns from, and which it is judged on."""

import zlib
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..errors import InputError
from .interactions import Interactions, positions_in
from .sequences import Integers, Sequences


@dataclass(frozen=True, eq=False)
class Holdout:
    """Some users' histories, and the distinct items that followed each."""

    users: Integers
    histories: Sequences
    targets: Sequences
    target_counts: Integers
    """How many targets each history had, counting those that a catalogue lacks. They can only be missed."""

    @classmethod
    def cut(cls, sequences: Sequences, starts: Integers, stops: Integers) -> "Holdout":
        """Each user's events [start:stop] are targets. Users without a history or without targets stay out."""
        users = np.flatnonzero((starts > 0) & (stops > starts))
        targets = sequences.take(users, starts[users], stops[users]).distinct()
        return cls(users, sequences.take(users, 0, starts[users]), targets, targets.lengths)

    def __len__(self) -> int:
        return len(self.users)

    def recoded(self, codes: Integers) -> "Holdout":
        return Holdout(self.users, self.histories.recoded(codes), self.targets.recoded(codes), self.target_counts)

    def take(self, which: Integers) -> "Holdout":
        return Holdout(
            self.users[which], self.histories.take(which), self.targets.take(which), self.target_counts[which]
        )

    def sample(self, most: int) -> "Holdout":
        return self if len(self) <= most else self.take(np.random.default_rng(0).choice(len(self), most, replace=False))

    def hits(self, lists: Integers) -> NDArray[np.bool_]:
        """Which places of the lists [users, k] hold a target. A list that has run out holds -1."""
        return np.isin(np.arange(len(lists))[:, None] << 32 | lists, self.targets.pair_keys()) & (lists >= 0)

    def repeats_history(self) -> bool:
        """Whether any target is an item that its user had already seen."""
        return bool(np.isin(self.targets.pair_keys(), self.histories.pair_keys()).any())


@dataclass(frozen=True, eq=False)
class Split:
    events: Interactions
    train: Sequences
    """For each user, the first events, or none."""
    valid: Holdout
    test: Holdout
    kind: str
    """"last", "users", "time", or "given" for a benchmark's own split, which follows the papers' protocol."""

    @classmethod
    def of(cls, events: Interactions, kind: str, train_stops: Integers, valid: Holdout, test: Holdout) -> "Split":
        if not len(valid) or not len(test):
            raise InputError(f"The log is too small to hold events out. {_NEEDS[kind]}")
        return cls(events, events.sequences.take(np.arange(len(train_stops)), 0, train_stops), valid, test, kind)

    def keeps_seen(self, setting: str) -> bool:
        """Whether the papers' protocol decides the figures, given the setting `seen`."""
        return self.kind == "given" and setting == "auto"

    def fingerprint(self) -> int:
        """Tells apart two splits of the same events."""
        return zlib.crc32(np.concatenate([self.train.offsets, self.test.users, self.test.histories.offsets]).data)

    def trained_items(self) -> pd.Index:
        return catalogue_of(self.train, self.events.item_ids)

    def in_catalogue(self, item_ids: pd.Index) -> "Split":
        """With items numbered by their place in `item_ids`; others are dropped."""
        codes = positions_in(item_ids, self.events.item_ids)
        events = Interactions(self.events.user_ids, item_ids, self.events.sequences.recoded(codes))
        return Split(events, self.train.recoded(codes), self.valid.recoded(codes), self.test.recoded(codes), self.kind)


_NEEDS = {
    "last": "The split by last events needs a user with four events; try --set split=users.",
    "users": "The split by user needs three users with two events each.",
    "given": "valid.txt and test.txt each need a user with two events.",
    "time": "The split by time needs users with earlier events in each of the last two tenths of the log.",
}


def catalogue_of(train: Sequences, item_ids: pd.Index) -> pd.Index:
    """The training items' ids, in an order that held-out events cannot affect.

    It is shuffled: threads split the graph by rows, and the first items to appear are its hubs.
    """
    return item_ids[np.random.default_rng(0).permutation(pd.unique(train.items))]


def split_log(events: Interactions, kind: str) -> Split:
    if kind == "users":
        eligible = np.random.default_rng(0).permutation(np.flatnonzero(events.sequences.lengths >= 2))
        tenth = max(1, len(eligible) // 10) if len(eligible) >= 3 else 0
        return split_by_users(events, eligible[:tenth], eligible[tenth : 2 * tenth], kind)
    lengths = events.sequences.lengths
    if kind == "time":
        train_stops, valid_stops = _counts_before(events, 0.8), _counts_before(events, 0.9)
    else:
        train_stops, valid_stops = (np.where(lengths >= 4, lengths - held, lengths) for held in (2, 1))
    valid, test = (
        Holdout.cut(events.sequences, train_stops, valid_stops),
        Holdout.cut(events.sequences, valid_stops, lengths),
    )
    return Split.of(events, kind, train_stops, valid, test)


def split_by_users(events: Interactions, valid_users: Integers, test_users: Integers, kind: str = "given") -> Split:
    """The papers' protocol: a held-out user's first 80% of events are the history, and the rest the targets."""
    lengths, parts = events.sequences.lengths, []
    train_stops = lengths.copy()
    for users in (valid_users, test_users):
        starts = np.zeros_like(lengths)
        starts[users], train_stops[users] = history_lengths(lengths[users]), 0
        parts.append(Holdout.cut(events.sequences, starts, lengths))
    return Split.of(events, kind, train_stops, *parts)


def history_lengths(lengths: Integers) -> Integers:
    """How many of a held-out user's events the papers take as the history."""
    return lengths * 4 // 5


def _counts_before(events: Interactions, share: float) -> Integers:
    """How many of each user's events precede the moment by which `share` of the log had happened."""
    if events.times is None:
        raise InputError("The split by time needs a log with a time column.")
    moment = np.partition(events.times, place := int(share * len(events)))[place]
    return events.sequences.keep(events.times < moment).lengths
