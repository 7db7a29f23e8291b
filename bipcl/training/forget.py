"""Erases users and items from a fitted model."""

import dataclasses
import warnings
from collections.abc import Hashable

import numpy as np
import torch
from numpy.typing import NDArray

from ..data.ids import IdMap
from ..data.interactions import Interactions
from ..data.merging import item_hashes, user_hashes
from ..data.sequences import Integers
from ..data.split import catalogue_of
from ..errors import InputError
from ..scoring.fitted import Fitted, some_ids
from .catch_up import describe_data, heir_of, recounted
from .recipe import Recipe

Ids = list[Hashable]

WHAT_REMAINS = (
    "The network's weights were trained with the erased events. They hold no user id and no row for a user, but may "
    "still reflect which items went together. To remove that too, train a new model on the remaining events."
)


def forget(recipe: Recipe, old: Fitted, users: Ids, items: Ids) -> Fitted:
    """The graph and the counts are built anew from the remaining events. The weights stay, but for erased rows."""
    held = old.events.whole or old.events
    held_stays = _stays(held, users, items, warns=True)
    stays = held_stays if held is old.events else _stays(old.events, users, items, warns=False)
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
    with recipe.seeded():
        model = heir_of(old, recipe, catalogue).requires_grad_(False).eval()
    with torch.no_grad():
        model.prepare(learnt.sequences)
        model.refresh()

    before, after = ((log.whole or log).counts() for log in (old.events, events))
    erased = {name: before[name] - after[name] for name in before}
    return dataclasses.replace(
        recounted(old, model, learnt),
        events=events.with_items_first(catalogue),
        learnt_counts=learnt_counts,
        removed_pairs=_pairs_of_others(old, users, items),
        metrics=old.metrics | {"data": describe_data(events), "forgotten": erased},
    )


def _stays(events: Interactions, users: Ids, items: Ids, warns: bool) -> NDArray[np.bool_]:
    """For each event. With `warns`, an id that the log lacks gives a warning."""
    is_erased = {}
    for kind, known, ids in (("users", events.user_ids, users), ("items", events.item_ids, items)):
        codes = IdMap(known).positions(ids)
        if warns and (unknown := [value for value, code in zip(ids, codes, strict=True) if code < 0]):
            warnings.warn(f"The model holds no events of these {kind}: {some_ids(unknown)}.", stacklevel=4)
        is_erased[kind] = np.isin(np.arange(len(known)), codes)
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
