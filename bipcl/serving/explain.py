"""Why an item has its score for a history."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from ..data.sequences import Sequences
from ..scoring.bonus import Bonus, Events
from ..scoring.fitted import Fitted

TYPICAL_ITEMS, OLDER_REPEATS = 3, 200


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


@torch.inference_mode()
def explain(fitted: Fitted, history: list[int], item: int, n_intents: int) -> Explanation:
    """The events shown are those that the network or the links see, and any older ones of the item itself."""
    scorer, model, item_ids, settings = fitted.scorer, fitted.scorer.model, fitted.item_ids, fitted.settings
    newest_first, whole = np.array(history[::-1]), Sequences.from_lengths(history, [len(history)])
    is_shown = np.arange(len(history)) < max(settings.max_history, settings.lags if scorer.bonus else 0)
    if scorer.bonus:
        is_shown[np.flatnonzero(newest_first[: settings.repeats] == item)[:OLDER_REPEATS]] = True
    ages = np.flatnonzero(is_shown)
    variants = [newest_first, *(np.delete(newest_first, age) for age in ages if len(history) > 1)]
    sequences = Sequences.from_lengths(
        np.concatenate([variant[::-1] for variant in variants]), list(map(len, variants))
    )
    score, *without = scorer.among(np.array([item])).rank(sequences, 1, filter_seen=False)[0][:, 0].tolist()
    events = pd.DataFrame(
        {"item_id": item_ids[newest_first[ages]], "age": ages, "effect": score - np.array(without or [0.0])}
    )
    events["bonus"] = _bonus_by_age(scorer.bonus, whole, item)[ages] if scorer.bonus else 0.0
    popularity = scorer.bonus.item_gains()[item].item() if scorer.bonus else 0.0

    parts, vector = model.intent_parts(scorer.recent(whole))[0], model.item_vectors[item]
    contributions, intents = (parts @ vector).topk(min(n_intents, len(parts)))
    typical = (parts[intents] @ model.item_vectors.T).topk(min(TYPICAL_ITEMS, len(item_ids))).indices.tolist()
    columns = {"intent": intents.tolist(), "contribution": contributions.tolist()}
    table = pd.DataFrame(columns | {"typical_items": [item_ids[items].tolist() for items in typical]})
    if (names := fitted.item_names) is not None:
        events["item_name"] = names[newest_first[ages]]
        table["typical_names"] = [names[items].tolist() for items in typical]
    return Explanation(
        item_ids[item], score, events.sort_values("effect", ascending=False, ignore_index=True), table, popularity
    )


def _bonus_by_age(bonus: Bonus, history: Sequences, item: int) -> np.ndarray:
    device, gains = bonus.counts.targets.device, np.zeros(len(history.items))
    recent, record = (Events.of(history, most, device) for most in (bonus.settings.lags, bonus.settings.repeats))
    targets, link_gains = bonus.link_gains(recent)
    gains[recent.ages.tolist()] += (link_gains * (targets == item)).sum(1).cpu().numpy()
    gains[record.ages.tolist()] += (bonus.repeat_gains(record) * (record.items == item)).cpu().numpy()
    return gains
