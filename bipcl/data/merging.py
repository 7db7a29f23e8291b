"""Joins a newer log to the events that a model holds, so that each event is there once and in order."""

import dataclasses
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..errors import InputError
from .ids import as_text, extended, positions_in, without_zero_fraction
from .interactions import Interactions
from .reading.events import Events
from .sequences import Integers, Sequences, core_mask, dense_ranks, stable_order
from .times import Times, mixes_units


class UnclearOverlapError(InputError):
    """Without times that can be compared, the log could repeat known events or add equal ones."""


class Changes(TypedDict):
    """What a log brought, in events unless the name says otherwise."""

    new: int
    known: int
    dropped: dict[str, int]
    """The log's rows that were left out, by reason."""
    removed: int
    """Known events that a replacing log lacks."""
    new_users: int
    new_items: int


@dataclass(frozen=True, eq=False)
class Merge:
    events: Interactions
    is_new: NDArray[np.bool_]
    """For each of those events."""
    changes: Changes


def merge(old: Interactions, new: Interactions, append: bool | None = None) -> Merge:
    """With times, an event is its user, item and time, and occurs as often as in the log that has it more often.

    Without times, `append` says whether `new` follows `old`, and may be left out only where that is plain.
    With `append=False`, `new` replaces `old` in either case.
    """
    merged = _merge_all(old.whole or old, new.whole or new, append)
    core = (old.reading.get("options", {}) | new.reading.get("options", {})).get("core", 1)
    return _within_core(merged, old, core) if core > 1 or old.whole else merged


def _within_core(merged: Merge, old: Interactions, core: int) -> Merge:
    """Keeps the events between users and items that are in the core or in `old`. The others wait in `whole`."""
    whole = merged.events
    users, items = whole.sequences.owners(), whole.sequences.items
    is_old_user = positions_in(old.user_ids, whole.user_ids) >= 0
    is_old_item = positions_in(old.item_ids, whole.item_ids) >= 0
    is_inside = core_mask(users, items, core)
    user_stays, item_stays = is_old_user.copy(), is_old_item.copy()
    user_stays[users[is_inside]] = item_stays[items[is_inside]] = True
    stays = user_stays[users] & item_stays[items]
    if not stays.any():
        raise InputError(f"No event is left in the {core}-core.")

    was_held = ~merged.is_new & is_old_user[users] & is_old_item[items]
    n_outside = int(np.count_nonzero(merged.is_new & ~stays))
    changes = Changes(
        new=int(np.count_nonzero(stays & ~was_held)),
        known=merged.changes["known"],
        dropped=merged.changes["dropped"] | ({f"outside the {core}-core": n_outside} if n_outside else {}),
        removed=len(old) - int(np.count_nonzero(was_held)),
        new_users=int(np.count_nonzero(user_stays & ~is_old_user)),
        new_items=int(np.count_nonzero(item_stays & ~is_old_item)),
    )
    events = whole if stays.all() else dataclasses.replace(whole.part(stays), whole=whole)
    return Merge(events, merged.is_new[stays], changes)


