"""A model's figures beside those of the baselines."""

from typing import Any

from ..data.sequences import Sequences
from ..data.split import Holdout
from ..scoring.baselines import WalkRanker
from ..scoring.scorer import PopularRanker, Scorer
from .metrics import evaluate

OF_SAVED_MODEL = "These figures belong to the saved model."

WALK_USERS = 5000
"""The walk costs two passes over the graph for every 64 users, so it is judged on a sample of no more than this."""


def judge(ranker: Scorer, train: Sequences, parts: dict[str, Holdout], filter_seen: bool) -> dict[str, Any]:
    """The baselines learn from `train`. Parts without users are skipped."""
    n_items, parts = ranker.model.n_items, {name: part for name, part in parts.items() if len(part)}
    if not parts:
        return {"filter_seen": filter_seen, "baselines": {}}
    popular, walk = PopularRanker.of(train, n_items), WalkRanker(train, n_items)
    baselines = {
        "most popular": {name: evaluate(popular, part, n_items, filter_seen) for name, part in parts.items()},
        "graph walk": {
            name: evaluate(walk, part.sample(WALK_USERS), n_items, filter_seen) for name, part in parts.items()
        },
    }
    figures = {name: evaluate(ranker, part, n_items, filter_seen) for name, part in parts.items()}
    return {"filter_seen": filter_seen, **figures, "baselines": baselines}
