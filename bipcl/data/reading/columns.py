"""Which column is which."""

from dataclasses import dataclass
from typing import cast

from ...errors import InputError
from .conditions import Condition
from .events import Reading
from .options import Column, ReadOptions
from .rivals import may_be_rival
from .source import Source
from .titles import find_column, matches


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

        def outermost(at: int) -> str:
            """The names within a nested field can be ids, which a saved model must not keep."""
            outer = names[at].partition(".")[0]
            return outer if outer and outer in known else label(at)

        known = set(names)
        roles = {"user": [self.user], "item": [self.item], "time": self.time}
        filters: dict[str, list[int | None]] = {"keep_events": [self.event], "min_rating": [self.rating]}
        filters["where"] = list(self.where.values())
        return Reading(
            header=list(dict.fromkeys(map(outermost, range(len(names))))),
            columns={role: " + ".join(map(label, places)) for role, places in roles.items()},
            filter_columns={
                name: [outermost(at) for at in places if at is not None] for name, places in filters.items()
            },
        )


def choose_columns(source: Source, options: ReadOptions, earlier: Reading) -> Columns:
    """The options may come from an `earlier` log, whose column of names this one need not have."""
    names = source.names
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

    if {user, item} & {*time, event, rating}:
        raise InputError("The user and item columns cannot also be the time, event or rating column.")

    is_settled = options.time is not None or (time and names[time[0]] == earlier.get("columns", {}).get("time"))
    others = [] if is_settled else [at for at in range(len(names)) if at not in (user, item, *time)]
    rivals = tuple(at for at in others if may_be_rival(source, at, has_time=bool(time)))
    return Columns(user, item, time, rivals, event, rating, where, item_name)
