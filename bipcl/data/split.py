"""Which events a model learns from, and which it is judged on."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..errors import InputError
from .interactions import Interactions
from .sequences import Integers, Sequences


@dataclass(frozen=True, eq=False)
class Holdout:
    """Histories, and the distinct items that followed each."""

    histories: Sequences
    targets: Sequences
    target_counts: Integers
    """How many targets each history had, counting those that a catalogue lacks. They can only be missed."""

    @classmethod
    def cut(cls, sequences: Sequences, users: Integers, start: Integers, stop: Integers | None = None) -> "Holdout":
        targets = sequences.take(users, start, stop).distinct()
        return cls(sequences.take(users, 0, start), targets, targets.lengths)

    def __len__(self) -> int:
        return len(self.histories)

    def recoded(self, codes: Integers) -> "Holdout":
        return Holdout(self.histories.recoded(codes), self.targets.recoded(codes), self.target_counts)

    def sample(self, most: int) -> "Holdout":
        if len(self) <= most:
            return self
        chosen = np.random.default_rng(0).choice(len(self), most, replace=False)
        return Holdout(self.histories.take(chosen), self.targets.take(chosen), self.target_counts[chosen])

    def repeats_history(self) -> bool:
        """Whether any target is an item that its user had already seen."""
        return bool(np.isin(self.targets.pair_keys(), self.histories.pair_keys()).any())


@dataclass(frozen=True, eq=False)
class Split:
    events: Interactions
    train: Sequences
    valid: Holdout
    test: Holdout
    papers_protocol: bool = False
    """Whether figures must be comparable with the papers', which keep seen items in the ranking."""

    def trained_items(self) -> pd.Index:
        """The training items' ids, in an order that held-out events cannot affect.

        It is shuffled: threads split the graph by rows, and the first items to appear are its hubs.
        """
        return self.events.item_ids[np.random.default_rng(0).permutation(pd.unique(self.train.items))]

    def in_catalogue(self, item_ids: pd.Index) -> "Split":
        """With items numbered by their place in `item_ids`; others are dropped."""
        codes = item_ids.get_indexer(self.events.item_ids)
        events = Interactions(self.events.user_ids, item_ids, self.events.sequences.recoded(codes))
        parts = (self.train.recoded(codes), self.valid.recoded(codes), self.test.recoded(codes))
        return Split(events, *parts, self.papers_protocol)


def split_given_users(events: Interactions, train: Integers, valid: Integers, test: Integers) -> Split:
    """The papers' protocol: a held-out user's first 80% of events are the history, and the rest the targets."""
    sequences = events.sequences

    def hold_out(users: Integers) -> Holdout:
        users = users[sequences.lengths[users] >= 2]
        return Holdout.cut(sequences, users, sequences.lengths[users] * 4 // 5)

    return Split(events, sequences.take(train), hold_out(valid), hold_out(test), papers_protocol=True)


def split_last_events(events: Interactions) -> Split:
    """Holds out each user's last event for testing and the one before for validation, if two others remain."""
    sequences, lengths = events.sequences, events.sequences.lengths
    users = np.flatnonzero(lengths >= 4)
    if len(users) == 0:
        raise InputError("No user has four events, which is the least that training, validation and test need.")
    train = sequences.take(np.arange(len(lengths)), 0, np.where(lengths >= 4, lengths - 2, lengths))
    last = lengths[users] - 1
    return Split(events, train, Holdout.cut(sequences, users, last - 1, last), Holdout.cut(sequences, users, last))
