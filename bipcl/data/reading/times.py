"""From a column of times to integers in exactly the same order.

Text is tried under every known spelling. A spelling counts if it reads every row; if two count and disagree on
the order, as 03/02/2024 and 02/03/2024 can, the file is refused.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from ..arrow import is_text
from ..sequences import Integers
from .sql import query

SAMPLE_ROWS = 200
NUMBER = r"[+-]?\d+(\.\d*)?([eE][+-]?\d+)?"
DATES = ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%Y.%m.%d", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y"]
DATES += [date.replace("%Y", "%y") for date in DATES if not date.startswith("%Y")] + ["%y/%m/%d", "%y-%m-%d"]
CLOCKS = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %H:%M:%S%z", " %H:%M:%S %z", " %I:%M %p", " %I:%M:%S %p"]


class Spelling(NamedTuple):
    name: str
    whole: str
    """SQL over the text `t`: an integer, or NULL if `t` is not spelt this way."""
    fraction: str = "0"
    """SQL for what breaks ties in `whole`."""
    formats: list[str] | None = None


def _number(name: str, pattern: str, cleaned: str) -> Spelling:
    value = f"CASE WHEN regexp_full_match(t, '{pattern}') THEN TRY_CAST({cleaned} AS DECIMAL(38, 12)) END"
    return Spelling(name, f"TRY_CAST(floor({value}) AS BIGINT)", f"CAST(({value} - floor({value})) * 1e12 AS BIGINT)")


def _formatted(name: str, formats: list[str]) -> Spelling:
    """%Y also takes two digits, as a year in the first century; those are left to %y."""
    value = "epoch_us(try_strptime(t, $formats))"
    return Spelling(name, f"CASE WHEN {value} > epoch_us(DATE '1000-01-01') THEN {value} END", formats=formats)


INTEGER = Spelling("number", r"CASE WHEN regexp_full_match(t, '-?\d+(\.0*)?') THEN TRY_CAST(t AS BIGINT) END")
ISO = Spelling(
    "ISO 8601",
    r"CASE WHEN regexp_matches(t, '^\d{4}[-/]') THEN epoch_us(TRY_CAST(t AS TIMESTAMPTZ)) END",
    r"CASE WHEN length(t) > 26 THEN rpad(regexp_extract(t, '\.\d{6}(\d*)', 1), 6, '0')::BIGINT ELSE 0 END",
)
OTHERS = [
    _number("number", NUMBER, "t"),
    _number(
        "number with a decimal comma",
        r"-?(\d+|\d{1,3}([. \x{a0}\x{202f}]\d{3})+)(,\d+)?",
        r"replace(regexp_replace(t, '[^\d,-]', '', 'g'), ',', '.')",
    ),
    _number("number with thousands commas", r"-?\d{1,3}(,\d{3})*(\.\d+)?", "replace(t, ',', '')"),
    *(
        _formatted(date, [day + clock for day in {date, date.replace("%b", "%B")} for clock in CLOCKS])
        for date in DATES
    ),
]


def read_times(column: Any, time_format: str | None, place_of: Callable[[int], str]) -> tuple[Integers, str]:
    """The integers, and the spelling's name. The column has no nulls; `place_of` names a row in messages."""
    if is_text(column):
        times, name = _read_text(pa.table({"t": column}), time_format, place_of)
    elif pa.types.is_temporal(column.type) or pa.types.is_integer(column.type):
        times, name = column.to_numpy().astype(np.int64), str(column.type)
    elif pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
        return pc.rank(column, tiebreaker="dense").to_numpy().astype(np.int64), str(column.type)
    else:
        raise InputError(f"The time column has the type {column.type}, which cannot be ordered.")
    if name in ("number", "int64") and ((times > 10**8) & (times < 10**10)).any() and times.max() > 10**11:
        row = int(times.argmax())
        raise InputError(f"The times mix seconds with finer units: see {column[row]} {place_of(row)}. Use one unit.")
    return times, name


def _read_text(texts: pa.Table, time_format: str | None, place_of: Callable[[int], str]) -> tuple[Integers, str]:
    sample = texts.take(np.unique(np.linspace(0, len(texts) - 1, SAMPLE_ROWS).astype(np.int64)))
    closest: tuple[int, int] = (-1, 0)
    for spellings in [[_formatted(time_format, [time_format])]] if time_format else [[INTEGER], [ISO], OTHERS]:
        readings = {}
        for spelling in spellings:
            if (found := len(sample) - _apply(spelling, sample)["whole"].null_count) == 0:
                continue
            table = _apply(spelling, texts)
            if table["whole"].null_count == 0:
                readings[spelling.name] = _merge(table["whole"].to_numpy(), table["fraction"].to_numpy())
            else:
                closest = max(closest, (found, pc.index(table["whole"].is_null(), True).as_py()))
        if readings:
            if spellings != [INTEGER]:
                _refuse_mixed_zones(texts, place_of)
            return _agreed(readings, texts)
    value, place = texts["t"][closest[1]].as_py(), place_of(closest[1])
    raise InputError(
        f"The time {value!r} {place} is in no format that I know, or not in that of the other rows. "
        "Correct it, or give the format with --time-format (time_format=), as in '%d/%m/%Y %H:%M'."
    )


def _agreed(readings: dict[str, Integers], texts: pa.Table) -> tuple[Integers, str]:
    (name, times), *others = readings.items()
    for other_name, other in others:
        if not np.array_equal(times, other) and not np.array_equal(_ranks(times), _ranks(other)):
            example = texts["t"][int((times != other).argmax())].as_py()
            raise InputError(
                f"Times such as {example!r} can be read as {name} or as {other_name}, and the order of events "
                "depends on it. Give the format with --time-format (time_format=)."
            )
    return times, " or ".join(readings)


def _refuse_mixed_zones(texts: pa.Table, place_of: Callable[[int], str]) -> None:
    zoned = pc.match_substring_regex(texts["t"], r":\d\d(\.\d+)? ?([+-]\d\d|[A-Za-z])")
    offset = r":\d\d(\.\d+)? ?[+-](0?[1-9]|00:?[1-9])"
    row = pc.index(zoned, False).as_py()
    if row >= 0 and pc.any(pc.match_substring_regex(texts["t"].filter(zoned), offset)).as_py():
        value = texts["t"][row].as_py()
        raise InputError(f"The time {value!r} {place_of(row)} has no time zone, but others have. Use one format.")


def _apply(spelling: Spelling, texts: pa.Table) -> pa.Table:
    parameters = None if spelling.formats is None else {"formats": spelling.formats}
    return query(
        f"SELECT {spelling.whole} AS whole, {spelling.fraction} AS fraction FROM texts", parameters, texts=texts
    )


def _merge(whole: Integers, fraction: Integers) -> Integers:
    if not fraction.any():
        return whole
    fraction = _ranks(fraction)
    return _ranks(_ranks(whole) * (fraction.max() + 1) + fraction)


def _ranks(values: Integers) -> Integers:
    return np.unique(values, return_inverse=True)[1]
