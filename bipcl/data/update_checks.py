"""Refuses a newer log that is plainly not new data, or that would discard most of a model's events."""

import numpy as np
import pandas as pd

from ..errors import InputError
from .ids import example_id, positions_in
from .interactions import Interactions
from .merging import Merge, aligned
from .sequences import dense_ranks

INSIST = "If you mean it, pass --force (force=True)."

LEAST_EVENTS, LEAST_ITEMS = 20, 10
"""Fewer late events, or fewer unknown items, are no evidence of anything."""
LEAST_LATE_SHARE = 0.1
"""Of the log's events in the model's period. Fewer are taken for events that arrived late."""
MOST, NEARLY_ALL = 0.8, 0.95
ZONE_STEP, ZONE_LIMIT = pd.Timedelta(minutes=15), pd.Timedelta(hours=23, minutes=59, seconds=59)


def check_newer_log(old: Interactions, log: Interactions, merged: Merge, append: bool | None) -> None:
    _refuse_second_catalogue(old, log)
    if append is False:
        _refuse_losing_most(old, log)
    elif len(late := _late_events(merged)):
        _refuse_moved_times(merged, late)
        _refuse_renamed_users(old, merged, late)


def _refuse_second_catalogue(old: Interactions, log: Interactions) -> None:
    known_ids = (old.whole or old).item_ids
    is_unknown = positions_in(known_ids, log.item_ids) < 0
    n_unknown = np.count_nonzero(is_unknown)
    if n_unknown >= LEAST_ITEMS and is_unknown[log.sequences.items].mean() >= NEARLY_ALL:
        raise InputError(
            f"The model does not know {n_unknown:,} of this log's {len(is_unknown):,} items, which would be added "
            f"as a second catalogue. Their ids look like {example_id(log.item_ids[is_unknown])!r}, "
            f"and the model's like {example_id(known_ids)!r}. {INSIST}"
        )


def _refuse_losing_most(old: Interactions, log: Interactions) -> None:
    """An event counts as kept if its user still has its item, so that a log with corrected times may replace one."""
    n_kept = np.count_nonzero(np.isin(old.sequences.pair_keys(), aligned(log, old).pair_keys()))
    if 2 * n_kept < len(old):
        raise InputError(
            f"Replacing the model's events by this log's {len(log):,} would lose {len(old) - n_kept:,} of its "
            f"{len(old):,}. To add the log to them, leave out --no-append (append=False). {INSIST}"
        )


def _late_events(merged: Merge) -> np.ndarray:
    """The positions of the new events within the period that the model already has, if there are many."""
    if merged.events.times is None or merged.is_new.all():
        return np.arange(0)
    times = merged.events.times.keys[0]
    late = np.flatnonzero(merged.is_new & (times <= times[~merged.is_new].max()))
    are_many = len(late) >= max(LEAST_EVENTS, LEAST_LATE_SHARE * (len(late) + merged.changes["known"]))
    return late if are_many else np.arange(0)


def _refuse_moved_times(merged: Merge, late: np.ndarray) -> None:
    """Most late events have a known one of the same user and item within a day."""
    if merged.events.times is None or (dates := merged.events.times.dates()) is None:
        return
    events = pd.DataFrame({"pair": merged.events.sequences.pair_keys(), "date": dates})
    known = events[~merged.is_new].assign(known_date=dates[~merged.is_new]).sort_values("date")
    matches = pd.merge_asof(
        events.iloc[late].sort_values("date"), known, on="date", by="pair", direction="nearest", tolerance=ZONE_LIMIT
    )
    shifts = (matches.date - matches.known_date).dropna()
    if len(shifts) < MOST * len(late):
        return
    shift = shifts.mode()[0]
    if shift and not shift % ZONE_STEP and (shifts == shift).mean() >= 1 / 3:
        hours, direction = abs(shift) / pd.Timedelta(hours=1), "later" if shift > pd.Timedelta(0) else "earlier"
        cause = f"shifted to {hours:g} hour{'s' * (hours != 1)} {direction}, as in another time zone"
    else:
        cause = f"off by up to {shifts.abs().max().to_pytimedelta()}, as if they were rounded"
    raise InputError(
        f"{len(shifts):,} of this log's events repeat known ones with their times {cause}. They would count twice. "
        f"Write the times as in the earlier logs. {INSIST}"
    )


def _refuse_renamed_users(old: Interactions, merged: Merge, late: np.ndarray) -> None:
    """Nearly all late events are of unknown users, and have a known event's item and time."""
    events = merged.events
    assert events.times is not None
    users = events.sequences.owners()[late]
    is_unknown = positions_in((old.whole or old).user_ids, events.user_ids)[users] < 0
    keys = dense_ranks(events.times.ordinals()) << 32 | events.sequences.items
    is_copy = is_unknown & np.isin(keys[late], keys[~merged.is_new])
    if is_copy.mean() >= NEARLY_ALL:
        raise InputError(
            f"{np.count_nonzero(is_copy):,} of this log's events repeat known ones under other user ids, and would "
            f"count twice. Those ids look like {example_id(events.user_ids[users[is_copy]])!r}, and the model's like "
            f"{example_id(old.user_ids)!r}. {INSIST}"
        )
