"""Which items without events a model lists, and which text it has for its items."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..data.ids import example_id, extended, positions_in
from ..data.interactions import Interactions
from ..data.item_merging import with_names
from ..data.item_table import ItemTable, on_sale_dates
from ..errors import InputError
from ..models.base import Model
from ..scoring.counts import Counts
from ..scoring.fitted import Fitted
from ..scoring.text import alike_graph, count_text
from ..settings import Settings


class Listed(NamedTuple):
    """What a scorer is counted from."""

    train: Interactions
    """Its item ids are the catalogue."""
    text: Counts | None

    @classmethod
    def like(cls, old: Fitted, events: Interactions, until: np.datetime64 | None = None) -> "Listed":
        """If `old` has text, the items of `events` are followed by its table's others that are on sale by `until`."""
        if old.scorer.text is None:
            return cls(events, None)
        train = dataclasses.replace(events, item_ids=with_new_items(events.item_ids, old.items, until))
        return cls(train, text_of(old.items, train))


def tell_of_text(model: Model, text: Counts | None) -> Model:
    model.alike = None if text is None else alike_graph(text, model.n_items)
    return model


def can_use_text(settings: Settings) -> bool:
    """Text reaches the score through the bonus."""
    return settings.text and settings.links > 0


def with_new_items(trained_ids: pd.Index, items: ItemTable | None, until: np.datetime64 | None) -> pd.Index:
    """A catalogue: `trained_ids`, and then the table's other items that are on sale by `until`, or by now."""
    if items is None:
        return trained_ids
    until = np.datetime64("now") if until is None or np.isnat(until) else until
    return extended(trained_ids, items.ids[~(on_sale_dates(items) > until)])[0]


def text_of(items: ItemTable | None, train: Interactions) -> Counts:
    """From the table, and where that has no name, from the log's name for an item with training events."""
    trained = train.item_ids[np.bincount(train.sequences.items, minlength=len(train.item_ids)) > 0]
    named = pd.Index(list(train.item_names))
    names = {item: train.item_names[item] for item in named[positions_in(trained, named) >= 0].tolist()}
    return count_text(with_names(items, names), train)


def check_matches(items: ItemTable, log: Interactions) -> None:
    if (positions_in(items.ids, log.item_ids) < 0).all():
        raise InputError(
            f"No id of the item table is in the log. Its column {items.reading['columns']['item']!r} has ids like "
            f"{example_id(items.ids)!r}, and the log's items look like {example_id(log.item_ids)!r}. Name the right "
            "column with --items-id (ItemTable.read's id=)."
        )


def describe_items(fitted: Fitted) -> dict[str, Any]:
    """The entry "items" of a run's metrics, or nothing if the model has neither a table nor text."""
    has_text = fitted.scorer.text is not None
    if fitted.items is None:
        return {"items": {"has_text": True}} if has_text else {}
    is_listed = positions_in(fitted.item_ids, fitted.items.ids) >= 0
    return {
        "items": {
            "has_text": has_text,
            "rows": len(fitted.items),
            "new": len(fitted.new_ids),
            "not_listed": int(np.count_nonzero(~is_listed)),
            "without_row": len(fitted.item_ids) - int(np.count_nonzero(is_listed)),
        }
    }
