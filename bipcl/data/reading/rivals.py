"""The files whose order is in doubt unless the user names the time column.

A recognised time column is trusted, unless a second recognised one contradicts it, or it holds whole days and
another column orders a day's events. Without one, the rows' order is trusted, unless a column holds dates or a counter.
"""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from ..arrow import is_text
from ..sequences import Integers, stable_order
from ..times import Times
from .cells import NULL_MARKERS, NULL_WORDS, is_absent
from .events import Reading
from .source import Source
from .times import read_times
from .titles import is_counter, matches, mentions_time

CLOCK = r"\d:\d\d"
DATE_SHAPES = [
    r"\d{1,4}[-/. ](\d\d?|[A-Za-z]{3,9})[-/., ]+\d{2,4}([ T,:].*)?",  # 2024-03-01, 1 March 24
    r"\d{4}\D\d\d?\D\d\d?(\D.*)?",  # 2024/3/1, 2024年3月1日
    r"[A-Za-z]{3,9}\.? \d\d?\w*,? \d{4}.*",  # March 1st, 2024
    r"[A-Za-z]{3},? .*\d:\d\d:\d\d.*",  # Fri Mar 01 10:15:00 2024
    r"(19|20)\d\d[01]\d[0-3]\d([T_ ]?\d{2,9}Z?)?",  # 20240301, 20240301T101500Z
    r"(9\d{8}|1\d{9})(\d{3}){0,3}(\.\d+)?|1\.\d+[eE]\+?(0?9|12)",  # since 1970
    r"4\d{4}\.\d{3,}",  # a spreadsheet's days since 1900
]
DATE = f"^({'|'.join(DATE_SHAPES)})$"
DAY_NUMBERS = range(1900_01_01, 2100_01_01)


def may_be_rival(source: Source, at: int, has_time: bool) -> bool:
    """Whether the column must be read, for `refuse_other_orders` to judge."""
    name, example = source.names[at], source.examples[at]
    if isinstance(example, dict | list):
        return False
    text = str(example).strip().lower()
    if mentions_time(name) or is_counter(name) or re.search(CLOCK, text):
        return True
    is_blank = example is None or text in NULL_MARKERS + NULL_WORDS
    return not has_time and (is_blank or bool(re.match(DATE, text, re.IGNORECASE)))


def refuse_other_orders(users: Integers, name: str, times: Times | None, rivals: dict[str, Any]) -> None:
    """`name` is the time column that was recognised, if any."""
    for rival, column in rivals.items():
        is_trusted = not (_is_recognised(rival) or _leaves_order_open(times))
        if is_trusted or pa.types.is_nested(column.type) or pa.types.is_duration(column.type):
            continue
        present = np.flatnonzero(~is_absent(column))
        if not len(present):
            continue
        if times is None:
            _refuse_row_order(users[present], rival, column.take(present))
        elif _gives_another_order(users[present], times.take(present), rival, column.take(present)):
            raise InputError(
                f"Column {rival!r} orders some user's events differently from {name!r}, or more finely. Choose with "
                f"--time (time=). Several are sort keys, as in --time {name} --time {rival}."
            )


def _refuse_row_order(users: Integers, rival: str, column: Any) -> None:
    choice = "Name it with --time (time=), or keep the rows' order with --no-time (time=False)."
    if _holds_dates(column):
        raise InputError(f"Column {rival!r} may hold times. {choice}")
    if is_counter(rival) and _gives_another_order(users, None, rival, column):
        raise InputError(f"Column {rival!r} orders events differently from the rows. {choice}")


def _gives_another_order(users: Integers, times: Times | None, rival: str, column: Any) -> bool:
    chosen = np.zeros(len(users), np.int64) if times is None else times.ordinals()
    order = stable_order(chosen)
    order = order[stable_order(users[order])]
    is_same_user = np.diff(users[order]) == 0
    is_open = is_same_user & (np.diff(chosen[order]) == 0) & _leaves_order_open(times)
    if pa.types.is_time(column.type):
        column = column.cast(pa.string())
    try:
        other, _ = read_times(column, None, Reading(), str)
    except InputError:  # Its order is unknown, so it is enough that it has times of day, and that they differ.
        if not is_text(column) or not _mostly_matches(column, CLOCK):
            return False
        return bool((is_open & (np.diff(pc.rank(column, tiebreaker="dense").to_numpy()[order]) != 0)).any())

    goes_back = np.diff(other.ordinals()[order]) < 0
    # Small numbers, as in watch_time, are durations.
    are_moments = other.are_dates or np.median(other.keys[0]) > DAY_NUMBERS.start
    if are_moments and _is_recognised(rival):
        return bool((goes_back & is_same_user).any())
    is_finer = is_counter(rival) or (are_moments and not _are_whole(other, "D"))
    return bool(is_finer and (goes_back & is_open).any())


def _is_recognised(name: str) -> bool:
    return bool(matches([name], "time", None))


def _leaves_order_open(times: Times | None) -> bool:
    """Whole days do. They are whole hours if midnight is that of another zone."""
    return times is None or _are_whole(times, "h")


def _are_whole(times: Times, unit: str) -> bool:
    if (dates := times.dates()) is not None:
        return bool((dates == dates.astype(f"datetime64[{unit}]")).all())
    return int(times.keys[0].min()) in DAY_NUMBERS and int(times.keys[0].max()) in DAY_NUMBERS


def _holds_dates(column: Any) -> bool:
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return True
    is_number = any(test(column.type) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal))
    return (is_number or is_text(column)) and _mostly_matches(column.cast(pa.large_string()), DATE)


def _mostly_matches(texts: Any, pattern: str) -> bool:
    return pc.mean(pc.match_substring_regex(texts, pattern)).as_py() > 0.5
