"""What a run will do: its split and settings, and the checkpoint that it goes on from."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .. import distributed
from ..data.interactions import Interactions
from ..data.item_table import ItemTable, last_date, listed_by
from ..data.sources import events_of, load_split
from ..data.split import Split
from ..errors import InputError
from ..settings import Settings
from ..storage.run_folder import Checkpoint, RunFolder
from .listing import can_use_text, check_matches, with_new_items
from .memory import check_memory
from .recipe import Recipe

EXTENDABLE = {"max_steps", "patience", "refit", "cuda_graph", "cutoffs", "all_users", "blend"}
"""The settings that a resumed run may change, since the steps so far did not depend on them."""


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    settings: Settings
    log_split: Split
    """Of the whole log, as it was read."""
    split: Split
    """The same within validation's catalogue: `trained_ids`, and then the new items that the table has."""
    trained_ids: pd.Index
    items: ItemTable | None
    identity: dict[str, Any]
    checkpoint: Checkpoint | None

    @property
    def has_text(self) -> bool:
        return can_use_text(self.settings) and (self.items is not None or bool(self.split.events.item_names))

    @property
    def fixed_settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self.settings).items() if name not in EXTENDABLE}


def plan_run(
    recipe: Recipe, data: Interactions | Split, folder: RunFolder | None, items: ItemTable | None = None
) -> Plan:
    checkpoint = folder.checkpoint_to_resume() if folder else None
    if items is not None:
        check_matches(items, events_of(data))
        items = listed_by(items, events_of(data))
    plan = _plan(recipe, data, items, checkpoint)
    if not (folder and checkpoint):
        return plan
    began, now = checkpoint.identity | checkpoint.settings, plan.identity | plan.fixed_settings
    changed = [name for name, value in began.items() if now.get(name) != value]
    if changed and not folder.overwrite:
        causes = {"other data" if name in ("data", "held_out") else f"{name}={began[name]}" for name in changed}
        raise InputError(
            f"The run in {folder.path} cannot be resumed this way: it was started with {', '.join(sorted(causes))}."
        )
    return _plan(recipe, data, items, None) if changed else plan


def _plan(recipe: Recipe, data: Interactions | Split, items: ItemTable | None, checkpoint: Checkpoint | None) -> Plan:
    # Presets change between releases, so a run goes on with the values that its preset gave it.
    inherited = {}
    if checkpoint and checkpoint.identity["model"] == recipe.model_name:
        inherited = {name: value for name, value in checkpoint.settings.items() if name not in checkpoint.given}
    settings_for = functools.partial(
        dataclasses.replace(recipe, overrides=inherited | recipe.overrides).settings_for, has_items=items is not None
    )

    events = events_of(data)
    settings = settings_for(events)
    check_memory(recipe.model_type, settings, events, recipe.device)
    log_split = load_split(data, settings.split, settings.baskets)
    trained_ids, listed = log_split.trained_items(), items if can_use_text(settings) else None
    split = log_split.in_catalogue(
        with_new_items(trained_ids, listed, _end_of_validation(log_split)) if listed else trained_ids
    )
    identity = {
        "model": recipe.model_name,
        "preset": recipe.preset,
        "seed": recipe.seed,
        "device": recipe.device.type,
        "processes": distributed.world_size,
        "data": events.fingerprint(),
        "held_out": split.fingerprint(),
    }
    return Plan(recipe, settings_for(split), log_split, split, trained_ids, items, identity, checkpoint)


def _end_of_validation(split: Split) -> np.datetime64:
    return last_date(split.events.first(split.before_test.lengths))
