"""Why an item has its score for a history."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from ..data.sequences import Sequences
from ..scoring.bonus import Bonus, Events, recency
from ..scoring.fitted import Fitted
from ..scoring.scorer import Scorer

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
    score, *without = _scores_without(scorer, newest_first, ages if len(history) > 1 else ages[:0], item)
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


def _scores_without(scorer: Scorer, newest_first: np.ndarray, ages: np.ndarray, item: int) -> list[float]:
    """The item's score for the whole history, and then for the history without the event of each age.

    Only the repeats reach far back, so they are added apart, and a long history is never ranked whole.
    """
    settings, bonus = scorer.model.settings, scorer.bonus
    reach = max(settings.max_history, settings.lags)
    left_out = [[], *([age] for age in ages)]
    recents = [np.delete(newest_first, age)[:reach][::-1].copy() for age in left_out]
    if bonus:
        scorer = scorer.with_weights(bonus.weights._replace(repeats=torch.zeros_like(bonus.weights.repeats)))
    sequences = Sequences.from_lengths(np.concatenate(recents), list(map(len, recents)))
    scores = scorer.among(np.array([item])).rank(sequences, 1, filter_seen=False)[0][:, 0]
    if bonus:
        is_item = newest_first == item
        scores += [_repeat_gain(bonus, np.delete(is_item, age)[: settings.repeats], item) for age in left_out]
    return scores.tolist()


def _repeat_gain(bonus: Bonus, is_item: np.ndarray, item: int) -> float:
    """`is_item` says, by age, which events of a history are of the item."""
    ages = torch.as_tensor(np.flatnonzero(is_item), device=bonus.weights.repeats.device)
    if not len(ages):
        return 0.0
    count, lately = ages.new_tensor([len(ages)]).float(), recency(ages).sum()[None]
    return (bonus.own_item_features(ages.new_tensor([item]), count, lately) @ bonus.weights.repeats).item()


def _bonus_by_age(bonus: Bonus, history: Sequences, item: int) -> np.ndarray:
    device, gains = bonus.counts.targets.device, np.zeros(len(history.items))
    recent, record = (Events.of(history, most, device) for most in (bonus.settings.lags, bonus.settings.repeats))
    targets, link_gains = bonus.link_gains(recent)
    gains[recent.ages.tolist()] += (link_gains * (targets == item)).sum(1).cpu().numpy()
    gains[record.ages.tolist()] += (bonus.repeat_gains(record) * (record.items == item)).cpu().numpy()
    return gains
