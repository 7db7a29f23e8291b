"""What training, evaluation and serving need from a model."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn

from ..data.sequences import Sequences
from ..settings import Settings
from .layout import LengthStatistics

PRESETS = ("default", "paper")
LINKS_FOR_TEXT = 96
LEAST_HIDDEN = 8
"""A layer with fewer inputs or outputs is a head, not a hidden one."""


class Histories(NamedTuple):
    items: Tensor
    """[B, T], newest first."""
    present: Tensor
    """[B, T]. True for the first one or more places of each row; the other places hold any valid item."""

    @classmethod
    def ending_at(cls, items: Tensor, starts: Tensor, stops: Tensor, width: int) -> "Histories":
        """The last `width` entries of each `items[start:stop]`, none of which is empty."""
        places = stops[:, None] - torch.arange(1, width + 1, device=items.device)
        return cls(items[places.clamp(min=0)].long(), places >= starts[:, None])

    def take(self, rows: slice) -> "Histories":
        return Histories(self.items[rows], self.present[rows])


class Batch(NamedTuple):
    histories: Histories
    targets: Tensor
    """[B]."""
    negatives: Tensor
    """[M], shared by the batch."""


class Windows(NamedTuple):
    """Runs of users' events, end to end, with a target for every event."""

    items: Tensor
    """[N], oldest first within a window."""
    offsets: Tensor
    """[W + 1]: window w is `items[offsets[w]:offsets[w + 1]]`, and at most `max_history` long. It may be empty."""
    targets: Tensor
    """[N]."""
    negatives: Tensor
    """[M], shared by the batch."""


class LogShape(NamedTuple):
    """What a preset may know of the training events."""

    items: int
    events: int
    history: float
    """The median, over events, of the number of their user's events."""
    targets: float
    """How many items validation asks for from one history, on average."""
    processes: int = 1
    """How many train together."""
    has_item_table: bool = False

    @classmethod
    def of(cls, train: Sequences, n_items: int, targets: float = 1.0) -> "LogShape":
        lengths = np.sort(train.lengths)
        return cls(
            n_items, len(train.items), float(lengths[np.searchsorted(lengths.cumsum(), len(train.items) / 2)]), targets
        )


class Model(nn.Module, ABC):
    """An item's score is `user_vectors(histories) · item_vectors[item]`."""

    settings_type: ClassVar[type[Settings]]
    item_weights: ClassVar[tuple[str, ...]]
    """The parameters with a row for each item."""
    ablations: ClassVar[dict[str, dict[str, Any]]] = {}
    """For `bipcl sweep --ablations`: the settings of each."""
    item_vectors: Tensor
    history_lengths: LengthStatistics | None = None
    """The trainer sets it, so that a model can pack its batches into a fixed capacity."""
    alike: csr_array | None = None
    """With text, it is set before `prepare`: [items, items], each item's most alike. A row sums to 1 or is empty."""

    def __init__(self, n_items: int, settings: Settings) -> None:
        super().__init__()
        self.n_items, self.settings = n_items, settings

    @classmethod
    def preset(cls, name: str, n_items: int) -> dict[str, Any]:
        """Where the named preset departs from the defaults of `settings_type`."""
        # A larger catalogue learns more slowly and costs more to rank.
        return {"validate_every": 200 * min(max(n_items // 20_000, 1), 5)}

    @classmethod
    def preset_for(cls, name: str, shape: LogShape) -> dict[str, Any]:
        """Override this where a preset depends on more than the number of items."""
        needs_bonus = name == "default" and shape.has_item_table  # Text reaches the score through it.
        return ({"links": LINKS_FOR_TEXT} if needs_bonus else {}) | cls.preset(name, shape.items)

    @property
    def learns_every_position(self) -> bool:
        """Whether `loss` takes `Windows` in place of a `Batch`."""
        return False

    def batch_bytes(self, length: int) -> int:
        """About how much memory a step's activations take, if no history is longer than this."""
        return (
            40 * self.settings.batch_size * (math.ceil(self.settings.negatives) + length) * self.item_vectors.shape[1]
        )

    def hidden_matrices(self) -> list[Tensor]:
        """The weights that Muon trains: those that map one vector of features to another."""
        linears = [module.weight for module in self.modules() if isinstance(module, nn.Linear)]
        tables = {self.get_parameter(name) for name in self.item_weights}
        return [weight for weight in linears if min(weight.shape) >= LEAST_HIDDEN and weight not in tables]

    def prepare(self, train: Sequences) -> None:
        """Builds, on the model's device, what `loss` and `refresh` need besides the weights. It is not saved."""

    @abstractmethod
    def loss(self, batch: Any, dtype: torch.dtype) -> Tensor:
        """The training loss of a `Batch`, with activations in `dtype`.

        On a GPU: static shapes, and no waiting for the device.

        With several processes, the batch is this process's share, and the processes' losses are averaged.
        """

    @abstractmethod
    def refresh(self) -> None:
        """Recomputes `item_vectors`, and any other buffer that follows from the weights."""

    @abstractmethod
    def user_vectors(self, histories: Histories) -> Tensor:
        """[B, d], from the buffers of the last `refresh`. Or [B, K, d]: an item then gets the best of K scores."""

    def intent_parts(self, histories: Histories) -> Tensor:
        """[B, intents, d]: what each intent adds to the user's vector, for `explain`."""
        return self.item_vectors.new_zeros(len(histories.items), 0, self.item_vectors.shape[1])

    def item_intent_vectors(self) -> Tensor:
        """[items, d]: each item's mix of intents, for `bipcl plot intents`."""
        return torch.zeros_like(self.item_vectors)
