"""The one rule by which ids match.

Ids match as text, so 7 finds the "7" that was read from a file. A whole number also matches with a zero fraction:
7.0 and "7.0" find 7, since a column with a gap becomes floats in most tools. "007" and "7.10" match only themselves.
"""

import re
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError
from .sequences import Integers

_WHOLE_NUMBER = re.compile(r"(0|-?[1-9]\d*)(\.0+)?", re.ASCII)


class IdMap:
    """Finds ids among known ones."""

    def __init__(self, known: pd.Index) -> None:
        texts = [as_text(value) for value in known.tolist()]
        self._positions = {text: at for at, text in enumerate(texts)}
        for at, text in enumerate(texts):
            if "." in text:
                self._positions.setdefault(without_zero_fraction(text), at)

    def positions(self, ids: Iterable[Hashable]) -> Integers:
        """Where each id is, or -1. The same spelling wins over another."""
        return np.array([self._position(as_text(value)) for value in ids], np.int64)

    def _position(self, text: str) -> int:
        at = self._positions.get(text)
        return self._positions.get(without_zero_fraction(text), -1) if at is None else at


def positions_in(known: pd.Index, ids: pd.Index) -> Integers:
    """Where each id is among `known`, or -1."""
    if known.dtype.kind == ids.dtype.kind == "i":
        return known.get_indexer(ids)
    return IdMap(known).positions(ids.tolist())


def as_text(value: Any) -> str:
    if type(value) is str:
        return value
    if hasattr(value, "item"):  # One element of an array or a tensor.
        (value,) = as_list(value.reshape(1), "An id")
    if isinstance(value, float) and value.is_integer():
        _check_exact(value, bits=53)
        return str(int(value))
    return str(value)


def example_id(ids: pd.Index) -> Hashable:
    """The first, as a plain Python value, for a message."""
    return ids[:1].tolist()[0]


def as_texts(ids: pd.Index) -> pd.Index:
    return ids if pd.api.types.is_string_dtype(ids) else pd.Index([as_text(value) for value in ids.tolist()])


def without_zero_fraction(text: str) -> str:
    whole = _WHOLE_NUMBER.fullmatch(text) if "." in text else None
    return whole[1] if whole else text


def as_list(ids: Any, name: str) -> list[Hashable]:
    """From a list, an array, a tensor or anything else that holds ids."""
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable) or getattr(ids, "ndim", 1) != 1:
        raise InputError(f"{name} must be a list of ids, got {ids!r}.")
    if hasattr(ids, "to_pylist"):
        return ids.to_pylist()
    if not hasattr(ids, "tolist"):
        return list(ids)
    values = ids.tolist()
    if bits := _NARROW_FLOATS.get(str(getattr(ids, "dtype", "")).removeprefix("torch.").lower()):
        _check_exact(max((abs(value) for value in values if pd.notna(value)), default=0), bits)
    return values


_NARROW_FLOATS = {"float32": 24, "float16": 11, "bfloat16": 8}
"""The bits of a whole number that each can hold."""


def _check_exact(value: float, bits: int) -> None:
    if abs(value) >= 2**bits:
        raise InputError(f"The id {value:.0f} is a float too large to be exact. Give ids as integers or as text.")


def distinct_ids(spellings: pd.Index) -> tuple[pd.Index, Integers]:
    """The ids that a column's distinct values stand for, and the position of each value among them.

    In a column of whole numbers, 7 and 7.0 are one id. Beside an id such as 7.10 they are two.
    """
    if spellings.dtype.kind == "f" and (spellings % 1 == 0).all():
        return pd.Index([int(as_text(value)) for value in as_list(spellings, "ids")]), np.arange(len(spellings))
    if pd.api.types.is_string_dtype(spellings) and spellings.str.endswith("0").any():
        has_fraction = spellings.str.contains(".", regex=False)
        if has_fraction.any() and spellings[has_fraction].str.fullmatch(_WHOLE_NUMBER.pattern).all():
            codes, _ = pd.factorize(spellings.map(without_zero_fraction))
            return spellings[np.unique(codes, return_index=True)[1]], codes
    return spellings, np.arange(len(spellings))


def extended(known: pd.Index, ids: pd.Index) -> tuple[pd.Index, Integers]:
    """`known` followed by the unknown ones of `ids`, and where each of `ids` is in that.

    The new ids take the type of the known ones. Only if one does not fit that type do all become text.
    """
    positions = positions_in(known, ids)
    unknown = np.flatnonzero(positions < 0)
    if not len(unknown):
        return known, positions
    texts = [as_text(value) for value in ids[unknown].tolist()]
    if not (pd.api.types.is_string_dtype(known) and known.str.endswith(".0").any()):
        texts = [without_zero_fraction(text) for text in texts]
    codes, added = pd.factorize(pd.Index(texts))
    positions[unknown] = len(known) + codes
    if known.dtype.kind == ids.dtype.kind == "f":
        return known.append(ids[unknown]), positions
    if known.dtype.kind in "iu" and all(_WHOLE_NUMBER.fullmatch(text) for text in added):
        numbers = [int(text) for text in added]
        for dtype in (known.dtype, np.dtype(np.int64)):
            if np.iinfo(dtype).min <= min(numbers) and max(numbers) <= np.iinfo(dtype).max:
                return known.append(pd.Index(numbers, dtype=dtype)), positions
    return as_texts(known).append(added), positions
