"""From a user's file or table to events, with a record of what was left out."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from ..ids import as_texts
from .cells import encode_ids, is_absent, missing_ids
from .columns import Columns, choose_columns
from .events import Events, Reading
from .files import open_file
from .filters import Rows, apply_filters
from .frames import open_frame
from .lists import refuse_lists
from .names import given_names, most_frequent_names
from .options import ReadOptions
from .order import read_keys
from .outliers import far_from_the_rest
from .rivals import refuse_other_orders
from .source import Cells, Source

__all__ = ["ReadOptions", "read_log"]


def read_log(log: Any, options: ReadOptions, earlier: Reading | None = None) -> Events:
    """`log` is a Path or a table. `earlier` is the reading of a log that this one follows."""
    with _opened(log, options) as source:
        events = _to_events(source, options, earlier or Reading(), ids_as_text=isinstance(log, Path))
    return events._replace(item_names=events.item_names | given_names(events.item_ids, options))


@contextlib.contextmanager
def _opened(log: Any, options: ReadOptions) -> Iterator[Source]:
    if isinstance(log, Path):
        with open_file(log, options, {"user": options.user, "item": options.item}) as source:
            yield source
    else:
        yield open_frame(log)


def _to_events(source: Source, options: ReadOptions, earlier: Reading, ids_as_text: bool) -> Events:
    columns = choose_columns(source, options, earlier)
    cells = source.read(columns.used)
    with ThreadPoolExecutor(2) as pool:
        (users, user_ids), (items, item_ids) = pool.map(encode_ids, (cells[columns.user], cells[columns.item]))
    cells = {at: cells[at] for at in columns.besides_ids}  # The ids' text takes most of the memory.
    if not options.whole_ids:
        refuse_lists(source.names, columns.item, item_ids)
    if ids_as_text:
        user_ids, item_ids = as_texts(user_ids), as_texts(item_ids)
    events = Events(users, user_ids, items, item_ids, times=None)

    rows = Rows(users, items, source.first_line, dict(source.left_out))
    _leave_out_incomplete(rows, events, cells, columns, source.names, options)
    reading = rows.counts() | columns.describe(source.names)
    apply_filters(rows, cells, columns, options, is_later=bool(earlier))
    if not rows.keep.any():
        reasons = "; ".join(f"{reason}: {count:,}" for reason, count in rows.left_out.items())
        raise InputError(f"No event is left. Rows left out: {reasons}." if reasons else "The log has no events.")

    names = {} if columns.item_name is None else most_frequent_names(items, item_ids, cells[columns.item_name])
    kept, times = np.flatnonzero(rows.keep), None
    if not rows.keep.all():
        events, cells = events.take(kept), {at: cells[at].take(kept) for at in (*columns.time, *columns.rivals)}
    reading |= Reading(time_format="row order", day_and_month=None, options=options.to_keep(), left_out=rows.left_out)
    if columns.time:
        keys = [cells[at] for at in columns.time]
        times, spelling = read_keys(keys, options.time_format, earlier, lambda row: rows.place_of(int(kept[row])))
        reading |= spelling
        if (dates := times.dates()) is not None:
            reading["time_outliers"] = int(np.count_nonzero(far_from_the_rest(dates)))
    rivals = {source.names[at] or str(at): cells[at] for at in columns.rivals}
    refuse_other_orders(events.users, reading["columns"]["time"], times, rivals)
    return events._replace(times=times, reading=reading, item_names=names)


def _leave_out_incomplete(
    rows: Rows, events: Events, cells: Cells, columns: Columns, header: list[str], options: ReadOptions
) -> None:
    roles = {
        "user": (events.users, events.user_ids, header[columns.user]),
        "item": (events.items, events.item_ids, header[columns.item]),
    }
    if all(title in ids for _, ids, title in roles.values()):
        is_title = [codes == ids.get_loc(title) for codes, ids, title in roles.values()]
        rows.leave_out("repeated header", is_title[0] & is_title[1])
    for role, (codes, ids, _) in roles.items():
        rows.leave_out(f"no {role}", codes < 0)
        for code in missing_ids(role, codes[rows.keep], ids, options.missing):
            rows.leave_out(f"no {role} ({ids[code]!r})", codes == code)
    for at in columns.time:
        rows.leave_out("no time", is_absent(cells[at]))
