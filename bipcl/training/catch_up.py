"""Trains a fitted model on for a while, on a log that has more than it has learnt."""

import dataclasses
from typing import Any

import pandas as pd
import torch

from ..data.ids import positions_in
from ..data.interactions import Interactions
from ..data.split import catalogue_of
from ..models.base import Model
from ..scoring.bonus_fit import counted_scorer
from ..scoring.fitted import Fitted
from ..scoring.scorer import Scorer
from .recipe import Recipe
from .trainer import Trainer


def catch_up(
    recipe: Recipe, old: Fitted, events: Interactions, steps: int, title: str, show_progress: bool
) -> tuple[Fitted, dict[str, Any]]:
    """On all of `events`, from the old weights. Returns the model, with its old metrics, and this run's description."""
    events = events.in_catalogue(catalogue_of(events.sequences, events.item_ids))
    with recipe.seeded():
        model = recipe.new_model(old.settings, len(events.item_ids))
        _inherit_weights(model, events.item_ids, old)
        trainer = Trainer(model, events.sequences, show_progress)
        trainer.run_for(steps, title)
    scorer = counted_scorer(trainer.average, events)
    if old.scorer.bonus and old.scorer.weights_alone:
        scorer = scorer.with_weights(old.scorer.bonus.weights, old.scorer.weights_alone)
    fitted = dataclasses.replace(old, scorer=scorer, events=events, learnt_counts=events.sequences.lengths)
    return fitted, describe_run(recipe, trainer, scorer)


def describe_run(recipe: Recipe, trainer: Trainer, scorer: Scorer) -> dict[str, Any]:
    precision = str(trainer.step.dtype).removeprefix("torch.")
    run = {"model": recipe.model_name, "device": str(recipe.device), "precision": precision} | vars(trainer.progress)
    if scorer.bonus:
        run["bonus_weights"] = scorer.bonus.weights.describe()
    return run


def describe_data(events: Interactions) -> dict[str, Any]:
    return events.counts() | {"left_out": events.reading.get("left_out", {}), "fingerprint": events.fingerprint()}


@torch.no_grad()
def _inherit_weights(model: Model, item_ids: pd.Index, old: Fitted) -> None:
    """New items keep their fresh rows, and the graph soon places them."""
    rows = torch.as_tensor(positions_in(old.item_ids, item_ids), device=model.item_vectors.device)
    for (name, weight), previous in zip(model.named_parameters(), old.scorer.model.parameters(), strict=True):
        if name in model.item_weights:
            weight[rows >= 0] = previous[rows[rows >= 0]]
        else:
            weight.copy_(previous)


def share_of_training(fitted: Fitted, share: float) -> int:
    """In steps, and at least one round of validation's."""
    settings = fitted.settings
    return min(settings.max_steps, max(settings.validate_every, int(share * fitted.metrics["best_step"])))
