"""A table of any origin, before its columns are chosen."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

SAMPLE_ROWS = 100

Cells = dict[int, Any]
"""An Arrow array for each of some columns, by position."""


@dataclass(frozen=True)
class Source:
    """`read` gives a row for each of the source's records, except for empty ones and those in `left_out`."""

    names: list[str]
    """Empty strings if there is no header."""
    sample: Sequence[Sequence[object]]
    """The first rows."""
    read: Callable[[list[int]], Cells]
    first_line: int | None = None
    """For messages: the line of the file that the first row is on."""
    left_out: dict[str, int] = field(default_factory=dict)
