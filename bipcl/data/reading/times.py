"""From a column of times to exact keys.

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
from ..sequences import dense_ranks
from ..times import FRACTION, Times, mixes_units
from .events import Reading
from .sql import query

SAMPLE_ROWS = 200
NUMBER = r"[+-]?\d+(\.\d*)?([eE][+-]?\d+)?"
DATES = ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%Y.%m.%d", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y"]
DATES += [date.replace("%Y", "%y") for date in DATES if not date.startswith("%Y")] + ["%y/%m/%d", "%y-%m-%d"]
DATES += ["%Y-%m-%d", "%Y/%m/%d"]
CLOCKS = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %H:%M:%S%z", " %H:%M:%S %z", " %I:%M %p", " %I:%M:%S %p"]


class Spelling(NamedTuple):
    name: str
    whole: str
    """SQL over the text `t`: an integer, or NULL if `t` is not spelt this way."""
    fraction: str = "0"
    """SQL for the rest, in FRACTION parts of a whole."""
    formats: list[str] | None = None
    is_date: bool = False


def _number(name: str, pattern: str, cleaned: str) -> Spelling:
    value = f"CASE WHEN regexp_full_match(t, '{pattern}') THEN TRY_CAST({cleaned} AS DECIMAL(38, 12)) END"
    return Spelling(name, f"TRY_CAST(floor({value}) AS BIGINT)", f"CAST(({value} - floor({value})) * 1e12 AS BIGINT)")


def _formatted(name: str, formats: list[str]) -> Spelling:
    """%Y also takes two digits, as a year in the first century; those are left to %y."""
    value, fraction = "epoch_us(try_strptime(t, $formats))", "0"
    if "%n" in name:
        nanoseconds = "epoch_ns(try_strptime(t, $formats))"
        value, fraction = f"{nanoseconds} // 1000", f"{nanoseconds} % 1000 * {FRACTION // 1000}"
    return Spelling(
        name,
        f"CASE WHEN {value} > epoch_us(DATE '1000-01-01') THEN {value} END",
        fraction,
        formats=formats,
        is_date=True,
    )


INTEGER = Spelling("number", r"CASE WHEN regexp_full_match(t, '-?\d+(\.0*)?') THEN TRY_CAST(t AS BIGINT) END")
ISO = Spelling(
    "ISO 8601",
    r"CASE WHEN regexp_matches(t, '^\d{4}[-/]') THEN epoch_us(coalesce(TRY_CAST(t AS TIMESTAMPTZ), "
    r"TRY_CAST(regexp_replace(t, ' ([+-]\d\d)', '\1') AS TIMESTAMPTZ))) END",
    r"CASE WHEN length(t) > 26 THEN rpad(regexp_extract(t, '\.\d{6}(\d*)', 1), 12, '0')::BIGINT ELSE 0 END",
    is_date=True,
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


def read_times(
    column: Any, time_format: str | None, earlier: Reading, place_of: Callable[[int], str]
) -> tuple[Times, Reading]:
    """The times, and how they were spelt. The column has no nulls; `place_of` names a row in messages."""
    kind, reading = column.type, Reading(time_format=str(column.type))
    if is_text(column):
        if not time_format or "%Z" in time_format:
            column = _with_zone_names_as_utc(column, place_of)
        times, reading = _read_text(pa.table({"t": column}), time_format, earlier, place_of)
    elif pa.types.is_timestamp(kind) and kind.unit == "ns":
        microseconds, rest = np.divmod(column.cast(pa.int64()).to_numpy(), 1000)
        times = Times.of(microseconds, rest * (FRACTION // 1000), are_dates=True)
    elif pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        times = Times.of(column.to_numpy().astype("datetime64[us]").view(np.int64), are_dates=True)
    elif pa.types.is_time(kind):
        times = Times.of(column.cast(pa.time64("ns")).cast(pa.int64()).to_numpy())
    elif pa.types.is_duration(kind) or pa.types.is_integer(kind):
        times = Times.of(column.to_numpy().astype(np.int64))
    elif pa.types.is_floating(kind) and (whole := column.to_numpy()).max() < 2**63 and (whole % 1 == 0).all():
        times = Times.of(whole.astype(np.int64))
    elif pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        # By way of text, a float gives the time that it would give in a file.
        times, _ = _read_text(pa.table({"t": column.cast(pa.string())}), None, earlier, place_of)
    else:
        raise InputError(f"The time column has the type {kind}, which cannot be ordered.")
    if not times.are_dates and mixes_units(times.keys[0]):
        row = int(times.keys[0].argmax())
        raise InputError(f"The times mix seconds with finer units: see {column[row]} {place_of(row)}. Use one unit.")
    return times, reading


def _read_text(
    texts: pa.Table, time_format: str | None, earlier: Reading, place_of: Callable[[int], str]
) -> tuple[Times, Reading]:
    sample = texts.take(np.unique(np.linspace(0, len(texts) - 1, SAMPLE_ROWS).astype(np.int64)))
    # One day's file cannot show whether day or month comes first, so the spelling of the log before it goes first.
    as_before = [spelling for spelling in OTHERS if spelling.name == earlier.get("day_and_month")]
    rounds = [[_formatted(time_format, [time_format])]] if time_format else [as_before, [INTEGER], [ISO], OTHERS]
    closest: tuple[int, int] = (-1, 0)
    for spellings in rounds:
        readings = {}
        for spelling in spellings:
            if (found := len(sample) - _apply(spelling, sample)["whole"].null_count) == 0:
                continue
            table = _apply(spelling, texts)
            if table["whole"].null_count == 0:
                keys = (table["whole"].to_numpy(), table["fraction"].to_numpy())
                readings[spelling.name] = Times.of(*keys, are_dates=spelling.is_date)
            else:
                closest = max(closest, (found, pc.index(table["whole"].is_null(), True).as_py()))
        if readings:
            if spellings != [INTEGER]:
                _refuse_mixed_zones(texts, place_of)
            name = _agreed(readings, texts)
            was_found = not time_format and "%d" in name and "%m" in name
            return readings[name], Reading(time_format=" or ".join(readings), day_and_month=name if was_found else None)
    value, place = texts["t"][closest[1]].as_py(), place_of(closest[1])
    raise InputError(
        f"The time {value!r} {place} is in no format that I know, or not in that of the other rows. "
        "Correct it, or give the format with --time-format (time_format=), as in '%d/%m/%Y %H:%M'."
    )


def _agreed(readings: dict[str, Times], texts: pa.Table) -> str:
    """The first spelling's name, if all give one order."""
    (name, times), *others = readings.items()
    for other_name, other in others:
        if not np.array_equal(dense_ranks(times.ordinals()), dense_ranks(other.ordinals())):
            example = texts["t"][int((times.keys[0] != other.keys[0]).argmax())].as_py()
            raise InputError(
                f"Times such as {example!r} can be read as {name} or as {other_name}, and the order of events "
                "depends on it. Give the format with --time-format (time_format=)."
            )
    return name


def _with_zone_names_as_utc(column: Any, place_of: Callable[[int], str]) -> Any:
    """BST is British or Bangladeshi, and IST one of three. With one name throughout, the order needs no offset."""
    pattern = r"(?P<before>:\d\d(?:\.\d+)?(?: ?[AP]M)? )(?P<zone>[A-Z]{3,5})\b"
    if not pc.any(pc.match_substring_regex(column, r" [A-Z]{3}")).as_py():
        return column
    zones = pc.struct_field(pc.extract_regex(column, pattern), "zone").fill_null("UTC")
    names = zones.unique().to_pylist()
    if not (unclear := [name for name in names if name not in ("UTC", "GMT")]):
        return column
    if len(names) > 1:
        row = pc.index(zones, unclear[0]).as_py()
        raise InputError(
            f"The time zone {unclear[0]!r} {place_of(row)} has several meanings, and other rows have other zones. "
            "Write offsets such as +01:00, or times in UTC."
        )
    return pc.replace_substring_regex(column, pattern, r"\1UTC")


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
