"""An event log, ordered by user and time."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from .sequences import Sequences


@dataclass(frozen=True, eq=False)
class Interactions:
    """Each user's items, oldest first. `sequences[u]` belongs to `user_ids[u]` and holds positions in `item_ids`."""

    user_ids: pd.Index
    item_ids: pd.Index
    sequences: Sequences

    @classmethod
    def from_columns(cls, users: ArrayLike, items: ArrayLike, times: ArrayLike | None = None) -> "Interactions":
        """From one entry an event. Events with equal times, or without any, keep their order."""
        user_codes, user_ids = pd.factorize(pd.Series(users))
        item_codes, item_ids = pd.factorize(pd.Series(items))
        order = np.lexsort((user_codes,) if times is None else (np.asarray(times), user_codes))
        return cls(user_ids, item_ids, Sequences.from_lengths(item_codes[order], np.bincount(user_codes)))

    def to_frame(self) -> pd.DataFrame:
        """Columns user_id and item_id, each user's events oldest first."""
        users, items = self.user_ids[self.sequences.owners()], self.item_ids[self.sequences.items]
        return pd.DataFrame({"user_id": users, "item_id": items})

    def __len__(self) -> int:
        return len(self.sequences.items)

    def __repr__(self) -> str:
        return f"Interactions({len(self.user_ids):,} users, {len(self.item_ids):,} items, {len(self):,} events)"
