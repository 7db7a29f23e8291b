"""Erases users and items from a fitted model."""

import dataclasses
from collections.abc import Hashable

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from ..data.ids import IdMap
from ..data.interactions import Interactions
from ..data.merging import item_hashes, user_hashes
from ..data.sequences import Integers
from ..data.split import catalogue_of
from ..errors import InputError
from ..scoring.fitted import Fitted
from .catch_up import describe_data, heir_of, recounted
from .recipe import Recipe

Ids = list[Hashable]

WHAT_REMAINS = (
    "The network's weights were trained with the erased events. They hold no user id and no row for a user, but may "
    "still reflect which items went together. To remove that too, train a new model on the remaining events."
)


def forget(recipe: Recipe, old: Fitted, users: Ids, items: Ids) -> Fitted:
    """The graph and the counts are built anew from the remaining events. The weights stay, but for erased rows."""
    stays = _stays(old.events, users, items)
    sequences = old.events.sequences
    is_learnt = sequences.is_among_first(old.learnt_counts)
    if not (stays & is_learnt).any():
        raise InputError("That would erase every event that the model has learnt. Delete its folder instead.")
    events = old.events.part(stays)
    if whole := old.events.whole:
        events = dataclasses.replace(events, whole=whole.part(_stays(whole, users, items)))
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


def unknown_ids(known: pd.Index, ids: Ids) -> Ids:
    return [value for value, at in zip(ids, IdMap(known).positions(ids), strict=True) if at < 0]


def _stays(events: Interactions, users: Ids, items: Ids) -> NDArray[np.bool_]:
    is_user_erased, is_item_erased = _is_among(events.user_ids, users), _is_among(events.item_ids, items)
    return ~is_user_erased[events.sequences.owners()] & ~is_item_erased[events.sequences.items]


def _is_among(known: pd.Index, ids: Ids) -> NDArray[np.bool_]:
    return np.isin(np.arange(len(known)), IdMap(known).positions(ids))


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
