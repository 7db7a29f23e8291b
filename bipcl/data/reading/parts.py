"""A folder of parts as one log, as Spark and most warehouses write them."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from ...errors import InputError
from .source import Cells, Source, first_values


def list_parts(folder: Path) -> list[Path]:
    """Relative paths, in the order of their names, with part-2 before part-10. Markers and checksums are no parts."""
    names = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.stat().st_size]
    names = [name for name in names if not any(re.match(r"[._]|readme|licen[cs]e", p, re.I) for p in name.parts)]
    if not names:
        raise InputError("The folder holds no files of events.")
    if {"train", "test"} <= {name.name.partition(".")[0].lower() for name in names}:
        raise InputError("The folder looks like a split, but a split folder holds train.txt and test.txt.")

    def by_name(name: Path) -> list[Any]:
        return [int(run) if at % 2 else run for at, run in enumerate(re.split(r"([0-9]+)", name.as_posix()))]

    return sorted(names, key=by_name)


def joined(parts: dict[Path, Source]) -> Source:
    """The parts must have the same columns. A folder such as `event=view` gives the parts in it one more."""
    parts = {name: _with_constants(source, _partitions(name)) for name, source in parts.items()}
    if all(source.has_optional_columns for source in parts.values()):
        blanks = dict.fromkeys(column for source in parts.values() for column in source.names)
        parts = {name: _with_constants(source, blanks) for name, source in parts.items()}
    first_name, first = next(iter(parts.items()))
    for name, source in parts.items():
        if sorted(source.names) != sorted(first.names):
            raise InputError(f"{name} has the columns {source.names}, but {first_name} has {first.names}.")

    def places(source: Source, used: Sequence[int]) -> list[int]:
        return list(used) if source.names == first.names else [source.names.index(first.names[at]) for at in used]

    def read(used: list[int]) -> Cells:
        tables = []
        for source in parts.values():
            own = places(source, used)
            cells = source.read(own)
            tables.append(pa.table([cells[at] for at in own], names=list(map(str, used))))
        try:
            return dict(zip(used, pa.concat_tables(tables, promote_options="permissive").columns, strict=True))
        except pa.ArrowException as error:
            raise InputError(f"A column's type differs between the parts: {error}") from error

    width = len(first.names)
    examples = ([source.examples[at] for at in places(source, range(width))] for source in parts.values())
    left_out = sum((Counter(source.left_out) for source in parts.values()), Counter())
    return Source(first.names, first_values(examples, width), read, left_out=left_out)


def _partitions(name: Path) -> dict[str, str]:
    pairs = (folder.split("=", 1) for folder in name.parts[:-1] if "=" in folder)
    return {key: unquote(value) for key, value in pairs}


def _with_constants(source: Source, constants: Mapping[str, str | None]) -> Source:
    """With a column for each of the constants that it lacks."""
    added = {name: value for name, value in constants.items() if name not in source.names}
    values, width = list(added.values()), len(source.names)

    def read(used: list[int]) -> Cells:
        cells = source.read([at for at in used if at < width] or [0])
        rows = len(next(iter(cells.values())))
        return {at: cells[at] if at < width else pa.repeat(values[at - width], rows) for at in used}

    return dataclasses.replace(source, names=[*source.names, *added], examples=[*source.examples, *values], read=read)
