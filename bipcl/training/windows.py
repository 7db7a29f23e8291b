"""Training batches in which every position has a target, drawn on the model's device with static shapes."""

import numpy as np
import torch
from torch import Tensor

from .. import distributed
from ..data.sequences import Sequences
from ..models import layout
from ..models.base import Windows
from ..settings import Settings
from .batches import below, check_batches, count_negatives


class WindowSampler:
    """The users lie end to end in a ring, in random order. A batch is rows of `max_history` events from anywhere in it.

    A user's last event is only a target, so it is not in the ring. A window is one user's part of a row.
    """

    history_lengths = None
    keeps_shapes = False
    """Whether shapes are static on a CPU too, for a step that is compiled."""

    def __init__(self, train: Sequences, n_items: int, settings: Settings, device: torch.device) -> None:
        check_batches(train, settings)
        self.n_items, self.settings, self.device = n_items, settings, device
        shuffled = train.take(np.random.default_rng(0).permutation(np.flatnonzero(train.lengths >= 2)))
        remaining = shuffled.ages()
        self.items = torch.as_tensor(shuffled.items, device=device)
        self.ring = torch.as_tensor(np.flatnonzero(remaining), device=device)
        """Places in `items`."""
        self.remaining = torch.as_tensor(remaining.astype(np.int32), device=device)
        """How many of its user's events follow each place."""
        self.tokens = torch.arange(settings.batch_size // distributed.world_size, device=device)
        self.rows, self.columns = self.tokens // settings.max_history, self.tokens % settings.max_history
        self.n_rows = -(-len(self.tokens) // settings.max_history)
        self.negative_starts = torch.arange(count_negatives(settings), device=device) * n_items

    def __call__(self) -> Windows:
        row_starts = below(len(self.ring), self.n_rows, device=self.device)
        places = self.ring[(row_starts[self.rows] + self.columns) % len(self.ring)]
        begins_window = (self.columns == 0) | (places != places.roll(1) + 1)
        reach = self.remaining[places].clamp(max=self.settings.horizon)
        targets = self.items[places + 1 + below(2**62, len(places), device=self.device) % reach]
        return Windows(
            items=self.items[places].long(),
            offsets=self._offsets(begins_window),
            targets=targets.long(),
            negatives=self._negatives(),
        )

    def _negatives(self) -> Tensor:
        """One from each of as many equal parts of the catalogue, whose order is random. All processes share them.

        Every item is as likely as with independent draws, but hardly any is wasted on a repeat.
        """
        count = len(self.negative_starts)
        return distributed.broadcast((self.negative_starts + below(self.n_items, count, device=self.device)) // count)

    def _offsets(self, begins_window: Tensor) -> Tensor:
        """With static shapes, there is room for each token to be a window. The spare ones are empty."""
        counted = begins_window.cumsum(0)
        is_static = self.keeps_shapes or layout.needs_static_shapes(counted)
        n_windows = len(counted) if is_static else int(counted[-1])
        return torch.searchsorted(counted, torch.arange(n_windows + 1, device=self.device), right=True)
