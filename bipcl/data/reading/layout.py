"""Where the table is in a text file: its separator, its header, and the title rows above it."""

import csv
import re
from collections import Counter
from dataclasses import dataclass

from .columns import matches, option_for
from .options import Column, ReadOptions, UnknownColumnsError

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
    sample: list[list[str]]


def find_table(lines: list[str], options: ReadOptions, keys: Keys) -> TableLayout | None:
    """From the file's first lines. None if nothing says which column is which."""
    separators = [options.separator] if options.separator else SEPARATORS
    by_position = all(isinstance(given, int) for given in keys.values())
    tables = {separator: [_cells(line, separator) for line in lines] for separator in separators}
    if options.header is not False:
        for number in range(len(lines)):
            for separator, rows in tables.items():
                if _is_header(rows[number], keys) and _fits_rows_below(rows, number, separator):
                    return TableLayout(separator, rows[number], number + 1, rows[number + 1 :])
    if not by_position:
        return None
    for separator, rows in tables.items():
        filled = [number for number, row in enumerate(rows) if sum(map(bool, row)) > 1]
        if 2 * len(filled) > sum(1 for row in rows if any(row)):
            width = Counter(len(rows[number]) for number in filled).most_common(1)[0][0]
            first = filled[0] + bool(options.header)
            return TableLayout(separator, rows[filled[0]] if options.header else [""] * width, first, rows[first:])
    return None


def kind_of_lines(lines: list[str]) -> str | None:
    """Either "pairs" for `user item` lines, or "sequences" for lines of differing lengths, one a user."""
    rows = [row for row in map(str.split, lines) if row]
    if any(re.search(r"[,;|]|::", line) for line in lines):
        return None
    if len(rows) > 1 and not re.search(r"\d", "".join(rows[0])) and re.search(r"\d", "".join(rows[1])):
        return None  # Probably a header with unusual names.
    widths = set(map(len, rows))
    if widths == {2}:
        return "pairs"
    return "sequences" if len(widths) > 1 and len({row[0] for row in rows}) == len(rows) else None


def no_table_error(lines: list[str], keys: Keys) -> UnknownColumnsError:
    given = [repr(name) for name in keys.values() if isinstance(name, str)]
    wanted = f"the columns {' and '.join(given)}" if given else f"{' and '.join(keys)} columns that I recognise"
    first = next(line.strip() for line in lines if line.strip())
    remedy = "--user, --item and --time (user=, item=, time=). For `user item item …` lines, use --format sequences"
    return UnknownColumnsError(
        f"No header names {wanted}. The first line is {first[:200]!r}. Give the columns' names, or their positions "
        f"from 0, with {remedy if 'user' in keys else option_for('name')}."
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
    if len(separator) > 1:
        return [cell.strip() for cell in line.split(separator)]
    return [
        cell.strip() for cell in next(csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True), [])
    ]
