"""What the user can say about an item table."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

from ...errors import InputError, unknown_name
from .options import Column, ReadOptions

FILE_OPTIONS = ("format", "separator", "quote", "sheet", "header", "encoding")


@dataclass(frozen=True)
class ItemOptions:
    """docs/items.md explains each. For a role, None finds the column and False says that there is none."""

    id: Column | None = None
    name: Column | Literal[False] | None = None
    category: Column | Literal[False] | None = None
    on_sale: Column | Literal[False] | None = None
    text: Sequence[Column] | None = None
    time_format: str | None = None
    format: str | None = None
    separator: str | None = None
    quote: str | None = None
    sheet: str | None = None
    header: bool | None = None
    encoding: str = ReadOptions.encoding

    @classmethod
    def of(cls, values: dict[str, Any]) -> "ItemOptions":
        known = [option.name for option in fields(cls)]
        for name in values.keys() - known:
            raise unknown_name("option for an item table", name, known)
        if not isinstance(values.get("text"), list | tuple | None):
            raise InputError(f"text must be a list of columns, as in [{values['text']!r}].")
        return cls(**values)

    @property
    def of_file(self) -> ReadOptions:
        return ReadOptions.of({name: getattr(self, name) for name in FILE_OPTIONS})
