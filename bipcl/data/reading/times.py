"""From a column of times to exact keys.

A spelling of text counts if it reads every row. If two count and disagree on the order, as 03/02/2024 and 02/03/2024
can, the file is refused.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...errors import InputError
from ..arrow import is_text
from ..sequences import dense_ranks
from ..times import FRACTION, Times, mixes_units
from .events import Reading
from .spellings import DATES, Attempt, attempts

CLOCK_END = r":\d\d(?:\.\d+)?(?: ?[AaPp][Mm])?"


def read_times(
    column: Any, time_format: str | None, earlier: Reading, place_of: Callable[[int], str]
) -> tuple[Times, Reading]:
    """The times, and how they were spelt. The column has no nulls; `place_of` names a row in messages."""
    kind, reading = column.type, Reading(time_format=str(column.type))
    if is_text(column):
        times, reading = _read_text(column, time_format, earlier, place_of)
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
        times, _ = _read_text(column.cast(pa.string()), None, earlier, place_of)
    else:
        raise InputError(f"The time column has the type {kind}, which cannot be ordered.")
    if not times.are_dates and mixes_units(times.keys[0]):
        row = int(times.keys[0].argmax())
        raise InputError(f"The times mix seconds with finer units: see {column[row]} {place_of(row)}. Use one unit.")
    return times, reading


def read_dates(texts: Any, time_format: str | None, place_of: Callable[[int], str]) -> NDArray[np.datetime64] | None:
    """NaT where a cell is null. None if the times are plain numbers, such as years."""
    filled, dates = np.flatnonzero(texts.is_valid()), np.full(len(texts), np.datetime64("NaT", "us"))
    if not len(filled):
        return dates
    column = pa.chunked_array([texts.take(filled)])
    times, _ = read_times(column, time_format, Reading(), lambda row: place_of(int(filled[row])))
    if (found := times.dates()) is None:
        return None
    dates[filled] = found
    return dates


def _read_text(
    texts: Any, time_format: str | None, earlier: Reading, place_of: Callable[[int], str]
) -> tuple[Times, Reading]:
    plain = _plainly_spelt(texts, time_format, place_of)
    furthest = 0
    for group in attempts(plain, time_format, earlier.get("day_and_month")):
        if readings := {attempt.spelling: _times_of(attempt) for attempt in group if not attempt.whole.null_count}:
            name = _agreed(readings, texts)
            if readings[name].are_dates:
                _refuse_mixed_zones(plain, place_of)
            was_found = not time_format and name in DATES
            return readings[name], Reading(time_format=" or ".join(readings), day_and_month=name if was_found else None)
        furthest = max([furthest, *(pc.index(attempt.whole.is_null(), True).as_py() for attempt in group)])
    raise InputError(
        f"The time {texts[furthest].as_py()!r} {place_of(furthest)} is in no format that I know, or not in that of the "
        "rows above it. Correct it, or give the format with --time-format (time_format=), as in '%d/%m/%Y %H:%M'."
    )


def _times_of(attempt: Attempt) -> Times:
    return Times.of(attempt.whole.to_numpy(), attempt.fraction.to_numpy(), are_dates=attempt.are_dates)


def _agreed(readings: dict[str, Times], texts: Any) -> str:
    """The first spelling's name, if all give one order."""
    (name, times), *others = readings.items()
    for other_name, other in others:
        if not np.array_equal(dense_ranks(times.ordinals()), dense_ranks(other.ordinals())):
            example = texts[int((times.keys[0] != other.keys[0]).argmax())].as_py()
            raise InputError(
                f"Times such as {example!r} can be read as {name} or as {other_name}, and the order of events "
                "depends on it. Give the format with --time-format (time_format=)."
            )
    return name


def _plainly_spelt(texts: Any, time_format: str | None, place_of: Callable[[int], str]) -> Any:
    """With ordinary spaces, and with no zone name but UTC, unless the user's format spells those out."""
    if texts[0].as_py().isdecimal():
        return texts
    if (time_format or "").isascii() and not pc.all(pc.string_is_ascii(texts)).as_py():
        texts = pc.replace_substring_regex(texts, r"\p{Zs}", " ")
    if not pc.any(pc.match_substring_regex(texts, r" [A-Z]{3}")).as_py():
        return texts
    if not time_format:  # Go writes `+0100 CET`, where the offset is enough.
        texts = pc.replace_substring_regex(texts, r"([+-]\d\d:?\d\d) [A-Z]{3,5}$", r"\1")
    return _with_zone_names_as_utc(texts, place_of) if not time_format or "%Z" in time_format else texts


def _with_zone_names_as_utc(column: Any, place_of: Callable[[int], str]) -> Any:
    """BST is British or Bangladeshi, and IST one of three. With one name throughout, the order needs no offset."""
    pattern = rf"(?P<before>{CLOCK_END} )(?P<zone>[A-Z]{{3,5}})\b"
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


def _refuse_mixed_zones(texts: Any, place_of: Callable[[int], str]) -> None:
    zoned = pc.match_substring_regex(texts, rf"{CLOCK_END} ?([+-]\d\d|[Zz]|[A-Za-z]{{3}})")
    offset = rf"{CLOCK_END} ?[+-](0?[1-9]|00:?[1-9])"
    row = pc.index(zoned, False).as_py()
    if row >= 0 and pc.any(pc.match_substring_regex(texts.filter(zoned), offset)).as_py():
        value = texts[row].as_py()
        raise InputError(f"The time {value!r} {place_of(row)} has no time zone, but others have. Use one format.")
