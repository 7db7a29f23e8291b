"""From data to a fitted model: train, judge, then learn what was held out. Also the update from a newer log."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch

from .. import distributed
from ..data.interactions import Interactions, positions_in
from ..data.merging import first_new_events, whole_log
from ..data.sequences import Sequences
from ..data.sources import events_of, load_split
from ..data.split import Holdout, Split, catalogue_of
from ..errors import InputError
from ..evaluation.metrics import recall
from ..evaluation.results import OF_SAVED_MODEL, judge
from ..models import MODELS
from ..models.base import Model
from ..scoring.bonus import TERMS, Bonus
from ..scoring.bonus_fit import fit_bonus
from ..scoring.fitted import Fitted
from ..scoring.scorer import PopularRanker, Scorer
from ..settings import Settings
from ..storage.run_folder import RunFolder
from .memory import check_memory
from .trainer import Trainer

VALIDATION_USERS = 5000
"""Early stopping looks at no more users than this. Reported figures use all."""

RANK_SEED_STEP = 1_000_003

OF_MODEL_BEFORE_REFIT = (
    "These figures belong to the model before it learnt the held-out events. The saved model has learnt those too."
)
OF_MODEL_BEFORE_UPDATE = "Any figures belong to the model before this update, on each user's first new event."


@dataclass(frozen=True)
class Recipe:
    model_name: str
    preset: str
    seed: int
    device: torch.device
    overrides: dict[str, Any]

    def settings(self, n_items: int) -> Settings:
        model_type = MODELS[self.model_name]
        return model_type.settings_type.of(model_type.preset(self.preset, n_items) | self.overrides)

    @contextlib.contextmanager
    def seeded(self) -> Iterator[None]:
        """The caller's random numbers go on afterwards as if nothing had been drawn."""
        gpus, seed = range(torch.cuda.device_count()), (self.seed + distributed.rank * RANK_SEED_STEP) % 2**63
        with torch.random.fork_rng(gpus if self.device.type == "cuda" else []), torch.enable_grad():
            torch.default_generator.manual_seed(seed)
            if self.device.type == "cuda":
                torch.cuda.manual_seed_all(seed)
            yield

    def new_model(self, settings: Settings, events: Interactions) -> Model:
        if len(events.item_ids) < 2:
            raise InputError("The training events have fewer than two distinct items, so there is nothing to rank.")
        return MODELS[self.model_name](len(events.item_ids), settings).to(self.device)


def fit(recipe: Recipe, data: Interactions | Split, folder: RunFolder | None, show_progress: bool) -> Fitted:
    events = events_of(data)
    if folder:
        inherited = folder.inherited_settings(MODELS[recipe.model_name].settings_type)
        recipe = dataclasses.replace(recipe, overrides=inherited | recipe.overrides)
    check_memory(MODELS[recipe.model_name], recipe.settings(len(events.item_ids)), events, recipe.device)
    split = load_split(data, recipe.overrides.get("split", Settings.split))
    split = split.in_catalogue(split.trained_items())
    settings, description = recipe.settings(len(split.events.item_ids)), describe_data(events)
    popular, valid = PopularRanker.of(split.train, len(split.events.item_ids)), split.valid.sample(VALIDATION_USERS)
    served_choices = _filter_choices(settings, valid)
    judged_choices = [False] if split.keeps_seen(settings.seen) else served_choices

    def blended(model: Model) -> Scorer:
        fit_bonus(ranker := Scorer(model, popular, bonus), valid)
        return ranker

    def validate(model: Model) -> float:
        ranker = blended(model)
        return max(recall(ranker, valid, choice) for choice in judged_choices)

    with recipe.seeded():
        started = time.perf_counter()
        trainer = Trainer(recipe.new_model(settings, split.events), split.train, show_progress)
        bonus = _bonus_for(trainer.average, split.train)
        prepare_seconds = time.perf_counter() - started
        if folder:
            identity = {
                "model": recipe.model_name,
                "seed": recipe.seed,
                "device": recipe.device.type,
                "processes": distributed.world_size,
            }
            identity |= {"data": description["fingerprint"], "held_out": split.fingerprint()}
            folder.start(trainer, identity | vars(settings))
        ranker = blended(trainer.run(validate, folder.after_validation if folder else lambda _: None))
    run = _describe_run(recipe, trainer) | {"data": description, "split": split.kind, "figures_of": OF_SAVED_MODEL}
    run["prepare_seconds"] = prepare_seconds
    del trainer

    filter_seen = max(served_choices, key=lambda choice: len(served_choices) == 1 or recall(ranker, valid, choice))
    parts = {"valid": split.valid, "test": split.test}
    metrics = (
        judge(ranker, split.train, parts, filter_seen and not split.keeps_seen(settings.seen))
        | run
        | _describe_bonus(ranker)
    )
    made = (recipe.model_name, recipe.preset, recipe.seed)
    fitted = Fitted(*made, ranker, split.events, split.train.lengths, filter_seen, metrics)
    if split.kind == "given" or not settings.refit:
        return fitted
    fitted, refit = _continue(recipe, fitted, events, _catch_up_steps(fitted), "refitting", show_progress)
    fitted.metrics |= {"refit_steps": refit["steps"], "figures_of": OF_MODEL_BEFORE_REFIT}
    return fitted


