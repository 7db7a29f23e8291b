"""Trains a fitted model on for a while, on a log that has more than it has learnt."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..data.ids import positions_in
from ..data.interactions import Interactions
from ..data.split import catalogue_of
from ..models.base import Model
from ..scoring.bonus_fit import counted_scorer
from ..scoring.fitted import Fitted
from ..scoring.scorer import Scorer
from .listing import Listed, tell_of_text
from .recipe import Recipe
from .trainer import Trainer

UNTRAINED_SCALE = 0.01
"""Fresh rows that no step will train are shrunk, so that a new item lies where its neighbours in the graph put it."""


def catch_up(
    recipe: Recipe,
    old: Fitted,
    events: Interactions,
    steps: int,
    title: str,
    show_progress: bool,
    until: np.datetime64 | None = None,
) -> tuple[Fitted, dict[str, Any]]:
    """On all of `events`, from the old weights. Returns the model, with its old metrics, and this run's description."""
    events = events.in_catalogue(catalogue_of(events.sequences, events.item_ids))
    listed = Listed.like(old, events, until)
    with recipe.seeded():
        model = heir_of(old, recipe, events.item_ids, fresh_scale=1.0 if steps else UNTRAINED_SCALE)
        trainer = Trainer(tell_of_text(model, listed.text), events.sequences, show_progress)
        trainer.run_for(steps, title)
    model, run = trainer.average, describe_run(recipe, trainer) | describe_bonus(old.scorer)
    del trainer  # The counts need its memory.
    return recounted(old, model, events, listed), run


def without_counts(old: Fitted) -> Fitted:
    """All that `catch_up` reads of a model. A caller who keeps only this does not hold the counts twice."""

    def emptied(scorer: Scorer) -> Scorer:
        return dataclasses.replace(scorer, bonus=scorer.bonus and scorer.bonus.mapped(lambda x: x[:0].clone()))

    completer = old.completer
    completer = completer and dataclasses.replace(completer, page=emptied(completer.page), cart=emptied(completer.cart))
    return dataclasses.replace(old, scorer=emptied(old.scorer), completer=completer)


def recounted(old: Fitted, model: Model, events: Interactions, listed: Listed) -> Fitted:
    """With a network that has learnt `events`, and their counts. The counts keep their weights."""
    scorer = counted_scorer(model, *listed)
    if old.scorer.bonus:
        scorer = scorer.with_weights(old.scorer.bonus.weights, old.scorer.weights_alone)
    return dataclasses.replace(
        old,
        scorer=dataclasses.replace(scorer, blend=old.scorer.blend),
        completer=old.completer and old.completer.recounted(scorer, listed.train),
        events=events,
        learnt_counts=events.sequences.lengths,
        new_ids=listed.train.item_ids[model.n_items :],
    )


def relisted(old: Fitted, until: np.datetime64 | None = None) -> Fitted:
    """With the text and the new items that its table has now. Neither the network nor any weight changes."""
    if old.scorer.text is None:
        return old
    learnt = old.events.first(old.learnt_counts).in_catalogue(old.trained_ids)
    fitted = recounted(old, old.scorer.model, learnt, Listed.like(old, learnt, until))
    return dataclasses.replace(fitted, events=old.events, learnt_counts=old.learnt_counts)


def describe_run(recipe: Recipe, trainer: Trainer) -> dict[str, Any]:
    precision = str(trainer.step.dtype).removeprefix("torch.")
    return {"model": recipe.model_name, "device": str(recipe.device), "precision": precision} | vars(trainer.progress)


def describe_bonus(scorer: Scorer) -> dict[str, Any]:
    return {"bonus_weights": scorer.bonus.weights.describe(), "has_blend": bool(scorer.blend)} if scorer.bonus else {}


def describe_data(events: Interactions) -> dict[str, Any]:
    return events.counts() | {"left_out": events.reading.get("left_out", {}), "fingerprint": events.fingerprint()}


@torch.no_grad()
def heir_of(old: Fitted, recipe: Recipe, item_ids: pd.Index, fresh_scale: float = 1.0) -> Model:
    """A network for another catalogue, with the old weights. New items get fresh rows, which the graph soon places."""
    model = recipe.new_model(old.settings, len(item_ids))
    rows = torch.as_tensor(positions_in(old.trained_ids, item_ids), device=model.item_vectors.device)
    for (name, weight), previous in zip(model.named_parameters(), old.scorer.model.parameters(), strict=True):
        if name in model.item_weights:
            weight.mul_(fresh_scale)[rows >= 0] = previous[rows[rows >= 0]]
        else:
            weight.copy_(previous)
    return model


def share_of_training(fitted: Fitted, share: float) -> int:
    """In steps, and at least one round of validation's."""
    settings = fitted.settings
    return min(settings.max_steps, max(settings.validate_every, int(share * fitted.metrics["best_step"])))
