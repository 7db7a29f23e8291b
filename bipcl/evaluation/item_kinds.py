"""Metrics of what kind of item a list holds: new or known, and of a familiar category or not."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..data.holdout import Holdout
from ..data.interactions import Interactions
from ..data.item_filters import categories_of
from ..data.item_table import ItemTable
from ..data.sequences import Integers, Sequences, is_among

LEAST_NEW_SHARE = 0.01
"""Of the targets. With fewer new items among them, and none in the catalogue, they are not reported apart."""


class ItemKinds(NamedTuple):
    is_new: NDArray[np.bool_]
    """For each item of the catalogue: whether it has no training event."""
    categories: Sequences | None
    """Each item's."""

    @classmethod
    def of(cls, train: Interactions, table: ItemTable | None) -> "ItemKinds":
        is_new = np.bincount(train.sequences.items, minlength=len(train.item_ids)) == 0
        return cls(is_new, None if table is None else categories_of(table, train.item_ids))

    def measure(self, lists: Integers, holdout: Holdout, cutoffs: tuple[int, ...]) -> dict[str, float]:
        return self._new_items_apart(lists, holdout, cutoffs) | self._novelty(lists, holdout.histories, cutoffs)

    def _new_items_apart(self, lists: Integers, holdout: Holdout, cutoffs: tuple[int, ...]) -> dict[str, float]:
        """Each recall is the kind's hits over its targets, of all users together. Unlisted targets are new."""
        n_targets, n_known = holdout.target_counts.sum(), np.count_nonzero(~self.is_new[holdout.targets.items])
        if n_targets - n_known < LEAST_NEW_SHARE * n_targets and not self.is_new.any():
            return {}
        hits, is_new = holdout.hits(lists), self.is_new[lists] & (lists >= 0)
        kinds = {"new": (hits & is_new, n_targets - n_known), "known": (hits & ~is_new, n_known)}
        metrics = {}
        for k in cutoffs:
            for kind, (own_hits, count) in kinds.items():
                if count:
                    metrics[f"{kind}_item_recall@{k}"] = float(own_hits[:, :k].sum() / count)
            metrics[f"new_item_share@{k}"] = float(is_new[:, :k].sum() / max(int(np.sum(lists[:, :k] >= 0)), 1))
        return metrics

    def _novelty(self, lists: Integers, histories: Sequences, cutoffs: tuple[int, ...]) -> dict[str, float]:
        """Of the listed items that have a category: the share that have none in common with their user's history."""
        if self.categories is None:
            return {}
        had, listed = self.categories.take(histories.items), self.categories.take(lists.clip(min=0).ravel())
        had_keys = histories.owners()[had.owners()] << 32 | had.items
        is_familiar = is_among(listed.owners() // max(lists.shape[1], 1) << 32 | listed.items, had_keys)
        counts = (listed.lengths > 0).reshape(lists.shape) & (lists >= 0)
        is_novel = counts & (listed.keep(is_familiar).lengths == 0).reshape(lists.shape)
        return {f"novelty@{k}": float(is_novel[:, :k].sum() / max(int(counts[:, :k].sum()), 1)) for k in cutoffs}
