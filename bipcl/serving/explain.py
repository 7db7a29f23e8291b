"""Why an item has its score for a history."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from ..data.sequences import Sequences
from ..scoring.fitted import Fitted

TYPICAL_ITEMS = 3


class Explanation(NamedTuple):
    item_id: Any
    score: float
    history: pd.DataFrame
    """item_id; age, from 0 for the newest; effect: how much lower the score would be without that event; and bonus:
    what the event adds to the score directly. With names, also item_name."""
    intents: pd.DataFrame
    """intent, its contribution to the score, and the typical_items that it favours most. With names, also
    typical_names."""


@torch.inference_mode()
def explain(fitted: Fitted, history: list[int], item: int, n_intents: int) -> Explanation:
    scorer, model, item_ids = fitted.scorer, fitted.scorer.model, fitted.item_ids
    width, vector = model.settings.max_history, model.item_vectors[item]
    newest_first = history[::-1][: width + 1]  # Without one event, an older one moves into view.
    ages = range(min(len(history), width))
    variants = [newest_first, *(newest_first[:age] + newest_first[age + 1 :] for age in ages)]
    variants = [variant[::-1] for variant in variants if variant]
    sequences = Sequences.from_lengths(np.concatenate(variants), list(map(len, variants)))
    score, *without = scorer.among(np.array([item])).rank(sequences, 1, filter_seen=False)[0][:, 0].tolist()
    effects = score - np.array(without or [0.0])
    events = pd.DataFrame({"item_id": item_ids[newest_first[:width]], "age": ages, "effect": effects, "bonus": 0.0})
    fed = scorer.recent(sequences).take(slice(1))
    if scorer.bonus is not None:
        targets, gains = scorer.bonus(fed)
        events["bonus"] = (gains * (targets == item)).sum(1).tolist()

    parts = model.intent_parts(fed)[0]
    contributions, intents = (parts @ vector).topk(min(n_intents, len(parts)))
    typical = (parts[intents] @ model.item_vectors.T).topk(min(TYPICAL_ITEMS, len(item_ids))).indices.tolist()
    columns = {"intent": intents.tolist(), "contribution": contributions.tolist()}
    table = pd.DataFrame(columns | {"typical_items": [item_ids[items].tolist() for items in typical]})
    if (names := fitted.item_names) is not None:
        events["item_name"] = names[newest_first[:width]]
        table["typical_names"] = [names[items].tolist() for items in typical]
    return Explanation(item_ids[item], score, events.sort_values("effect", ascending=False, ignore_index=True), table)