def update(
    recipe: Recipe, old: Fitted, log: Interactions, append: bool | None, steps: int | None, show_progress: bool
) -> Fitted:
    """Nothing is held out, since the model has learnt most of it. The new events judge the old model instead."""
    events = whole_log(old.events, log, append)
    check_memory(type(old.scorer.model), old.scorer.model.settings, events, recipe.device)
    codes = positions_in(old.events.item_ids, events.item_ids)
    unseen = {"test": first_new_events(old.events, events).recoded(codes)}
    figures = judge(old.scorer, old.learnt_events().sequences, unseen, old.filter_seen)
    fitted, run = _continue(recipe, old, events, steps or _catch_up_steps(old), "updating", show_progress)
    origin = {"data": describe_data(events), "split": "new events", "best_step": old.metrics["best_step"]}
    fitted.metrics = figures | run | origin | _describe_bonus(fitted.scorer) | {"figures_of": OF_MODEL_BEFORE_UPDATE}
    return fitted


def describe_data(events: Interactions) -> dict[str, Any]:
    return events.counts() | {"left_out": events.reading.get("left_out", {}), "fingerprint": events.fingerprint()}


def _continue(
    recipe: Recipe, old: Fitted, events: Interactions, steps: int, title: str, show_progress: bool
) -> tuple[Fitted, dict[str, Any]]:
    """Trains on all of `events`, from the old weights."""
    item_ids = catalogue_of(events.sequences, events.item_ids)
    events = Interactions(events.user_ids, item_ids, events.sequences.recoded(item_ids.get_indexer(events.item_ids)))
    with recipe.seeded():
        model = recipe.new_model(old.scorer.model.settings, events)
        _inherit(model, item_ids, old)
        trainer = Trainer(model, events.sequences, show_progress)
        model = trainer.run_for(steps, title)
    if (bonus := _bonus_for(model, events.sequences)) and old.scorer.bonus:
        bonus.weights.copy_(old.scorer.bonus.weights)
    ranker = Scorer(model, PopularRanker.of(events.sequences, len(item_ids)), bonus)
    fitted = dataclasses.replace(old, scorer=ranker, events=events, learnt_counts=events.sequences.lengths)
    return fitted, _describe_run(recipe, trainer)


def _bonus_for(model: Model, train: Sequences) -> Bonus | None:
    links = model.settings.links
    return Bonus.of(train, model.n_items, links).to(model.item_vectors.device) if links else None


@torch.no_grad()
def _inherit(model: Model, item_ids: pd.Index, old: Fitted) -> None:
    """Copies the old weights. New items keep their fresh rows, and the graph soon places them."""
    rows = torch.as_tensor(positions_in(old.events.item_ids, item_ids), device=model.item_vectors.device)
    for (name, weight), previous in zip(model.named_parameters(), old.scorer.model.parameters(), strict=True):
        weight.copy_(
            torch.where(rows[:, None] >= 0, previous[rows], weight) if name in model.item_weights else previous
        )


def _catch_up_steps(fitted: Fitted) -> int:
    settings = fitted.scorer.model.settings
    return min(settings.max_steps, max(settings.validate_every, fitted.metrics["best_step"] // 10))


def _describe_run(recipe: Recipe, trainer: Trainer) -> dict[str, Any]:
    precision = str(trainer.step.dtype).removeprefix("torch.")
    return {"model": recipe.model_name, "device": str(recipe.device), "precision": precision} | vars(trainer.progress)


def _describe_bonus(ranker: Scorer) -> dict[str, Any]:
    return {"bonus_weights": dict(zip(TERMS, ranker.bonus.weights.tolist(), strict=True))} if ranker.bonus else {}


def _filter_choices(settings: Settings, valid: Holdout) -> list[bool]:
    """Whether to remove seen items. That can only hurt where people come back to them."""
    if settings.seen != "auto":
        return [settings.seen == "remove"]
    return [True, False] if valid.repeats_history() else [True]
