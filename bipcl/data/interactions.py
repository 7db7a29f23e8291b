"""An event log, ordered by user and time."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from ..errors import InputError
from .ids import positions_in
from .reading import ReadOptions, read_log
from .reading.events import Events, Reading
from .sequences import Integers, Sequences, core_mask, dense_ranks, stable_order
from .times import Times


@dataclass(frozen=True, eq=False)
class Interactions:
    """An event log, held as each user's items, oldest first. Build one with `read` or `from_frame`.

    Its `len` is the number of events.

    Attributes:
        user_ids, item_ids: the distinct ids, each as a pandas Index.
        sequences: `sequences[u]` is the history of `user_ids[u]`, as positions in `item_ids`.
        times: the time of each event, or None if the log has no times.
        reading: a record of how the log was read, and of the rows that were left out.
        item_names: a mapping from item id to name, for the items that have one.
        whole: if the option `core` left events out, the log with those too. An update can then let them in.
    """

    user_ids: pd.Index
    item_ids: pd.Index
    sequences: Sequences
    times: Times | None = None
    """For each entry of `sequences.items`."""
    reading: Reading = field(default_factory=Reading)
    item_names: dict[Hashable, str] = field(default_factory=dict)
    """By item id, for the items that have one."""
    whole: "Interactions | None" = None

    @classmethod
    def read(cls, path: str | os.PathLike[str], **options: Any) -> "Interactions":
        """Reads a log from delimited text, JSON lines, Parquet, a spreadsheet, or lines of `user item item …`.

        Ids are kept as text, so `007` and `7` differ. The options `user`, `item` and `time` name columns, or give their
        positions from 0. docs/data.md lists all options.
        """
        return read_interactions(Path(path), options)

    @classmethod
    def from_frame(cls, frame: Any, **options: Any) -> "Interactions":
        """Reads a pandas DataFrame or an Arrow table, with the options of `read`. Ids keep their type."""
        return read_interactions(frame, options)

    @classmethod
    def from_columns(cls, users: ArrayLike, items: ArrayLike, times: ArrayLike | None = None) -> "Interactions":
        """Builds a log from arrays with one entry an event. They must have no blanks, and times must be integers."""
        (user_codes, user_ids), (item_codes, item_ids) = (pd.factorize(pd.Series(ids)) for ids in (users, items))
        timed = None if times is None else Times.of(np.asarray(times))
        return cls.of(Events(user_codes, user_ids, item_codes, item_ids, timed))

    @classmethod
    def of(cls, events: Events) -> "Interactions":
        """Builds a log from the reader's events, by ordering them by user and time.

        Events with equal times, or without any, keep their order. Ids without an event are dropped.
        """
        lengths = np.bincount(events.users, minlength=len(events.user_ids))
        has_events = np.bincount(events.items, minlength=len(events.item_ids)) > 0
        if events.times is None:
            order = stable_order(events.users)
        else:
            by_time = stable_order(events.times.ordinals())
            order = by_time[stable_order(events.users[by_time])]
        sequences = Sequences.from_lengths(events.items[order], lengths[lengths > 0])
        if not has_events.all():
            sequences = sequences.recoded(np.cumsum(has_events) - 1)
        return cls(
            user_ids=events.user_ids[lengths > 0],
            item_ids=events.item_ids[has_events],
            sequences=sequences,
            times=events.times and events.times.take(order),
            reading=events.reading,
            item_names=events.item_names,
        )

    def to_frame(self, times: bool = True) -> pd.DataFrame:
        """Returns the columns user_id, item_id and time, with each user's events oldest first.

        The column time is absent if the log has no times, or with `times=False`.
        """
        users, items = self.user_ids[self.sequences.owners()], self.item_ids[self.sequences.items]
        frame = pd.DataFrame({"user_id": users, "item_id": items})
        return frame.assign(time=self.times.values()) if times and self.times else frame

    def keep(self, mask: NDArray[np.bool_]) -> "Interactions":
        """Returns the log without the events where `mask` is false. Users and items keep their ids and positions."""
        return dataclasses.replace(
            self, sequences=self.sequences.keep(mask), times=self.times and self.times.take(mask)
        )

    def part(self, mask: NDArray[np.bool_]) -> "Interactions":
        """Returns a log of only the events where `mask` is true, without the users and items that then have none."""
        sequences = self.sequences
        events = Events(sequences.owners(), self.user_ids, sequences.items, self.item_ids, self.times, self.reading)
        part = Interactions.of(events.take(np.flatnonzero(mask)))
        names = {item: self.item_names[item] for item in part.item_ids.tolist() if item in self.item_names}
        return dataclasses.replace(part, item_names=names)

    def first(self, counts: Integers) -> "Interactions":
        """Returns the log with only the first `counts[u]` events of each user u."""
        return self.keep(self.sequences.is_among_first(counts))

    def in_catalogue(self, item_ids: pd.Index) -> "Interactions":
        """Returns the log with items numbered by their place in `item_ids`. Events of other items are dropped."""
        codes = positions_in(item_ids, self.item_ids)
        times = self.times and self.times.take(codes[self.sequences.items] >= 0)
        return dataclasses.replace(self, item_ids=item_ids, sequences=self.sequences.recoded(codes), times=times)

    def with_items_first(self, item_ids: pd.Index) -> "Interactions":
        """Returns the same events with `item_ids` numbered first, and the log's other items after them."""
        return self.in_catalogue(item_ids.append(self.item_ids[positions_in(item_ids, self.item_ids) < 0]))

    def basket_bounds(self) -> Integers:
        """Returns the positions in `sequences.items` at which baskets begin, followed by the number of events.

        A basket is one user's events at one time. In a log without times, each event is a basket.
        """
        is_bound = np.ones(len(self) + 1, bool)
        if self.times:
            moments = self.times.moments()
            is_bound[1:-1] = moments[1:] != moments[:-1]
            is_bound[self.sequences.offsets] = True
        return np.flatnonzero(is_bound)

    def shared_clock(self) -> Integers | None:
        """Returns each event's time as an integer, or None if times cannot be compared between users.

        They cannot if the log has none, or if they are a counter that starts anew for each user.
        """
        if not self.times or not len(self):
            return None
        moments = self.times.moments()
        firsts = moments[self.sequences.offsets[:-1][self.sequences.lengths > 0]]
        is_counter = not self.times.are_dates and np.mean(firsts == firsts.min()) > 0.5
        return None if is_counter else moments

    def newer_shares(self) -> NDArray[np.floating] | None:
        """Returns, for each event, the share of the log's events that are later. It is None without a shared clock."""
        return self._newer_shares

    @cached_property
    def _newer_shares(self) -> NDArray[np.floating] | None:
        if (moments := self.shared_clock()) is None:
            return None
        ranks = dense_ranks(moments)
        return 1 - np.bincount(ranks).cumsum()[ranks] / len(ranks)

    def counts(self) -> dict[str, int]:
        """Returns how many "users", "items" and "events" the log has."""
        return {"users": len(self.user_ids), "items": len(self.item_ids), "events": len(self)}

    def fingerprint(self) -> str:
        """Returns a hash of the ids and the sequences. Checkpoints store it, so it is the same in every version."""
        digest = hashlib.sha256(json.dumps([self.user_ids.tolist(), self.item_ids.tolist()]).encode())
        for array in (self.sequences.items, self.sequences.offsets):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def __len__(self) -> int:
        return len(self.sequences.items)

    def __repr__(self) -> str:
        return f"Interactions({', '.join(f'{count:,} {name}' for name, count in self.counts().items())})"


def read_interactions(source: Any, options: dict[str, Any], earlier: Reading | None = None) -> Interactions:
    """`source` is a Path or a table. `earlier` is the reading of a log that this one follows."""
    chosen = ReadOptions.of(options)
    log = Interactions.of(read_log(source, chosen, earlier))
    if chosen.core == 1 or (is_inside := core_mask(log.sequences.owners(), log.sequences.items, chosen.core)).all():
        return log
    reason, count = f"outside the {chosen.core}-core", int(np.count_nonzero(~is_inside))
    if not is_inside.any():
        raise InputError(f"No event is left. Rows left out, {reason}: {count:,}.")
    reading = log.reading | Reading(left_out=log.reading["left_out"] | {reason: count})
    return dataclasses.replace(log.part(is_inside), reading=reading, whole=log)
