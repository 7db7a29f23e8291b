"""The training loop: steps, a moving average of the weights, validation and early stopping."""

import copy
import dataclasses
import math
import statistics
import time
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from .. import distributed
from ..data.sequences import Sequences
from ..errors import InputError
from ..models.base import Model
from ..progress import ProgressBar
from ..storage.archive import with_prefix, without_prefix
from .step import make_step

GPU_STEPS_PER_SYNC = 25
FRESH_LAG, TRAINED_LAG = 9, 2
"""Early on, the average's decay is steps / (steps + lag). It must soon forget random weights, but not trained ones."""


class DivergenceError(InputError):
    """The loss or the weights are no longer finite."""


@dataclass
class Progress:
    steps: int = 0
    train_seconds: float = 0.0
    validation_seconds: float = 0.0
    """The part of `train_seconds` that went to validation."""
    step_ms: float = 0.0
    best_step: int = 0
    best_recall: float = -1.0
    gain_step: int = 0
    gain_recall: float = -1.0
    """The last validation that was a clear gain, by `least_gain`. Patience counts from there.

    At step 0 stands the recall without the network, so `gain_step` stays 0 while the network adds nothing.
    """
    curve: list[dict[str, float]] = field(default_factory=list)
    """One entry for each validation: step, seconds and validation_seconds so far, loss, and the lists' recall."""


class Trainer:
    """Trains `model`. What comes out is `average`, a model with the moving average of its weights."""

    def __init__(self, model: Model, train: Sequences, show_progress: bool) -> None:
        self.settings, self.show_progress = model.settings, show_progress
        self.step = make_step(model, train)
        model.prepare(train)
        self.average = _twin_of(model).requires_grad_(False).eval()
        self.weights, self.averages = ([weight.detach() for weight in m.parameters()] for m in (model, self.average))
        self.best: list[Tensor] = []
        self.progress = Progress()
        self.step_seconds: deque[float] = deque(maxlen=10_000)

    def run(self, validate: Callable[[], float], after_validation: Callable[["Trainer"], None]) -> None:
        """Until `validate`, which scores `average`, stalls. Then `average` is the last that was about the best."""
        progress = self.progress
        with self._bar("training", self._last_step()) as bar:
            while progress.steps < self._last_step():
                started = time.perf_counter()
                try:
                    steps = min(self.settings.validate_every, self._last_step() - progress.steps)
                    loss = self._train(steps, FRESH_LAG, bar)
                except DivergenceError as error:
                    if not self.best:
                        raise
                    warnings.warn(f"{error} Keeping the model of step {progress.best_step}.", stacklevel=1)
                    break
                trained = time.perf_counter()
                self.average.refresh()
                recall = validate()
                progress.validation_seconds += time.perf_counter() - trained
                progress.train_seconds += time.perf_counter() - started
                self._record(loss, recall)
                status = f"loss {loss:.4g}, valid recall@20 {recall:.4f} (best {progress.best_recall:.4f})"
                bar.report(self._last_step(), status)
                after_validation(self)
        for average, best in zip(self.averages, self.best, strict=True):
            average.copy_(best)
        self.average.refresh()

    def run_for(self, steps: int, title: str) -> None:
        """A fixed number of steps from trained weights, without validation."""
        started = time.perf_counter()
        if steps:
            with self._bar(title, steps) as bar:
                self._train(steps, TRAINED_LAG, bar)
        self.average.refresh()
        self.progress.train_seconds = time.perf_counter() - started

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Everything that the next steps depend on."""
        states = distributed.all_gather(self._generator().get_state())
        tensors = {_generator_name(rank): state for rank, state in enumerate(states)}
        for name in ("weights", "averages", "best"):
            tensors |= {f"{name}.{number}": tensor for number, tensor in enumerate(getattr(self, name))}
        for number, moments in enumerate(self.step.optimizer.moments()):
            tensors |= with_prefix(f"optimizer.{number}", moments)
        return dataclasses.asdict(self.progress), tensors

    def restore(self, progress: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.progress = Progress(**progress)
        self.best = [torch.empty_like(weight) for weight in self.weights if self.progress.curve]
        for name in ("weights", "averages", "best"):
            for number, tensor in enumerate(getattr(self, name)):
                tensor.copy_(tensors[f"{name}.{number}"])
        self.step.optimizer.restore([without_prefix(f"optimizer.{at}", tensors) for at in range(len(self.weights))])
        self._generator().set_state(tensors[_generator_name(distributed.rank)])

    def _generator(self) -> torch.Generator:
        device = self.weights[0].device
        return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator

    def _bar(self, title: str, total: int) -> ProgressBar:
        return ProgressBar(title, "step", total, self.progress.steps, self.show_progress)

    def _last_step(self) -> int:
        """Where training ends unless validation improves again."""
        s = self.settings
        return min(s.max_steps, self.progress.gain_step + s.patience * s.validate_every)

    def _train(self, steps: int, lag: int, bar: ProgressBar) -> float:
        """Returns the mean loss."""
        progress, total = self.progress, 0.0
        burst = 1 if self.weights[0].is_cpu else GPU_STEPS_PER_SYNC
        for done in range(0, steps, burst):
            started, losses = time.perf_counter(), []
            for _ in range(min(burst, steps - done)):
                losses.append(self.step())
                progress.steps += 1
                decay = min(self.settings.averaging, progress.steps / (progress.steps + lag))
                get_ema_multi_avg_fn(decay)(self.averages, self.weights, None)
            total += distributed.mean(torch.stack(losses).sum()).item()
            if not math.isfinite(total):
                break
            self.step_seconds.append((time.perf_counter() - started) / len(losses))
            bar.advance(len(losses))
        if not math.isfinite(total + sum(average.sum().item() for average in self.averages)):
            raise DivergenceError(f"Training diverged at step {progress.steps}. Try a lower learning_rate.")
        progress.step_ms = 1000 * statistics.median(self.step_seconds)
        return total / steps

    def _record(self, loss: float, recall: float) -> None:
        progress = self.progress
        times = {"seconds": progress.train_seconds, "validation_seconds": progress.validation_seconds}
        progress.curve.append({"step": progress.steps, **times, "loss": loss, "recall": recall})
        # Within the noise of validation, the weights that have trained longer are the better guess.
        if recall * (1 + self.settings.least_gain) > progress.best_recall:
            progress.best_recall, progress.best_step = max(recall, progress.best_recall), progress.steps
            self.best = []  # The old copy goes first.
            self.best = [average.clone() for average in self.averages]
        if recall > progress.gain_recall * (1 + self.settings.least_gain):
            progress.gain_recall, progress.gain_step = recall, progress.steps


def _generator_name(rank: int) -> str:
    return f"generator.{rank}" if rank else "generator"


def _twin_of(model: Model) -> Model:
    """A copy with weights of its own. It shares what `prepare` built, and the buffers, which only it refreshes."""
    prepared = [value for name, value in vars(model).items() if not name.startswith("_")]
    return copy.deepcopy(model, {id(value): value for value in (*prepared, *model.buffers())})