def _merge_all(old: Interactions, new: Interactions, append: bool | None) -> Merge:
    both = _end_to_end(old, new, _joined_times(old, new, replacing=append is False))
    is_old = np.arange(len(both.users)) < len(old)
    # A slot holds one user's events of one time. Without times, it holds all of a user's events.
    slots = both.users if both.times is None else _paired(both.users, dense_ranks(both.times.ordinals()))
    keys = _paired(slots, both.items)
    twins = _twins(keys[is_old], keys[~is_old])
    if both.times is None and append is None:
        append = _follows(old, new, twins)

    chosen: Integers
    if append is False:
        chosen = np.flatnonzero(~is_old)
    elif both.times is None:
        chosen, twins = np.arange(len(slots)), np.full(len(new), -1)
    else:
        chosen = _union(slots[is_old], slots[~is_old], twins)
    chosen = chosen[stable_order(slots[chosen])]
    is_new = np.concatenate([np.zeros(len(old), bool), twins < 0])[chosen]

    merged = both.take(chosen)
    if append is False:
        merged = merged._replace(times=new.times and new.times.take(chosen - len(old)))
    takes_over = append is False or "options" not in old.reading
    merged = merged._replace(reading=(old.reading | new.reading) if takes_over else old.reading)
    changes = Changes(
        new=int(np.count_nonzero(is_new)),
        known=int(np.count_nonzero(twins >= 0)),
        dropped=dict(new.reading.get("left_out", {})),
        removed=len(old) - int(np.count_nonzero(~is_new)),
        new_users=len(np.unique(merged.users[merged.users >= len(old.user_ids)])),
        new_items=len(np.unique(merged.items[merged.items >= len(old.item_ids)])),
    )
    return Merge(Interactions.of(merged), is_new, changes)


def aligned(old: Interactions, new: Interactions) -> Sequences:
    """The old events of each of the new log's users, in the new log's item codes."""
    users = positions_in(old.user_ids, new.user_ids)
    sequences = old.sequences.take(users, 0, np.where(users >= 0, old.sequences.lengths[users], 0))
    return sequences.recoded(positions_in(new.item_ids, old.item_ids))


def pair_hashes(user_ids: pd.Index, item_ids: pd.Index, sequences: Sequences) -> Integers:
    """A number for each event's user and item, which is the same in any log. Saved models hold these."""
    users, items = user_hashes(user_ids.tolist()), item_hashes(item_ids.tolist())
    return users[sequences.owners()] ^ items[sequences.items]


def user_hashes(ids: list[Hashable]) -> Integers:
    texts = np.array([without_zero_fraction(as_text(value)) for value in ids], object)
    return pd.util.hash_array(texts).view(np.int64)


def item_hashes(ids: list[Hashable]) -> Integers:
    """Rotated by a bit, which keeps user a with item b apart from user b with item a."""
    hashes = user_hashes(ids).view(np.uint64)
    return (hashes << np.uint64(1) | hashes >> np.uint64(63)).view(np.int64)


def _end_to_end(old: Interactions, new: Interactions, times: Times | None) -> Events:
    """The old events and then the new, under one set of ids."""
    user_ids, user_codes = extended(old.user_ids, new.user_ids)
    item_ids, item_codes = extended(old.item_ids, new.item_ids)
    names: dict[Hashable, str] = {}
    for log, ids in ((old, item_ids[: len(old.item_ids)]), (new, item_ids[item_codes])):
        if log.item_names:
            pairs = zip(log.item_ids.tolist(), ids.tolist(), strict=True)
            names |= {joined_id: log.item_names[own_id] for own_id, joined_id in pairs if own_id in log.item_names}
    return Events(
        users=np.concatenate([old.sequences.owners(), user_codes[new.sequences.owners()]]),
        user_ids=user_ids,
        items=np.concatenate([old.sequences.items, item_codes[new.sequences.items]]),
        item_ids=item_ids,
        times=times,
        item_names=names,
    )


def _joined_times(old: Interactions, new: Interactions, replacing: bool) -> Times | None:
    if old.times is None or new.times is None:
        return None
    times = old.times.followed_by(new.times)
    old_format, new_format = (log.reading.get("day_and_month") for log in (old, new))
    if old.times.are_dates != new.times.are_dates:
        kinds = ["dates" if log.are_dates else "numbers" for log in (old.times, new.times)]
        problem = f"The model's times are {kinds[0]}, and this log's are {kinds[1]}. Give them in one form"
    elif not times.are_dates and mixes_units(times.keys[0]):
        problem = "This log counts time in another unit than the model's did. Give both in one unit"
    elif old_format and new_format and old_format != new_format:
        problem = (
            f"The model's dates were read as {old_format}, and this log's as {new_format}. "
            "If they differ, say so with --time-format (time_format=)"
        )
    else:
        return times
    if replacing:
        return None
    raise InputError(f"{problem}, or replace the model's events by the whole log with --no-append (append=False).")


