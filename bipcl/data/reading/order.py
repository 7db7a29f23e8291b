"""The order of events, from one time column or several."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..arrow import is_text
from ..times import Times
from .events import Reading
from .times import read_times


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


def _is_clock(column: Any) -> bool:
    if is_text(column):
        return bool(pc.all(pc.match_substring_regex(column, r"^\d{1,2}:\d\d")).as_py())
    return pa.types.is_time(column.type)
