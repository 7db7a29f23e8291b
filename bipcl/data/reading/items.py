"""From a user's file or table of items to one row for each item."""

import contextlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from ..arrow import is_text
from ..ids import as_texts, example_id
from ..sequences import Integers
from .cells import encode_ids, is_absent, missing_ids, trimmed
from .files import open_file
from .frames import open_frame
from .item_options import ItemOptions
from .item_roles import Role, choose_roles
from .options import Column, UnknownColumnsError
from .source import Source
from .times import read_dates
from .titles import find_column, option_for

LIST_SEPARATOR = "|"
"""A cell that holds a list of texts is kept as one text, with this between its parts."""
NO_ITEM = r"(grand |sub)?totals?:?|`+"
"""The first cell of a last line that would otherwise be listed as a new item."""


class ItemRows(NamedTuple):
    ids: pd.Index
    cells: pa.Table
    """Text, but for the day on sale and the vectors. An empty cell is null."""
    roles: dict[str, Role]
    id_column: str
    left_out: dict[str, int]


def read_item_rows(table: Any, options: ItemOptions, usual_id: str | None = None) -> ItemRows:
    """`table` is a Path or a table. A column titled `usual_id` has the ids, unless the options name another."""
    if options.id is None and usual_id:
        with contextlib.suppress(UnknownColumnsError):
            return _read(table, options, usual_id)
    return _read(table, options, options.id)


def _read(table: Any, options: ItemOptions, id_column: Column | None) -> ItemRows:
    if not isinstance(table, Path):
        return _to_rows(open_frame(table), options, id_column)
    with open_file(table, options.of_file, {"items id": id_column}) as source:
        rows = _to_rows(source, options, id_column)
    return rows._replace(ids=as_texts(rows.ids))


def _to_rows(source: Source, options: ItemOptions, id_column: Column | None) -> ItemRows:
    names = [name or str(at) for at, name in enumerate(source.names)]
    id_at = find_column(source.names, "items id", id_column)
    # The fields of an object are columns of their own.
    used = [at for at, example in enumerate(source.examples) if at == id_at or not isinstance(example, dict)]
    raw = source.read(used)
    codes, ids = encode_ids(trimmed(raw.pop(id_at)))
    cells = {at: _plain(column, names[at], isinstance(source.examples[at], list)) for at, column in raw.items()}
    cells = {at: column for at, column in cells.items() if source.names[at] or column.null_count < len(column)}
    if not cells:
        raise InputError("An item table needs a column besides the ids.")
    if len(titles := {names[at] for at in cells}) < len(cells):
        twice = next(title for title in titles if names.count(title) > 1)
        raise InputError(f"Two columns have the title {twice!r}. Rename one.")

    spellings = ids.astype(str)
    is_no_item = (spellings == source.names[id_at]) | spellings.str.fullmatch(NO_ITEM, case=False)
    no_ids = [-1, *missing_ids("item", codes, ids, None), *np.flatnonzero(is_no_item)]
    with_id = np.flatnonzero(~np.isin(codes, no_ids))
    rows = _first_rows(with_id, codes, ids, {names[at]: column for at, column in cells.items()})
    if not len(rows):
        raise InputError("The item table has no row with an id.")
    left_out = source.left_out | {"no id": len(codes) - len(with_id), "repeated": len(with_id) - len(rows)}

    ids, cells = ids[codes[rows]], {at: column.take(rows) for at, column in cells.items()}
    roles = choose_roles(names, cells, options)
    for at in (at for at, role in roles.items() if role == "on sale"):
        if (dates := _on_sale(cells[at], names[at], ids, options)) is None:
            roles[at] = "filter"
        else:
            cells[at] = dates
    return ItemRows(
        ids=ids,
        cells=pa.table({names[at]: column for at, column in cells.items()}),
        roles={names[at]: role for at, role in roles.items()},
        id_column=names[id_at],
        left_out={reason: count for reason, count in left_out.items() if count},
    )


