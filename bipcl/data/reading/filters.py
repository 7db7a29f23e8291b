"""Which rows of a log count as events."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...errors import InputError
from ..ids import as_text, without_zero_fraction
from ..sequences import Integers
from .cells import is_absent
from .columns import Columns
from .conditions import Condition
from .events import Reading
from .options import ReadOptions
from .source import Cells

NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
COMPARISONS = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}


class Rows:
    """The rows that are still kept, and how many were left out for each reason."""

    def __init__(self, users: Integers, items: Integers, first_line: int | None, left_out: dict[str, int]) -> None:
        self.users, self.items, self.first_line = users, items, first_line
        self.keep = np.ones(len(users), bool)
        self.left_out = left_out

    def leave_out(self, reason: str, rows: NDArray[np.bool_]) -> None:
        if count := int(np.count_nonzero(rows & self.keep)):
            self.left_out[reason] = self.left_out.get(reason, 0) + count
            self.keep &= ~rows

    def counts(self) -> Reading:
        users, items = (int(np.count_nonzero(np.bincount(codes[self.keep]))) for codes in (self.users, self.items))
        return Reading(users=users, items=items, events=int(np.count_nonzero(self.keep)))

    def place_of(self, row: int) -> str:
        return f"in row {row + 1}" if self.first_line is None else f"near line {self.first_line + row}"


def apply_filters(rows: Rows, cells: Cells, columns: Columns, options: ReadOptions, is_later: bool) -> None:
    """A value that no row has is taken for a typo, unless the log `is_later` than one that these options suited."""
    if columns.event is not None:
        wanted = list(map(str, options.keep_events or ()))
        rows.leave_out("another event type", ~_is_among(cells[columns.event], wanted, "event type", is_later))
    if columns.rating is not None:
        enough = Condition("rating", ">=", str(options.min_rating))
        rows.leave_out(
            f"not rated {options.min_rating:g} or more",
            ~compares(cells[columns.rating], enough, rows.keep, rows.place_of),
        )
    for condition, at in columns.where.items():
        if condition.operator in COMPARISONS:
            holds = compares(cells[at], condition, rows.keep, rows.place_of)
        else:
            is_among = _is_among(cells[at], condition.values, str(condition.column), is_later)
            holds = is_among if condition.operator == "=" else ~is_among
        rows.leave_out(f"not {condition}", ~holds)


def folded(value: object) -> str:
    """Values match as ids do, but in any letter case."""
    return without_zero_fraction("" if value is None else as_text(value).strip()).casefold()


def _is_among(column: Any, wanted: list[str], what: str, may_be_absent: bool) -> NDArray[np.bool_]:
    distinct = column.unique()
    present = [folded(value) for value in distinct.to_pylist()]
    for value in wanted:
        if value and not may_be_absent and folded(value) not in present:
            kinds = "types" if what == "event type" else "values"
            raise InputError(f"No row has the {what} {value!r}. The {kinds} are: {', '.join(present[:20])}.")
    chosen = set(map(folded, wanted))
    return pc.is_in(column, distinct.filter([value in chosen for value in present])).to_numpy()


def compares(
    column: Any, condition: Condition, is_checked: NDArray[np.bool_], place_of: Callable[[int], str]
) -> NDArray[np.bool_]:
    """False where there is no number. A comma is a decimal one, unless it could mark thousands and that matters."""
    if not re.fullmatch(NUMBER, condition.value):
        raise InputError(f"The condition {condition} must compare with a number.")
    texts = column.cast(pa.string()).fill_null("")
    has_thousands = pc.match_substring_regex(texts, r"^[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?$")
    as_decimal = pc.replace_substring(texts, ",", ".")
    as_thousands = pc.if_else(has_thousands, pc.replace_substring(texts, ",", ""), as_decimal)
    decimal, thousands = _numbers(as_decimal), _numbers(as_thousands)
    holds, would_hold = (COMPARISONS[condition.operator](x, float(condition.value)) for x in (thousands, decimal))
    problems = {
        "is not a number": np.isnan(thousands) & ~is_absent(texts),
        "could have a decimal comma or a thousands one": ~np.isnan(decimal) & (holds != would_hold),
    }
    for problem, is_wrong in problems.items():
        if len(wrong := np.flatnonzero(is_checked & is_wrong)):
            first = int(wrong[0])
            raise InputError(f"The {condition.column} {texts[first].as_py()!r} {place_of(first)} {problem}.")
    return holds


def _numbers(texts: Any) -> NDArray[np.floating]:
    return pc.if_else(pc.match_substring_regex(texts, f"^{NUMBER}$"), texts, "nan").cast(pa.float64()).to_numpy()
