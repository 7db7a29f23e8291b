"""JSON lines, or one array of objects. A field within an object is a column named by its dotted path."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from .source import Cells, Source
from .sql import query
from .text import Copy, Text, plain_copy

RECORDS = "read_json_objects($path, format = 'auto', hive_partitioning = false)"
FIRST_OF_EACH_SHAPE = f"""
    SELECT json(arg_min(json, number)) AS json FROM (SELECT json, row_number() OVER () AS number FROM {RECORDS})
    GROUP BY json_structure(json) ORDER BY min(number)"""

FieldPath = tuple[str, ...]


def open_json(text: Text, lines: list[str], allows_lists: bool) -> Source:
    """A list that is allowed is read as its JSON text."""
    if re.match(r"\s*\[?\s*\{\s*u?'", "".join(lines)):
        raise InputError("These are Python literals, with single quotes, and not JSON. Write them with json.dumps.")
    with plain_copy(text) as copy:
        records = query(FIRST_OF_EACH_SHAPE, {"path": copy.pattern()})["json"].to_pylist()
    examples: dict[FieldPath, object] = {}
    for record in records:
        for path, value in _fields(json.loads(record)):
            if examples.get(path) is None:
                examples[path] = None if value == "" else value
    if not (paths := list(examples)):
        raise InputError("It holds no JSON objects.")

    def read(used: list[int]) -> Cells:
        with plain_copy(text) as copy:
            return dict(zip(used, _read_fields(copy, [paths[at] for at in used], allows_lists), strict=True))

    return Source([".".join(path) for path in paths], list(examples.values()), read, has_optional_columns=True)


def _fields(value: Any, path: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    for name, inner in value.items() if isinstance(value, dict) else ():
        yield (*path, name), inner
        yield from _fields(inner, (*path, name))


def _read_fields(copy: Copy, fields: list[FieldPath], allows_lists: bool) -> list[Any]:
    """As text. DuckDB makes floats of numbers with a fraction, so those rows are read again, exactly."""
    pointers = ["".join("/" + name.replace("~", "~0").replace("/", "~1") for name in field) for field in fields]
    columns = ", ".join(f"found[{at + 1}] ->> '$' AS c{at}" for at in range(len(fields)))
    table = query(
        rf"""SELECT {columns},
            list_position([starts_with(x, '[') OR starts_with(x, '{{') FOR x IN found], true) AS nested,
            CASE WHEN list_bool_or([regexp_matches(x, '^-?\d+[.eE]') FOR x IN found]) THEN json END AS inexact
        FROM (SELECT json, json_extract(json, $pointers) AS found FROM {RECORDS})""",
        {"path": copy.pattern(), "pointers": pointers},
    )
    if not allows_lists and len(nested := table["nested"].drop_null()):
        name = ".".join(fields[nested[0].as_py() - 1])
        raise InputError(
            f"The field {name!r} is nested. Name a field within an object by its path, as in '{name}.id'. "
            "If it holds a list, write one record for each event."
        )
    is_inexact = table["inexact"].is_valid().combine_chunks()
    exact: list[list[str | None]] = [[] for _ in fields]
    for text in table["inexact"].drop_null().to_pylist():
        record = dict(_fields(json.loads(text, parse_float=_number_as_text)))
        for values, field in zip(exact, fields, strict=True):
            values.append(None if record.get(field) is None else str(record[field]))
    return [
        pc.if_else(
            pc.starts_with(column, "["), column, pc.replace_with_mask(column, is_inexact, pa.array(values, column.type))
        )
        for column, values in zip(table.columns, exact, strict=False)
    ]


def _number_as_text(text: str) -> str:
    """A whole number loses its fraction and exponent, as it does in a frame. Any other stays as written."""
    number = Decimal(text)
    return str(int(number)) if number.adjusted() < 40 and number == number.to_integral_value() else text
