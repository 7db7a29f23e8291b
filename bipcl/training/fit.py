"""From data to a fitted model."""

import dataclasses
from typing import Any

import numpy as np

from ..data.holdout import Holdout
from ..data.ids import positions_in
from ..data.interactions import Interactions
from ..data.item_table import ItemTable, last_date
from ..data.split import Split
from ..evaluation.completion import evaluate_completion
from ..evaluation.protocol import OF_SAVED_MODEL
from ..evaluation.results import Protocol, compare
from ..progress import Phases
from ..scoring.blend_fit import with_blend
from ..scoring.bonus_fit import BonusFit, counted_scorer, skips_seen
from ..scoring.completer_fit import fit_completer
from ..scoring.fitted import Fitted
from ..scoring.scorer import Scorer
from ..storage.run_folder import RunFolder
from .catch_up import catch_up, describe_bonus, describe_data, describe_run, relisted, share_of_training, without_counts
from .listing import describe_items, tell_of_text, text_of, with_new_items
from .plan import Plan, plan_run
from .recipe import Recipe
from .recorder import Recorder, recording
from .trainer import Trainer
from .watch import Watch, choose_filter

OF_MODEL_BEFORE_REFIT = (
    "These figures belong to the model before it learnt the test's events. The saved model has learnt those too."
)


def fit(
    recipe: Recipe,
    data: Interactions | Split,
    folder: RunFolder | None = None,
    phases: Phases | None = None,
    tensorboard: bool = False,
    items: ItemTable | None = None,
) -> Fitted:
    phases = phases or Phases(show_progress=False)
    with phases.timed("split"):
        plan = plan_run(recipe, data, folder, items)
    with recording(folder, plan, tensorboard) as recorder:
        fitted = _validated(plan, *_train(plan, recorder, phases), phases)
    log_split = plan.log_split
    end_of_log = None if items is None else last_date(log_split.events)
    refits = plan.settings.refit and not log_split.kind.startswith("given")
    # The saved model will know all that came before the period that it serves, so the tested one must too.
    if refits and log_split.kind == "time":
        fitted, before_test = without_counts(fitted), log_split.events.first(log_split.before_test.lengths)
        fitted = _refitted(plan, fitted, before_test, "learning the validation period", phases, end_of_log)
    else:
        fitted = _listed_until(fitted, end_of_log, phases)
    with phases.timed("test"):
        fitted = _tested(plan, fitted)
    if refits and log_split.kind == "time" and len(fitted.new_ids):
        with phases.timed("bonus"):
            fitted = _reweighted(plan, fitted)
    if refits:
        fitted = without_counts(fitted)
        fitted = _refitted(plan, fitted, log_split.events, "refitting", phases)
    else:
        fitted = _listed_until(fitted, None, phases)
    origin = {"figures_of": OF_MODEL_BEFORE_REFIT if refits else OF_SAVED_MODEL, "seconds": dict(phases.seconds)}
    return dataclasses.replace(fitted, metrics=fitted.metrics | origin | describe_items(fitted))


def _train(plan: Plan, recorder: Recorder | None, phases: Phases) -> tuple[Scorer, dict[str, Any]]:
    """Until the lists on validation stop improving. Returns the best scorer, and a description of the run."""
    split = plan.split

    def validate() -> float:
        with phases.timed("validation", has_own_bar=True):
            return watch.recall()

    text = None
    if plan.has_text:
        with phases.timed("text"):
            text = text_of(plan.items, split.train_events)
    with plan.recipe.seeded():
        with phases.timed("graph"):
            model = plan.recipe.new_model(plan.settings, len(plan.trained_ids))
            trainer = Trainer(tell_of_text(model, text), split.train, phases.show_progress)
        with phases.timed("counts"):
            scorer = counted_scorer(trainer.average, split.train_events, text)
        with phases.timed("bonus"):
            watch = Watch(plan, scorer)
            trainer.progress.gain_recall = watch.recall_without_network
        with phases.timed("steps", has_own_bar=True):
            if recorder:
                recorder.start(trainer)
            trainer.run(validate, recorder.after_validation if recorder else lambda _: None)
        run = describe_run(plan.recipe, trainer)
        del trainer  # What follows needs its memory.
        with phases.timed("bonus"):
            scorer = watch.final_scorer(has_gained=run["gain_step"] > 0)
    prepare_seconds = phases.seconds["graph"] + phases.seconds["counts"]
    return scorer, run | {"prepare_seconds": prepare_seconds}


