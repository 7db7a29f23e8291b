"""The ways in which times are written as text: numbers, ISO 8601, and a date followed by a time of day."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..times import FRACTION
from .sql import query

# pandas and dateutil swap day and month for any date that does not fit, so dates in digits need strict patterns.
DATES = ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y"]
DATES += [date.replace("%Y", "%y") for date in DATES]
DATES += ["%y/%m/%d", "%y-%m-%d", "%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d"]
BY_NAME = "dates with month names"
MONTH_NAME = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
DATE_AND_CLOCK = (
    r"^(?P<date>.*?)"
    r"(?:[ ,T:]+(?P<hours>\d\d?)(?P<rest>:\d\d(?::\d\d(?:\.\d+)?)?)"
    r" ?(?P<half>[AaPp][Mm])?"
    r" ?(?:Z|UTC|GMT|(?P<zone>[+-]\d\d(?::?\d\d)?))?"
    r"(?P<late_year> \d{4})?)?$"
)


class Attempt(NamedTuple):
    """A column of text, read under one spelling."""

    spelling: str
    whole: Any
    """An Arrow array of integers, with a null for each row that is not spelt this way."""
    fraction: Any
    """The rest, in FRACTION parts of a whole."""
    are_dates: bool


class Spelling(NamedTuple):
    """`whole` and `fraction` are SQL over the text `t`."""

    name: str
    whole: str
    fraction: str = "0"
    are_dates: bool = False
    parameters: dict[str, str] | None = None


def _number(name: str, pattern: str, cleaned: str) -> Spelling:
    value = f"CASE WHEN regexp_full_match(t, '{pattern}') THEN TRY_CAST({cleaned} AS DECIMAL(38, 12)) END"
    return Spelling(name, f"TRY_CAST(floor({value}) AS BIGINT)", f"CAST(({value} - floor({value})) * 1e12 AS BIGINT)")


INTEGER = Spelling("number", r"CASE WHEN regexp_full_match(t, '-?\d+(\.0*)?') THEN TRY_CAST(t AS BIGINT) END")
ISO = Spelling(
    "ISO 8601",
    r"CASE WHEN regexp_matches(t, '^\d{4}[-/]') THEN epoch_us(coalesce(TRY_CAST(t AS TIMESTAMPTZ), "
    r"TRY_CAST(regexp_replace(t, ' ([+-]\d\d)', '\1') AS TIMESTAMPTZ))) END",
    r"CASE WHEN length(t) > 26 THEN rpad(regexp_extract(t, '\.\d{6}(\d*)', 1), 12, '0')::BIGINT ELSE 0 END",
    are_dates=True,
)
DECIMALS = [
    _number("number", r"[+-]?\d+(\.\d*)?([eE][+-]?\d+)?", "t"),
    _number(
        "number with a decimal comma",
        r"-?(\d+|\d{1,3}([.\p{Zs}]\d{3})+)(,\d+)?",
        r"replace(regexp_replace(t, '[^\d,-]', '', 'g'), ',', '.')",
    ),
    _number("number with thousands commas", r"-?\d{1,3}(,\d{3})*(\.\d+)?", "replace(t, ',', '')"),
]


def attempts(texts: Any, time_format: str | None, day_and_month: str | None) -> Iterator[list[Attempt]]:
    """Groups of equally likely readings, the likeliest group first. Each reading fits at least the first row."""
    if time_format:
        yield _under([_given(time_format)], texts)
        return
    for spellings in ([INTEGER], [ISO], DECIMALS):
        yield _under(spellings, texts)
    written = _as_date_and_clock(texts)
    # One day's file cannot show whether day or month comes first, so the spelling of the log before it goes first.
    yield [attempt for attempt in written if attempt.spelling == day_and_month]
    yield written


def _given(time_format: str) -> Spelling:
    value, fraction = "epoch_us(try_strptime(t, $format))", "0"
    if "%n" in time_format:
        nanoseconds = "epoch_ns(try_strptime(t, $format))"
        value, fraction = f"{nanoseconds} // 1000", f"{nanoseconds} % 1000 * {FRACTION // 1000}"
    # %Y also takes two digits, as a year in the first century.
    whole = f"CASE WHEN {value} > epoch_us(DATE '1000-01-01') THEN {value} END"
    return Spelling(time_format, whole, fraction, are_dates=True, parameters={"format": time_format})


def _under(spellings: list[Spelling], texts: Any) -> list[Attempt]:
    return [_read(spelling, texts) for spelling in spellings if not _read(spelling, texts[:1]).whole.null_count]


def _read(spelling: Spelling, texts: Any) -> Attempt:
    sql = f"SELECT {spelling.whole} AS whole, {spelling.fraction} AS fraction FROM texts"
    table = query(sql, spelling.parameters, texts=pa.table({"t": texts}))
    return Attempt(spelling.name, table["whole"], table["fraction"], spelling.are_dates)


def _as_date_and_clock(texts: Any) -> list[Attempt]:
    """DuckDB reads each time of day, as one of 1 January 1970. pandas reads the dates, of which few are distinct."""
    parts = query(
        """SELECT date || late_year AS date,
            '1970-01-01 ' || lpad(hour::VARCHAR, 2, '0') || coalesce(nullif(rest, ''), ':00') || zone AS clock
        FROM (SELECT *, ('0' || hours)::INT AS shown,
                CASE WHEN half = '' THEN shown WHEN shown <= 12 THEN shown % 12 + 12 * (upper(half) = 'PM')::INT END
                AS hour
            FROM (SELECT unnest(regexp_extract(t, $pattern, ['date', 'hours', 'rest', 'half', 'zone', 'late_year']))
                FROM texts))""",
        {"pattern": DATE_AND_CLOCK},
        texts=pa.table({"t": texts}),
    )
    clocks = _read(ISO, parts["clock"])
    codes, dates = pd.factorize(parts["date"].to_pandas())
    return [
        clocks._replace(spelling=spelling, whole=pc.add(_midnights(dates, spelling).take(codes), clocks.whole))
        for spelling in (*DATES, BY_NAME)
        if not _midnights(dates[:1], spelling).null_count
    ]


def _midnights(dates: pd.Index, spelling: str) -> Any:
    """In microseconds since 1970, with nulls for the dates that are not spelt this way."""
    if spelling == BY_NAME:
        # dateutil would make up a missing year.
        is_whole = dates.str.contains(MONTH_NAME, case=False) & dates.str.contains(r"\d\D+\d")
        dates, spelling = dates.where(is_whole), "mixed"
    parsed = pd.to_datetime(dates, format=spelling, errors="coerce", utc=True)
    return pa.array(parsed.as_unit("us")).cast(pa.int64())
