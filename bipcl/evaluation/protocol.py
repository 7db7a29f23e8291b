"""Evaluates a model that has already been trained, without asking it about events that it has learnt."""

from typing import Any, NamedTuple

import numpy as np

from ..data.holdout import Holdout
from ..data.ids import positions_in
from ..data.interactions import Interactions
from ..data.merging import Merge, UnclearOverlapError, aligned, merge, pair_hashes
from ..data.sequences import Sequences, occurrences
from ..data.sources import events_of
from ..data.split import LEAST_RETURNING_SHARE, Split, bound_after, split_log
from ..data.update_checks import check_newer_log
from ..errors import InputError
from ..scoring.fitted import Fitted
from .completion import evaluate_completion
from .results import Protocol, compare

OF_SAVED_MODEL = "These figures belong to the saved model."


class Asked(NamedTuple):
    """Where a caller departs from the model's own protocol."""

    filter_seen: bool | None = None
    cutoffs: tuple[int, ...] | None = None
    max_repeats: int | None = None
    all_users: bool = False

    def protocol_for(self, fitted: Fitted) -> Protocol:
        return Protocol(
            cutoffs=self.cutoffs or fitted.settings.cutoffs,
            filter_seen=fitted.filter_seen if self.filter_seen is None else self.filter_seen,
            forbids_seen=fitted.settings.seen == "remove" if self.filter_seen is None else self.filter_seen,
            max_repeats=self.max_repeats,
            all_users=self.all_users or fitted.settings.all_users,
        )


def evaluate_saved(
    fitted: Fitted, data: Interactions | Split, asked: Asked, append: bool | None, force: bool
) -> dict[str, Any]:
    """On the later events of known users, if `data` has such. Otherwise `data` is split as in training."""
    log, protocol = events_of(data), asked.protocol_for(fitted)
    if (positions_in(fitted.item_ids, log.item_ids) < 0).all():
        raise InputError("The model knows none of the items in this data.")
    is_own_log = log.fingerprint() == fitted.metrics["data"]["fingerprint"]
    if isinstance(data, Interactions) and not (is_own_log and fitted.events.times is None):
        merged = _merge_if_clear(fitted.events, log, append)
        if merged and not force:
            check_newer_log(fitted.events, log, merged, append)
        if merged and (later := evaluate_later(fitted, merged, protocol, LEAST_RETURNING_SHARE)):
            return later
        is_own_log = bool(merged and not merged.changes["new"] and merged.changes["known"] >= len(fitted.events))
        data = fitted.events if is_own_log else log

    if is_own_log and fitted.learnt_counts.sum() == len(events_of(data)):
        return _as_in_training(fitted, asked)
    split = data if isinstance(data, Split) else split_log(data, fitted.settings.split, fitted.settings.baskets)
    if asked.filter_seen is None and split.keeps_seen(fitted.settings.seen):
        protocol = protocol._replace(filter_seen=False)
    return _evaluate_split(fitted, split.in_catalogue(fitted.item_ids), protocol)


def evaluate_later(fitted: Fitted, merged: Merge, protocol: Protocol, least_share: float = 0) -> dict[str, Any] | None:
    """Known users' targets are all their baskets after the last one that the model holds.

    None if those users are fewer than `least_share` of all who have new events.
    """
    events, sequences = merged.events, merged.events.sequences
    known = np.flatnonzero(~merged.is_new)
    owners, known_stops = sequences.owners()[known], np.zeros(len(sequences), np.int64)
    np.maximum.at(known_stops, owners, known + 1 - sequences.offsets[owners])
    starts = bound_after(events.basket_bounds(), sequences, known_stops)
    later = Holdout.cut(sequences, starts, sequences.lengths)
    later = _without(later, _has_removed_target(fitted, events, later))
    n_active = np.count_nonzero(sequences.keep(merged.is_new).lengths)
    if len(later) < max(1, least_share * n_active):
        return None

    period = f" {events.times.take(merged.is_new).span()}" if events.times else ""
    held_out = f"Held out for the test: all that {len(later):,} returning users did later{period}."
    if strangers := np.count_nonzero(starts == 0):
        held_out += f" {strangers:,} new users are left out, since they have no history."
    later = later.recoded(positions_in(fitted.item_ids, events.item_ids))
    learnt = fitted.learnt_events()
    results = compare(fitted.scorer, learnt, None, later, protocol, fitted.items)
    origin = {"model": fitted.model_name, "split": "later", "held_out": held_out, "figures_of": OF_SAVED_MODEL}
    return {**origin, **results, **evaluate_completion(fitted, learnt, events, ~sequences.is_among_first(starts))}


def _merge_if_clear(old: Interactions, new: Interactions, append: bool | None) -> Merge | None:
    try:
        return merge(old, new, append)
    except UnclearOverlapError:
        return None


def _as_in_training(fitted: Fitted, asked: Asked) -> dict[str, Any]:
    """Nothing of the log is left to hold out. The run took its metrics before that was so."""
    run = fitted.metrics
    has_other_lists = asked.filter_seen not in (None, run["filter_seen"]) or asked.max_repeats is not None
    has_more_users = asked.all_users and run.get("sampled_from")
    if has_other_lists or has_more_users or not set(asked.cutoffs or ()) <= set(run["cutoffs"]):
        raise InputError(
            "The model has learnt all of this log, so it cannot be evaluated on it anew. Use later events, or train "
            "with the cutoffs that you want, and with --set seen=keep, seen=remove or all_users=true."
        )
    return run


def _evaluate_split(fitted: Fitted, split: Split, protocol: Protocol) -> dict[str, Any]:
    learnt = aligned(fitted.learnt_events(), split.events)
    valid, test = (
        _without(part, _has_learnt_target(part, learnt) | _has_removed_target(fitted, split.events, part))
        for part in (split.valid, split.test)
    )
    if not valid and not test:
        raise InputError(
            "The model has learnt every event that this data holds out. Its own figures are in metrics.json."
        )
    held_out = split.held_out
    if skipped := len(split.valid) + len(split.test) - len(valid) - len(test):
        held_out += f" {skipped:,} validation and test cases are left out, because the model has learnt their events."
    results = compare(fitted.scorer, split.train_events, valid, test, protocol, fitted.items)
    return {
        "model": fitted.model_name,
        "split": split.kind,
        "held_out": held_out,
        "figures_of": OF_SAVED_MODEL,
        **results,
    }


def _has_learnt_target(holdout: Holdout, learnt: Sequences) -> np.ndarray:
    """For each case: whether the model has learnt a target more often than the history has it."""
    targets = holdout.targets.pair_keys()
    times_learnt = occurrences(targets, learnt.take(holdout.users).pair_keys())
    return holdout.targets.keep(times_learnt > occurrences(targets, holdout.histories.pair_keys())).lengths > 0


def _has_removed_target(fitted: Fitted, events: Interactions, holdout: Holdout) -> np.ndarray:
    if not len(fitted.removed_pairs):
        return np.zeros(len(holdout), bool)
    pairs = pair_hashes(events.user_ids[holdout.users], events.item_ids, holdout.targets)
    return holdout.targets.keep(np.isin(pairs, fitted.removed_pairs)).lengths > 0


def _without(holdout: Holdout, cases: np.ndarray) -> Holdout:
    return holdout.take(np.flatnonzero(~cases))
