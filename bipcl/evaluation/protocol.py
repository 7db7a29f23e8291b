"""Judging a model that has already been trained, without asking it about events that it has learnt."""

from typing import Any

from ..data.interactions import Interactions
from ..data.merging import aligned, unlearnt
from ..data.sources import events_of, load_split
from ..data.split import Split
from ..errors import InputError
from ..scoring.fitted import Fitted
from .results import OF_SAVED_MODEL, judge


def judge_saved(fitted: Fitted, data: Interactions | Split, filter_seen: bool | None) -> dict[str, Any]:
    settings, run = fitted.scorer.model.settings, fitted.metrics
    whole = load_split(data, settings.split)
    split = whole.in_catalogue(fitted.events.item_ids)
    if len(split.events) == 0:
        raise InputError("The model knows none of the items in this data.")
    if filter_seen is None:
        filter_seen = fitted.filter_seen and not split.keeps_seen(settings.seen)

    if run["data"]["fingerprint"] == events_of(data).fingerprint() and fitted.learnt_counts.sum() == len(whole.events):
        # Nothing of this log is left to hold out. The run took its figures before that was so.
        if filter_seen != run["filter_seen"]:
            raise InputError(
                "The model has learnt all of this log, so it cannot be judged anew. "
                "Train with --set seen=keep or seen=remove."
            )
        return run

    learnt = aligned(fitted.learnt_events(), split.events)
    parts = {"valid": unlearnt(split.valid, learnt), "test": unlearnt(split.test, learnt)}
    if not any(parts.values()):
        raise InputError(
            "The model has learnt every event that this data holds out. Its own figures are in metrics.json."
        )
    note = OF_SAVED_MODEL
    if skipped := len(split.valid) + len(split.test) - sum(map(len, parts.values())):
        note += f" {skipped:,} held-out cases are left out, because it has learnt their events."
    return {"model": fitted.model_name, "figures_of": note} | judge(fitted.scorer, split.train, parts, filter_seen)
