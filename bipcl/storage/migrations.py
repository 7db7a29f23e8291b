"""Brings models and checkpoints of earlier formats to today's. Each function goes on by one version."""

from typing import Any

import torch
from torch import Tensor

from .archive import Archive, with_prefix, without_prefix

# BIPCL's settings, with the values that give the behaviour from before they existed.
ADDED_IN_2 = {
    "links": 0,
    "prototype_scale": 0.1,
    "norm": "pre",
    "pooling": True,
    "fusion": "gate",
    "contrast_levels": "both",
    "augmentation": "noise",
    "augmented_share": 0.2,
}
ADDED_IN_3 = {"causal": False, "edges": 0, "own_row": 0.0}
ADDED_IN_4 = {"optimizer": "adamw"}
CUTOFFS_IN_2 = [20, 50]

HELD_OUT_IN_2 = {
    "last": "each user's last event",
    "time": "the log's last tenth",
    "users": "the last fifth of the events of users who were not learnt from",
    "given": "the last fifth of the events of users who were not learnt from",
    "new events": "each user's first new event",
}


def migrate_model(archive: Archive) -> Archive:
    steps = (_model_1_to_2, _model_2_to_3, _model_3_to_4, _model_4_to_5)
    for migrate in steps[archive.description["format_version"] - 1 :]:
        archive = migrate(archive)
    return archive


def migrate_checkpoint(archive: Archive) -> Archive:
    saved = archive.description
    steps = (_checkpoint_1_to_2, _checkpoint_2_to_3, _checkpoint_3_to_4, _checkpoint_4_to_5)
    for migrate in steps[saved["format_version"] - 1 :]:
        saved = migrate(saved)
    return Archive(saved, archive.tensors)


def _model_1_to_2(archive: Archive) -> Archive:
    saved = archive.description
    return Archive(saved | {"settings": _added_in_2(saved["model"]) | saved["settings"]}, archive.tensors)


def _model_2_to_3(archive: Archive) -> Archive:
    saved, metrics = archive.description, archive.description["metrics"]
    held_out = f"Held out for the test: {HELD_OUT_IN_2[metrics['split']]}."
    added = {
        "settings": _added_in_3(saved["model"], saved["settings"]) | {"cutoffs": CUTOFFS_IN_2} | saved["settings"],
        "metrics": metrics | {"cutoffs": CUTOFFS_IN_2, "held_out": held_out},
        "reading": {},
        "times": None,
        "catalogue_size": len(saved["item_ids"]),
        "number_types": {"user_ids": None, "item_ids": None},
        "item_names": [],
    }
    tensors = archive.tensors | {"events.removed_pairs": torch.zeros(0, dtype=torch.int64)}
    if saved["settings"]["links"]:
        tensors |= _bonus_2_to_3(without_prefix("bonus", tensors), saved["settings"]["max_history"])
    return Archive(saved | added, tensors)


def _model_3_to_4(archive: Archive) -> Archive:
    """Short histories had no weights of their own. `complete` is fitted when it is first needed."""
    tensors = dict(archive.tensors)
    if archive.description["settings"]["links"]:
        for group in ("weights", "weights_alone"):
            tensors[f"{group}.short_links"] = torch.zeros(tensors[f"{group}.links"].shape[1])
    settings = archive.description["settings"] | {"all_users": False} | ADDED_IN_4
    return Archive(archive.description | {"settings": settings, "completer": None, "whole": None}, tensors)


def _model_4_to_5(archive: Archive) -> Archive:
    """It has no text until it is given an item table."""
    saved = archive.description
    added: dict[str, Any] = {
        "settings": saved["settings"] | {"text": True, "blend": False},
        "items": None,
        "new_ids": [],
        "blend": None,
    }
    return Archive(saved | added, archive.tensors)


def _bonus_2_to_3(bonus: dict[str, Tensor], lags: int) -> dict[str, Tensor]:
    """It had only the walk's links and three weights. An event's share fell by 0.85, and the shares summed to 1."""
    (link, repeat, recent), (n_items, n_links) = bonus["weights"], bonus["targets"].shape
    walk, same, n_kinds = 3, 5, 6
    strengths = torch.zeros(n_items, n_kinds, 1 + n_links, dtype=torch.float16)
    strengths[:, walk, 1:], strengths[:, same, 0] = bonus["strengths"], 1
    targets = torch.cat([torch.arange(n_items, dtype=torch.int32)[:, None], bonus["targets"]], dim=1)
    shares, links = 0.85 ** torch.arange(lags), torch.zeros(lags, n_kinds)
    links[:, walk], links[:, same] = link * shares, recent * shares
    weights = {
        "links": links,
        "scales": 1 / shares.cumsum(0),
        "repeats": repeat * torch.eye(4)[0],
        "popularities": torch.zeros(5),
    }
    counts = {"targets": targets, "strengths": strengths, "popularities": torch.zeros(n_items, 5)}
    return with_prefix("counts", counts) | with_prefix("weights", weights) | with_prefix("weights_alone", weights)


def _checkpoint_1_to_2(saved: dict[str, Any]) -> dict[str, Any]:
    identity = saved["identity"]
    return saved | {"identity": _added_in_2(identity["model"]) | {"processes": 1} | identity}


def _checkpoint_2_to_3(saved: dict[str, Any]) -> dict[str, Any]:
    """The identity used to hold the settings too, and did not tell the user's from the preset's."""
    settings = _added_in_3(saved["identity"]["model"], saved["identity"]) | saved["identity"]
    names = ("model", "seed", "device", "processes", "data", "held_out")
    identity = {name: settings.pop(name) for name in names if name in settings}
    progress = saved["progress"]
    if settings["links"]:  # Its recalls included the bonus, so the network's alone would never be a gain on them.
        progress = progress | {"best_recall": -1.0, "gain_recall": -1.0}
    return saved | {"identity": identity, "settings": settings, "given": [], "progress": progress}


def _checkpoint_3_to_4(saved: dict[str, Any]) -> dict[str, Any]:
    return saved | {"settings": ADDED_IN_4 | saved["settings"]}


def _checkpoint_4_to_5(saved: dict[str, Any]) -> dict[str, Any]:
    """Its validations did not use the log's names."""
    return saved | {"settings": {"text": False} | saved["settings"]}


def _added_in_3(model: str, settings: dict[str, Any]) -> dict[str, Any]:
    shared = {"baskets": False, "lags": settings["max_history"], "repeats": settings["max_history"]}
    return shared | ADDED_IN_3 if model == "bipcl" else shared


def _added_in_2(model: str) -> dict[str, Any]:
    return ADDED_IN_2 if model == "bipcl" else {"links": ADDED_IN_2["links"]}
