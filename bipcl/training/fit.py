"""From data to a fitted model."""

import dataclasses
import time
from typing import Any

from ..data.holdout import Holdout
from ..data.ids import positions_in
from ..data.interactions import Interactions
from ..data.split import Split
from ..evaluation.metrics import watched_recall
from ..evaluation.protocol import OF_SAVED_MODEL
from ..evaluation.results import Protocol, compare
from ..scoring.bonus_fit import counted_scorer, fit_bonus
from ..scoring.fitted import Fitted
from ..scoring.scorer import Scorer
from ..settings import Settings
from ..storage.run_folder import RunFolder
from .catch_up import catch_up, describe_data, describe_run, share_of_training
from .plan import Plan, plan_run
from .recipe import Recipe
from .recorder import Recorder, recording
from .trainer import Trainer

VALIDATION_USERS, VALIDATION_EVENTS = 5000, 400_000
"""Early stopping looks at no more users, and encodes no more events, than this. Reported metrics use all."""

OF_MODEL_BEFORE_REFIT = (
    "These figures belong to the model before it learnt the held-out events. The saved model has learnt those too."
)


def fit(
    recipe: Recipe,
    data: Interactions | Split,
    folder: RunFolder | None = None,
    show_progress: bool = False,
    tensorboard: bool = False,
) -> Fitted:
    plan = plan_run(recipe, data, folder)
    with recording(folder, plan, tensorboard) as recorder:
        scorer, run = _train(plan, recorder, show_progress)
    fitted = _evaluate(plan, scorer, run)
    if plan.settings.refit and not plan.split.kind.startswith("given"):
        fitted = _learn_held_out_events(plan, fitted, show_progress)
    return fitted


def _train(plan: Plan, recorder: Recorder | None, show_progress: bool) -> tuple[Scorer, dict[str, Any]]:
    """Until the network's recall on validation stalls. Returns the best scorer, and a description of the run."""
    split, valid = plan.split, _watched_users(plan)
    filter_choices = [False] if split.keeps_seen(plan.settings.seen) else _filter_choices(plan.settings, valid)

    def validate() -> float:
        return max(watched_recall(scorer.network_alone(), valid, filter_seen) for filter_seen in filter_choices)

    with plan.recipe.seeded():
        started = time.perf_counter()
        trainer = Trainer(plan.recipe.new_model(plan.settings, len(split.events.item_ids)), split.train, show_progress)
        scorer = counted_scorer(trainer.average, split.train_events())
        prepare_seconds = time.perf_counter() - started
        if recorder:
            recorder.start(trainer)
        trainer.run(validate, recorder.after_validation if recorder else lambda _: None)
        scorer = fit_bonus(scorer, split.valid)
    return scorer, describe_run(plan.recipe, trainer, scorer) | {"prepare_seconds": prepare_seconds}


def _evaluate(plan: Plan, scorer: Scorer, run: dict[str, Any]) -> Fitted:
    split, settings, recipe = plan.split, plan.settings, plan.recipe
    filter_seen = _choose_filter(scorer, settings, _watched_users(plan))
    protocol = Protocol(
        cutoffs=settings.cutoffs,
        filter_seen=filter_seen and not split.keeps_seen(settings.seen),
        forbids_seen=settings.seen == "remove",
    )
    results = compare(scorer, split.train_events(), split.valid, split.test, protocol)
    origin = {"split": split.kind, "held_out": split.held_out, "figures_of": OF_SAVED_MODEL}
    catalogue, all_items = split.events.item_ids, plan.events.item_ids
    return Fitted(
        model_name=recipe.model_name,
        preset=recipe.preset,
        seed=recipe.seed,
        scorer=scorer,
        events=plan.events.in_catalogue(catalogue.append(all_items[positions_in(catalogue, all_items) < 0])),
        learnt_counts=split.train.lengths,
        filter_seen=filter_seen,
        metrics={**results, **origin, **run, "data": describe_data(plan.events)},
    )


def _learn_held_out_events(plan: Plan, fitted: Fitted, show_progress: bool) -> Fitted:
    held_out = 1 - fitted.learnt_counts.sum() / len(plan.events)
    steps = share_of_training(fitted, min(max(2 * held_out, 0.1), 0.5))
    fitted, run = catch_up(plan.recipe, fitted, plan.events, steps, "refitting", show_progress)
    refit = {"refit_steps": run["steps"], "figures_of": OF_MODEL_BEFORE_REFIT}
    return dataclasses.replace(fitted, metrics=fitted.metrics | refit)


def _watched_users(plan: Plan) -> Holdout:
    mean_events = plan.split.valid.histories.lengths.clip(1, plan.settings.max_history).mean()
    return plan.split.valid.sample(min(VALIDATION_USERS, int(VALIDATION_EVENTS / mean_events)))


def _choose_filter(scorer: Scorer, settings: Settings, valid: Holdout) -> bool:
    """Whether recommendations will leave out seen items by default."""
    choices = _filter_choices(settings, valid)
    return choices[0] if len(choices) == 1 else max(choices, key=lambda choice: watched_recall(scorer, valid, choice))


def _filter_choices(settings: Settings, valid: Holdout) -> list[bool]:
    """Removing seen items can only hurt where people come back to them."""
    if settings.seen != "auto":
        return [settings.seen == "remove"]
    return [True, False] if valid.repeat_share() else [True]
