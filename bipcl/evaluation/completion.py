"""How well `complete` finds the rest of held-out baskets, beside two baselines that only count."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..data.baskets import completion_cases
from ..data.ids import positions_in
from ..data.interactions import Interactions
from ..scoring.completer_fit import completion_baselines, measure_lists
from ..scoring.fitted import Fitted
from ..scoring.variety import LIST_LENGTH
from .metrics import paired_half_width

CASES = 4000
"""The most cases for each number of items shown."""


def evaluate_completion(
    fitted: Fitted, learnt: Interactions, events: Interactions, is_held_out: NDArray[np.bool_]
) -> dict[str, Any]:
    """The entry "completion" of a run's results, or nothing if no held-out event gives a case.

    The baselines count `learnt`, the model's own events.
    """
    if fitted.completer is None:
        return {}
    by_baskets = fitted.completer.by_baskets
    rankers = {"model": fitted.completer, **completion_baselines(learnt, by_baskets)}
    codes = positions_in(fitted.item_ids, events.item_ids)
    shown = {}
    for count, cases in completion_cases(events, is_held_out, by_baskets, CASES).items():
        if len(cases):
            cases = cases.recoded(codes)
            measures = {name: measure_lists(ranker, cases) for name, ranker in rankers.items()}
            shown[str(count)] = {"cases": len(cases)} | {
                name: {
                    f"precision@{LIST_LENGTH}": float(measure.precisions.mean()),
                    "interval": paired_half_width(measure.precisions),
                    "top_item_share": measure.top_item_share,
                }
                for name, measure in measures.items()
            }
    return {"completion": {"of": "baskets" if by_baskets else "visits", "shown": shown}} if shown else {}
