"""Reads a table in text under the one kind of quoting that accounts for all of its lines."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from .layout import TableLayout
from .source import Cells, Source
from .sql import query
from .text import Copy, Text, plain_copy

CHOICE = "Say which quoting holds with --quote (quote=): '\"', \"'\", backslash or none."
SCANNED_BYTES = 1 << 24


class Quoting(NamedTuple):
    quote: str
    escape: str


QUOTINGS = {'"': Quoting('"', '"'), "backslash": Quoting('"', "\\"), "'": Quoting("'", "'"), "none": Quoting("", "")}


class Rows(NamedTuple):
    cells: pa.Table
    spans_lines: bool
    """Whether a quoted cell has a line break."""
    has_short_lines: bool
    """Such as a last line "Total". Without quoting, the pieces of a cell of several lines look like that."""


def open_table(text: Text, layout: TableLayout, quoting: str | None) -> Source:
    def read(used: list[int]) -> Cells:
        # DuckDB drops, in silence, everything after a quote that is never closed. A last line of our own shows that.
        with plain_copy(text, ending="\n\x02\n") as copy:
            if quoting:
                cells = _read_rows(copy, layout, used, QUOTINGS[quoting]).cells
            else:
                cells = _read_any(copy, layout, used)
        return dict(zip(used, cells.columns, strict=True))

    left_out = {"above the table": layout.title_lines} if layout.title_lines else {}
    return Source(layout.names, layout.examples, read, layout.first_line + 1, left_out)


def _read_any(copy: Copy, layout: TableLayout, used: list[int]) -> pa.Table:
    """The usual quoting holds if it fits. But a stray quote can swallow lines and still fit, so then all are tried."""
    readings: dict[str, Rows] = {}
    failures = []
    for name in ["'"] * layout.has_single_quotes + ['"', "backslash", "none"]:
        try:
            rows = _read_rows(copy, layout, used, QUOTINGS[name])
        except InputError as error:
            failures.append(error)
            continue
        if name == "none" and (rows.has_short_lines or (not readings and _looks_quoted(rows.cells, layout))):
            continue
        if not rows.spans_lines and (not readings or layout.separator == "\t"):
            return rows.cells
        readings[name] = rows
    if not readings:
        raise failures[0]
    first, *others = readings.values()
    if any(other.cells != first.cells for other in others):
        raise InputError(f"A quote may be stray, or may begin a cell of several lines. {CHOICE}")
    return first.cells


def _looks_quoted(cells: pa.Table, layout: TableLayout) -> bool:
    """Files with tabs are often written without any quoting, so there a few quotes are taken as text."""
    shares = [pc.mean(pc.starts_with(pc.utf8_ltrim_whitespace(column), '"')).as_py() or 0 for column in cells.columns]
    return max(shares) > (0.5 if layout.separator == "\t" else 0)


def _read_rows(copy: Copy, layout: TableLayout, used: list[int], quoting: Quoting) -> Rows:
    """Raises unless each line with anything on it belongs to a row, and each row has the table's columns."""
    width = len(layout.names)
    named = max((at + 1 for at, name in enumerate(layout.names) if name), default=width)
    # Empty cells are '' and missing ones NULL. One spare column shows rows that are too long.
    whole_row = f"concat_ws('|', {', '.join(f'c{at}' for at in range(width + 1))})"
    table = query(
        f"""SELECT {", ".join(f"c{at}" for at in used)}, c0 = chr(2) AS is_end,
            c{named - 1} IS NULL AND trim({whole_row}) NOT IN ('', chr(2)) AS is_short,
            coalesce(trim(c{width}) <> '' OR (c{named - 1} IS NULL AND trim(c0) <> '' AND trim(c1) <> ''), false)
                AS is_ragged,
            CASE WHEN trim(c{used[0]}) <> '' THEN false ELSE trim({whole_row}, '| ') = '' END AS is_empty,
            CASE WHEN contains({whole_row}, chr(10)) THEN len(regexp_extract_all({whole_row} || '|', '\\n+'))::INT
                ELSE 0 END AS more_lines
        FROM read_csv($path, columns = $columns, delim = $separator, quote = $quote, escape = $escape, skip = $skip,
            header = false, auto_detect = false, null_padding = true, nullstr = chr(1), parallel = false,
            hive_partitioning = false)""",
        {
            "path": copy.pattern(),
            "columns": {f"c{at}": "VARCHAR" for at in range(width + 1)},
            "separator": layout.separator,
            "skip": layout.first_line,
            **quoting._asdict(),
        },
    )
    if not pc.any(table["is_end"]).as_py():
        raise InputError(f"A quote near line {layout.first_line + max(len(table), 1)} is never closed. {CHOICE}")
    if (row := pc.index(table["is_ragged"], True).as_py()) >= 0:
        raise InputError(
            f"The row near line {layout.first_line + row + 1} does not have the {width} columns of the others. "
            "Was a column added or removed midway, or is a separator not quoted? For other quoting, see --quote."
        )
    more_lines = pc.sum(table["more_lines"]).as_py()
    if lost := _filled_lines(copy, layout.first_line) - len(table) - more_lines:
        raise InputError(f"{abs(lost):,} lines cannot be accounted for, probably because of a stray quote. {CHOICE}")
    table = table[:-1]
    if pc.any(table["is_empty"]).as_py():
        table = table.filter(pc.invert(table["is_empty"]))
    return Rows(table.select(range(len(used))), more_lines > 0, bool(pc.any(table["is_short"]).as_py()))


def _filled_lines(copy: Copy, skip: int) -> int:
    with copy.path().open("rb") as file:
        for _ in range(skip):
            file.readline()
        count, last = 0, b"\n"
        while chunk := file.read(SCANNED_BYTES):
            is_break = np.frombuffer(last + chunk, np.uint8) == ord("\n")
            count, last = count + int(np.count_nonzero(is_break[1:] > is_break[:-1])), chunk[-1:]
    return count
