"""Which rows of a log count as events."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...errors import InputError
from ..sequences import Integers
from .options import ReadOptions


class Rows:
    """The rows that are still kept, and how many were left out for each reason."""

    def __init__(self, users: Integers, items: Integers, first_line: int | None) -> None:
        self.users, self.items, self.first_line = users, items, first_line
        self.keep = np.ones(len(users), bool)
        self.left_out: dict[str, int] = {}

    def leave_out(self, reason: str, rows: NDArray[np.bool_]) -> int:
        if count := int(np.count_nonzero(rows & self.keep)):
            self.left_out[reason] = self.left_out.get(reason, 0) + count
            self.keep &= ~rows
        return count

    def counts(self) -> dict[str, Any]:
        users, items = (int(np.count_nonzero(np.bincount(codes[self.keep]))) for codes in (self.users, self.items))
        return {"users": users, "items": items, "events": int(np.count_nonzero(self.keep))}

    def place_of(self, row: int) -> str:
        return f"in row {row + 1}" if self.first_line is None else f"near line {self.first_line + row}"


def apply_filters(rows: Rows, event_types: Any, ratings: Any, options: ReadOptions) -> None:
    if options.keep_events is not None:
        rows.leave_out("another event type", ~_is_among(event_types, list(map(str, options.keep_events))))
    if options.min_rating is not None:
        rows.leave_out(f"not rated {options.min_rating:g} or more", ~(_numbers(ratings, rows) >= options.min_rating))
    if options.core > 1:
        while rows.leave_out(f"outside the {options.core}-core", _is_rare(rows, options.core)):
            pass


def _is_among(event_types: Any, wanted: list[str]) -> NDArray[np.bool_]:
    folded = pc.utf8_lower(event_types.cast(pa.string()))
    present = folded.unique().drop_null().to_pylist()
    for name in wanted:
        if name.lower() not in present:
            raise InputError(f"No row has the event type {name!r}. The types are: {', '.join(present[:20])}.")
    return pc.is_in(folded, pa.array([name.lower() for name in wanted], pa.string())).to_numpy()


def _numbers(ratings: Any, rows: Rows) -> NDArray[np.floating]:
    """NaN where there is no rating. Ratings are small, so a comma is a decimal one."""
    texts = pc.replace_substring(ratings.cast(pa.string()), ",", ".").fill_null("")
    is_number = pc.match_substring_regex(texts, r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$")
    is_absent = pc.is_in(pc.utf8_lower(texts), pa.array(["", "nan", "na", "n/a", "null"]))
    if len(wrong := np.flatnonzero(rows.keep & ~pc.or_(is_number, is_absent).to_numpy())):
        raise InputError(f"The rating {texts[wrong[0]].as_py()!r} {rows.place_of(wrong[0])} is not a number.")
    return pc.if_else(is_number, texts, "nan").cast(pa.float64()).to_numpy()


def _is_rare(rows: Rows, least: int) -> NDArray[np.bool_]:
    rare = np.zeros_like(rows.keep)
    for codes in (rows.users[rows.keep], rows.items[rows.keep]):
        rare[rows.keep] |= np.bincount(codes)[codes] < least
    return rare
