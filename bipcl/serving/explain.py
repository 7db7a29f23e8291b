"""Why an item has its score for a history."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from ..data.sequences import Integers, Sequences
from ..scoring.bonus import Bonus
from ..scoring.fitted import Fitted
from ..scoring.scorer import Scorer

TYPICAL_ITEMS, OLDER_REPEATS = 3, 200
RANKED_EVENTS = 1 << 20
"""At a time, in the variants of a long history."""


class Explanation(NamedTuple):
    item_id: Any
    score: float
    history: pd.DataFrame
    """item_id; age, from 0 for the newest; effect: how much lower the score would be without that event; and bonus:
    what the event adds to the score directly. With names, also item_name."""
    intents: pd.DataFrame
    """intent, its contribution to the score, and the typical_items that it favours most. With names, also
    typical_names."""
    popularity: float = 0.0
    """What the item's popularity adds to its score, for every user."""
    blend: float = 0.0
    """What the blend adds to the sum of all other terms."""


@torch.inference_mode()
def explain(fitted: Fitted, history: list[int], item: int, n_intents: int) -> Explanation:
    """The events shown are those that the network or the links see, and any older ones of the item itself."""
    scorer, model, item_ids, settings = fitted.scorer, fitted.scorer.model, fitted.item_ids, fitted.settings
    newest_first, whole = np.array(history[::-1]), Sequences.from_lengths(history, [len(history)])
    is_shown = np.arange(len(history)) < max(settings.max_history, settings.lags if scorer.bonus else 0)
    if scorer.bonus:
        is_shown[np.flatnonzero(newest_first[: settings.repeats] == item)[:OLDER_REPEATS]] = True
    ages = np.flatnonzero(is_shown)
    score, *without = _scores_without(scorer, whole.items, ages if len(history) > 1 else ages[:0], item)
    events = pd.DataFrame(
        {"item_id": item_ids[newest_first[ages]], "age": ages, "effect": score - np.array(without or [0.0])}
    )
    events["bonus"] = _bonus_by_age(scorer.bonus, whole, item)[ages] if scorer.bonus else 0.0
    popularity = scorer.bonus.item_gains()[item].item() if scorer.bonus else 0.0
    blend = 0.0
    if scorer.blend:
        blend = score - _scores_without(dataclasses.replace(scorer, blend=None), whole.items, ages[:0], item)[0]

    parts, vector = model.intent_parts(scorer.recent(whole))[0], scorer.item_vectors[item]
    contributions, intents = (parts @ vector).topk(min(n_intents, len(parts)))
    typical = (parts[intents] @ model.item_vectors.T).topk(min(TYPICAL_ITEMS, model.n_items)).indices.tolist()
    columns = {"intent": intents.tolist(), "contribution": contributions.tolist()}
    table = pd.DataFrame(columns | {"typical_items": [item_ids[items].tolist() for items in typical]})
    if (names := fitted.item_names) is not None:
        events["item_name"] = names[newest_first[ages]]
        table["typical_names"] = [names[items].tolist() for items in typical]
    events = events.sort_values("effect", ascending=False, ignore_index=True)
    return Explanation(item_ids[item], score, events, table, popularity, blend)


def _scores_without(scorer: Scorer, history: Integers, ages: Integers, item: int) -> list[float]:
    """The item's score for the whole history, and then for the history without the event of each age."""
    settings, ranker = scorer.model.settings, scorer.among(np.array([item]))
    history = history[-1 - max(settings.max_history, settings.lags, settings.repeats) :]
    left_out, scores = [[], *([-1 - age] for age in ages)], []
    size = max(1, RANKED_EVENTS // len(history))
    for first in range(0, len(left_out), size):
        variants = [np.delete(history, place) for place in left_out[first : first + size]]
        sequences = Sequences.from_lengths(np.concatenate(variants), list(map(len, variants)))
        scores += ranker.rank(sequences, 1, filter_seen=False)[0][:, 0].tolist()
    return scores


def _bonus_by_age(bonus: Bonus, history: Sequences, item: int) -> np.ndarray:
    gains, (recent, record) = np.zeros(len(history.items)), bonus.events_of(history)
    targets, link_gains = bonus.link_gains(recent)
    gains[recent.ages.tolist()] += (link_gains * (targets == item)).sum(1).cpu().numpy()
    gains[record.ages.tolist()] += (bonus.repeat_gains(record) * (record.items == item)).cpu().numpy()
    return gains
