"""The plain models' steps, in the strongest forms that a user could write without our ops."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bipcl_kernels.precision import has_fast_bfloat16

from ...data.sequences import Sequences
from ...models.base import Batch, Model
from ...models.bipcl.reference import PlainBipcl
from ...models.dsie.reference import PlainDsie
from ...training.step import WARM_UP_STEPS, GraphedStep, Objective, Step
from .sparse import hop


class StaticPlainBipcl(PlainBipcl):
    """With what compiling and capturing need: static shapes, and sparse products that wait for nothing."""

    @torch.compiler.disable  # The compiler takes no sparse tensors.
    def _whole_structure(self) -> Tensor:
        x: Tensor = self.embeddings
        with torch.autocast(x.device.type, enabled=False):
            for _ in range(self.settings.hops):
                x = hop(self.graph, x)
        return x

    def _distinct(self, targets: Tensor) -> tuple[Tensor, Tensor | None]:
        return targets, ~(targets[:, None] == targets).tril(-1).any(1)


PLAIN_MODELS: dict[str, type[Model]] = {"bipcl": PlainBipcl, "dsie": PlainDsie}
STATIC_MODELS: dict[str, type[Model]] = {"bipcl": StaticPlainBipcl, "dsie": PlainDsie}


class Rival(NamedTuple):
    compiled: bool
    captured: bool
    autocast: bool

    @property
    def name(self) -> str:
        forms = [form for form in ("compiled", "captured") if getattr(self, form)]
        return f"plain {' and '.join(forms)}{', bfloat16' if self.autocast else ''}"


def rivals_on(device: torch.device, compiled: bool) -> Iterator[Rival]:
    """All but the eager one."""
    is_gpu = device.type == "cuda"
    for compiles in [False] * is_gpu + [True] * compiled:
        for autocast in [False] + [True] * has_fast_bfloat16(device):
            yield Rival(compiles, is_gpu, autocast)


class _AutocastObjective(Objective):
    def forward(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        with torch.autocast(batch.targets.device.type, torch.bfloat16, cache_enabled=False):
            return super().forward(batch, dtype)


def rival_step(rival: Rival, model: Model, train: Sequences) -> Step:
    """Raises if it cannot be compiled or captured here."""
    step = (GraphedStep if rival.captured else Step)(model, train)
    objective: Any = (_AutocastObjective if rival.autocast else Objective)(model)
    step.objective = torch.compile(objective, dynamic=False) if rival.compiled else objective
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The step cannot be captured")
        for _ in range(WARM_UP_STEPS + 1 if rival.captured else 1):
            step()
    return step
