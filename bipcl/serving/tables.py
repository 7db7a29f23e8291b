"""Ranked lists as a table with the user's own ids, in memory or in a file."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from ..data.arrow import is_text
from ..errors import InputError
from ..scoring.fitted import Fitted
from ..scoring.ranker import Ranking
from ..storage.files import replacing

SOURCES = pd.Index(["popular", "model"])


def as_frame(
    names: pd.Index, fitted: Fitted, ranking: Ranking, from_model: np.ndarray, key: str = "user_id"
) -> pd.DataFrame:
    scores, items = ranking
    rows, places = np.nonzero(items >= 0)
    listed = items[rows, places]
    columns = {
        key: names.array.take(rows),
        "item_id": fitted.item_ids.array.take(listed),
        "score": scores[rows, places].astype(np.float32),
        "rank": places + 1,
        "source": SOURCES.array.take(from_model[rows].astype(np.intp)),
    }
    if fitted.item_names is not None:
        columns["item_name"] = fitted.item_names.array.take(listed)
    return pd.DataFrame(columns, copy=False)


def write_frames(path: Path, frames: Iterable[pd.DataFrame]) -> None:
    """Holds one frame at a time, of which there is at least one."""
    if (kind := path.suffix.lower()) not in (".csv", ".parquet"):
        raise InputError(f"The output file must end in .csv or .parquet, got {path.name}.")
    tables: Iterator[pa.Table] = (pa.Table.from_pandas(frame, preserve_index=False) for frame in frames)
    tables = map(_without_formulas, tables) if kind == ".csv" else tables
    first = next(tables)
    writer_type = pyarrow.csv.CSVWriter if kind == ".csv" else pyarrow.parquet.ParquetWriter
    with replacing(path) as file, writer_type(file, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _without_formulas(table: pa.Table) -> pa.Table:
    """A spreadsheet runs a cell that starts with = + - or @, even in quotes. An apostrophe makes it text."""
    for at, column in enumerate(table.columns):
        if is_text(column):
            defused = pc.replace_substring_regex(column, r"^(\s*[=+@]|\s*-\d*\D|[\t\r])", r"'\1")
            table = table.set_column(at, table.column_names[at], defused)
    return table
