"""A pandas DataFrame or an Arrow table as a source."""

from collections.abc import Callable
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from .cells import decoded
from .source import FIRST_ROWS, Cells, Source, first_values


def open_frame(frame: Any) -> Source:
    if isinstance(frame, pd.DataFrame):
        return Source(
            names=list(map(str, frame.columns)),
            examples=first_values(frame.head(FIRST_ROWS).to_numpy(object).tolist(), frame.shape[1]),
            read=lambda used: {at: decoded(_from_pandas(frame.iloc[:, at])) for at in used},
        )
    if not hasattr(frame, "__arrow_c_stream__"):
        raise InputError(
            f"The data must be a path, a name, a pandas DataFrame or an Arrow table, got {type(frame).__name__}."
        )
    table = pa.table(frame)
    return open_arrow(table[:FIRST_ROWS], lambda _: table)


def open_arrow(head: pa.Table, read_columns: Callable[[list[str]], pa.Table]) -> Source:
    """`head` holds the first rows. The fields of a struct are columns too, named by their dotted paths."""
    paths: list[tuple[str, ...]] = [(field.name,) for field in head.schema]
    for path in paths:  # It grows as it goes.
        if pa.types.is_struct(kind := _column(head, path).type):
            paths += [(*path, field.name) for field in kind]

    def read(used: list[int]) -> Cells:
        table = read_columns(list({paths[at][0] for at in used}))
        return {at: decoded(_column(table, paths[at])) for at in used}

    columns = [_column(head, path).to_pylist() for path in paths]
    return Source([".".join(path) for path in paths], first_values(zip(*columns, strict=True), len(paths)), read)


def _column(table: pa.Table, path: tuple[str, ...]) -> Any:
    column = table.column(table.column_names.index(path[0]))
    return pc.struct_field(column, list(path[1:])) if path[1:] else column


def _from_pandas(series: pd.Series) -> Any:
    """A column that Arrow has no one type for, such as numbers mixed with text, becomes text."""
    try:
        column = pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        column = None
    if column is None or isinstance(column.type, pa.BaseExtensionType):
        column = pa.array(series.map(str, na_action="ignore"), from_pandas=True)
    return pa.chunked_array(column if isinstance(column, pa.ChunkedArray) else [column])
