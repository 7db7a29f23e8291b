"""The plain models' steps, in the strongest forms that a user could write without our ops."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from bipcl_kernels.intent_fusion.reference import intent_fusion
from bipcl_kernels.precision import has_fast_bfloat16

from ...data.sequences import Sequences
from ...models.base import Batch, Model, Windows
from ...models.bipcl.reference import PlainBipcl
from ...models.dsie.reference import PlainDsie
from ...training.step import WARM_UP_STEPS, GraphedStep, Objective, Step
from ...training.windows import WindowSampler
from .sparse import hop


class RowsPlainBipcl(PlainBipcl):
    """The causal form encodes each row of windows once, under a mask. The reference encodes each position's history."""

    def _users(self, structure: Tensor, batch: Batch | Windows, count: int) -> tuple[Tensor, Tensor]:
        if not isinstance(batch, Windows):
            return super()._users(structure, batch, count)
        count, length = min(count, len(batch.items)), self.settings.max_history
        tokens = (
            torch.arange(count + -count % length, device=structure.device).view(-1, length).flip(1)
        )  # Newest first.
        owners = torch.searchsorted(batch.offsets, tokens, right=True)
        is_key = (owners[:, :, None] == owners[:, None]).triu()
        states = self._transformer(structure[batch.items[tokens % len(batch.items)]], is_key)
        if self.settings.pooling:
            states = states / 2 + is_key.to(states.dtype) @ states / is_key.sum(2, keepdim=True) / 2
        return intent_fusion(states.flip(1).flatten(0, 1)[:count], *self.user_intents.parameters())


class StaticPlainBipcl(RowsPlainBipcl):
    """With what compiling and capturing need: static shapes, and sparse products that wait for nothing."""

    @torch.compiler.disable  # The compiler takes no sparse tensors.
    def _whole_structure(self) -> Tensor:
        x: Tensor = self.embeddings
        with torch.autocast(x.device.type, enabled=False):
            for _ in range(self.settings.hops):
                x = hop(self.graph, x)
        return x if self.own_shares is None else x + self.own_shares * self.embeddings

    def _distinct(self, targets: Tensor) -> tuple[Tensor, Tensor | None]:
        return targets, ~(targets[:, None] == targets).tril(-1).any(1)


PLAIN_MODELS: dict[str, type[Model]] = {"bipcl": RowsPlainBipcl, "dsie": PlainDsie}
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


def compile_step(step: Step) -> None:
    """A batch's shapes stay fixed, as on a GPU. Otherwise the compiler would give up after a few."""
    if isinstance(step.sampler, WindowSampler):
        step.sampler.keeps_shapes = True
    step.objective = torch.compile(step.objective, dynamic=False)


def rival_step(rival: Rival, model: Model, train: Sequences) -> Step:
    """Raises if it cannot be compiled or captured here."""
    step = (GraphedStep if rival.captured else Step)(model, train)
    step.objective = (_AutocastObjective if rival.autocast else Objective)(model)
    if rival.compiled:
        compile_step(step)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The step cannot be captured")
        for _ in range(WARM_UP_STEPS + 1 if rival.captured else 1):
            step()
    return step
