"""Which items of a table meet a condition, and which categories they are in."""

import re
import warnings
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..errors import InputError
from .arrow import is_text
from .ids import as_texts, example_id, positions_in
from .item_table import ItemTable, columns_of
from .reading.conditions import Condition
from .reading.filters import COMPARISONS, NUMBER, compares, folded
from .reading.times import read_dates
from .reading.titles import matches
from .sequences import Sequences

LIST_SEPARATORS, PATH_SEPARATOR = "|;", ">"


def has_column(table: ItemTable, condition: Condition) -> bool:
    return bool(matches(_titles(table), "where", str(condition.column)))


def items_where(table: ItemTable, condition: Condition, item_ids: pd.Index) -> NDArray[np.bool_]:
    """For each of `item_ids`. An item without a row has only empty cells."""
    titles = _titles(table)
    if not (found := matches(titles, "where", str(condition.column))):
        raise InputError(f"The item table has no column {condition.column!r}. Its columns are {', '.join(titles)}.")
    is_id = found[0] == 0
    cells = (
        pa.array(as_texts(item_ids).tolist()) if is_id else _cells_of(table.cells[titles[found[0]]], table, item_ids)
    )
    if pa.types.is_fixed_size_list(cells.type):
        raise InputError(f"The column {condition.column!r} holds vectors, which a condition cannot compare.")

    def place_of(item: int) -> str:
        return f"of the item {example_id(item_ids[[item]])!r}"

    if not is_text(cells):
        return _compares_dates(cells.to_numpy(zero_copy_only=False), condition)
    if condition.operator not in COMPARISONS:
        return _equals(cells, condition) != (condition.operator == "!=")
    if re.fullmatch(NUMBER, condition.value):
        amounts = pc.replace_substring_regex(cells, r"\s*\p{Sc}\s*", "")  # Without signs of currency.
        return compares(pa.chunked_array([amounts]), condition, np.ones(len(cells), bool), place_of)
    _day_of(condition)  # A bad condition is reported before any bad cell.
    if (dates := read_dates(cells, None, place_of)) is None:
        raise InputError(f"The condition {condition} compares with a date, but the column holds none.")
    return _compares_dates(dates, condition)


def categories_of(table: ItemTable, item_ids: pd.Index) -> Sequences | None:
    """For each of `item_ids`, the numbers of its categories. A path such as `Shoes > Boots` is one category."""
    if not (columns := columns_of(table, "category")):
        return None
    lists = _parts(_cells_of(columns[0], table, item_ids), LIST_SEPARATORS)
    names = pc.utf8_lower(pc.utf8_trim_whitespace(pc.list_flatten(lists)))
    categories = Sequences.from_lengths(names.dictionary_encode().indices, pc.list_value_length(lists).to_numpy())
    return categories.keep(pc.not_equal(names, "").to_numpy(zero_copy_only=False))


def _titles(table: ItemTable) -> list[str]:
    return [table.reading["columns"]["item"], *table.roles]


def _cells_of(column: Any, table: ItemTable, item_ids: pd.Index) -> Any:
    rows = positions_in(table.ids, item_ids)
    return column.take(pa.array(rows, mask=rows < 0)).combine_chunks()


def _parts(cells: Any, separators: str) -> Any:
    """A comma separates only in a column without other separators, since names such as `Gels, Lotions` have one."""
    cells = cells.fill_null("")
    has_separators = pc.any(pc.match_substring_regex(cells, f"[{LIST_SEPARATORS}{PATH_SEPARATOR}]")).as_py()
    return pc.split_pattern_regex(cells, f"[{separators}]" if has_separators else ",")


def _equals(cells: Any, condition: Condition) -> NDArray[np.bool_]:
    """A value matches a whole cell, or one part of a list or of a path."""
    encoded = cells.fill_null("").dictionary_encode()
    wanted = {folded(value) for value in (*condition.values, condition.value)}
    parts = _parts(encoded.dictionary, LIST_SEPARATORS + PATH_SEPARATOR).to_pylist()
    is_number = pc.match_substring_regex(encoded.dictionary, r"^[-+\d.,]+$").to_pylist()
    matched = np.array(
        [
            folded(cell) in wanted or (not number and any(folded(part) in wanted for part in own if part.strip()))
            for cell, own, number in zip(encoded.dictionary.to_pylist(), parts, is_number, strict=True)
        ]
    )
    if not matched.any():
        examples = ", ".join(map(repr, cells.drop_null().unique()[:3].to_pylist()))
        warnings.warn(f"No item has the {condition.column} {condition.value!r}. Some have {examples}.", stacklevel=6)
    return matched[encoded.indices.to_numpy()]


def _compares_dates(dates: NDArray[np.datetime64], condition: Condition) -> NDArray[np.bool_]:
    """In the unit of the condition's own date, so that `<=2024-05-01` holds for all of that day."""
    day = _day_of(condition)
    compare = (COMPARISONS | {"=": np.equal, "!=": np.not_equal})[condition.operator]
    return compare(dates.astype(day.dtype), day)


def _day_of(condition: Condition) -> np.datetime64:
    try:
        return np.datetime64(condition.value or "empty")
    except ValueError:
        raise InputError(
            f"The condition {condition} must compare with a number, or a date such as 2024-05-01."
        ) from None
