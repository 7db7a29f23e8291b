"""Trains a fitted model on for a while, on a log that has more than it has learnt."""

import dataclasses
from typing import Any

import pandas as pd
import torch

from ..data.ids import positions_in
from ..data.interactions import Interactions
from ..data.split import catalogue_of
from ..models.base import Model
from ..scoring.bonus import Bonus
from ..scoring.bonus_fit import counted_scorer
from ..scoring.counts import Counts
from ..scoring.fitted import Fitted
from ..scoring.scorer import Scorer
from .recipe import Recipe
from .trainer import Trainer

UNTRAINED_SCALE = 0.01
"""Fresh rows that no step will train are shrunk, so that a new item lies where its neighbours in the graph put it."""


def catch_up(
    recipe: Recipe, old: Fitted, events: Interactions, steps: int, title: str, show_progress: bool
) -> tuple[Fitted, dict[str, Any]]:
    """On all of `events`, from the old weights. Returns the model, with its old metrics, and this run's description."""
    events = events.in_catalogue(catalogue_of(events.sequences, events.item_ids))
    with recipe.seeded():
        model = heir_of(old, recipe, events.item_ids, fresh_scale=1.0 if steps else UNTRAINED_SCALE)
        trainer = Trainer(model, events.sequences, show_progress)
        trainer.run_for(steps, title)
    model, run = trainer.average, describe_run(recipe, trainer) | describe_bonus(old.scorer)
    del trainer  # The counts need its memory.
    return recounted(old, model, events), run


def without_counts(old: Fitted) -> Fitted:
    """All that `catch_up` reads of a model. A caller who keeps only this does not hold the counts twice."""

    def emptied(scorer: Scorer) -> Scorer:
        if not (bonus := scorer.bonus):
            return scorer
        no_counts = Counts._make(table[:0].clone() for table in bonus.counts)
        return dataclasses.replace(scorer, bonus=Bonus(no_counts, bonus.weights, bonus.settings))

    completer = old.completer
    completer = completer and dataclasses.replace(completer, page=emptied(completer.page), cart=emptied(completer.cart))
    return dataclasses.replace(old, scorer=emptied(old.scorer), completer=completer)


def recounted(old: Fitted, model: Model, events: Interactions) -> Fitted:
    """With a network that has learnt `events`, and their counts. The counts keep their weights."""
    scorer = counted_scorer(model, events)
    if old.scorer.bonus:
        scorer = scorer.with_weights(old.scorer.bonus.weights, old.scorer.weights_alone)
    completer = old.completer and old.completer.recounted(scorer, events)
    return dataclasses.replace(
        old, scorer=scorer, completer=completer, events=events, learnt_counts=events.sequences.lengths
    )


def describe_run(recipe: Recipe, trainer: Trainer) -> dict[str, Any]:
    precision = str(trainer.step.dtype).removeprefix("torch.")
    return {"model": recipe.model_name, "device": str(recipe.device), "precision": precision} | vars(trainer.progress)


def describe_bonus(scorer: Scorer) -> dict[str, Any]:
    return {"bonus_weights": scorer.bonus.weights.describe()} if scorer.bonus else {}


def describe_data(events: Interactions) -> dict[str, Any]:
    return events.counts() | {"left_out": events.reading.get("left_out", {}), "fingerprint": events.fingerprint()}


@torch.no_grad()
def heir_of(old: Fitted, recipe: Recipe, item_ids: pd.Index, fresh_scale: float = 1.0) -> Model:
    """A network for another catalogue, with the old weights. New items get fresh rows, which the graph soon places."""
    model = recipe.new_model(old.settings, len(item_ids))
    rows = torch.as_tensor(positions_in(old.item_ids, item_ids), device=model.item_vectors.device)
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
