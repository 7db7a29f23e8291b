"""The events that a model is asked to predict."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from .sequences import Integers, Sequences, is_among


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

    @classmethod
    def joined(cls, parts: "list[Holdout]") -> "Holdout":
        return cls(
            users=np.concatenate([part.users for part in parts]),
            histories=Sequences.joined([part.histories for part in parts]),
            targets=Sequences.joined([part.targets for part in parts]),
            target_counts=np.concatenate([part.target_counts for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.users)

    def recoded(self, codes: Integers) -> "Holdout":
        return Holdout(self.users, self.histories.recoded(codes), self.targets.recoded(codes), self.target_counts)

    def take(self, which: Integers) -> "Holdout":
        return Holdout(
            self.users[which], self.histories.take(which), self.targets.take(which), self.target_counts[which]
        )

    def with_histories(self) -> "Holdout":
        """Without the users of whose history the catalogue has no item."""
        return self.take(np.flatnonzero(self.histories.lengths))

    def sample(self, most: int) -> "Holdout":
        return self if len(self) <= most else self.take(self.sample_rows(most))

    def sample_rows(self, most: int) -> Integers:
        """Always the same ones."""
        if len(self) <= most:
            return np.arange(len(self))
        return np.random.default_rng(0).choice(len(self), most, replace=False)

    def hits(self, lists: Integers) -> NDArray[np.bool_]:
        """Which places of the lists [users, k] hold a target. A list that has run out holds -1."""
        return self.targets.holds(lists)

    @cached_property
    def repeat_counts(self) -> Integers:
        """How many of each user's targets are in that user's history."""
        return self.targets.keep(is_among(self.targets.pair_keys(), self.histories.pair_keys())).lengths

    def repeat_share(self) -> float:
        """Of the targets: those that their user had already seen."""
        return self.repeat_counts.sum() / max(len(self.targets.items), 1)
