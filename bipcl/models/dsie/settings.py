"""DSIE's settings and presets."""

from dataclasses import dataclass
from typing import Any, Literal

from ...settings import Settings, bounded


@dataclass(frozen=True)
class DsieSettings(Settings):
    dim: int = bounded(128, 1)
    layers: int = bounded(3, 1)
    interests: int = bounded(3, 1)
    global_scale: bool = True
    preference: Literal["positions", "heads"] = "positions"
    agreement: Literal["dot", "cosine"] = "dot"
    agreement_temperature: float = bounded(0.1, 1e-3)
    dropout: float = bounded(0.0, 0, 1)
    cosine: bool = False
    temperature: float = bounded(1.0, 1e-3)
    covariance_weight: float = bounded(0.4)
    contrast_weight: float = bounded(0.1)


PRESETS: dict[str, dict[str, Any]] = {
    "paper": {"batch_size": 128, "learning_rate": 0.001, "patience": 20},
    "default": {
        "dim": 64,
        "agreement": "cosine",
        "agreement_temperature": 0.3,
        "dropout": 0.4,
        "cosine": True,
        "temperature": 0.13,
        "links": 128,
        "batch_size": 1024,
        "negatives": 2,
        "learning_rate": 0.01,
        "weight_decay": 0.1,
        "averaging": 0.997,
        "patience": 8,  # This network goes on learning long after its first gains.
        "least_gain": 0.005,
    },
}
