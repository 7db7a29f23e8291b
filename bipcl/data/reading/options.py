"""What the user can say about an event log."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

from ...errors import InputError, unknown_name

Column = str | int
"""A name, or a position from 0."""

FORMATS = ("table", "sequences", "json", "parquet")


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
    core: int = 1
    format: str | None = None
    separator: str | None = None
    header: bool | None = None
    encoding: str = "utf-8-sig"

    @classmethod
    def of(cls, values: dict[str, Any]) -> "ReadOptions":
        known = [field.name for field in fields(cls)]
        for name in values.keys() - set(known):
            raise unknown_name("reading option", name, known)
        options = cls(**values)
        if options.format not in (None, *FORMATS):
            raise unknown_name("format", options.format, FORMATS)
        if not isinstance(options.core, int) or options.core < 1:
            raise InputError(f"core must be a whole number of at least 1, got {options.core!r}.")
        if not isinstance(options.min_rating, int | float | None):
            raise InputError(f"min_rating must be a number, got {options.min_rating!r}.")
        if isinstance(options.keep_events, str):
            raise InputError(f"keep_events must be a list, as in [{options.keep_events!r}].")
        return options