def _plain(column: Any, title: str, has_lists: bool) -> Any:
    """Vectors as lists of one length, and all else as text."""
    if has_lists and is_text(column):
        column = _from_json(column)
    if pa.types.is_nested(column.type):
        inner = getattr(column.type, "value_type", None)
        if inner is not None and pa.types.is_floating(inner):
            return _vectors(column, title)
        column = pa.array([_joined(value) for value in column.to_pylist()], pa.large_string())
    try:
        texts = trimmed(column.cast(pa.large_string()))
    except pa.ArrowException:  # Such as the bytes of pictures.
        return pa.nulls(len(column), pa.large_string())
    return pc.if_else(is_absent(texts), None, texts)


def _from_json(texts: Any) -> Any:
    values = [json.loads(text) if text and text.startswith("[") else text for text in texts.to_pylist()]
    lists = [value for value in values if isinstance(value, list)]
    if lists and all(isinstance(value, list | None) for value in values):
        kinds = {type(part) for value in lists for part in value}
        if float in kinds and kinds <= {float, int}:
            return pa.array(values, pa.list_(pa.float32()))
    return pa.array(map(_joined, values), pa.large_string())


def _joined(value: Any) -> str | None:
    if isinstance(value, list | tuple | dict):
        return LIST_SEPARATOR.join(filter(None, map(_joined, value.values() if isinstance(value, dict) else value)))
    return None if value is None else str(value)


def _vectors(column: Any, title: str) -> Any:
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    widths = np.unique(lengths[lengths > 0])
    if not len(widths):
        return pa.nulls(len(column), pa.large_string())
    if len(widths) > 1:
        raise InputError(
            f"The vectors in the column {title!r} have different lengths, from {widths[0]} to {widths[-1]}."
        )
    vectors = np.zeros((len(column), widths[0]), np.float32)
    vectors[lengths > 0] = pc.list_flatten(column).to_numpy(zero_copy_only=False).reshape(-1, widths[0])
    if not np.isfinite(vectors).all():
        raise InputError(f"The vectors in the column {title!r} have values that are missing or not finite.")
    return pa.FixedSizeListArray.from_arrays(vectors.ravel(), int(widths[0]))


def _first_rows(rows: Integers, codes: Integers, ids: pd.Index, columns: dict[str, Any]) -> Integers:
    """Of each id among `rows`. Its later rows must say the same."""
    _, firsts, groups = np.unique(codes[rows], return_index=True, return_inverse=True)
    is_later = firsts[groups] != np.arange(len(rows))
    later, earlier = rows[is_later], rows[firsts[groups]][is_later]
    for title, column in columns.items():
        for row, new, old in zip(later, column.take(later).to_pylist(), column.take(earlier).to_pylist(), strict=True):
            if new != old:
                raise InputError(
                    f"The item {example_id(ids[[codes[row]]])!r} has two rows that differ: {title!r} is {old!r:.80} in "
                    f"one and {new!r:.80} in the other. Keep one row for each item, or name another column of ids "
                    f"with {option_for('items id')}."
                )
    return rows[firsts]


def _on_sale(texts: Any, title: str, ids: pd.Index, options: ItemOptions) -> Any:
    """As timestamps. None for plain numbers, such as years, unless the user has named the column."""

    def place_of(row: int) -> str:
        return f"of the item {example_id(ids[[row]])!r}"

    remedy = "Name another column with --items-on-sale (on_sale=), or none with --items-on-sale '' (on_sale=False)."
    try:
        dates = read_dates(texts, options.time_format, place_of)
    except InputError as error:
        cause = str(error).replace("--time-format", "--items-time-format")
        raise InputError(f"The column {title!r} says when items went on sale. {cause} {remedy}") from error
    if dates is not None:
        return pa.array(dates)
    if options.on_sale is None:
        return None
    raise InputError(f"The column {title!r} holds no dates. {remedy}")