def _follows(old: Interactions, new: Interactions, twins: Integers) -> bool:
    """For logs without times: True if `new` cannot overlap `old`, False if it begins with all of it."""
    choices = (
        "If it holds only new events, pass --append (append=True). "
        "If it is the whole log, pass --no-append (append=False), which replaces the model's events."
    )
    if old.times is not None:
        raise UnclearOverlapError(f"This log has no times, so the model would lose its own. {choices}")
    # Where two exports overlap, a user's new events begin with a known item, and include the last known one.
    again, is_repeat = aligned(new, old), twins >= 0
    last_items = np.repeat(old.sequences.items[old.sequences.offsets[1:] - 1], again.lengths)
    has_last_item = again.keep(again.items == last_items).lengths > 0
    begins_known = is_repeat[new.sequences.offsets[:-1]]
    could_overlap = has_last_item[positions_in(old.user_ids, new.user_ids[begins_known])].any()
    if not could_overlap and is_repeat.mean() < 0.5:  # An earlier export, sent again, would be mostly repeats.
        return True
    if (again.lengths >= old.sequences.lengths).all():
        beginnings = again.take(np.arange(len(again)), 0, old.sequences.lengths)
        if np.array_equal(beginnings.items, old.sequences.items):
            return False
    raise UnclearOverlapError(
        f"The model's events have no times, so I cannot tell whether {np.count_nonzero(is_repeat):,} of this log's "
        f"{len(new):,} events are known ones or true repeats. {choices}"
    )


def _paired(first: Integers, second: Integers) -> Integers:
    """One number for each distinct pair, in the pairs' order."""
    return dense_ranks(first.astype(np.int64) * (int(second.max()) + 1) + second)


def _twins(old_keys: Integers, new_keys: Integers) -> Integers:
    """For each new event, the old event that it repeats, or -1. The nth of equal keys repeats the nth."""
    old_order, new_order = stable_order(old_keys), stable_order(new_keys)
    old_sorted, new_sorted = old_keys[old_order], new_keys[new_order]
    nth = np.arange(len(new_sorted)) - np.searchsorted(new_sorted, new_sorted)
    places = np.searchsorted(old_sorted, new_sorted) + nth
    found = places < np.searchsorted(old_sorted, new_sorted, "right")
    twins = np.full(len(new_keys), -1)
    twins[new_order[found]] = old_order[places[found]]
    return twins


def _union(old_slots: Integers, new_slots: Integers, twins: Integers) -> Integers:
    """Each event once, as its place among the old and then the new. Within a slot they come in their files' order.

    Where the new log has all of a slot's known events, its order holds. Elsewhere a new event goes before the known
    event that next follows it in the slot, or else to the slot's end.
    """
    n_old, n_new = len(old_slots), len(new_slots)
    is_repeated = np.zeros(n_old, bool)
    is_repeated[twins[twins >= 0]] = True
    lacks_some = np.zeros(max(old_slots.max(initial=0), new_slots.max()) + 1, bool)
    lacks_some[old_slots[~is_repeated]] = True
    from_old = np.flatnonzero(lacks_some[old_slots])
    from_new = np.flatnonzero(~lacks_some[new_slots] | (twins < 0))

    next_known = np.minimum.accumulate(np.where(twins >= 0, np.arange(n_new), n_new - 1)[::-1])[::-1]
    is_anchored = (twins[next_known] >= 0) & (new_slots[next_known] == new_slots) & lacks_some[new_slots]
    before = np.where(is_anchored, twins[next_known], n_old)
    places = np.concatenate([2 * from_old + 1, 2 * before[from_new]])
    return np.concatenate([from_old, n_old + from_new])[stable_order(places)]
