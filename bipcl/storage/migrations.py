"""Brings models and checkpoints of earlier formats to today's. Each function goes on by one version."""

from typing import Any

import torch

from .archive import Archive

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
ADDED_IN_3 = {"baskets": False, "cutoffs": [20, 50]}
"""Settings, with the values that give the behaviour from before they existed."""

HELD_OUT_IN_2 = {
    "last": "each user's last event",
    "time": "the log's last tenth",
    "users": "the last fifth of the events of users who were not learnt from",
    "given": "the last fifth of the events of users who were not learnt from",
    "new events": "each user's first new event",
}


def migrate_model(archive: Archive) -> Archive:
    for migrate in (_model_1_to_2, _model_2_to_3)[archive.description["format_version"] - 1 :]:
        archive = migrate(archive)
    return archive


def migrate_checkpoint(archive: Archive) -> Archive:
    saved = archive.description
    for migrate in (_checkpoint_1_to_2, _checkpoint_2_to_3)[saved["format_version"] - 1 :]:
        saved = migrate(saved)
    return Archive(saved, archive.tensors)


def _model_1_to_2(archive: Archive) -> Archive:
    saved = archive.description
    return Archive(saved | {"settings": _added_in_2(saved["model"]) | saved["settings"]}, archive.tensors)


def _model_2_to_3(archive: Archive) -> Archive:
    saved, metrics = archive.description, archive.description["metrics"]
    held_out = f"Held out for the test: {HELD_OUT_IN_2[metrics['split']]}."
    added = {
        "settings": ADDED_IN_3 | saved["settings"],
        "metrics": metrics | {"cutoffs": ADDED_IN_3["cutoffs"], "held_out": held_out},
        "reading": {},
        "times": None,
        "catalogue_size": len(saved["item_ids"]),
        "number_types": {"user_ids": None, "item_ids": None},
        "item_names": [],
    }
    return Archive(saved | added, archive.tensors | {"events.removed_pairs": torch.zeros(0, dtype=torch.int64)})


def _checkpoint_1_to_2(saved: dict[str, Any]) -> dict[str, Any]:
    identity = saved["identity"]
    return saved | {"identity": _added_in_2(identity["model"]) | {"processes": 1} | identity}


def _checkpoint_2_to_3(saved: dict[str, Any]) -> dict[str, Any]:
    """The identity used to hold the settings too, and did not tell the user's from the preset's."""
    settings = {"baskets": ADDED_IN_3["baskets"]} | saved["identity"]
    names = ("model", "seed", "device", "processes", "data", "held_out")
    identity = {name: settings.pop(name) for name in names if name in settings}
    return saved | {"identity": identity, "settings": settings, "given": []}


def _added_in_2(model: str) -> dict[str, Any]:
    return ADDED_IN_2 if model == "bipcl" else {"links": ADDED_IN_2["links"]}
