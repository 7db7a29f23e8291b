"""From a user's file or table to `Interactions`, with a record of what was left out."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from ..arrow import is_text
from ..interactions import Interactions
from .columns import choose_columns
from .files import SAMPLE_ROWS, RawLog, read_file
from .filters import Rows, apply_filters
from .options import ReadOptions
from .times import read_times


def read_events(path: Path, options: ReadOptions) -> Interactions:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        raw = read_file(path, options)
        raw.cells = {at: _trimmed(cells) for at, cells in raw.cells.items()}
        return _to_events(raw, options)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def events_of_frame(frame: Any, options: ReadOptions) -> Interactions:
    if isinstance(frame, pd.DataFrame):
        names, sample = list(map(str, frame.columns)), frame.head(SAMPLE_ROWS).to_numpy(object).tolist()
        columns = choose_columns(names, sample, options)
        cells = {at: _from_pandas(frame.iloc[:, at]) for at in columns.used}
    elif hasattr(frame, "__arrow_c_stream__"):
        table = pa.table(frame)
        names, sample = table.column_names, [list(row.values()) for row in table[:SAMPLE_ROWS].to_pylist()]
        columns = choose_columns(names, sample, options)
        cells = {at: table.column(at) for at in columns.used}
    else:
        raise InputError(f"Expected a pandas DataFrame or an Arrow table, got {type(frame).__name__}.")
    return _to_events(RawLog(names, columns, cells), options)


def _to_events(raw: RawLog, options: ReadOptions) -> Interactions:
    columns, cells = raw.columns, {at: _decoded(column) for at, column in raw.cells.items()}
    raw.cells.clear()
    if {columns.user, columns.item} & {*columns.time, columns.event, columns.rating}:
        raise InputError("The user and item columns cannot also be the time, event or rating column.")
    with ThreadPoolExecutor(2) as pool:
        (users, user_ids), (items, item_ids) = pool.map(_encode, map(cells.pop, (columns.user, columns.item)))
    times = None
    if columns.time:
        parts = [cells[at] for at in columns.time]
        times = parts[0] if len(parts) == 1 else pc.binary_join_element_wise(*(p.cast(pa.string()) for p in parts), " ")

    rows = Rows(users, items, raw.first_line)
    rows.keep &= (users >= 0) | (items >= 0)  # An empty row is no event, so it is not counted.
    header = [ids.get_indexer([raw.names[at]])[0] for ids, at in ((user_ids, columns.user), (item_ids, columns.item))]
    if min(header) >= 0:
        rows.leave_out("repeated header", (users == header[0]) & (items == header[1]))
    rows.leave_out("no user", users < 0)
    rows.leave_out("no item", items < 0)
    if times is not None:
        rows.leave_out("no time", _is_blank(times))
    as_read = rows.counts()
    event_types, ratings = (None if at is None else cells[at] for at in (columns.event, columns.rating))
    apply_filters(rows, event_types, ratings, options)
    if not rows.keep.any():
        reasons = "; ".join(f"{reason}: {count:,}" for reason, count in rows.left_out.items())
        raise InputError(f"No event is left. Rows left out: {reasons}." if reasons else "The log has no events.")

    kept, order, spelling = np.flatnonzero(rows.keep), None, "row order"
    if times is not None:
        times = times if len(kept) == len(times) else times.filter(rows.keep)
        order, spelling = read_times(times, options.time_format, lambda row: rows.place_of(kept[row]))
    del times, cells
    events = Interactions.from_codes(users[kept], user_ids, items[kept], item_ids, order)
    roles = {"user": [columns.user], "item": [columns.item], "time": columns.time}
    labels = {role: " + ".join(raw.names[at] or f"position {at}" for at in places) for role, places in roles.items()}
    reading = as_read | {"columns": labels, "time_format": spelling, "left_out": rows.left_out}
    return dataclasses.replace(events, reading=reading)


def _trimmed(column: Any) -> Any:
    return pc.utf8_trim_whitespace(column) if is_text(column) else column


def _decoded(column: Any) -> Any:
    if pa.types.is_dictionary(column.type):
        return column.cast(column.type.value_type)
    return column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column


def _from_pandas(series: pd.Series) -> Any:
    """A column that Arrow has no one type for, such as numbers mixed with text, becomes text."""
    try:
        column = pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        column = None
    if column is None or isinstance(column.type, pa.BaseExtensionType):
        column = pa.array(series.map(str, na_action="ignore"), from_pandas=True)
    return pa.chunked_array(column if isinstance(column, pa.ChunkedArray) else [column])


def _is_blank(column: Any) -> np.ndarray:
    blank = pc.equal(column, "").fill_null(True) if is_text(column) else column.is_null(nan_is_null=True)
    return blank.to_numpy()


def _encode(column: Any) -> tuple[np.ndarray, pd.Index]:
    """A code for each row, -1 where it is blank, and the ids that the codes stand for."""
    kind = column.type
    if not (is_text(column) or pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_null(kind)):
        raise InputError(f"Ids must be text or numbers, but a column of them has the type {kind}.")
    if len(column) == column.null_count:
        return np.full(len(column), -1, np.int32), pd.Index([])
    encoded = column.dictionary_encode().combine_chunks()
    codes = np.where(_is_blank(column), -1, encoded.indices.fill_null(-1).to_numpy())
    ids = pd.Index(encoded.dictionary.to_pandas())
    if ids.dtype.kind == "f" and (ids.dropna() % 1 == 0).all() and abs(ids).max() <= 2**53:
        ids = ids.astype("Int64" if ids.hasnans else "int64")  # pandas makes floats of integers that have a gap.
    return codes, ids
