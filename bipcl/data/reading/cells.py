"""Questions about a column of cells, and its conversion to ids."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...errors import InputError
from ..arrow import is_text
from ..ids import distinct_ids
from ..sequences import Integers


def decoded(column: Any) -> Any:
    """In the plain type that Arrow's functions take."""
    if pa.types.is_dictionary(column.type):
        return column.cast(column.type.value_type)
    return column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column


def trimmed(column: Any) -> Any:
    return pc.utf8_trim_whitespace(column) if is_text(column) else column


def is_blank(column: Any) -> NDArray[np.bool_]:
    blank = pc.equal(column, "").fill_null(True) if is_text(column) else column.is_null(nan_is_null=True)
    return blank.to_numpy(zero_copy_only=False)


def encode_ids(column: Any) -> tuple[Integers, pd.Index]:
    """A code for each row, -1 where it is blank, and the ids that the codes stand for."""
    kind = column.type
    if not (is_text(column) or pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_null(kind)):
        raise InputError(f"Ids must be text or numbers, but a column of them has the type {kind}.")
    if len(column) == column.null_count:
        return np.full(len(column), -1, np.int32), pd.Index([])
    encoded = column.dictionary_encode().combine_chunks()
    is_id = ~is_blank(encoded.dictionary)
    ids, positions = distinct_ids(pd.Index(encoded.dictionary.filter(is_id).to_pandas()))
    codes = np.full(len(is_id) + 1, -1, np.int32)  # The last is for nulls.
    codes[:-1][is_id] = positions
    return codes[encoded.indices.fill_null(-1).to_numpy()], ids