def _validated(plan: Plan, scorer: Scorer, run: dict[str, Any], phases: Phases) -> Fitted:
    """With all that validation decides, and the metrics on it."""
    split, recipe, events = plan.split, plan.recipe, plan.log_split.events
    with phases.timed("completion"):
        scorer, completer = fit_completer(scorer, split)
    # From one period, a blend partly learns that period's bestsellers. Without text, that outweighs its use.
    if split.kind != "time" or plan.has_text:
        with phases.timed("blend"):
            scorer = with_blend(scorer, split.valid, skips_seen(plan.settings, split.valid))
    with phases.timed("validation"):
        filter_seen = choose_filter(plan, scorer)
        results = compare(scorer, split.train_events, split.valid, None, _protocol(plan, filter_seen), plan.items)
    origin = {"split": split.kind, "held_out": split.held_out}
    return Fitted(
        model_name=recipe.model_name,
        preset=recipe.preset,
        seed=recipe.seed,
        scorer=scorer,
        completer=completer,
        events=events.with_items_first(plan.trained_ids),
        learnt_counts=split.train.lengths,
        filter_seen=filter_seen,
        metrics={**results, **origin, **run, **describe_bonus(scorer), "data": describe_data(events)},
        items=plan.items,
        new_ids=split.events.item_ids[len(plan.trained_ids) :],
    )


def _tested(plan: Plan, fitted: Fitted) -> Fitted:
    """With the metrics on the test. The baselines count the events that the model has learnt."""
    split, test = plan.log_split, _test_of(plan, fitted)
    learnt = fitted.learnt_events()
    results = compare(fitted.scorer, learnt, None, test, _protocol(plan, fitted.filter_seen), plan.items)
    baselines = {name: fitted.metrics["baselines"][name] | parts for name, parts in results["baselines"].items()}
    completion = evaluate_completion(fitted, learnt, split.events, split.is_test_event())
    return dataclasses.replace(fitted, metrics={**fitted.metrics, **results, "baselines": baselines, **completion})


def _test_of(plan: Plan, fitted: Fitted) -> Holdout:
    return plan.log_split.test.recoded(positions_in(fitted.item_ids, plan.log_split.events.item_ids))


def _reweighted(plan: Plan, fitted: Fitted) -> Fitted:
    """With the bonus and the blend fitted anew on the test period, once the test is over.

    In validation, the items that were launched only in that period looked like dead stock, which understates new ones.
    """
    old, test = fitted.scorer, _test_of(plan, fitted)
    assert old.bonus is not None and old.weights_alone is not None
    new = BonusFit(old.with_weights(old.weights_alone), test).finished()
    assert new.bonus is not None
    new = new.with_weights(new.bonus.weights._replace(short_links=old.bonus.weights.short_links), new.weights_alone)
    scorer = with_blend(new, test, skips_seen(plan.settings, test))
    return dataclasses.replace(fitted, scorer=scorer, metrics=fitted.metrics | describe_bonus(scorer))


def _listed_until(fitted: Fitted, until: np.datetime64 | None, phases: Phases) -> Fitted:
    """With the items that have gone on sale since its catalogue was made."""
    if fitted.items is None or len(with_new_items(fitted.trained_ids, fitted.items, until)) == len(fitted.item_ids):
        return fitted
    with phases.timed("counts"):
        return relisted(fitted, until)


def _refitted(
    plan: Plan, fitted: Fitted, events: Interactions, title: str, phases: Phases, until: np.datetime64 | None = None
) -> Fitted:
    """After a short training on `events`, which include those that it has learnt.

    A network that added nothing to the lists on validation is not trained on.
    """
    unlearnt_share = (len(events) - fitted.learnt_counts.sum()) / len(plan.log_split.events)
    steps = share_of_training(fitted, min(max(2 * unlearnt_share, 0.1), 0.5)) if fitted.metrics["gain_step"] else 0
    with phases.timed("refit", has_own_bar=True):
        fitted, run = catch_up(plan.recipe, fitted, events, steps, title, phases.show_progress, until)
    refit_steps = fitted.metrics.get("refit_steps", 0) + run["steps"]
    return dataclasses.replace(fitted, metrics=fitted.metrics | {"refit_steps": refit_steps})


def _protocol(plan: Plan, filter_seen: bool) -> Protocol:
    return Protocol(
        cutoffs=plan.settings.cutoffs,
        filter_seen=filter_seen and not plan.split.keeps_seen(plan.settings.seen),
        forbids_seen=plan.settings.seen == "remove",
        all_users=plan.settings.all_users,
    )
