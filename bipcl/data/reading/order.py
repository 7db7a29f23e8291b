"""The order of events: from the chosen time columns, provided that no other column speaks against them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from ..arrow import is_text
from ..sequences import Integers, dense_ranks, stable_order
from ..times import Times
from .cells import is_absent
from .columns import is_counter, is_event_time, matches
from .events import Reading
from .times import read_times

HOUR = 3600 * 10**6


def read_keys(
    columns: list[Any], time_format: str | None, earlier: Reading, place_of: Callable[[int], str]
) -> tuple[Times, Reading]:
    """Each column is a sort key. A date and the time of day after it are one. `time_format` is the first key's."""
    if len(columns) > 1 and _is_clock(columns[1]):
        date, clock, *others = columns
        date = date.cast(pa.date32()) if pa.types.is_timestamp(date.type) else date
        date = pc.replace_substring_regex(date.cast(pa.string()), "[ T]00:00:00$", "")
        columns = [pc.binary_join_element_wise(date, clock.cast(pa.string()), " "), *others]
    times, reading = read_times(columns[0], time_format, earlier, place_of)
    for count, column in enumerate(columns[1:], 1):
        later, _ = read_times(column, None, Reading(), place_of)
        padded = np.pad(times.keys, ((0, 2 * count - len(times.keys)), (0, 0)))
        times = Times(np.concatenate([padded, later.keys]), times.are_dates)
    return times, reading


def refuse_other_orders(users: Integers, name: str | None, times: Times | None, rivals: dict[str, Any]) -> None:
    """`name` is the time column that was found without being asked for, if any. `rivals` could be times too."""
    for rival, column in rivals.items():
        present = np.flatnonzero(~is_absent(column))
        if len(present) and _speaks_against(
            users[present], name, times and times.take(present), rival, column.take(present)
        ):
            if name is None:
                choice = "or keep the rows' order with --no-time (time=False)"
                raise InputError(
                    f"Column {rival!r} orders events differently from the rows. Pass --time {rival}, {choice}."
                )
            raise InputError(
                f"Column {rival!r} orders some user's events differently from {name!r}, or more finely. Choose with "
                f"--time (time=). Several are sort keys, as in --time {name} --time {rival}."
            )


def _speaks_against(users: Integers, name: str | None, times: Times | None, rival: str, column: Any) -> bool:
    def order_by(*keys: Integers) -> Integers:
        order = np.arange(len(users))
        for key in (*keys[::-1], users):
            order = order[stable_order(key[order])]
        return order

    chosen = np.zeros(len(users), np.int64) if times is None else times.ordinals()
    is_weak = name is None or not is_event_time(name)
    try:
        other, _ = read_times(column, None, Reading(), str)
    except InputError:
        # Its order is unknown. If it has a time of day and tells apart events that the chosen one does not, ask.
        if not (is_text(column) and pc.any(pc.match_substring_regex(column, r"\d:\d\d")).as_py()):
            return False
        order, texts = order_by(chosen), pc.rank(column, tiebreaker="dense").to_numpy()
        is_tie = (np.diff(users[order]) == 0) & (np.diff(chosen[order]) == 0)
        return bool((is_weak or _is_coarse(times)) and (is_tie & (np.diff(texts[order]) != 0)).any())

    ranks = dense_ranks(other.ordinals())
    refined = order_by(chosen, ranks)
    breaks_ties = not np.array_equal(refined, order_by(chosen))
    contradicts = not np.array_equal(refined, order_by(ranks, chosen))
    # A column such as release_date or watch_time says nothing against a fine and plainly named timestamp.
    if breaks_ties and (is_weak or not contradicts or _is_coarse(times) or is_counter(rival)):
        return True
    is_stamp = other.are_dates or other.keys[0].min() > 19_000_000
    return bool(contradicts and is_stamp and (is_weak or matches([rival], "time", None)))


def _is_coarse(times: Times | None) -> bool:
    """Whether they are whole hours or days, in seconds or any finer unit."""
    return times is None or not (times.keys[0] % (HOUR if times.are_dates else 3600)).any()


def _is_clock(column: Any) -> bool:
    if is_text(column):
        return bool(pc.all(pc.match_substring_regex(column, r"^\d{1,2}:\d\d")).as_py())
    return pa.types.is_time(column.type)
