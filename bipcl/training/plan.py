"""What a run will do: its split and settings, and the checkpoint that it goes on from."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from .. import distributed
from ..data.interactions import Interactions
from ..data.sources import events_of, load_split
from ..data.split import Split
from ..errors import InputError
from ..settings import Settings
from ..storage.run_folder import Checkpoint, RunFolder
from .memory import check_memory
from .recipe import Recipe

EXTENDABLE = {"max_steps", "patience", "refit", "cuda_graph", "cutoffs", "all_users"}
"""The settings that a resumed run may change, since the steps so far did not depend on them."""


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    settings: Settings
    log_split: Split
    """Of the whole log, as it was read."""
    split: Split
    """The same within the catalogue of the training items."""
    identity: dict[str, Any]
    checkpoint: Checkpoint | None

    @property
    def fixed_settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self.settings).items() if name not in EXTENDABLE}


def plan_run(recipe: Recipe, data: Interactions | Split, folder: RunFolder | None) -> Plan:
    checkpoint = folder.checkpoint_to_resume() if folder else None
    plan = _plan(recipe, data, checkpoint)
    if not (folder and checkpoint):
        return plan
    began, now = checkpoint.identity | checkpoint.settings, plan.identity | plan.fixed_settings
    changed = [name for name, value in began.items() if now.get(name) != value]
    if changed and not folder.overwrite:
        causes = {"other data" if name in ("data", "held_out") else f"{name}={began[name]}" for name in changed}
        raise InputError(
            f"The run in {folder.path} cannot be resumed this way: it was started with {', '.join(sorted(causes))}."
        )
    return _plan(recipe, data, None) if changed else plan


def _plan(recipe: Recipe, data: Interactions | Split, checkpoint: Checkpoint | None) -> Plan:
    # Presets change between releases, so a run goes on with the values that its preset gave it.
    inherited = {}
    if checkpoint and checkpoint.identity["model"] == recipe.model_name:
        inherited = {name: value for name, value in checkpoint.settings.items() if name not in checkpoint.given}
    settings_for = dataclasses.replace(recipe, overrides=inherited | recipe.overrides).settings_for

    events = events_of(data)
    settings = settings_for(events)
    check_memory(recipe.model_type, settings, events, recipe.device)
    log_split = load_split(data, settings.split, settings.baskets)
    split = log_split.in_catalogue(log_split.trained_items())
    identity = {
        "model": recipe.model_name,
        "preset": recipe.preset,
        "seed": recipe.seed,
        "device": recipe.device.type,
        "processes": distributed.world_size,
        "data": events.fingerprint(),
        "held_out": split.fingerprint(),
    }
    return Plan(recipe, settings_for(split), log_split, split, identity, checkpoint)
