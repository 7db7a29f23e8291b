"""A pandas DataFrame or an Arrow table as a source."""

from typing import Any

import pandas as pd
import pyarrow as pa

from ...errors import InputError
from .cells import decoded
from .source import SAMPLE_ROWS, Source


def open_frame(frame: Any) -> Source:
    if isinstance(frame, pd.DataFrame):
        return Source(
            names=list(map(str, frame.columns)),
            sample=frame.head(SAMPLE_ROWS).to_numpy(object).tolist(),
            read=lambda used: {at: decoded(_from_pandas(frame.iloc[:, at])) for at in used},
        )
    if not hasattr(frame, "__arrow_c_stream__"):
        raise InputError(
            f"The data must be a path, a name, a pandas DataFrame or an Arrow table, got {type(frame).__name__}."
        )
    table = pa.table(frame)
    return Source(
        names=table.column_names,
        sample=[list(row.values()) for row in table[:SAMPLE_ROWS].to_pylist()],
        read=lambda used: {at: decoded(table.column(at)) for at in used},
    )


def _from_pandas(series: pd.Series) -> Any:
    """A column that Arrow has no one type for, such as numbers mixed with text, becomes text."""
    try:
        column = pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        column = None
    if column is None or isinstance(column.type, pa.BaseExtensionType):
        column = pa.array(series.map(str, na_action="ignore"), from_pandas=True)
    return pa.chunked_array(column if isinstance(column, pa.ChunkedArray) else [column])
