"""Which items a list may hold, given `allow` and `block`."""

import warnings
from collections.abc import Hashable, Iterable

import numpy as np

from ..data.ids import as_list, example_id
from ..data.sequences import Integers
from ..scoring.fitted import Fitted


def candidates_of(
    fitted: Fitted, allow: Iterable[Hashable] | None, block: Iterable[Hashable] | None
) -> Integers | None:
    """Their codes in order, or None for the whole catalogue."""
    if allow is None and block is None:
        return None
    is_allowed = np.full(len(fitted.item_ids), allow is None)
    is_allowed[_listed_items(fitted, allow, "allow")] = True
    is_allowed[_listed_items(fitted, block, "block")] = False
    return np.flatnonzero(is_allowed)


def _listed_items(fitted: Fitted, items: Iterable[Hashable] | None, name: str) -> Integers:
    """Unknown items are no error, since the stock may be newer than the model. That all are is suspicious."""
    listed = [] if items is None else as_list(items, name)
    codes = fitted.item_codes(listed)
    if listed and (codes < 0).all():
        known = example_id(fitted.item_ids)
        warnings.warn(
            f"No id in {name} matches an item that the model knows. They look like {listed[0]!r}, "
            f"and its own like {known!r}.",
            stacklevel=4,
        )
    return codes[codes >= 0]
