"""What the user can say about an event log."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from ...errors import InputError, unknown_name

Column = str | int
"""A name, or a position from 0."""

FORMATS = ("table", "sequences", "json", "parquet", "spreadsheet")
QUOTES = ('"', "'", "backslash", "none")
LAYOUT = {"user", "item", "time", "time_format", "format", "separator", "quote", "header", "sheet"}
"""The options that describe one kind of file. The others say which of its rows count."""
FILTERS = ("keep_events", "min_rating", "where")


class UnknownColumnsError(InputError):
    """The user and the item column were not found."""


@dataclass(frozen=True)
class ReadOptions:
    """docs/data.md explains each."""

    user: Column | None = None
    item: Column | None = None
    time: Column | Sequence[Column] | Literal[False] | None = None
    time_format: str | None = None
    event: Column | None = None
    keep_events: Sequence[str] | None = None
    rating: Column | None = None
    min_rating: float | None = None
    where: Sequence[str] | None = None
    core: int = 1
    item_name: Column | None = None
    names: str | os.PathLike[str] | Mapping[Any, str] | None = None
    names_columns: Sequence[Column] | None = None
    format: str | None = None
    separator: str | None = None
    quote: str | None = None
    sheet: str | None = None
    missing: Sequence[str] | None = None
    whole_ids: bool = False
    header: bool | None = None
    encoding: str = "utf-8-sig"
    given: frozenset[str] = field(default=frozenset(), repr=False)
    """Which of the above the user gave."""

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return {option.name: option.default for option in fields(cls) if option.name != "given"}

    @classmethod
    def of(cls, values: dict[str, Any]) -> "ReadOptions":
        for name in values.keys() - cls.defaults().keys():
            raise unknown_name("reading option", name, cls.defaults())
        if isinstance(values.get("where"), str):
            values = values | {"where": [values["where"]]}
        options = cls(**values, given=frozenset(values))
        if options.format not in (None, *FORMATS):
            raise unknown_name("format", options.format, FORMATS)
        if not isinstance(options.core, int) or options.core < 1:
            raise InputError(f"core must be a whole number of at least 1, got {options.core!r}.")
        if not isinstance(options.min_rating, int | float | None):
            raise InputError(f"min_rating must be a number, got {options.min_rating!r}.")
        if options.quote not in (None, *QUOTES):
            raise unknown_name("quote", options.quote, QUOTES)
        for name in ("keep_events", "missing"):
            if isinstance(text := getattr(options, name), str):
                raise InputError(f"{name} must be a list, as in [{text!r}].")
        if not isinstance(options.where, list | tuple | None):
            raise InputError(f"where must be a list of conditions, as in ['Quantity>0'], got {options.where!r}.")
        if options.names_columns is not None and (
            isinstance(options.names_columns, str) or len(options.names_columns) != 2
        ):
            raise InputError(f"names_columns must be the id's and the name's column, got {options.names_columns!r}.")
        return options

    def to_keep(self) -> dict[str, Any]:
        """The given options that can hold for later logs too, as JSON would give them back."""
        kept = {name: getattr(self, name) for name in sorted(self.given - {"names", "names_columns"})}
        kept |= {name: list(map(str, kept[name])) for name in ("keep_events", "missing") if kept.get(name) is not None}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in kept.items()}
