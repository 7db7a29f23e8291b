"""`bipcl inspect`, apart from the other commands because it needs no torch."""

import json
from argparse import Namespace
from typing import Any

import numpy as np

from ..data.interactions import Interactions
from ..data.sources import events_of, load_data
from .config import reading_options


def inspect(arguments: Namespace) -> None:
    events = events_of(load_data(arguments.data, **reading_options(arguments)))
    lengths = events.sequences.lengths
    spread = {"least": int(lengths.min()), "median": float(np.median(lengths)), "most": int(lengths.max())}
    first = {
        str(user): events.item_ids[events.sequences[at][:8]].tolist() for at, user in enumerate(events.user_ids[:3])
    }
    summary: dict[str, Any] = (
        events.counts() | events.reading | {"kept": events.counts(), "events_a_user": spread, "first_users": first}
    )
    if arguments.json:
        print(json.dumps(summary, indent=2))
        return
    print(f"Read {_counts(summary)}.")
    print(describe(events))
    print("Events a user: least {least:,}, median {median:,g}, most {most:,}.".format(**spread))
    for user, items in first.items():
        print(f"User {user!r} starts with {', '.join(map(repr, items))}.")


def describe(events: Interactions) -> str:
    left_out = [f"Rows left out, {reason}: {count:,}." for reason, count in events.reading.get("left_out", {}).items()]
    columns = ", ".join(f"{role} is {name!r}" for role, name in events.reading.get("columns", {}).items() if name)
    how = [f"Columns: {columns}. Order: {events.reading['time_format']}."] if columns else []
    return "\n".join([*how, *left_out, f"Using {_counts(events.counts())}."])


def _counts(counts: dict[str, int]) -> str:
    return "{users:,} users, {items:,} items and {events:,} events".format(**counts)
