"""Which column is which."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from ...errors import InputError
from .options import Column, ReadOptions

USUAL_NAMES = {
    "user": [
        "userid visitorid reviewerid customerid clientid memberid accountid uid",
        "user visitor customer",
        "sessionid",
    ],
    "item": ["itemid movieid productid businessid articleid parentasin iid", "asin sku", "item product"],
    "time": [
        "timestamp unixreviewtime",
        "datetime eventtime eventtimestamp createdat ts",
        "time date orderdate eventdate",
    ],
    "event": ["event eventtype behavior behaviour behaviortype action"],
    "rating": ["rating overall stars"],
}
"""For each role, groups of names. An earlier group beats a later one; two names of one group are ambiguous."""

_TIME_LIKE_NAME = re.compile(r"time|date")
_TIME_LIKE_VALUE = re.compile(r"(\d{1,4}[-/. ]\w{1,9}[-/. ]\d{2,4}([ T].*)?|(9\d{8}|1\d{9})(\d{3}){0,3}(\.\d+)?)")


@dataclass(frozen=True)
class Columns:
    """Positions. `time` is empty for row order, and has two for a date and a time of day."""

    user: int
    item: int
    time: tuple[int, ...]
    event: int | None
    rating: int | None

    @property
    def used(self) -> list[int]:
        return sorted({at for at in (self.user, self.item, *self.time, self.event, self.rating) if at is not None})


def plain(name: str) -> str:
    """Without case, spaces, punctuation or RecBole's `:type`."""
    name = re.sub(r":(token|float)(_seq)?\s*$", "", unicodedata.normalize("NFKC", name).casefold())
    return re.sub(r"[\W_]", "", name)


def matches(names: Sequence[str], role: str, given: Column | None) -> list[int]:
    """The columns that could have the role. Only a name counts here, not a position."""
    if isinstance(given, str) and given in names:
        return [at for at, name in enumerate(names) if name == given]
    groups = [[plain(given)]] if isinstance(given, str) else [group.split() for group in USUAL_NAMES[role]]
    found = ([at for at, name in enumerate(names) if name and plain(name) in group] for group in groups)
    return next(filter(None, found), [])


def choose_columns(names: Sequence[str], sample: Sequence[Sequence[object]], options: ReadOptions) -> Columns:
    """`sample` holds the first rows. Without a header, the names are empty."""
    listing = ", ".join(f"{at}: {name!r}" if name else str(at) for at, name in enumerate(names))

    def find(role: str, given: Column | None) -> int:
        if isinstance(given, int) and 0 <= given < len(names):
            return given
        found = [] if isinstance(given, int) else matches(names, role, given)
        if len(found) > 1:
            rivals = " and ".join(f"{names[at]!r} (position {at})" for at in found)
            raise InputError(f"The {role} column could be {rivals}. Choose with {_option(role)}.")
        if not found:
            problem = f"no {role} column that I recognise" if given is None else f"no column {given!r}"
            raise InputError(f"There is {problem}. Give its name or position with {_option(role)}. Columns: {listing}.")
        return found[0]

    user, item = find("user", options.user), find("item", options.item)
    if user == item:
        raise InputError("The user and the item must be different columns.")
    event = None if options.keep_events is None else find("event", options.event)
    rating = None if options.min_rating is None else find("rating", options.rating)

    time: tuple[int, ...] = ()
    if isinstance(options.time, list | tuple):
        time = tuple(find("time", column) for column in options.time)
    elif options.time is None and not matches(names, "time", None):
        _refuse_overlooked_times(names, sample, taken={user, item})
    elif options.time is not False and isinstance(options.time, str | int | None):
        time = (find("time", options.time),)
    return Columns(user, item, time, event, rating)


def _refuse_overlooked_times(names: Sequence[str], sample: Sequence[Sequence[object]], taken: set[int]) -> None:
    """Row order would be a silent misread of a log that has times."""
    for at in sorted(set(range(len(names))) - taken):
        values = [str(row[at]).strip() for row in sample if at < len(row) and row[at] not in (None, "")]
        if _TIME_LIKE_NAME.search(plain(names[at])) or (values and all(map(_TIME_LIKE_VALUE.fullmatch, values))):
            raise InputError(
                f"Column {names[at] or at!r} may hold times. Say so with {_option('time')}, "
                "or keep the rows' order with --no-time (time=False)."
            )


def _option(role: str) -> str:
    return f"--{role} ({role}=)"
