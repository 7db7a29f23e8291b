"""A scorer's metrics beside those of the baselines, and the verdict that follows."""

from typing import Literal, NamedTuple, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from ..data.holdout import Holdout
from ..data.interactions import Interactions
from ..data.item_table import ItemTable
from ..scoring.baselines import AlikeRanker, OwnItemsRanker, PopularRanker, WalkRanker
from ..scoring.counts import Counts
from ..scoring.ranker import Ranker, limited
from ..scoring.scorer import Scorer
from .item_kinds import ItemKinds
from .metrics import Metrics, PerUser, evaluate, paired_half_width

WALK_USERS = 5000
"""The walk and the most alike items rank for a sample of no more than this."""
SCORES, LEAST_SAMPLE = 300_000_000, 5000
"""The test is on a sample of the users if all of them would take more scores than this. It has at least so many.

Validation's figures decide nothing by then, so they are always for the least sample.
"""


class Verdict(TypedDict):
    """The model against the baseline that it gains least on, for the same users."""

    outcome: Literal["better", "worse", "unclear"]
    metric: str
    baseline: str
    model_value: float
    baseline_value: float
    gain: float
    interval: float
    """Half the gain's 95% interval, taken user by user."""
    users: int


class Results(TypedDict):
    filter_seen: bool
    cutoffs: list[int]
    baselines: dict[str, dict[str, Metrics]]
    """By name, and then by part."""
    alone: NotRequired[dict[str, dict[str, Metrics]]]
    """The model's "network" and its "counts", each without the other, on the test."""
    valid: NotRequired[Metrics]
    test: NotRequired[Metrics]
    verdict: NotRequired[Verdict]
    against_counts: NotRequired[Verdict]
    """The model against its counts alone."""
    max_repeats: NotRequired[int]
    sampled_from: int | None
    """The number of held-out users, if the verdict's part was tested on only a sample of them."""


class Protocol(NamedTuple):
    cutoffs: tuple[int, ...]
    filter_seen: bool
    """Whether the model removes seen items."""
    forbids_seen: bool
    """Whether the user demands that. Otherwise a baseline may win by recommending them."""
    max_repeats: int | None = None
    """The most seen items in any ranker's list."""
    all_users: bool = False
    """Whether to test every user, however large the log."""


class Baseline(NamedTuple):
    ranker: Ranker
    filter_seen: bool
    most_users: int = 2**62


def compare(
    scorer: Scorer,
    train: Interactions,
    valid: Holdout | None,
    test: Holdout | None,
    protocol: Protocol,
    items: ItemTable | None = None,
) -> Results:
    """The baselines count `train`, which is numbered as the scorer's catalogue. Parts without users are skipped."""

    def measure(ranker: Ranker, holdout: Holdout, filter_seen: bool) -> tuple[Metrics, PerUser]:
        ranker = limited(ranker, protocol.max_repeats)
        return evaluate(ranker, holdout, len(train.item_ids), filter_seen, protocol.cutoffs, kinds)

    whole = {name: part for name, part in {"valid": valid, "test": test}.items() if part}
    most_users = {"valid": LEAST_SAMPLE, "test": max(SCORES // len(train.item_ids), LEAST_SAMPLE)}
    parts = whole if protocol.all_users else {name: part.sample(most_users[name]) for name, part in whole.items()}
    baselines, kinds = _baselines(train, protocol, scorer.text) if parts else {}, ItemKinds.of(train, items)
    results = Results(
        filter_seen=protocol.filter_seen,
        cutoffs=list(protocol.cutoffs),
        baselines={name: {} for name in baselines},
        sampled_from=None,
    )
    if protocol.max_repeats is not None:
        results["max_repeats"] = protocol.max_repeats
    metric = f"recall@{protocol.cutoffs[0]}"
    for part, holdout in parts.items():
        metrics, values = measure(scorer, holdout, protocol.filter_seen)
        results["valid" if part == "valid" else "test"] = metrics
        verdicts = []
        for name, baseline in baselines.items():
            rows = holdout.sample_rows(baseline.most_users)
            metrics, others = measure(baseline.ranker, holdout.take(rows), baseline.filter_seen)
            results["baselines"][name][part] = metrics
            verdicts.append(_verdict(metric, name, values[metric][rows], others[metric]))
        results["verdict"] = min(verdicts, key=lambda verdict: verdict["gain"])  # The test's replaces validation's.
        results["sampled_from"] = len(whole[part]) if len(holdout) < len(whole[part]) else None
    if scorer.bonus and (test := parts.get("test")):
        network, _ = measure(scorer.network_alone(), test, protocol.filter_seen)
        counts, others = measure(scorer.counts_alone(), test, protocol.filter_seen)
        results["alone"] = {"network": {"test": network}, "counts": {"test": counts}}
        results["against_counts"] = _verdict(metric, "its counts alone", values[metric], others[metric])
    return results


def _baselines(train: Interactions, protocol: Protocol, text: Counts | None) -> dict[str, Baseline]:
    n_items, recently = len(train.item_ids), PopularRanker.recently(train)
    own = {} if protocol.forbids_seen else {"own most bought": Baseline(OwnItemsRanker(recently), filter_seen=False)}
    return {
        "most popular": Baseline(PopularRanker.of(train.sequences, n_items), protocol.filter_seen),
        "recently popular": Baseline(recently, protocol.filter_seen),
        **own,
        "graph walk": Baseline(WalkRanker(train.sequences, n_items), protocol.filter_seen, WALK_USERS),
        **({"most alike": Baseline(AlikeRanker(text), protocol.filter_seen, WALK_USERS)} if text else {}),
    }


def _verdict(metric: str, baseline: str, ours: NDArray[np.floating], theirs: NDArray[np.floating]) -> Verdict:
    gain, interval = float((ours - theirs).mean()), paired_half_width(ours - theirs)
    return Verdict(
        outcome="better" if gain > interval else "worse" if gain < -interval else "unclear",
        metric=metric,
        baseline=baseline,
        model_value=float(ours.mean()),
        baseline_value=float(theirs.mean()),
        gain=gain,
        interval=interval,
        users=len(ours),
    )
