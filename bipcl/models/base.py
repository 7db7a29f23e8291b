"""What training, evaluation and serving need from a model."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ..data.sequences import Sequences
from ..settings import Settings

PRESETS = ("default", "paper")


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


class Model(nn.Module, ABC):
    """An item's score is `user_vectors(histories) · item_vectors[item]`."""

    settings_type: ClassVar[type[Settings]]
    item_weights: ClassVar[tuple[str, ...]]
    """The parameters with a row for each item."""
    ablations: ClassVar[dict[str, dict[str, Any]]] = {}
    """For `bipcl sweep --ablations`: the settings of each."""
    item_vectors: Tensor

    def __init__(self, n_items: int, settings: Settings) -> None:
        super().__init__()
        self.n_items, self.settings = n_items, settings

    @classmethod
    @abstractmethod
    def preset(cls, name: str, n_items: int) -> dict[str, Any]:
        """Where the named preset departs from the defaults of `settings_type`."""

    @abstractmethod
    def prepare(self, train: Sequences) -> None:
        """Builds, on the model's device, what `loss` and `refresh` need besides the weights. It is not saved."""

    @abstractmethod
    def loss(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        """The training loss, with activations in `dtype`. On a GPU: static shapes, and no waiting for the device."""

    @abstractmethod
    def refresh(self) -> None:
        """Recomputes `item_vectors`, and any other buffer that follows from the weights."""

    @abstractmethod
    def user_vectors(self, histories: Histories) -> Tensor:
        """[B, d], from the buffers of the last `refresh`."""

    @abstractmethod
    def intent_parts(self, histories: Histories) -> Tensor:
        """[B, intents, d]: what each intent adds to the user's vector."""

    @abstractmethod
    def item_intent_vectors(self) -> Tensor:
        """[items, d]: each item's mix of intents."""
