"""The items that a list may hold, in the form that `topk_scores` searches."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..data.sequences import Integers, Sequences
from .ranker import Ranking, places_in

Terms = tuple[Tensor, Tensor, Tensor]


class Subset(NamedTuple):
    items: Integers
    """Each row's item, and then -1, which an empty place of a list picks."""
    rows: Integers
    """Each item's row, or -1."""
    rows_on_device: Tensor


class Catalogue(NamedTuple):
    """Few candidates get a table of their own. If most items are candidates, the others get a gain of -inf."""

    vectors: Tensor
    gains: Tensor | None
    n_candidates: int
    subset: Subset | None = None
    """None if the rows are the items."""

    @classmethod
    def of(cls, vectors: Tensor, gains: Tensor | None, candidates: Integers | None) -> "Catalogue":
        if candidates is None:
            return cls(vectors, gains, len(vectors))
        chosen = torch.as_tensor(candidates, device=vectors.device)
        gains = vectors.new_zeros(len(vectors)) if gains is None else gains
        if not len(candidates) or 2 * len(candidates) > len(vectors):
            masked = torch.full_like(gains, -torch.inf).index_copy_(0, chosen, gains[chosen])
            return cls(vectors, masked, len(candidates))
        rows = places_in(candidates, len(vectors))
        subset = Subset(np.append(candidates, -1), rows, torch.as_tensor(rows, device=vectors.device))
        return cls(vectors[chosen], gains[chosen], len(candidates), subset)

    def own_terms(self, terms: Terms) -> Terms:
        """By row. A term of an item without one adds 0 to the first."""
        if self.subset is None:
            return terms
        owners, items, gains = terms
        rows = self.subset.rows_on_device[items]
        return owners, rows.clamp(min=0), gains * (rows >= 0)

    def own_pairs(self, histories: Sequences) -> tuple[Tensor, Tensor]:
        """Each history with the rows of its items."""
        histories = histories if self.subset is None else histories.recoded(self.subset.rows)
        owners, rows = (torch.as_tensor(x, device=self.vectors.device) for x in (histories.owners(), histories.items))
        return owners, rows

    def holds(self, items: Integers) -> NDArray[np.bool_]:
        """Which of `items` a list may hold."""
        if self.subset is not None:
            return self.subset.rows[items] >= 0
        if self.gains is None:
            return np.ones(items.shape, bool)
        return self.gains[torch.as_tensor(items, device=self.gains.device)].isfinite().cpu().numpy()

    def ranking(self, scores: Tensor, rows: Tensor) -> Ranking:
        """From the results of `topk_scores`. No list is longer than there are candidates."""
        best, listed = (x.cpu().numpy()[:, : self.n_candidates] for x in (scores, rows))
        return best, listed if self.subset is None else self.subset.items[listed]
