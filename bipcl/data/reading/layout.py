"""Where the table is in a text file: its separator, its header, and the title rows above it."""

import contextlib
import csv
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from ...errors import InputError
from .options import Column, ReadOptions, UnknownColumnsError
from .source import first_values
from .titles import matches, option_for

SEPARATORS = ("::", "\t", ";", "|", ",", " ")

Keys = dict[str, Column | None]
"""The roles by whose columns a header is known, and what the user has said of each."""


@dataclass(frozen=True)
class TableLayout:
    separator: str
    names: list[str]
    """Empty strings if there is no header."""
    first_line: int
    """How many lines precede the data."""
    title_lines: int
    """How many of those have text, besides the header."""
    has_single_quotes: bool
    """Whether the first line has a cell in them."""
    examples: list[object]


def find_table(lines: list[str], options: ReadOptions, keys: Keys) -> TableLayout | None:
    """From the file's first lines. None if nothing says which column is which."""
    separators = [options.separator] if options.separator else SEPARATORS
    by_position = all(isinstance(given, int) for given in keys.values())
    tables = {separator: [_cells(line, separator) for line in lines] for separator in separators}
    if options.header is not False:
        for number in range(len(lines)):
            for separator, rows in tables.items():
                if _is_header(rows[number], keys) and _fits_rows_below(rows, number, separator):
                    return _layout(lines, separator, rows, number, rows[number])
    if not by_position:
        return None
    for separator, rows in tables.items():
        filled = [number for number, row in enumerate(rows) if sum(map(bool, row)) > 1]
        if 2 * len(filled) > sum(1 for row in rows if any(row)):
            width = Counter(len(rows[number]) for number in filled).most_common(1)[0][0]
            return _layout(lines, separator, rows, filled[0], rows[filled[0]] if options.header else [""] * width)
    return None


def _layout(lines: list[str], separator: str, rows: list[list[str]], top: int, names: list[str]) -> TableLayout:
    """`top` is the table's first line. `names` are empty unless that is a header."""
    above = [number for number in range(top) if any(rows[number])]
    full_width = sum(map(bool, rows[top]))
    for number in above:
        if sum(map(bool, rows[number])) >= full_width > 2 and len(rows[number]) == len(rows[top]):
            raise InputError(
                f"Line {number + 1} looks like an event, but the header is on line {top + 1}. Put the header first."
            )
    first_line = top + any(names)
    wrapped = rf"(^|{re.escape(separator)}) *'[^']*' *($|{re.escape(separator)})"
    has_single_quotes = bool(re.search(wrapped, lines[top]))
    examples = first_values(rows[first_line:], len(names))
    return TableLayout(separator, names, first_line, len(above), has_single_quotes, examples)


def no_table_error(lines: list[str], keys: Keys) -> UnknownColumnsError:
    given = [repr(name) for name in keys.values() if isinstance(name, str)]
    wanted = f"the columns {' and '.join(given)}" if given else f"{' and '.join(keys)} columns that I recognise"
    if "items id" in keys and not given:
        wanted = "a column of item ids that I recognise"
    first = next(line.strip() for line in lines if line.strip())
    remedy = "--user, --item and --time (user=, item=, time=). For `user item item …` lines, use --format sequences"
    return UnknownColumnsError(
        f"No header names {wanted}. The first line is {first[:200]!r}. Give the columns' names, or their positions "
        f"from 0, with {remedy if 'user' in keys else option_for(next(iter(keys)))}."
    )


def _is_header(row: list[str], keys: Keys) -> bool:
    if all(isinstance(given, int) for given in keys.values()):
        return all(matches(row, role, None) for role in keys)
    # A file of names is known by that column alone, since its ids may have the title that they have in the log.
    named = {role: given for role, given in keys.items() if not isinstance(given, int) and role != "named item"}
    return len(row) > 1 and all(matches(row, role, given) for role, given in named.items())


def _fits_rows_below(rows: list[list[str]], number: int, separator: str) -> bool:
    """A title such as `Items by user and product` splits on spaces too, but the rows under it do not."""
    below = [row for row in rows[number + 1 :] if any(row)]
    return separator != " " or 2 * sum(len(row) == len(rows[number]) for row in below) >= len(below)


def _cells(line: str, separator: str) -> list[str]:
    """One line cannot show which quoting holds. If the usual one does not fit it, it is taken to have none."""
    cells = line.split(separator)
    if len(separator) == 1:
        quote = "'" if re.match(r"\s*'[^']*'\s*($|" + re.escape(separator) + ")", line) else '"'
        for escape in (None, "\\"):
            with contextlib.suppress(csv.Error):
                style: dict[str, Any] = {"quotechar": quote, "escapechar": escape, "skipinitialspace": True}
                cells = next(csv.reader([line.rstrip("\n")], delimiter=separator, strict=True, **style), [])
                break
    return [cell.strip() for cell in cells]
