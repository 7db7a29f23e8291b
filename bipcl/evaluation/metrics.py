"""Metrics of ranked lists over the whole catalogue."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..data.sequences import Integers
from ..data.split import Holdout
from ..scoring.scorer import Ranker

CUTOFFS = (20, 50)


def evaluate(ranker: Ranker, holdout: Holdout, n_items: int, filter_seen: bool) -> dict[str, Any]:
    """Means over users, `coverage@k`, and under `intervals` the half-width of each mean's 95% interval."""
    _, lists = ranker.rank_distributed(holdout.histories, max(CUTOFFS), filter_seen)
    metrics = per_user(lists, holdout, CUTOFFS)
    listed = {k: np.count_nonzero(np.bincount(lists[:, :k].ravel() + 1)[1:]) for k in CUTOFFS}
    coverage = {f"coverage@{k}": int(count) / n_items for k, count in listed.items()}
    return summarize(metrics) | coverage | {"by_activity": _by_activity(metrics, holdout.histories.lengths)}


def summarize(metrics: dict[str, NDArray[np.floating]]) -> dict[str, Any]:
    means = {name: float(values.mean()) for name, values in metrics.items()}
    intervals = {name: _half_width(values) for name, values in metrics.items()}
    return means | {"users": len(next(iter(metrics.values()))), "intervals": intervals}


def _by_activity(metrics: dict[str, NDArray[np.floating]], lengths: Integers) -> dict[str, Any]:
    """For about a third of the users at a time, by the number of events in their history."""
    thirds = np.searchsorted(np.quantile(lengths, [1 / 3, 2 / 3]), lengths)
    groups = (thirds == third for third in np.unique(thirds))
    return {
        f"{lengths[group].min()}–{lengths[group].max()} events": summarize({m: v[group] for m, v in metrics.items()})
        for group in groups
    }


def recall(ranker: Ranker, holdout: Holdout, filter_seen: bool) -> float:
    """Recall@20, which training watches."""
    return float(
        per_user(ranker.rank_distributed(holdout.histories, 20, filter_seen)[1], holdout, (20,))["recall@20"].mean()
    )


def _half_width(values: NDArray[np.floating]) -> float:
    """Wilson's, for values in [0, 1]: close to 1.96 standard errors, but never 0 for a few equal values."""
    n, z = len(values), 1.96
    return float(z * np.sqrt(values.var() / n + (z / (2 * n)) ** 2) / (1 + z * z / n))


def per_user(lists: Integers, holdout: Holdout, cutoffs: tuple[int, ...]) -> dict[str, NDArray[np.floating]]:
    """`lists` is [users, k], best first, with -1 where a list has run out."""
    all_hits = holdout.hits(lists)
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
            f"mrr@{k}": (hits / np.arange(1, hits.shape[1] + 1)).max(1),
        }
    return metrics
