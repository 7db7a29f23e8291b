"""BIPCL's settings and presets."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from ...errors import InputError
from ...settings import Settings, bounded
from ..base import LogShape


@dataclass(frozen=True)
class BipclSettings(Settings):
    dim: int = bounded(64, 1)
    causal: bool = False
    window: int = bounded(5, 1)
    edges: int = bounded(0)
    hops: int = bounded(2)
    own_row: float = bounded(0.0)
    intents: int = bounded(256, 1)
    prototype_scale: float = bounded(0.1)
    blocks: int = bounded(1)
    heads: int = bounded(4, 1)
    feed_forward: int = bounded(256, 1)
    norm: Literal["pre", "post"] = "pre"
    dropout: float = bounded(0.2, 0, 1)
    pooling: bool = True
    fusion: Literal["gate", "sum", "none"] = "gate"
    cosine: bool = False
    temperature: float = bounded(1.0, 1e-3)
    contrast_weight: float = bounded(50.0)
    contrast_temperature: float = bounded(0.2, 1e-3)
    contrast_batch: int = bounded(256, 1)
    contrast_levels: Literal["both", "final", "intent"] = "both"
    augmentation: Literal["noise", "graph", "sequence"] = "noise"
    epsilon: float = bounded(0.1)
    augmented_share: float = bounded(0.2, 0, 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dim % self.heads:
            raise InputError(f"The setting dim ({self.dim}) must be a multiple of heads ({self.heads}).")
        if self.fusion == "none" and self.contrast_levels == "intent":
            raise InputError("With fusion=none there are no intents, so contrast_levels cannot be intent.")


PAPER_SETTINGS: dict[int, dict[str, Any]] = {
    12_101: {"window": 3},  # Beauty
    14_142: {},  # Yelp
    81_635: {"blocks": 2, "intents": 512},  # RetailRocket
    174_605: {"blocks": 2, "intents": 512},  # Gowalla
    367_982: {"blocks": 2, "intents": 512, "negatives": 50},  # Amazon Books
}
"""What the paper sets for each of its data sets, by number of items."""


def default_settings(shape: LogShape) -> dict[str, Any]:
    return {
        "causal": True,
        "links": 128,
        "cosine": True,
        "temperature": 0.1,
        "horizon": 5 if shape.targets > 1.25 else 1,
        "max_history": 32,
        "batch_size": 2048,
        "negatives": 0.5,
        "intents": 64,
        "feed_forward": 64,
        "dropout": 0.3,
        "edges": 64,
        "contrast_weight": 10.0,
        "contrast_batch": 64,
        "weight_decay": 0.1,
        "validate_every": 100,
        "patience": 3,
        "least_gain": 0.01,
    }


def paper_settings(n_items: int) -> dict[str, Any]:
    """Those of the paper's data set that is nearest in size."""
    nearest = min(PAPER_SETTINGS, key=lambda size: abs(math.log(size / n_items)))
    return {"norm": "post", "prototype_scale": 0.5} | PAPER_SETTINGS[nearest]
