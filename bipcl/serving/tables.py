"""Ranked lists as a table with the user's own ids, in memory or in a file."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from .. import distributed
from ..data.arrow import is_text
from ..data.sequences import Integers, Sequences
from ..errors import InputError
from ..progress import tracked
from ..scoring.fitted import Fitted
from ..scoring.ranker import Ranker, Ranking
from ..storage.files import replacing

SOURCES = pd.Index(["popular", "model"])
WRITTEN_ROWS = 1 << 19
"""How many rows are held at a time on their way to a file."""


class Listing(NamedTuple):
    """One kind of list, for any histories."""

    fitted: Fitted
    ranker: Ranker
    k: int
    filter_seen: bool
    key: str
    """The name of the column that says whose list it is."""

    def frame(self, names: pd.Index, histories: Sequences) -> pd.DataFrame:
        ranking = self.ranker.rank(histories, self.k, self.filter_seen)
        return as_frame(names, self.fitted, ranking, histories.lengths > 0, self.key)

    def write(self, path: Path, names: pd.Index, histories: Sequences) -> None:
        """Under torchrun, every process ranks its share of each part, and the first one writes."""

        def frame(rows: Integers) -> pd.DataFrame:
            ranking = self.ranker.rank_distributed(histories.take(rows), self.k, self.filter_seen)
            return as_frame(names[rows], self.fitted, ranking, histories.lengths[rows] > 0, self.key)

        parts = histories.chunks(max(1, WRITTEN_ROWS // min(self.k, len(self.fitted.item_ids))))
        if distributed.rank == 0:
            write_frames(path, map(frame, tracked(parts, len(parts))))
        else:
            for rows in parts:
                frame(rows)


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
