"""Brings a fitted model up to date with a newer log."""

import dataclasses
from typing import Any

import numpy as np

from ..data.interactions import Interactions
from ..data.item_merging import merged_tables
from ..data.item_table import ItemTable, listed_by
from ..data.merging import Changes, Merge, merge, pair_hashes
from ..data.sequences import Integers, occurrences
from ..data.update_checks import check_newer_log
from ..evaluation.protocol import Asked, evaluate_later
from ..scoring.fitted import Fitted
from .catch_up import catch_up, describe_bonus, describe_data, relisted, share_of_training
from .late_completer import with_completer
from .late_text import with_text
from .listing import can_use_text, check_matches, describe_items
from .memory import check_memory
from .recipe import Recipe

OF_MODEL_BEFORE_UPDATE = "These figures belong to the model before this update."
NOTHING_HELD_OUT = "No known user has later events, so there are no figures for the model before this update."


def update_items(old: Fitted, items: ItemTable) -> Fitted:
    """Merges the table into the model's own. Nothing is trained, and the metrics stay those of the last training."""
    fitted, changes = _with_table(old, items, old.events)
    fitted = _with_current_text(fitted)
    record = old.metrics.get("update", {}) | Changes(new=0, known=0, dropped={}, removed=0, new_users=0, new_items=0)
    return _described(fitted, {"update": record | {"steps": 0} | changes})


def update(
    recipe: Recipe,
    old: Fitted,
    log: Interactions,
    items: ItemTable | None,
    append: bool | None,
    force: bool,
    steps: int | None,
    show_progress: bool,
) -> Fitted:
    """Nothing is held out from the new model. The later events are a test of the old one instead."""
    merged = _merge_unless_retried(old, log, append)
    if not force:
        check_newer_log(old.events, log, merged, append)
    old = with_completer(old)
    listed, changes = (old, {}) if items is None else _with_table(old, items, merged.events)
    record = {**merged.changes, "fingerprint": log.fingerprint(), **changes}
    is_up_to_date = not merged.changes["new"] and not merged.changes["removed"]
    if is_up_to_date and steps is None and old.learnt_counts.sum() == len(old.events):
        # The log may still have brought names, or times to a model that had none.
        events = merged.events.in_catalogue(old.trained_ids)
        fitted = dataclasses.replace(listed, events=events, learnt_counts=events.sequences.lengths)
        return _described(_with_current_text(fitted), {"update": record | {"steps": 0}})

    check_memory(type(old.scorer.model), old.settings, merged.events, recipe.device)
    protocol = Asked().protocol_for(old)
    results = evaluate_later(old, merged, protocol) or {
        "filter_seen": protocol.filter_seen,
        "cutoffs": list(protocol.cutoffs),
        "baselines": {},
        "split": "later",
        "held_out": NOTHING_HELD_OUT,
    }
    steps = steps or share_of_training(old, 0.1)
    fitted, run = catch_up(recipe, listed, merged.events, steps, "updating", show_progress)
    if _lacks_text(fitted):
        fitted = with_text(fitted)
    metrics = results | run
    metrics |= {
        "update": record | {"steps": run["steps"]},
        "data": describe_data(merged.events) | {"left_out": {}},
        "best_step": old.metrics["best_step"],  # The length of later updates follows from it.
        "figures_of": OF_MODEL_BEFORE_UPDATE,
    }
    return _described(dataclasses.replace(fitted, metrics=metrics, removed_pairs=_removed_pairs(old, merged)), {})


def _with_table(old: Fitted, items: ItemTable, log: Interactions) -> tuple[Fitted, dict[str, Any]]:
    """The model with the merged table, which its scorer does not reflect yet, and what has changed."""
    table = listed_by(merged_tables(old.items, items), log)
    if old.items is None and not log.item_names:
        check_matches(table, log)
    added = len(table) - (0 if old.items is None else len(old.items))
    return dataclasses.replace(old, items=table), {"item_rows": {"added": added, "replaced": len(items) - added}}


def _lacks_text(fitted: Fitted) -> bool:
    return fitted.items is not None and fitted.scorer.text is None and can_use_text(fitted.settings)


def _with_current_text(fitted: Fitted) -> Fitted:
    return with_text(fitted) if _lacks_text(fitted) else relisted(fitted)


def _described(fitted: Fitted, more: dict[str, Any]) -> Fitted:
    return dataclasses.replace(
        fitted, metrics=fitted.metrics | describe_bonus(fitted.scorer) | describe_items(fitted) | more
    )


def _merge_unless_retried(old: Fitted, log: Interactions, append: bool | None) -> Merge:
    """Without times, only its fingerprint shows that a log is the one that the last update took."""
    was_last = old.metrics.get("update", {}).get("fingerprint") == log.fingerprint()
    if not (was_last and old.events.times is None and append is not False):
        return merge(old.events, log, append)
    changes = Changes(
        new=0, known=len(log), dropped=log.reading.get("left_out", {}), removed=0, new_users=0, new_items=0
    )
    return Merge(old.events, np.zeros(len(old.events), bool), changes)


def _removed_pairs(old: Fitted, merged: Merge) -> Integers:
    if not merged.changes["removed"]:
        return old.removed_pairs
    learnt, held = (
        pair_hashes(log.user_ids, log.item_ids, log.sequences) for log in (old.learnt_events(), merged.events)
    )
    pairs, times_learnt = np.unique(learnt, return_counts=True)
    return np.union1d(old.removed_pairs, pairs[times_learnt > occurrences(pairs, held)])
