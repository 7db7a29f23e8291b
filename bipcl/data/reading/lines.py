"""Text with one `user item` or `user item item …` to a line."""

import re
from typing import Literal

import pyarrow.compute as pc

from ...errors import InputError
from .source import Cells, Source
from .sql import query
from .text import Text, plain_copy

Kind = Literal["pairs", "sequences"]

USERS_AND_ITEMS = r"""
    SELECT words[1] AS user_id, len(words) AS width, CASE WHEN len(words) > 1 THEN words[2:] ELSE [''] END AS items
    FROM (SELECT regexp_extract_all(line, '\S+') AS words FROM read_csv($path, columns = {'line': 'VARCHAR'},
        delim = chr(1), quote = '', header = false, auto_detect = false, max_line_size = 30_000_000,
        hive_partitioning = false))
    WHERE len(words) > 0"""


def kind_of_lines(lines: list[str]) -> Kind | None:
    """None if the first lines could as well be a table without a header."""
    rows = [row for row in map(str.split, lines) if row]
    if any(re.search(r"[,;|]|::", line) for line in lines):
        return None
    if len(rows) > 1 and not re.search(r"\d", "".join(rows[0])) and re.search(r"\d", "".join(rows[1])):
        return None  # Probably a header with unusual names.
    widths, items = set(map(len, rows)), [item for row in rows for item in row[1:]]
    if widths == {2}:
        return "pairs"
    has_columns = len({line.strip().count("\t") for line in lines if line.strip()}) == 1 and lines[0].count("\t") > 1
    has_measures = any(re.search(r"^-?\d+\.\d*[1-9]|\d:\d\d|^\d{4}-\d\d-\d\d$", item) for item in items)
    mixes_kinds = any(map(str.isdecimal, items)) and any(map(str.isalpha, items))
    return None if len(widths) == 1 or has_columns or has_measures or mixes_kinds else "sequences"


def open_lines(text: Text, expected: Kind | None) -> Source:
    """`expected` is what the first lines suggested, which all must bear out. None: the user has said so."""

    def read(used: list[int]) -> Cells:
        with plain_copy(text) as copy:
            table = query(USERS_AND_ITEMS, {"path": copy.pattern()})
        remedy = "If they are all items, use --format sequences; for a table, give --user and --item."
        if expected == "pairs" and (row := pc.index(pc.greater(table["width"], 2), True).as_py()) >= 0:
            raise InputError(
                f"The lines start as `user item`, but the one near line {row + 1} has more columns. {remedy}"
            )
        if expected == "sequences" and pc.count_distinct(table["user_id"]).as_py() < len(table):
            raise InputError(f"The lines look like `user item item …`, but a user has more than one. {remedy}")
        return {0: table["user_id"].take(pc.list_parent_indices(table["items"])), 1: pc.list_flatten(table["items"])}

    return Source(["user_id", "item_id"], [None, None], read)
