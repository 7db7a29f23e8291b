"""All that the user chooses about a run, apart from its data."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .. import distributed
from ..errors import InputError
from ..models import MODELS
from ..models.base import Model
from ..settings import Settings

RANK_SEED_STEP = 1_000_003


@dataclass(frozen=True)
class Recipe:
    model_name: str
    preset: str
    seed: int
    device: torch.device
    overrides: dict[str, Any]

    @property
    def model_type(self) -> type[Model]:
        return MODELS[self.model_name]

    def settings(self, n_items: int) -> Settings:
        return self.model_type.settings_type.of(self.model_type.preset(self.preset, n_items) | self.overrides)

    @contextlib.contextmanager
    def seeded(self) -> Iterator[None]:
        """The caller's random numbers go on afterwards as if nothing had been drawn."""
        seed = (self.seed + distributed.rank * RANK_SEED_STEP) % 2**63
        gpus = range(torch.cuda.device_count()) if self.device.type == "cuda" else []
        with torch.random.fork_rng(gpus), torch.enable_grad():
            torch.default_generator.manual_seed(seed)
            if self.device.type == "cuda":
                torch.cuda.manual_seed_all(seed)
            yield

    def new_model(self, settings: Settings, n_items: int) -> Model:
        if n_items < 2:
            raise InputError("The training events have fewer than two distinct items, so there is nothing to rank.")
        return self.model_type(n_items, settings).to(self.device)
