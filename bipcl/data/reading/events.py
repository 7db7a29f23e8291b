"""What the reader hands on: events in their rows' order, and how they were read."""

from collections.abc import Hashable
from typing import Any, NamedTuple, TypedDict

import pandas as pd

from ..sequences import Integers
from ..times import Times


class Reading(TypedDict, total=False):
    """How a log was read. A saved model keeps it, to read later logs in the same way.

    Users can be erased from a model, so this holds no id from the log.
    """

    options: dict[str, Any]
    """Those that were given."""
    header: list[str]
    """A nested field counts as one column, here and in `filter_columns`."""
    columns: dict[str, str]
    """The names of the user, item and time columns."""
    filter_columns: dict[str, list[str]]
    """For each filter that was given, the columns that it looked at."""
    time_format: str
    day_and_month: str | None
    """The spelling that was taken, if the dates have one in which day and month could be swapped."""
    time_outliers: int
    """How many events are dated years away from the rest. They are kept."""
    users: int
    items: int
    events: int
    """These three are counted before the filters."""
    left_out: dict[str, int]
    """Rows, by reason."""


class Events(NamedTuple):
    users: Integers
    """For each event, a position in `user_ids`."""
    user_ids: pd.Index
    items: Integers
    item_ids: pd.Index
    times: Times | None
    reading: Reading = Reading()
    item_names: dict[Hashable, str] = {}  # noqa: RUF012

    def take(self, which: Integers) -> "Events":
        times = self.times and self.times.take(which)
        return self._replace(users=self.users[which], items=self.items[which], times=times)
