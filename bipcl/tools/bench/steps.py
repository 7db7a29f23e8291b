"""Races the whole training step, and the whole evaluation, against the plain model."""

import dataclasses
import time
from typing import Any

import torch

from bipcl_kernels.topk_scores import reference

from ...data.sequences import Sequences
from ...data.split import Split
from ...evaluation.metrics import evaluate
from ...models import MODELS
from ...models.base import Histories, LogShape, Model
from ...scoring.baselines import PopularRanker
from ...scoring.ranker import Ranking
from ...scoring.scorer import Scorer
from ...training.step import WARM_UP_STEPS, Step, make_step
from .measure import Work, describe_error, peak_process_bytes, race, seconds_of
from .rivals import PLAIN_MODELS, STATIC_MODELS, compile_step, rival_step, rivals_on


class PlainRanker(Scorer):
    """Scores the whole catalogue for 256 users at a time, as the paper's protocol is usually coded."""

    @torch.inference_mode()
    def rank(self, histories: Sequences, k: int, filter_seen: bool) -> Ranking:
        items, offsets, model = self._tensor(histories.items), self._tensor(histories.offsets), self.model
        lists = []
        for starts, stops in zip(offsets[:-1].split(256), offsets[1:].split(256), strict=True):
            users = model.user_vectors(Histories.ending_at(items, starts, stops, model.settings.max_history))
            lists.append(reference.topk_scores(users, model.item_vectors, k))
        scores, ranked = (torch.cat(parts).cpu().numpy() for parts in zip(*lists, strict=True))
        return scores, ranked


def bench_step(
    model_name: str, preset: str, name: str, split: Split, device: torch.device, seconds: float, compiled: bool = False
) -> dict[str, Any]:
    """Run it in a process of its own: the peak memory is the process's, read before the plain version exists."""
    n_items, fast_type = len(split.events.item_ids), MODELS[model_name]
    settings = fast_type.settings_type.of(fast_type.preset_for(preset, LogShape.of(split.train, n_items)))
    model = fast_type(n_items, settings).to(device)
    prepare_seconds = seconds_of(lambda: model.prepare(split.train), device)
    step = _warmed(make_step(model, split.train), WARM_UP_STEPS + 2)
    test_seconds = {"bipcl": _steady_seconds(_test_of(model, Scorer, split), device)}
    process_gib = peak_process_bytes() / 2**30

    def like_the_model(model_type: type[Model], precision: Any = "float32") -> Model:
        twin = model_type(n_items, dataclasses.replace(settings, precision=precision)).to(device)
        vars(twin).update(vars(model) | vars(twin))  # It shares what `prepare` has built.
        return twin

    plain = like_the_model(PLAIN_MODELS[model_name])
    steps: dict[str, Work] = {
        "bipcl": step,
        "bipcl float32": _warmed(make_step(like_the_model(fast_type), split.train), WARM_UP_STEPS + 2),
        "plain": _warmed(Step(plain, split.train), 1),
    }
    absent = {}
    if compiled:
        twin = make_step(like_the_model(fast_type, settings.precision), split.train)
        compile_step(twin)
        try:
            steps["bipcl compiled"] = _warmed(twin, WARM_UP_STEPS + 2)
        except Exception as error:
            absent["bipcl compiled"] = describe_error(error)
    for rival in rivals_on(device, compiled):
        try:
            steps[rival.name] = _warmed(rival_step(rival, like_the_model(STATIC_MODELS[model_name]), split.train), 1)
        except Exception as error:  # No compiler, no memory, no capture: each has its own error.
            absent[rival.name] = describe_error(error)
    step_ms = race(steps, device, seconds)
    test_seconds["plain"] = _steady_seconds(_test_of(plain, PlainRanker, split), device)
    return {
        "model": model_name,
        "preset": preset,
        "data": name,
        "items": n_items,
        "prepare_seconds": prepare_seconds,
        "dtype": str(step.dtype).removeprefix("torch."),
        "step_ms": step_ms,
        "absent": absent,
        "test_seconds": test_seconds,
        "process_gib": process_gib,
    }


def _warmed(step: Step, least: int) -> Step:
    """Fast steps get two seconds, in which oneDNN meets the usual token counts."""
    started, done = time.perf_counter(), 0
    while done < least or time.perf_counter() - started < 2:
        step().item()
        done += 1
    return step


def _test_of(model: Model, ranker_type: type[Scorer], split: Split) -> Work:
    ranker = ranker_type(model, PopularRanker.of(split.train, model.n_items))

    def test() -> None:
        model.eval().refresh()
        evaluate(ranker, split.test, model.n_items, filter_seen=False)
        model.train()

    return test


def _steady_seconds(work: Work, device: torch.device) -> float:
    """Long work runs once; short work is repeated."""
    first = seconds_of(work, device)
    return first if first > 5 else race({"work": work}, device, 1)["work"] / 1000
