"""An event log, ordered by user and time."""

import hashlib
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from .sequences import Integers, Sequences, stable_order


@dataclass(frozen=True, eq=False)
class Interactions:
    """Each user's items, oldest first. `sequences[u]` belongs to `user_ids[u]` and holds positions in `item_ids`."""

    user_ids: pd.Index
    item_ids: pd.Index
    sequences: Sequences
    times: Integers | None = None
    """For each entry of `sequences.items`. Only their order means anything."""
    reading: dict[str, Any] = field(default_factory=dict)
    """How the log was read: its size before filtering, its columns, and the rows left out."""

    @classmethod
    def read(cls, path: str | os.PathLike[str], **options: Any) -> "Interactions":
        """Reads CSV and its kin, JSON lines, Parquet or `user item …` lines. Ids are text, exactly as written.

        `user`, `item` and `time` name columns, or give their positions from 0. docs/data.md lists all options.
        """
        from .reading import ReadOptions, read_events

        return read_events(Path(path), ReadOptions.of(options))

    @classmethod
    def from_frame(cls, frame: Any, **options: Any) -> "Interactions":
        """The same from a pandas DataFrame or an Arrow table. Ids keep their type."""
        from .reading import ReadOptions, events_of_frame

        return events_of_frame(frame, ReadOptions.of(options))

    @classmethod
    def from_columns(cls, users: ArrayLike, items: ArrayLike, times: ArrayLike | None = None) -> "Interactions":
        """From clean columns: no blanks, and integer times."""
        (user_codes, user_ids), (item_codes, item_ids) = (pd.factorize(pd.Series(ids)) for ids in (users, items))
        return cls.from_codes(user_codes, user_ids, item_codes, item_ids, None if times is None else np.asarray(times))

    @classmethod
    def from_codes(
        cls, users: Integers, user_ids: pd.Index, items: Integers, item_ids: pd.Index, times: Integers | None
    ) -> "Interactions":
        """Events with equal times, or without any, keep their order. Ids without an event are dropped."""
        counts, has_events = (
            np.bincount(users, minlength=len(user_ids)),
            np.bincount(items, minlength=len(item_ids)) > 0,
        )
        if times is None:
            order = stable_order(users)
        else:
            by_time = stable_order(times)
            order = by_time[stable_order(users[by_time])]
        sequences = Sequences.from_lengths(items[order], counts[counts > 0])
        if not has_events.all():
            sequences = sequences.recoded(np.cumsum(has_events) - 1)
        return cls(user_ids[counts > 0], item_ids[has_events], sequences, None if times is None else times[order])

    def to_frame(self) -> pd.DataFrame:
        """Columns user_id and item_id, each user's events oldest first."""
        users, items = self.user_ids[self.sequences.owners()], self.item_ids[self.sequences.items]
        return pd.DataFrame({"user_id": users, "item_id": items})

    def counts(self) -> dict[str, int]:
        return {"users": len(self.user_ids), "items": len(self.item_ids), "events": len(self)}

    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps([self.user_ids.tolist(), self.item_ids.tolist()]).encode())
        for array in (self.sequences.items, self.sequences.offsets):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def __len__(self) -> int:
        return len(self.sequences.items)

    def __repr__(self) -> str:
        return f"Interactions({', '.join(f'{count:,} {name}' for name, count in self.counts().items())})"


def positions_in(known: pd.Index, ids: pd.Index) -> Integers:
    """Where each id is among `known`, or -1. Ids match as text, so 7 finds the "7" that was read from a file."""
    if known.dtype != ids.dtype:
        known, ids = known.astype(str), ids.astype(str)
    return known.get_indexer(ids)
