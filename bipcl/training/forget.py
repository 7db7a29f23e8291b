"""Erases users and items from a fitted model."""

import dataclasses
import warnings
from collections.abc import Hashable

import numpy as np
import torch
from numpy.typing import NDArray

from ..data.ids import IdMap, extended, positions_in
from ..data.interactions import Interactions
from ..data.item_table import without_items
from ..data.merging import item_hashes, user_hashes
from ..data.sequences import Integers
from ..data.split import catalogue_of
from ..errors import InputError
from ..scoring.fitted import Fitted, some_ids
from .catch_up import describe_data, heir_of, recounted
from .listing import Listed, describe_items, tell_of_text
from .recipe import Recipe

Ids = list[Hashable]

WHAT_REMAINS = (
    "The network's weights were trained with the erased events. They hold no user id and no row for a user, but may "
    "still reflect which items went together. To remove that too, train a new model on the remaining events."
)


def forget(recipe: Recipe, old: Fitted, users: Ids, items: Ids) -> Fitted:
    """The graph and the counts are built anew from the remaining events. The weights stay, but for erased rows."""
    held = old.events.whole or old.events
    held_stays = _stays(held, users, items)
    _warn_of_unknown(old, users, items)
    stays = held_stays if held is old.events else _stays(old.events, users, items)
    sequences = old.events.sequences
    is_learnt = sequences.is_among_first(old.learnt_counts)
    if not (stays & is_learnt).any():
        raise InputError("That would erase every event that the model has learnt. Delete its folder instead.")
    events = old.events.part(stays)
    if whole := old.events.whole:
        events = dataclasses.replace(events, whole=whole.part(held_stays))
    learnt_counts = sequences.keep(stays & is_learnt).lengths[sequences.keep(stays).lengths > 0]

    learnt = events.first(learnt_counts)
    catalogue = catalogue_of(learnt.sequences, learnt.item_ids)
    learnt = learnt.in_catalogue(catalogue)
    table = None if old.items is None else without_items(old.items, items)
    without_rows = dataclasses.replace(old, items=table)
    listed = Listed.like(without_rows, learnt)
    with recipe.seeded():
        model = heir_of(old, recipe, catalogue).requires_grad_(False).eval()
    with torch.no_grad():
        tell_of_text(model, listed.text).prepare(learnt.sequences)
        model.refresh()

    before, after = ((log.whole or log).counts() for log in (old.events, events))
    erased = {name: before[name] - after[name] for name in before}
    if old.items is not None and table is not None:
        erased["items"] += int(
            np.count_nonzero(positions_in(held.item_ids, old.items.ids.difference(table.ids, sort=False)) < 0)
        )
    fitted = dataclasses.replace(
        recounted(without_rows, model, learnt, listed),
        events=events.with_items_first(catalogue),
        learnt_counts=learnt_counts,
        removed_pairs=_pairs_of_others(old, users, items),
        metrics=old.metrics | {"data": describe_data(events), "forgotten": erased},
    )
    return dataclasses.replace(fitted, metrics=fitted.metrics | describe_items(fitted))


def _warn_of_unknown(old: Fitted, users: Ids, items: Ids) -> None:
    held = old.events.whole or old.events
    item_ids = held.item_ids if old.items is None else extended(held.item_ids, old.items.ids)[0]
    for kind, known, ids in (("users", held.user_ids, users), ("items", item_ids, items)):
        if unknown := [value for value, code in zip(ids, IdMap(known).positions(ids), strict=True) if code < 0]:
            warnings.warn(f"The model holds no events of these {kind}: {some_ids(unknown)}.", stacklevel=4)


def _stays(events: Interactions, users: Ids, items: Ids) -> NDArray[np.bool_]:
    """For each event."""
    is_erased = {
        kind: np.isin(np.arange(len(known)), IdMap(known).positions(ids))
        for kind, known, ids in (("users", events.user_ids, users), ("items", events.item_ids, items))
    }
    return ~is_erased["users"][events.sequences.owners()] & ~is_erased["items"][events.sequences.items]


def _pairs_of_others(old: Fitted, users: Ids, items: Ids) -> Integers:
    """`removed_pairs` without those of an erased user and a known item, or of a known user and an erased item."""
    pairs = old.removed_pairs
    if not len(pairs):
        return pairs
    known_users, known_items = user_hashes(old.events.user_ids.tolist()), item_hashes(old.events.item_ids.tolist())
    for user in user_hashes(users):
        pairs = pairs[~np.isin(pairs ^ user, known_items)]
    for item in item_hashes(items):
        pairs = pairs[~np.isin(pairs ^ item, known_users)]
    return pairs
