"""Metrics of ranked lists over the whole catalogue."""

import numpy as np
from numpy.typing import NDArray

from ..data.sequences import Integers
from ..data.split import Holdout
from ..serving.rankers import Ranker

CUTOFFS = (20, 50)


def evaluate(
    ranker: Ranker, holdout: Holdout, filter_seen: bool, cutoffs: tuple[int, ...] = CUTOFFS
) -> dict[str, float]:
    _, lists = ranker.rank(holdout.histories, max(cutoffs), filter_seen)
    return {name: float(values.mean()) for name, values in per_user(lists, holdout, cutoffs).items()}


def per_user(lists: Integers, holdout: Holdout, cutoffs: tuple[int, ...]) -> dict[str, NDArray[np.floating]]:
    """`lists` is [users, k], best first, with -1 where a list has run out."""
    keys = np.arange(len(lists))[:, None] << 32 | lists
    all_hits = np.isin(keys, holdout.targets.pair_keys()) & (lists >= 0)
    discounts = 1 / np.log2(np.arange(max(cutoffs)) + 2)
    ideal = np.cumsum(discounts)
    metrics: dict[str, NDArray[np.floating]] = {}
    for k in cutoffs:
        hits = all_hits[:, :k]
        count, gain = hits.sum(1), hits @ discounts[: hits.shape[1]]
        metrics |= {
            f"recall@{k}": count / holdout.target_counts,
            f"ndcg@{k}": gain / ideal[np.minimum(holdout.target_counts, k) - 1],
            # The papers take the ideal from the number of hits, not of targets.
            f"ndcg_paper@{k}": gain / ideal[np.maximum(count, 1) - 1],
            f"hr@{k}": (count > 0).astype(float),
        }
    return metrics
