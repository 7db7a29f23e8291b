"""Questions about a column of cells, and its conversion to ids."""

import re
import uuid
from collections.abc import Sequence
from decimal import Decimal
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

NULL_MARKERS = [r"\n", "#n/a", "<na>", "(null)", "__hive_default_partition__"]
"""In lower case. These are never ids."""
NULL_WORDS = ["na", "n/a", "null", "nan", "nat", "none", "nil", "undefined", "-"]
"""These may be."""
GUESTS = ["guest", "anonymous", "unknown"]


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


def is_absent(column: Any) -> NDArray[np.bool_]:
    """For a column of times or numbers, where no marker can be a value."""
    if not is_text(column):
        return is_blank(column)
    least, most = pc.min_max(column).as_py().values()
    if not column.null_count and least and "0" <= least[0] <= most[0] <= "9":  # Then all begin with a digit.
        return np.zeros(len(column), bool)
    is_marker = pc.is_in(pc.ascii_lower(column), pa.array(NULL_MARKERS + NULL_WORDS))
    return is_blank(column) | is_marker.to_numpy(zero_copy_only=False)


def encode_ids(column: Any) -> tuple[Integers, pd.Index]:
    """A code for each row, -1 where it is blank, and the ids that the codes stand for."""
    kind = column.type
    if pa.types.is_nested(kind):
        raise InputError(
            f"Ids must be text or numbers, but a column of them is nested: {kind}. "
            "If it holds lists, write one row for each event, as pandas' `explode` does."
        )
    if len(column) == column.null_count:
        return np.full(len(column), -1, np.int32), pd.Index([])
    encoded = column.cast(getattr(kind, "storage_type", kind)).dictionary_encode().combine_chunks()
    values = encoded.dictionary
    if not (is_text(values) or pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        values = _plain(values.to_pylist())
    if is_text(values) and len(rounded := values.filter(pc.match_substring_regex(values, r"^\d[.,]\d+E\+\d\d$"))):
        raise InputError(f"The id {rounded[0].as_py()!r} was rounded by a spreadsheet. Export that column as text.")
    is_id = ~is_blank(values)
    ids, positions = distinct_ids(pd.Index(values.filter(is_id).to_pandas()))
    codes = np.full(len(is_id) + 1, -1, np.int32)  # The last is for nulls.
    codes[:-1][is_id] = positions
    return codes[encoded.indices.fill_null(-1).to_numpy()], ids


def missing_ids(role: str, codes: Integers, ids: pd.Index, missing: Sequence[str] | None) -> list[int]:
    """The codes of the values that mean "none", such as NA among numbers. Among words, NA may be one of them."""
    if missing is not None:
        return np.flatnonzero(ids.astype(str).isin(list(map(str, missing)))).tolist()
    if not pd.api.types.is_string_dtype(ids):
        return []
    folded = ids.str.lower()
    is_marker, is_word = folded.isin(NULL_MARKERS), folded.isin(NULL_WORDS + GUESTS * (role == "user"))
    if not is_word.any():
        return np.flatnonzero(is_marker).tolist()
    others = ids[~is_marker & ~is_word]
    if len(others) and others.str.fullmatch(r"-?(0|[1-9]\d*)(\.0+)?").all():
        return np.flatnonzero(is_marker | is_word).tolist()

    is_word &= ~folded.isin(GUESTS)
    is_repeated = np.bincount(codes + 1, minlength=len(ids) + 1)[1:] > 1
    if 2 * others.str.contains(r"[\d@]").sum() > len(others):  # Codes or addresses. One odd item does no harm.
        return np.flatnonzero(is_marker | is_word & (is_repeated | (role == "user"))).tolist()
    if role == "user" and (unclear := is_word & is_repeated).any():
        word = ids[unclear][0]
        raise InputError(
            f"The user {word!r} could be a name, or stand for guests. Pass --missing {word} to leave those rows out, "
            "or --missing '' to keep them (missing=)."
        )
    return np.flatnonzero(is_marker).tolist()


def _plain(values: list[Any]) -> Any:
    """Decimals, bytes, dates and the like, as integers if all are whole numbers, and otherwise as text."""
    if all(isinstance(x, Decimal) and x == int(x) and abs(x) < 2**63 for x in values):
        return pa.array(list(map(int, values)))
    if isinstance(values[0], bytes):
        if all(re.fullmatch(rb"[ -~]*", x) for x in values):
            return pa.array([x.decode() for x in values])
        return pa.array([str(uuid.UUID(bytes=x)) if len(x) == 16 else x.hex() for x in values])
    return pa.array(list(map(str, values)))
