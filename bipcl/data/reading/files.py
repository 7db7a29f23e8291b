"""Opens a file of any format, or a folder of parts, as a source."""

import contextlib
import csv
import dataclasses
import functools
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from ...errors import InputError
from .cells import trimmed
from .frames import open_arrow
from .layout import Keys, find_table, no_table_error
from .lines import kind_of_lines, open_lines
from .options import ReadOptions
from .parts import joined, list_parts
from .records import open_json
from .source import FIRST_ROWS, Cells, Source
from .table import open_table
from .text import Text, read_pieces

COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "spreadsheet"),
}
ARCHIVES = (".zip", ".tar", ".tgz", ".7z", ".rar", ".lz4", ".snappy")


@contextlib.contextmanager
def open_file(path: Path, options: ReadOptions, keys: Keys) -> Iterator[Source]:
    """Any InputError that is raised while the file is open gains its path."""
    if not path.exists():
        raise InputError(f"There is no file {path}.")
    with _naming(path):
        if path.is_dir():
            source = joined({name: _open_part(path, name, options, keys) for name in list_parts(path)})
        else:
            source = _open(path, options, keys)
        yield dataclasses.replace(source, read=lambda used: {at: trimmed(x) for at, x in source.read(used).items()})


def _open_part(folder: Path, name: Path, options: ReadOptions, keys: Keys) -> Source:
    def read(used: list[int]) -> Cells:
        with _naming(name):
            return source.read(used)

    with _naming(name):
        source = _open(folder / name, options, keys)
    return dataclasses.replace(source, read=read)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error


def _open(path: Path, options: ReadOptions, keys: Keys) -> Source:
    name = Path(path.name.lower())
    suffix = Path(name.stem).suffix if name.suffix in COMPRESSED else name.suffix
    kind = options.format or FORMAT_OF_SUFFIX.get(suffix)
    if suffix in ARCHIVES:
        raise InputError(f"It is a compressed archive. Unpack it, or compress one file as {', '.join(COMPRESSED)}.")
    if kind == "parquet":
        return _open_parquet(path)
    text: Text = functools.partial(read_pieces, path, options.encoding)
    if kind == "spreadsheet":
        text = functools.partial(iter, [_sheet_as_csv(path, options.sheet)])
        options = dataclasses.replace(options, separator=",", quote='"')
    lines = _first_lines(text)
    if not "".join(lines).strip():
        raise InputError("The file is empty.")
    if kind == "json":
        return open_json(text, lines, allows_lists="items id" in keys)
    if kind is None and re.match(r"""\s*\[?\s*\{\s*["']""", "".join(lines)):
        raise InputError("It looks like JSON. Pass --format json (format=).")
    if kind != "sequences" and (layout := find_table(lines, options, keys)):
        is_never_quoted = suffix == ".inter" or len(layout.separator) > 1
        return open_table(text, layout, options.quote or ("none" if is_never_quoted else None))
    if kind == "sequences":
        return open_lines(text, expected=None)
    if kind is None and suffix == ".txt" and keys == {"user": None, "item": None} and (found := kind_of_lines(lines)):
        return open_lines(text, expected=found)
    raise no_table_error(lines, keys)


def _first_lines(text: Text) -> list[str]:
    start = io.StringIO(next(text(), ""))
    return list(itertools.islice(iter(lambda: start.readline(csv.field_size_limit()), ""), FIRST_ROWS))


def _sheet_as_csv(path: Path, sheet: str | None) -> str:
    """Titles and the header are then found as usual."""
    import python_calamine

    try:
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="calamine")
    except (python_calamine.CalamineError, ValueError) as error:
        raise InputError(f"It cannot be read as a spreadsheet: {error}") from error
    filled = [name for name, cells in sheets.items() if len(cells)]
    if (sheet is None and len(filled) > 1) or sheet not in (None, *filled):
        raise InputError(f"Its sheets are {', '.join(map(repr, filled))}. Choose one with --sheet (sheet=).")
    return sheets[sheet or (filled or list(sheets))[0]].to_csv(header=False, index=False, lineterminator="\n")


def _open_parquet(path: Path) -> Source:
    def read(names: list[str] | None, rows: int | None) -> pa.Table:
        try:
            with path.open("rb") as handle:
                file = pyarrow.parquet.ParquetFile(handle)
                if rows is None:
                    return file.read(names)
                return pa.Table.from_batches(itertools.islice(file.iter_batches(rows), 1), file.schema_arrow)
        except pa.ArrowException as error:
            raise InputError(f"It cannot be read as a Parquet event log: {error}") from error

    return open_arrow(read(None, FIRST_ROWS), lambda names: read(names, None))
