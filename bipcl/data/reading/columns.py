"""Which column is which."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from ...errors import InputError
from .cells import NULL_MARKERS, NULL_WORDS
from .conditions import Condition
from .events import Reading
from .options import Column, ReadOptions, UnknownColumnsError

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
    "name": ["title itemname productname", "name", "description"],
}
"""For each role, groups of names. An earlier group beats a later one; two names of one group are ambiguous."""
USUAL_NAMES["named item"] = [*USUAL_NAMES["item"], "id"]

_TIME_LIKE_NAME = re.compile(r"time|date|datum|fecha|zeit|stamp|epoch|^(day|hour|when)$|[\W_](at|on|ts|dt|ms)$", re.I)
_COUNTER_NAME = re.compile(r"(seq|sequence|position|pos|step|order|ordernumber|turn)$")
_TIME_LIKE_VALUE = re.compile(
    r"""\d{1,4}[-/.\ ]\w{1,9}[-/.,\ ]+\d{2,4}([\ T].*)?    # 2024-03-01, 1 March 24
    | .*\b\d{1,2}:\d\d\b.* | \d{4}\D\d{1,2}\D\d{1,2}\D          # anything with a clock; 2024年3月1日
    | [A-Za-z]{3,9}\.?\ \d{1,2}(st|nd|rd|th)?,?\ \d{4}.*      # March 1st, 2024
    | (19|20)\d\d[01]\d[0-3]\d([T_\ ]?\d{2,9}Z?)?            # 20240301, 20240301T101500Z
    | (9\d{8}|1\d{9})(\d{3}){0,3}(\.\d+)? | 1\.\d+[eE]\+?(0?9|12)  # since 1970
    | 4\d{4}\.\d{3,}                                        # a spreadsheet's days since 1900""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Columns:
    """Positions. `time` is empty for row order, and has several for sort keys."""

    user: int
    item: int
    time: tuple[int, ...]
    rivals: tuple[int, ...]
    """Other columns that might order the events, if the user has not chosen."""
    event: int | None
    rating: int | None
    where: dict[Condition, int]
    item_name: int | None

    @property
    def besides_ids(self) -> set[int]:
        others = (*self.time, *self.rivals, self.event, self.rating, *self.where.values(), self.item_name)
        return {at for at in others if at is not None}

    @property
    def used(self) -> list[int]:
        return sorted({self.user, self.item} | self.besides_ids)

    def describe(self, names: list[str]) -> Reading:
        def label(at: int) -> str:
            return names[at] or f"position {at}"

        roles = {"user": [self.user], "item": [self.item], "time": self.time}
        filters: dict[str, list[int | None]] = {"keep_events": [self.event], "min_rating": [self.rating]}
        filters["where"] = list(self.where.values())
        return Reading(
            header=[label(at) for at in range(len(names))],
            columns={role: " + ".join(map(label, places)) for role, places in roles.items()},
            filter_columns={name: [label(at) for at in places if at is not None] for name, places in filters.items()},
        )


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


def find_column(names: Sequence[str], role: str, given: Column | None) -> int:
    if isinstance(given, int) and 0 <= given < len(names):
        return given
    found = [] if isinstance(given, int) else matches(names, role, given)
    if len(found) > 1:
        rivals = " and ".join(f"{names[at]!r} (position {at})" for at in found)
        raise InputError(f"The {role} column could be {rivals}. Choose with {option_for(role)}.")
    if not found:
        problem = f"no {role} column that I recognise" if given is None else f"no column {given!r}"
        listing = ", ".join(f"{at}: {name!r}" if name else str(at) for at, name in enumerate(names))
        raise (UnknownColumnsError if role in ("user", "item") else InputError)(
            f"There is {problem}. Give its name or position with {option_for(role)}. Columns: {listing}."
        )
    return found[0]


def choose_columns(
    names: Sequence[str], sample: Sequence[Sequence[object]], options: ReadOptions, earlier: Reading
) -> Columns:
    """The options may come from an `earlier` log, whose column of names this one need not have."""
    user, item = find_column(names, "user", options.user), find_column(names, "item", options.item)
    if user == item:
        raise InputError("The user and the item must be different columns.")
    event = None if options.keep_events is None else find_column(names, "event", options.event)
    rating = None if options.min_rating is None else find_column(names, "rating", options.rating)
    conditions = map(Condition.parse, options.where or ())
    where = {condition: find_column(names, "where", condition.column) for condition in conditions}
    lacks_names = earlier and isinstance(options.item_name, str) and not matches(names, "item_name", options.item_name)
    item_name = None if options.item_name is None or lacks_names else find_column(names, "item_name", options.item_name)

    time: tuple[int, ...] = ()
    if isinstance(options.time, list | tuple):
        time = tuple(find_column(names, "time", column) for column in options.time)
    elif options.time is not False and (options.time is not None or matches(names, "time", None)):
        time = (find_column(names, "time", cast(Column | None, options.time)),)

    rivals = []
    is_settled = options.time is not None or (time and names[time[0]] == earlier.get("columns", {}).get("time"))
    for at in () if is_settled else sorted(set(range(len(names))) - {user, item, *time}):
        is_time_like = _is_time_like(at, names[at], sample)
        if is_time_like and not time:
            raise InputError(
                f"Column {names[at] or at!r} may hold times. Say so with {option_for('time')}, "
                "or keep the rows' order with --no-time (time=False)."
            )
        rivals += [at] if is_time_like or is_counter(names[at]) else []
    if {user, item} & {*time, event, rating}:
        raise InputError("The user and item columns cannot also be the time, event or rating column.")
    return Columns(user, item, time, tuple(rivals), event, rating, where, item_name)


def is_event_time(name: str) -> bool:
    """Whether the name leaves no doubt that this is when the event happened."""
    return plain(name) in " ".join(USUAL_NAMES["time"][:2]).split()


def is_counter(name: str) -> bool:
    return bool(_COUNTER_NAME.search(plain(name)))


def _is_time_like(at: int, name: str, sample: Sequence[Sequence[object]]) -> bool:
    values = [row[at] for row in sample if at < len(row)]
    texts = [text for value in values if (text := str(value).strip()).lower() not in ("", *NULL_MARKERS, *NULL_WORDS)]
    if any(isinstance(value, dict | list) for value in values):
        return False
    return bool(_TIME_LIKE_NAME.search(name) or (texts and all(map(_TIME_LIKE_VALUE.fullmatch, texts))))


def option_for(role: str) -> str:
    option = "names_columns" if role in ("named item", "name") else role
    return f"--{option.replace('_', '-')} ({option}=)"
