"""`bipcl inspect`, apart from the other commands because it needs no torch."""

import json
from argparse import Namespace
from typing import Any, NamedTuple

import numpy as np

from ..data.ids import example_id, positions_in
from ..data.interactions import Interactions
from ..data.item_table import ItemTable
from ..data.reading.events import Reading
from ..data.reading.outliers import GAP_YEARS, far_from_the_rest
from ..data.reading.titles import is_counter, mentions_time
from ..data.sources import events_of, load_data
from ..data.times import Times
from .config import item_table, reading_options

USES = {
    "name": "The name, and text",
    "category": "The category, and text",
    "text": "More text",
    "vector": "Your own vectors",
    "on sale": "When an item went on sale",
    "filter": "Only for `where`",
}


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
    if (items := item_table(arguments, events)) is not None:
        summary["item_table"] = _summary_of(items, events)
    if arguments.json:
        print(json.dumps(summary, indent=2))
        return
    print(f"Read {_counts(summary)}.")
    print(describe(events))
    print("Events a user: least {least:,}, median {median:,g}, most {most:,}.".format(**spread))
    for user, start in first.items():
        print(f"User {user!r} starts with {', '.join(map(repr, start))}.")
    for remark in remarks:
        print(remark)
    if items is not None:
        print(f"\n{describe_item_table(items, events)}")


def describe(events: Interactions) -> str:
    left_out = [f"Rows left out, {reason}: {count:,}." for reason, count in events.reading.get("left_out", {}).items()]
    columns = ", ".join(f"{role} is {name!r}" for role, name in events.reading.get("columns", {}).items() if name)
    how = [f"Columns: {columns}. Order: {events.reading['time_format']}."] if columns else []
    return "\n".join([*how, *_describe_period(events.times), *left_out, f"Using {_counts(events.counts())}."])


def describe_item_table(items: ItemTable, events: Interactions) -> str:
    summary = _summary_of(items, events)
    lines = [f"The item table has {len(items):,} items, with their ids in {summary['id_column']!r}."]
    for role, use in USES.items():
        if titles := [title for title, own in items.roles.items() if own == role]:
            lines.append(f"    {use}: {', '.join(map(repr, titles))}")
    lines += [f"Rows left out, {reason}: {count:,}." for reason, count in summary["left_out"].items()]
    lines.append(
        "In the log too: {in_log:,}. Not in the log: {new:,}. Only in the log: {only_in_log:,}.".format(**summary)
    )
    if not summary["in_log"]:
        lines.append(
            f"Its ids look like {example_id(items.ids)!r}, and the log's like {example_id(events.item_ids)!r}."
        )
    return "\n".join(lines)


def _summary_of(items: ItemTable, events: Interactions) -> dict[str, Any]:
    in_log = int(np.count_nonzero(positions_in(items.ids, events.item_ids) >= 0))
    return {
        "items": len(items),
        "id_column": items.reading["columns"]["item"],
        "roles": items.roles,
        "left_out": items.reading["left_out"],
        "in_log": in_log,
        "new": len(items) - in_log,
        "only_in_log": len(events.item_ids) - in_log,
    }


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
