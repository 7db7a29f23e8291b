"""Which items a list may hold, given `allow`, `block` and `where`."""

import warnings
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property

import numpy as np
import torch.nn.functional as F

from ..data.ids import as_list, example_id
from ..data.item_filters import items_where
from ..data.reading.conditions import Condition
from ..data.sequences import Integers
from ..errors import InputError
from ..scoring.catalogue import Catalogue
from ..scoring.completer import Completer
from ..scoring.fitted import Fitted
from ..scoring.scorer import Scorer

Listed = tuple[Hashable, ...] | None
Where = str | Sequence[str] | None

KEPT_SHORTLISTS = 4


class Shortlist:
    """The rankers for one choice of items. Each is made when it is first needed, and then keeps its own tables."""

    def __init__(self, fitted: Fitted, items: Integers | None) -> None:
        self.fitted = fitted
        self.items = items
        """Their codes in order, or None for the whole catalogue."""

    @cached_property
    def scorer(self) -> Scorer:
        return self.fitted.scorer.among(self.items)

    @cached_property
    def completer(self) -> Completer:
        assert self.fitted.completer is not None
        return self.fitted.completer.among(self.items)

    @cached_property
    def directions(self) -> Catalogue:
        """The items' unit vectors."""
        return Catalogue.of(F.normalize(self.fitted.scorer.item_vectors, dim=1), None, self.items)


class Shortlists:
    """Keeps the last few, since a shop passes the same list of its stock in every call."""

    def __init__(self, fitted: Fitted) -> None:
        self.fitted = fitted
        self.kept: dict[tuple[Listed, Listed, tuple[str, ...]], Shortlist] = {}

    def find(self, allow: Iterable[Hashable] | None, block: Iterable[Hashable] | None, where: Where) -> Shortlist:
        """Lists are compared by their content, so a caller may change one in place."""
        key = (_frozen(allow, "allow"), _frozen(block, "block"), _conditions(where))
        if (shortlist := self.kept.get(key)) is None:
            shortlist = Shortlist(self.fitted, _candidates(self.fitted, *key))
            # Other threads see the old dictionary or the new one.
            self.kept = dict([*self.kept.items(), (key, shortlist)][-KEPT_SHORTLISTS:])
        return shortlist


def _frozen(items: Iterable[Hashable] | None, name: str) -> Listed:
    return None if items is None else tuple(as_list(items, name))


def _conditions(where: Where) -> tuple[str, ...]:
    conditions = [where] if isinstance(where, str) else where or ()
    if not isinstance(conditions, list | tuple) or not all(isinstance(text, str) for text in conditions):
        raise InputError(f"where must be a list of conditions, as in ['category=Shoes', 'price<50'], got {where!r}.")
    return tuple(conditions)


def _candidates(fitted: Fitted, allow: Listed, block: Listed, where: tuple[str, ...]) -> Integers | None:
    if allow is None and block is None and not where:
        return None
    is_allowed = np.full(len(fitted.item_ids), allow is None)
    is_allowed[_listed_items(fitted, list(allow or ()), "allow")] = True
    is_allowed[_listed_items(fitted, list(block or ()), "block")] = False
    for condition in where:
        if fitted.items is None:
            raise InputError("where needs an item table. Give the model one with --items (items=), in train or update.")
        is_allowed &= items_where(fitted.items, Condition.parse(condition), fitted.item_ids)
    return np.flatnonzero(is_allowed)


def _listed_items(fitted: Fitted, listed: list[Hashable], name: str) -> Integers:
    """Unknown items are no error, since the stock may be newer than the model. That all are is suspicious."""
    codes = fitted.item_codes(listed)
    if listed and (codes < 0).all():
        known = example_id(fitted.item_ids)
        warnings.warn(
            f"No id in {name} matches an item that the model knows. They look like {listed[0]!r}, "
            f"and its own like {known!r}.",
            stacklevel=5,
        )
    return codes[codes >= 0]
