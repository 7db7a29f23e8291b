"""Brings a fitted model up to date with a newer log."""

import dataclasses

import numpy as np

from ..data.interactions import Interactions
from ..data.merging import Changes, Merge, merge, pair_hashes
from ..data.sequences import Integers, occurrences
from ..data.update_checks import check_newer_log
from ..evaluation.protocol import Asked, evaluate_later
from ..scoring.fitted import Fitted
from .catch_up import catch_up, describe_data, share_of_training
from .late_completer import with_completer
from .memory import check_memory
from .recipe import Recipe

OF_MODEL_BEFORE_UPDATE = "These figures belong to the model before this update."
NOTHING_HELD_OUT = "No known user has later events, so there are no figures for the model before this update."


def update(
    recipe: Recipe,
    old: Fitted,
    log: Interactions,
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
    record = {**merged.changes, "fingerprint": log.fingerprint()}
    is_up_to_date = not merged.changes["new"] and not merged.changes["removed"]
    if is_up_to_date and steps is None and old.learnt_counts.sum() == len(old.events):
        # The log may still have brought names, or times to a model that had none.
        events = merged.events.in_catalogue(old.item_ids)
        metrics = old.metrics | {"update": record | {"steps": 0}}
        return dataclasses.replace(old, events=events, learnt_counts=events.sequences.lengths, metrics=metrics)

    check_memory(type(old.scorer.model), old.settings, merged.events, recipe.device)
    protocol = Asked().protocol_for(old)
    results = evaluate_later(old, merged, protocol) or {
        "filter_seen": protocol.filter_seen,
        "cutoffs": list(protocol.cutoffs),
        "baselines": {},
        "split": "later",
        "held_out": NOTHING_HELD_OUT,
    }
    fitted, run = catch_up(recipe, old, merged.events, steps or share_of_training(old, 0.1), "updating", show_progress)
    metrics = results | run
    metrics |= {
        "update": record | {"steps": run["steps"]},
        "data": describe_data(merged.events) | {"left_out": {}},
        "best_step": old.metrics["best_step"],  # The length of later updates follows from it.
        "figures_of": OF_MODEL_BEFORE_UPDATE,
    }
    return dataclasses.replace(fitted, metrics=metrics, removed_pairs=_removed_pairs(old, merged))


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
