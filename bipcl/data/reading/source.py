"""A table of any origin, before its columns are chosen."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

FIRST_ROWS = 100

Cells = dict[int, Any]
"""An Arrow array for each of some columns, by position."""


@dataclass(frozen=True)
class Source:
    """`read` gives a row for each of the source's records, except for empty ones and those in `left_out`."""

    names: list[str]
    """Empty strings if there is no header."""
    examples: list[object]
    """A value of each column, or None if none is at hand. It can only spare us from reading a column."""
    read: Callable[[list[int]], Cells]
    first_line: int | None = None
    """For messages: the line of the file that the first row is on."""
    left_out: dict[str, int] = field(default_factory=dict)
    has_optional_columns: bool = False
    """Whether a column may be absent because no row has a value for it, as in JSON."""


def first_values(rows: Iterable[Sequence[object]], width: int) -> list[object]:
    """Of each column, or None where all are blank."""
    columns = itertools.zip_longest(*rows, [None] * width)
    filled = ((value for value in column if value is not None and str(value)) for column in columns)
    return [next(values, None) for values in filled][:width]
