"""`bipcl inspect`, apart from the other commands because it needs no torch."""

import json
from argparse import Namespace
from typing import Any, NamedTuple

import numpy as np

from ..data.interactions import Interactions
from ..data.reading.events import Reading
from ..data.reading.outliers import GAP_YEARS, far_from_the_rest
from ..data.reading.titles import is_counter, mentions_time
from ..data.sources import events_of, load_data
from ..data.times import Times
from .config import reading_options


class Period(NamedTuple):
    """When a log's events happened."""

    time_span: str | None = None
    """Without the outliers."""
    time_outliers: int = 0
    outlier_span: str | None = None


def inspect(arguments: Namespace) -> None:
    events = events_of(load_data(arguments.data, **reading_options(arguments)))
    lengths = events.sequences.lengths
    spread = {"least": int(lengths.min()), "median": float(np.median(lengths)), "most": int(lengths.max())}
    first = {
        str(user): events.item_ids[events.sequences[at][:8]].tolist() for at, user in enumerate(events.user_ids[:3])
    }
    remarks = _remarks(events.reading)
    summary: dict[str, Any] = events.counts() | events.reading | _period(events.times)._asdict()
    summary |= {"kept": events.counts(), "events_a_user": spread, "first_users": first, "remarks": remarks}
    if arguments.json:
        print(json.dumps(summary, indent=2))
        return
    print(f"Read {_counts(summary)}.")
    print(describe(events))
    print("Events a user: least {least:,}, median {median:,g}, most {most:,}.".format(**spread))
    for user, items in first.items():
        print(f"User {user!r} starts with {', '.join(map(repr, items))}.")
    for remark in remarks:
        print(remark)


def describe(events: Interactions) -> str:
    left_out = [f"Rows left out, {reason}: {count:,}." for reason, count in events.reading.get("left_out", {}).items()]
    columns = ", ".join(f"{role} is {name!r}" for role, name in events.reading.get("columns", {}).items() if name)
    how = [f"Columns: {columns}. Order: {events.reading['time_format']}."] if columns else []
    return "\n".join([*how, *_describe_period(events.times), *left_out, f"Using {_counts(events.counts())}."])


def _describe_period(times: Times | None) -> list[str]:
    period = _period(times)
    lines = [f"The events run {period.time_span}."] if period.time_span else []
    if period.time_outliers:
        lines.append(
            f"Time outliers, {GAP_YEARS} years or more from the other events: {period.time_outliers:,}, "
            f"{period.outlier_span}. They are kept, and sorted by those times."
        )
    return lines


def _period(times: Times | None) -> Period:
    if times is None:
        return Period()
    if (dates := times.dates()) is None or not (is_outlier := far_from_the_rest(dates)).any():
        return Period(times.span())
    dated = Times.of(dates.view(np.int64), are_dates=True)
    return Period(dated.take(~is_outlier).span(), int(is_outlier.sum()), dated.take(is_outlier).span())


def _remarks(reading: Reading) -> list[str]:
    """Doubts that are too slight to refuse a file for."""
    if "header" not in reading or reading["options"].get("time") is not None:
        return []
    unused = [name for name in reading["header"] if name not in reading["columns"].values()]
    return [
        f"Column {name!r} is not used for the order of events. If it should be, name it with --time."
        for name in unused
        if mentions_time(name) or is_counter(name)
    ]


def _counts(counts: dict[str, int]) -> str:
    return "{users:,} users, {items:,} items and {events:,} events".format(**counts)
