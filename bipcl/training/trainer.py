"""The training loop: steps, a moving average of the weights, validation and early stopping."""

import copy
import math
import statistics
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from tqdm import tqdm

from ..data.sequences import Sequences
from ..errors import InputError
from ..models.base import Model
from .step import make_step

GPU_STEPS_PER_SYNC = 25


@dataclass
class Progress:
    steps: int = 0
    seconds: float = 0.0
    step_ms: float = 0.0
    best_step: int = 0
    best_recall: float = -1.0
    gain_step: int = 0
    gain_recall: float = -1.0
    """The last validation that was a clear gain, by `least_gain`. Patience counts from there."""
    curve: list[dict[str, float]] = field(default_factory=list)
    """One entry for each validation: step, seconds, loss and recall."""


class Trainer:
    """Trains `model`. Validation looks at a moving average of its weights, and the best of those is the result."""

    def __init__(self, model: Model, train: Sequences, validate: Callable[[Model], float]) -> None:
        self.settings, self.validate = model.settings, validate
        self.step = make_step(model, train)
        model.prepare(train)
        self.average = _twin_of(model).requires_grad_(False).eval()
        self.step_seconds: deque[float] = deque(maxlen=10_000)
        self.best_state: dict[str, torch.Tensor] = {}
        self.progress = Progress()

    def run(self, show_progress: bool) -> Model:
        progress = self.progress
        with tqdm(total=self._last_step(), desc="training", unit="step", disable=not show_progress, smoothing=0) as bar:
            while progress.steps < self._last_step():
                started = time.perf_counter()
                loss = self._train(min(self.settings.validate_every, self._last_step() - progress.steps), bar)
                recall = self._validate()
                progress.seconds += time.perf_counter() - started
                progress.curve.append(
                    {"step": progress.steps, "seconds": progress.seconds, "loss": loss, "recall": recall}
                )
                bar.total = self._last_step()
                bar.set_postfix_str(f"loss {loss:.4g}, valid recall@20 {recall:.4f} (best {progress.best_recall:.4f})")
        self.average.load_state_dict(self.best_state)
        return self.average

    def _last_step(self) -> int:
        """Where training ends unless validation improves again."""
        s = self.settings
        return min(s.max_steps, self.progress.gain_step + s.patience * s.validate_every)

    def _train(self, steps: int, bar: tqdm) -> float:
        """Returns the mean loss."""
        progress = self.progress
        weights, averages = (
            [p.detach() for p in self.step.model.parameters()],
            [p.detach() for p in self.average.parameters()],
        )
        burst = 1 if weights[0].is_cpu else GPU_STEPS_PER_SYNC
        total = 0.0
        for done in range(0, steps, burst):
            started, losses = time.perf_counter(), []
            for _ in range(min(burst, steps - done)):
                losses.append(self.step())
                progress.steps += 1
                decay = min(self.settings.averaging, progress.steps / (progress.steps + 9))
                torch._foreach_lerp_(averages, weights, 1 - decay)
            total += torch.stack(losses).sum().item()
            if not math.isfinite(total):
                raise InputError(f"The loss became {total} at step {progress.steps}. Try a lower learning_rate.")
            self.step_seconds.append((time.perf_counter() - started) / len(losses))
            bar.update(len(losses))
        progress.step_ms = 1000 * statistics.median(self.step_seconds)
        return total / steps

    def _validate(self) -> float:
        self.average.refresh()
        recall = self.validate(self.average)
        if recall > self.progress.best_recall:
            self.progress.best_recall, self.progress.best_step = recall, self.progress.steps
            self.best_state = copy.deepcopy(self.average.state_dict())
        if recall > self.progress.gain_recall * (1 + self.settings.least_gain):
            self.progress.gain_recall, self.progress.gain_step = recall, self.progress.steps
        return recall


def _twin_of(model: Model) -> Model:
    """A copy with weights and buffers of its own, which shares what `prepare` built."""
    shared = {id(value): value for name, value in vars(model).items() if not name.startswith("_")}
    return copy.deepcopy(model, shared)
