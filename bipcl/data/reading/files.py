"""From a file of any format to the columns that matter, with ids as text."""

import contextlib
import csv
import dataclasses
import gzip
import itertools
import json
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from ...errors import InputError
from .cells import decoded, trimmed
from .columns import find_column
from .layout import Keys, TableLayout, find_table, kind_of_lines, no_table_error
from .options import ReadOptions
from .source import SAMPLE_ROWS, Cells, Source
from .sql import query

FORMAT_OF_SUFFIX = {".parquet": "parquet", ".pq": "parquet", ".json": "json", ".jsonl": "json", ".ndjson": "json"}


@contextlib.contextmanager
def open_file(path: Path, options: ReadOptions, keys: Keys) -> Iterator[Source]:
    """Any InputError that is raised while the file is open gains its path."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            source = _open(path, Path(scratch) / "events", options, keys)
            yield dataclasses.replace(
                source, read=lambda used: {at: trimmed(decoded(cells)) for at, cells in source.read(used).items()}
            )
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error


def _open(path: Path, copy: Path, options: ReadOptions, keys: Keys) -> Source:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    kind = options.format or FORMAT_OF_SUFFIX.get(suffix)
    if suffix in (".xlsx", ".xls", ".zip"):
        raise InputError(f"{suffix} files are not read. Save or unpack the events as CSV.")
    if kind == "parquet":
        return _open_parquet(path, keys)
    _copy_as_utf8(path, copy, options.encoding)
    with copy.open(encoding="utf-8") as file:
        lines = list(itertools.islice(iter(lambda: file.readline(csv.field_size_limit()), ""), SAMPLE_ROWS))
    if not "".join(lines).strip():
        raise InputError("The file is empty.")
    if kind == "json":
        return _open_json(copy)
    if kind != "sequences" and (layout := find_table(lines, options, keys)):
        quoted = suffix != ".inter" and len(layout.separator) == 1
        return Source(layout.names, layout.sample, partial(_read_table, copy, layout, quoted), layout.first_line + 1)
    if kind is None and suffix == ".txt" and keys == {"user": None, "item": None}:
        kind = kind_of_lines(lines)
    if kind in ("pairs", "sequences"):
        return Source(["user_id", "item_id"], [], lambda _: _read_sequences(copy, only_pairs=kind == "pairs"))
    raise no_table_error(lines, keys)


def _copy_as_utf8(path: Path, copy: Path, encoding: str) -> None:
    """DuckDB takes a path for a glob and refuses mixed line ends; the copy has a plain name and one kind."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=encoding) as source, copy.open("w", encoding="utf-8", newline="\n") as target:
            shutil.copyfileobj(source, target, 1 << 20)
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"It is not {encoding.removesuffix('-sig')} text ({error}). Name its encoding with --encoding."
        ) from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"The gzip file is damaged or cut short ({error}).") from error
    except OSError as error:
        raise InputError(f"It cannot be copied to the temporary folder {copy.parents[1]}: {error}") from error


def _read_table(path: Path, layout: TableLayout, quoted: bool, used: list[int]) -> Cells:
    width = len(layout.names)
    named = max((at + 1 for at, name in enumerate(layout.names) if name), default=width)
    # DuckDB drops, in silence, everything after a quote that is never closed. A last line of our own shows that.
    with path.open("ab") as file:
        file.write(b"\n\x02\n")
    # Empty cells are '' and missing ones NULL. One spare column shows rows that are too long.
    ragged = f"trim(c{width}) <> '' OR (c{named - 1} IS NULL AND trim(c0) <> '' AND trim(c1) <> '')"
    table = query(
        f"""SELECT {", ".join(f"c{at}" for at in used)}, coalesce({ragged}, false) AS ragged,
            c0 = chr(2) AS is_end
        FROM read_csv($path, columns = $columns, delim = $separator, quote = $quote, escape = $quote, skip = $skip,
            header = false, auto_detect = false, null_padding = true, nullstr = chr(1), parallel = false)""",
        {
            "path": str(path),
            "columns": {f"c{at}": "VARCHAR" for at in range(width + 1)},
            "separator": layout.separator,
            "quote": '"' if quoted else "",
            "skip": layout.first_line,
        },
    )
    if not pc.any(table["is_end"]).as_py():
        raise InputError(f"A quote near line {layout.first_line + max(len(table), 1)} is never closed.")
    table = table[:-1]
    if (row := pc.index(table["ragged"], True).as_py()) >= 0:
        raise InputError(
            f"The row near line {layout.first_line + row + 1} does not have the {width} columns of the others. "
            "Was a column added or removed midway, or is a separator not quoted?"
        )
    return {at: table[f"c{at}"] for at in used}


def _read_sequences(path: Path, only_pairs: bool) -> Cells:
    table = query(
        r"""SELECT words[1] AS user_id, unnest(CASE WHEN len(words) > 1 THEN words[2:] ELSE [''] END) AS item_id,
            len(words) > 2 AS is_long
        FROM (SELECT regexp_extract_all(line, '\S+') AS words FROM read_csv($path, columns = {'line': 'VARCHAR'},
            delim = chr(1), quote = '', header = false, auto_detect = false, max_line_size = 30_000_000))""",
        {"path": str(path)},
    )
    if only_pairs and (row := pc.index(table["is_long"], True).as_py()) >= 0:
        raise InputError(
            f"The lines start as `user item`, but the one near line {row + 1} has more columns. "
            "If they are all items, use --format sequences."
        )
    return {0: table["user_id"], 1: table["item_id"]}


def _open_json(path: Path) -> Source:
    first = query(
        f"SELECT json(json) AS json FROM read_json_objects($path, format = 'auto') LIMIT {SAMPLE_ROWS}",
        {"path": str(path)},
    )
    records = [record for record in map(json.loads, first["json"].to_pylist()) if isinstance(record, dict)]
    names = list(dict.fromkeys(name for record in records for name in record))

    def read(used: list[int]) -> Cells:
        parameters = {"path": str(path), "columns": {names[at]: "VARCHAR" for at in used}}
        table = query("FROM read_json($path, columns = $columns, format = 'auto', records = true)", parameters)
        return dict(zip(used, table.columns, strict=True))

    return Source(names, [[record.get(name) for name in names] for record in records], read)


def _open_parquet(path: Path, keys: Keys) -> Source:
    with _parquet_file(path) as file:
        names, batches = file.schema_arrow.names, itertools.islice(file.iter_batches(SAMPLE_ROWS), 1)
        sample = [list(row.values()) for batch in batches for row in batch.to_pylist()]

    def read(used: list[int]) -> Cells:
        ids = [find_column(names, role, given) for role, given in keys.items() if role in ("user", "item")]
        with _parquet_file(path) as file:
            table = file.read([names[at] for at in used])
            cells = {at: table[names[at]] for at in used}
            return cells | {at: cells[at].cast(pa.large_string()) for at in ids}

    return Source(names, sample, read)


@contextlib.contextmanager
def _parquet_file(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as handle:
            yield pyarrow.parquet.ParquetFile(handle)
    except pa.ArrowException as error:
        raise InputError(f"It cannot be read as a Parquet event log: {error}") from error
