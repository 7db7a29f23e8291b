"""Saves and loads a fitted model."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from ..data.interactions import Interactions
from ..data.item_table import ItemTable
from ..data.sequences import Sequences
from ..data.times import Times
from ..errors import unknown_name
from ..models import MODELS
from ..models.base import Model
from ..scoring.baselines import PopularRanker
from ..scoring.blend import Blend, Layers
from ..scoring.bonus import Bonus, Weights
from ..scoring.completer import Completer, basket_scorer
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
        """Resuming the run that this model came from would undo an update or an erasure."""
        if fitted.metrics.keys() & {"update", "forgotten"}:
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
    scorer, completer = fitted.scorer, fitted.completer
    log = _log_to_archive(fitted.events)
    whole = _log_to_archive(fitted.events.whole) if fitted.events.whole else None
    table = None if fitted.items is None else _table_to_archive(fitted.items)
    description = {
        "model": fitted.model_name,
        "preset": fitted.preset,
        "seed": fitted.seed,
        "settings": dataclasses.asdict(fitted.settings),
        "filter_seen": fitted.filter_seen,
        "metrics": fitted.metrics,
        "catalogue_size": scorer.model.n_items,
        "completer": completer and {"by_baskets": completer.by_baskets, "most_share": completer.most_share},
        "whole": whole and whole.description,
        "items": table and table.description,
        "new_ids": fitted.new_ids.tolist(),
        "blend": scorer.blend and {"skips_seen": scorer.blend.skips_seen},
        **log.description,
    }
    arrays = {
        "popularity": scorer.popular.counts,
        "learnt": fitted.learnt_counts,
        "removed_pairs": fitted.removed_pairs,
    }
    parts = {
        "events": log.tensors | {name: torch.as_tensor(array) for name, array in arrays.items()},
        "whole": whole.tensors if whole else {},
        "items": table.tensors if table else {},
        "model": scorer.model.state_dict(),
        "text": scorer.text._asdict() if scorer.text else {},
        "blend": scorer.blend.layers._asdict() if scorer.blend else {},
    }
    if scorer.bonus and scorer.weights_alone:
        parts["counts"] = scorer.bonus.counts._asdict()
        parts["weights"] = scorer.bonus.weights._asdict()
        parts["weights_alone"] = scorer.weights_alone._asdict()
    if completer and completer.page.bonus and completer.cart.bonus:
        parts["page_weights"] = completer.page.bonus.weights._asdict()
        parts["cart_weights"] = completer.cart.bonus.weights._asdict()
        parts["basket_counts"] = completer.cart.bonus.counts._asdict() if completer.by_baskets else {}
    if completer and completer.page.penalties is not None:
        parts["page"] = {"penalties": completer.page.penalties}
    return Archive(description, {key: x for name, part in parts.items() for key, x in with_prefix(name, part).items()})


def _from_archive(archive: Archive, device: torch.device) -> Fitted:
    saved, tensors = archive
    if saved["model"] not in MODELS:
        raise unknown_name("model", saved["model"], MODELS)
    model_type = MODELS[saved["model"]]
    with torch.random.fork_rng([]):
        model = model_type(saved["catalogue_size"], model_type.settings_type.of(saved["settings"]))
    model.load_state_dict(without_prefix("model", tensors))
    model.requires_grad_(False).eval().to(device)
    scorer, completer = _scorers(model, saved, tensors)
    events = _log_from_archive(Archive(saved, without_prefix("events", tensors)))
    whole = saved["whole"] and _log_from_archive(Archive(saved["whole"], without_prefix("whole", tensors)))
    return Fitted(
        model_name=saved["model"],
        preset=saved["preset"],
        seed=saved["seed"],
        scorer=scorer,
        completer=completer,
        events=dataclasses.replace(events, whole=whole),
        learnt_counts=tensors["events.learnt"].numpy(),
        filter_seen=saved["filter_seen"],
        metrics=saved["metrics"],
        removed_pairs=tensors["events.removed_pairs"].numpy(),
        items=saved["items"] and _table_from_archive(Archive(saved["items"], without_prefix("items", tensors))),
        new_ids=pd.Index(saved["new_ids"]),
    )


def _scorers(model: Model, saved: dict[str, Any], tensors: dict[str, torch.Tensor]) -> tuple[Scorer, Completer | None]:
    """Those of `recommend` and of `complete`."""

    def part(name: str) -> dict[str, torch.Tensor]:
        return {key: tensor.to(model.item_vectors.device) for key, tensor in without_prefix(name, tensors).items()}

    scorer = Scorer(model, PopularRanker(tensors["events.popularity"].numpy()))
    if model.settings.links:
        text = Counts(**text_part) if (text_part := part("text")) else None
        bonus = Bonus(Counts(**part("counts")), Weights(**part("weights")), model.settings, text)
        scorer = Scorer(model, scorer.popular, bonus, Weights(**part("weights_alone")))
    blended = dataclasses.replace(scorer, blend=saved["blend"] and Blend(Layers(**part("blend")), **saved["blend"]))
    if (completer := saved["completer"]) is None:
        return blended, None
    page = cart = basket_scorer(scorer, Counts(**part("basket_counts"))) if completer["by_baskets"] else scorer
    if cart.bonus:
        page, cart = (cart.with_weights(Weights(**part(name))) for name in ("page_weights", "cart_weights"))
    page = dataclasses.replace(page, penalties=part("page").get("penalties"))
    return blended, Completer(page, cart, completer["most_share"])


def _log_to_archive(events: Interactions) -> Archive:
    item_ids = events.item_ids.tolist()
    description = {
        "reading": events.reading,
        "times": events.times and ("dates" if events.times.are_dates else "numbers"),
        "number_types": {"user_ids": _number_type(events.user_ids), "item_ids": _number_type(events.item_ids)},
        "item_ids": item_ids,
        "user_ids": events.user_ids.tolist(),
        "item_names": [events.item_names.get(item, "") for item in item_ids] if events.item_names else [],
    }
    arrays = {"items": events.sequences.items, "offsets": events.sequences.offsets}
    if events.times:
        arrays["times"] = events.times.keys
    return Archive(description, {name: torch.as_tensor(array) for name, array in arrays.items()})


def _log_from_archive(archive: Archive) -> Interactions:
    saved, tensors = archive
    user_ids, item_ids = (pd.Index(saved[name], saved["number_types"][name]) for name in ("user_ids", "item_ids"))
    return Interactions(
        user_ids=user_ids,
        item_ids=item_ids,
        sequences=Sequences(tensors["items"].numpy(), tensors["offsets"].numpy()),
        times=saved["times"] and Times(tensors["times"].numpy(), are_dates=saved["times"] == "dates"),
        reading=saved["reading"],
        item_names={item: name for item, name in zip(saved["item_ids"], saved["item_names"], strict=False) if name},
    )


def _table_to_archive(table: ItemTable) -> Archive:
    """Its cells are the bytes of an Arrow file."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.cells.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table.cells)
    ids = {"ids": table.ids.tolist(), "number_type": _number_type(table.ids)}
    arrays = {"cells": np.array(sink.getvalue()).view(np.uint8), "listed": table.listed.view(np.int64)}
    tensors = {name: torch.as_tensor(array) for name, array in arrays.items()}
    return Archive(ids | {"roles": table.roles, "reading": table.reading}, tensors)


def _table_from_archive(archive: Archive) -> ItemTable:
    saved, tensors = archive
    return ItemTable(
        ids=pd.Index(saved["ids"], saved["number_type"]),
        cells=pa.ipc.open_file(pa.py_buffer(tensors["cells"].numpy())).read_all(),
        roles=saved["roles"],
        listed=tensors["listed"].numpy().view("datetime64[us]"),
        reading=saved["reading"],
    )


def _number_type(ids: pd.Index) -> str | None:
    return str(ids.dtype) if ids.dtype.kind in "iuf" else None
