"""Merges a newer item table, or a log's names, into an older table."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ..errors import InputError
from .ids import extended, positions_in
from .item_table import UNKNOWN, ItemTable, in_order, names_of
from .reading.titles import plain
from .sequences import Integers

NAME_IN_LOG = "name in the log"


def with_names(table: ItemTable | None, names: Mapping[Hashable, str]) -> ItemTable:
    """`names` fill in for the items that have none in the table."""
    ids, title = pd.Index(list(names)), NAME_IN_LOG
    if table is not None:
        if not names or not len(ids := ids[positions_in(pd.Index(list(names_of(table))), ids) < 0]):
            return table
        title = next((title for title, role in table.roles.items() if role == "name"), title)
    cells = pa.table({title: pa.array([names[item] for item in ids.tolist()], pa.large_string())})
    return merged_tables(table, in_order(ItemTable(ids, cells, {title: "name"}, np.full(len(ids), UNKNOWN))))


def merged_tables(old: ItemTable | None, new: ItemTable) -> ItemTable:
    """The cells of `new` replace those of `old`. Items and columns that it lacks stay as they are."""
    if old is None:
        return new
    ids, places = extended(old.ids, new.ids)
    old_titles = {plain(title): title for title in old.roles}
    columns = {title: old.cells[title].take(_or_null(np.arange(len(ids)), len(old))) for title in old.roles}
    roles = dict(old.roles)
    for own_title, role in new.roles.items():
        title, column = old_titles.get(plain(own_title), own_title), new.cells[own_title]
        known = columns.get(title, pa.chunked_array([pa.nulls(len(ids), column.type)]))
        if column.null_count == len(column):
            column = pa.chunked_array([pa.nulls(len(column), known.type)])
        if column.type != known.type:
            raise InputError(
                f"The column {title!r} holds {_kind(column)} now, but {_kind(known)} in the model's item table. Read "
                "it with the same options as that, or train anew."
            )
        sources = np.arange(len(ids))
        sources[places] = len(ids) + np.arange(len(new))
        columns[title] = pa.chunked_array([*known.chunks, *column.chunks]).take(sources)
        roles.setdefault(title, "filter" if role == "text" and "text" in old.reading.get("options", {}) else role)
    listed = np.append(old.listed, np.full(len(ids) - len(old), UNKNOWN))
    return in_order(ItemTable(ids, pa.table(columns), roles, listed, old.reading))


def _or_null(rows: Integers, count: int) -> Any:
    return pa.array(rows, mask=rows >= count)


def _kind(column: Any) -> str:
    if pa.types.is_fixed_size_list(column.type):
        return f"vectors of {column.type.list_size} numbers"
    return "dates" if pa.types.is_timestamp(column.type) else "text"
