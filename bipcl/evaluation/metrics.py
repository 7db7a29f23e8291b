"""Metrics of ranked lists over the whole catalogue."""

from typing import Any

import numpy as np
import scipy.special
from numpy.typing import NDArray

from ..data.holdout import Holdout
from ..data.sequences import Integers
from ..scoring.ranker import Ranker
from .item_kinds import ItemKinds

WATCHED_CUTOFF = 20
"""Training watches recall at this, whichever cutoffs are reported."""
LEAST_REPEAT_SHARE = 0.01

PerUser = dict[str, NDArray[np.floating]]
"""For each metric, such as "ndcg@20", a value for each user."""

Metrics = dict[str, Any]
"""The mean of each metric, `users`, and under `intervals` the half-width of each mean's 95% interval."""


def evaluate(
    ranker: Ranker,
    holdout: Holdout,
    n_items: int,
    filter_seen: bool,
    cutoffs: tuple[int, ...] = (20, 50),
    kinds: ItemKinds | None = None,
) -> tuple[Metrics, PerUser]:
    """With `coverage@k`, the metrics of `_repeats_apart` and of `kinds`, and the main ones again `by_activity`."""
    _, lists = ranker.rank_distributed(holdout.histories, max(cutoffs), filter_seen)
    values = per_user(lists, holdout, cutoffs)
    listed = {k: np.count_nonzero(np.bincount(lists[:, :k].ravel() + 1)[1:]) for k in cutoffs}
    coverage = {f"coverage@{k}": int(count) / n_items for k, count in listed.items()}
    by_activity = {"by_activity": _by_activity(values, holdout.histories.lengths)}
    apart = _repeats_apart(lists, holdout, cutoffs) | (kinds.measure(lists, holdout, cutoffs) if kinds else {})
    return summarize(values) | coverage | apart | by_activity, values


def watched_recall(ranker: Ranker, holdout: Holdout, filter_seen: bool) -> float:
    _, lists = ranker.rank_distributed(holdout.histories, WATCHED_CUTOFF, filter_seen)
    return float(np.mean(holdout.hits(lists).sum(1) / holdout.target_counts))


def per_user(lists: Integers, holdout: Holdout, cutoffs: tuple[int, ...]) -> PerUser:
    """`lists` is [users, k], best first, with -1 where a list has run out."""
    all_hits = holdout.hits(lists)
    discounts = 1 / np.log2(np.arange(max(cutoffs)) + 2)
    ideal = np.cumsum(discounts)
    values: PerUser = {}
    for k in cutoffs:
        hits = all_hits[:, :k]
        count, gain = hits.sum(1), hits @ discounts[: hits.shape[1]]
        values |= {
            f"recall@{k}": count / holdout.target_counts,
            f"ndcg@{k}": gain / ideal[np.minimum(holdout.target_counts, k) - 1],
            # The papers take the ideal from the number of hits, not of targets.
            f"ndcg_paper@{k}": gain / ideal[np.maximum(count, 1) - 1],
            f"hr@{k}": (count > 0).astype(float),
            f"mrr@{k}": (hits / np.arange(1, hits.shape[1] + 1)).max(1),
        }
    return values


def summarize(values: PerUser) -> Metrics:
    means = {name: float(per_user.mean()) for name, per_user in values.items()}
    intervals = {name: _wilson_half_width(per_user) for name, per_user in values.items()}
    return means | {"users": len(next(iter(values.values()))), "intervals": intervals}


def paired_half_width(gains: NDArray[np.floating]) -> float:
    """Of the 95% interval of a mean difference in [-1, 1]: Student's, with one more user's worth of doubt.

    That keeps a few users who all agree from looking certain.
    """
    n = len(gains)
    return float(scipy.special.stdtrit(n, 0.975) * np.sqrt((gains.var() + 1 / n) / n))


def _wilson_half_width(values: NDArray[np.floating]) -> float:
    """For values in [0, 1]: close to 1.96 standard errors, but never 0 for a few equal values."""
    n, z = len(values), 1.96
    return float(z * np.sqrt(values.var() / n + (z / (2 * n)) ** 2) / (1 + z * z / n))


def _repeats_apart(lists: Integers, holdout: Holdout, cutoffs: tuple[int, ...]) -> dict[str, float]:
    """Recall of the targets that their user has had before and of the others, and the lists' share of such repeats.

    Each recall is a mean over the users who have such a target. If hardly any target is a repeat, there are none.
    """
    if holdout.repeat_share() < LEAST_REPEAT_SHARE:
        return {}
    hits, is_repeat = holdout.hits(lists), holdout.histories.holds(lists)
    kinds = {
        "repeat": (hits & is_repeat, holdout.repeat_counts),
        "discovery": (hits & ~is_repeat, holdout.target_counts - holdout.repeat_counts),
    }
    metrics = {}
    for k in cutoffs:
        for kind, (own_hits, counts) in kinds.items():
            if (asks := counts > 0).any():
                metrics[f"{kind}_recall@{k}"] = float(np.mean(own_hits[asks, :k].sum(1) / counts[asks]))
        metrics[f"repeat_share@{k}"] = float(is_repeat[:, :k].sum() / max(int(np.sum(lists[:, :k] >= 0)), 1))
    return metrics


def _by_activity(values: PerUser, lengths: Integers) -> dict[str, Metrics]:
    """For about a third of the users at a time, by the number of events in their history."""
    thirds = np.searchsorted(np.quantile(lengths, [1 / 3, 2 / 3]), lengths)
    groups = {}
    for third in np.unique(thirds):
        is_member = thirds == third
        label = f"{lengths[is_member].min()} to {lengths[is_member].max()} events"
        groups[label] = summarize({name: per_user[is_member] for name, per_user in values.items()})
    return groups
