"""Saves and loads a fitted model."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from ..data.interactions import Interactions
from ..data.sequences import Sequences
from ..data.times import Times
from ..errors import unknown_name
from ..models import MODELS
from ..models.base import Model
from ..scoring.baselines import PopularRanker
from ..scoring.bonus import Bonus, Weights
from ..scoring.counts import Counts
from ..scoring.fitted import Fitted
from ..scoring.scorer import Scorer
from .archive import Archive, damaged, delete_archive, read_archive, with_prefix, without_prefix, write_archive
from .files import locked
from .migrations import migrate_model
from .run_folder import CHECKPOINT, METRICS, REPORT

SAVE_PATIENCE = 60
"""Seconds that a save waits for another writer."""


def save_model(folder: Path, fitted: Fitted, report: str) -> None:
    def forget_replaced_run() -> None:
        """Resuming the run that an update came from would undo the update."""
        if "update" in fitted.metrics:
            delete_archive(folder / CHECKPOINT)

    archive, companions = _to_archive(fitted), {METRICS: json.dumps(fitted.metrics, indent=2), REPORT: report}
    with locked(folder, SAVE_PATIENCE):
        write_archive(folder, archive, companions, before_commit=forget_replaced_run)


def load_model(folder: Path, device: torch.device) -> Fitted:
    archive = read_archive(folder)
    try:
        return _from_archive(migrate_model(archive), device)
    except torch.OutOfMemoryError:
        raise
    except (KeyError, TypeError, RuntimeError) as error:
        raise damaged(folder, error) from error


def _to_archive(fitted: Fitted) -> Archive:
    events, scorer = fitted.events, fitted.scorer
    description = {
        "model": fitted.model_name,
        "preset": fitted.preset,
        "seed": fitted.seed,
        "settings": dataclasses.asdict(fitted.settings),
        "filter_seen": fitted.filter_seen,
        "metrics": fitted.metrics,
        "reading": events.reading,
        "times": events.times and ("dates" if events.times.are_dates else "numbers"),
        "catalogue_size": scorer.model.n_items,
        "number_types": {"user_ids": _number_type(events.user_ids), "item_ids": _number_type(events.item_ids)},
        "item_ids": events.item_ids.tolist(),
        "user_ids": events.user_ids.tolist(),
        "item_names": [] if fitted.item_names is None else fitted.item_names.tolist(),
    }
    arrays = {
        "popularity": scorer.popular.counts,
        "items": events.sequences.items,
        "offsets": events.sequences.offsets,
        "learnt": fitted.learnt_counts,
        "removed_pairs": fitted.removed_pairs,
    }
    if events.times:
        arrays["times"] = events.times.keys
    tensors = with_prefix("events", {name: torch.as_tensor(array) for name, array in arrays.items()})
    tensors |= with_prefix("model", scorer.model.state_dict())
    if scorer.bonus and scorer.weights_alone:
        tensors |= with_prefix("counts", scorer.bonus.counts._asdict())
        tensors |= with_prefix("weights", scorer.bonus.weights._asdict())
        tensors |= with_prefix("weights_alone", scorer.weights_alone._asdict())
    return Archive(description, tensors)


def _from_archive(archive: Archive, device: torch.device) -> Fitted:
    saved, tensors = archive
    if saved["model"] not in MODELS:
        raise unknown_name("model", saved["model"], MODELS)
    model_type = MODELS[saved["model"]]
    with torch.random.fork_rng([]):
        model = model_type(saved["catalogue_size"], model_type.settings_type.of(saved["settings"]))
    model.load_state_dict(without_prefix("model", tensors))
    model.requires_grad_(False).eval().to(device)
    arrays = {name: tensor.numpy() for name, tensor in without_prefix("events", tensors).items()}
    return Fitted(
        model_name=saved["model"],
        preset=saved["preset"],
        seed=saved["seed"],
        scorer=_scorer(model, tensors),
        events=_events(saved, arrays),
        learnt_counts=arrays["learnt"],
        filter_seen=saved["filter_seen"],
        metrics=saved["metrics"],
        removed_pairs=arrays["removed_pairs"],
    )


def _scorer(model: Model, tensors: dict[str, torch.Tensor]) -> Scorer:
    def part(name: str) -> dict[str, torch.Tensor]:
        return {key: tensor.to(model.item_vectors.device) for key, tensor in without_prefix(name, tensors).items()}

    popular = PopularRanker(tensors["events.popularity"].numpy())
    if not model.settings.links:
        return Scorer(model, popular)
    bonus = Bonus(Counts(**part("counts")), Weights(**part("weights")), model.settings)
    return Scorer(model, popular, bonus, Weights(**part("weights_alone")))


def _events(saved: dict[str, Any], arrays: dict[str, Any]) -> Interactions:
    user_ids, item_ids = (pd.Index(saved[name], saved["number_types"][name]) for name in ("user_ids", "item_ids"))
    return Interactions(
        user_ids=user_ids,
        item_ids=item_ids,
        sequences=Sequences(arrays["items"], arrays["offsets"]),
        times=saved["times"] and Times(arrays["times"], are_dates=saved["times"] == "dates"),
        reading=saved["reading"],
        item_names={item: name for item, name in zip(saved["item_ids"], saved["item_names"], strict=False) if name},
    )


def _number_type(ids: pd.Index) -> str | None:
    return str(ids.dtype) if ids.dtype.kind in "iuf" else None
