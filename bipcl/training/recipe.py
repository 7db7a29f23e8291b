"""All that the user chooses about a run, apart from its data."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .. import distributed
from ..data.interactions import Interactions
from ..data.split import Split
from ..errors import InputError
from ..models import MODELS
from ..models.base import LogShape, Model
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

    def settings_for(self, data: Interactions | Split, has_items: bool = False) -> Settings:
        """A preset sees a split's training events. Before there is a split, it sees the whole log."""
        if isinstance(data, Interactions):
            shape = LogShape.of(data.sequences, len(data.item_ids))
        else:
            shape = LogShape.of(data.train, len(data.trained_items()), float(data.valid.target_counts.mean()))
        shape = shape._replace(processes=distributed.world_size, has_item_table=has_items)
        return self.model_type.settings_type.of(self.model_type.preset_for(self.preset, shape) | self.overrides)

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
