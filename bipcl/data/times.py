"""When events happened, exactly, and in a form that can be compared between files."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .sequences import Integers, dense_ranks

FRACTION = 10**12
"""A fraction is counted in this many parts of a whole."""
EPOCH_UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
EPOCH_SECONDS = (6e8, 4e9)
"""Numbers are shown as dates if their median, in one of those units, falls between 1989 and 2096."""


@dataclass(frozen=True, eq=False)
class Times:
    keys: Integers
    """int64 [keys, events], compared in turn. Each time column gives two rows: its whole part and its fraction.
    Rows of zeros at the end are left off."""
    are_dates: bool = False
    """Whether the first key counts microseconds since 1970 in UTC. Otherwise it is the log's own number."""

    @classmethod
    def of(cls, *keys: Integers, are_dates: bool = False) -> "Times":
        needed = max((at for at, key in enumerate(keys) if key.any()), default=0) + 1
        return cls(np.stack(keys[:needed], dtype=np.int64), are_dates)

    def take(self, which: Integers | NDArray[np.bool_]) -> "Times":
        return Times(self.keys[:, which], self.are_dates)

    def followed_by(self, other: "Times") -> "Times":
        rows = max(len(self.keys), len(other.keys))
        padded = [np.pad(times.keys, ((0, rows - len(times.keys)), (0, 0))) for times in (self, other)]
        return Times(np.concatenate(padded, axis=1), self.are_dates)

    def ordinals(self) -> Integers:
        """One integer for each event, in the order of all keys."""
        return _ordinals(self.keys)

    def moments(self) -> Integers:
        """The same without the last of several time columns. A user's events of one moment are a basket."""
        columns = (len(self.keys) + 1) // 2
        return _ordinals(self.keys[: 2 * max(columns - 1, 1)])

    def values(self) -> np.ndarray:
        """The first time column, for people: dates to the microsecond, or numbers."""
        if self.are_dates:
            return self.keys[0].astype("datetime64[us]")
        return self.keys[0] + self.keys[1] / FRACTION if self.keys[1:2].any() else self.keys[0]

    def dates(self) -> NDArray[np.datetime64] | None:
        """The first time column as dates in UTC, if it holds dates or counts seconds, or a finer unit, since 1970."""
        if self.are_dates:
            return self.values()
        typical = np.median(self.keys[0]) if self.keys.size else 0
        for unit, per_second in EPOCH_UNITS.items():
            if EPOCH_SECONDS[0] < typical / per_second < EPOCH_SECONDS[1]:
                return self.keys[0].astype(f"datetime64[{unit}]").astype("datetime64[us]")
        return None

    def span(self) -> str:
        if (dates := self.dates()) is None:
            return f"from time {self.values().min()} to {self.values().max()}"
        unit = "D" if np.ptp(dates) > np.timedelta64(2, "D") else "s"
        first, last = (str(date.astype(f"datetime64[{unit}]")).replace("T", " ") for date in (dates.min(), dates.max()))
        return f"from {first} to {last}"


def mixes_units(numbers: Integers) -> bool:
    """Whether some look like seconds since 1970 and others like a finer unit, or likewise for two finer units."""
    if not len(numbers) or (largest := int(numbers.max())) < 10**11:
        return False
    # From 1973 to 2286, in each unit.
    ranges = [(10**8 * unit, 10**10 * unit) for unit in (1, 10**3, 10**6)]
    return any(largest > 10 * high and ((numbers > low) & (numbers < high)).any() for low, high in ranges)


def _ordinals(keys: Integers) -> Integers:
    ordinals = keys[0]
    for key in keys[1:]:
        if key.any():
            ranks = dense_ranks(key)
            ordinals = dense_ranks(ordinals) * (ranks.max() + 1) + ranks
    return ordinals
