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


DEFAULT_SETTINGS = {
    "causal": True,
    "edges": 32,
    "intents": 64,
    "feed_forward": 64,
    "dropout": 0.3,
    "cosine": True,
    "temperature": 0.1,
    "contrast_weight": 10.0,
    "contrast_batch": 64,
    "optimizer": "muon",
    "learning_rate": 0.02,
    "weight_decay": 0.1,
    "averaging": 0.997,
    "patience": 2,
    "least_gain": 0.01,
}
"""For a sparse log, in which an item must borrow from its neighbours."""

OWN_ROW_EVENTS, DENSE_EVENTS = 40, 100
"""From so many events an item on average, items get a row of their own, and then DENSE_SETTINGS hold."""

DENSE_SETTINGS = {
    "dim": 128,
    "hops": 1,
    "blocks": 2,
    "feed_forward": 256,
    "dropout": 0.2,
    "pooling": False,
    "temperature": 0.05,
    "learning_rate": 0.005,
}
LEAST_DENSE_LOG = 200_000
"""Fewer events do not pay for the larger network."""
BATCH_UNIT = 128
"""Each process's share of a batch is whole rows of the longest `max_history`."""
LEAST_EPOCH_STEPS = 400
"""The batch grows with the processes while an epoch keeps so many steps. Past that, a larger batch saves hardly any."""


def default_settings(shape: LogShape) -> dict[str, Any]:
    density = shape.events / shape.items
    is_dense = density >= DENSE_EVENTS and shape.events >= LEAST_DENSE_LOG
    batch_size = _batch_size(shape)
    round_steps = shape.events // batch_size // (1 if is_dense else 2)  # A dense log is learnt over many more epochs.
    n_negatives = min(2048 if shape.items > 30_000 else 1024, 4 * shape.items)
    derived = {
        "max_history": min(max(2 ** math.ceil(math.log2(shape.history)), 32), 128),
        "batch_size": batch_size,
        "negatives": round(max(n_negatives / batch_size, 0.01), 3),
        "horizon": 5 if shape.targets > 1.25 else 1,
        "links": 256 if shape.items <= 30_000 else 96 if shape.items <= 500_000 else 48,
        "own_row": 100.0 if density >= OWN_ROW_EVENTS else 0.0,
        "validate_every": min(max(round(round_steps, -2), 200), 1000),
    }
    return DEFAULT_SETTINGS | (DENSE_SETTINGS if is_dense else {}) | derived


def _batch_size(shape: LogShape) -> int:
    # A step pays for the whole graph and table. With a batch in proportion to those, a pass costs what its events do.
    alone = min(max(shape.items // 16, 2048), 32_768, max(shape.events // 8, 256))
    together = max(alone, min(alone * shape.processes, shape.events // LEAST_EPOCH_STEPS))
    unit = BATCH_UNIT * shape.processes
    return max(together // unit, 1) * unit


def paper_settings(n_items: int) -> dict[str, Any]:
    """Those of the paper's data set that is nearest in size."""
    nearest = min(PAPER_SETTINGS, key=lambda size: abs(math.log(size / n_items)))
    return {"norm": "post", "prototype_scale": 0.5} | PAPER_SETTINGS[nearest]
