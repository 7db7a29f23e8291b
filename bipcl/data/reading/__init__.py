"""From a user's file or table to events, with a record of what was left out."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from .cells import encode_ids, is_blank
from .columns import choose_columns
from .events import Events, Reading
from .files import open_file
from .filters import Rows, apply_filters
from .frames import open_frame
from .names import given_names, most_frequent_names
from .options import ReadOptions
from .source import Source
from .times import read_times

__all__ = ["ReadOptions", "read_log"]


def read_log(log: Any, options: ReadOptions, earlier: Reading | None = None) -> Events:
    """`log` is a Path or a table. `earlier` is the reading of a log that this one follows."""
    with _opened(log, options) as source:
        events = _to_events(source, options, earlier or Reading())
    return events._replace(item_names=events.item_names | given_names(events.item_ids, options))


@contextlib.contextmanager
def _opened(log: Any, options: ReadOptions) -> Iterator[Source]:
    if isinstance(log, Path):
        with open_file(log, options, {"user": options.user, "item": options.item}) as source:
            yield source
    else:
        yield open_frame(log)


def _to_events(source: Source, options: ReadOptions, earlier: Reading) -> Events:
    columns = choose_columns(source.names, source.sample, options, is_later=bool(earlier))
    cells = source.read(columns.used)
    with ThreadPoolExecutor(2) as pool:
        (users, user_ids), (items, item_ids) = pool.map(encode_ids, (cells[columns.user], cells[columns.item]))
    cells = {at: cells[at] for at in columns.besides_ids}  # The ids' text takes most of the memory.
    time_cells = None
    if columns.time:
        parts = [cells[at] for at in columns.time]
        joined = pc.binary_join_element_wise(*(part.cast(pa.string()) for part in parts), " ") if parts[1:] else None
        time_cells = parts[0] if joined is None else joined

    rows = Rows(users, items, source.first_line)
    rows.keep &= (users >= 0) | (items >= 0)  # An empty row is no event, so it is not counted.
    user_title, item_title = source.names[columns.user], source.names[columns.item]
    if user_title in user_ids and item_title in item_ids:
        rows.leave_out(
            "repeated header", (users == user_ids.get_loc(user_title)) & (items == item_ids.get_loc(item_title))
        )
    rows.leave_out("no user", users < 0)
    rows.leave_out("no item", items < 0)
    if time_cells is not None:
        rows.leave_out("no time", is_blank(time_cells))
    reading = rows.counts()
    apply_filters(rows, cells, columns, options, is_later=bool(earlier))
    if not rows.keep.any():
        reasons = "; ".join(f"{reason}: {count:,}" for reason, count in rows.left_out.items())
        raise InputError(f"No event is left. Rows left out: {reasons}." if reasons else "The log has no events.")

    kept, times = np.flatnonzero(rows.keep), None
    reading |= Reading(time_format="row order", day_and_month=None)
    if time_cells is not None:
        time_cells = time_cells if len(kept) == len(time_cells) else time_cells.filter(rows.keep)
        times, spelling = read_times(time_cells, options.time_format, earlier, lambda row: rows.place_of(kept[row]))
        reading |= spelling
    names = {} if columns.item_name is None else most_frequent_names(items, item_ids, cells[columns.item_name])
    reading |= columns.describe(source.names) | Reading(options=options.to_keep(), left_out=rows.left_out)
    return Events(users[kept], user_ids, items[kept], item_ids, times, reading, names)
