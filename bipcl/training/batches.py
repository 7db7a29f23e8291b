"""Training batches, drawn on the model's device with static shapes."""

import math

import numpy as np
import torch
from torch import Tensor

from .. import distributed
from ..data.sequences import Integers, Sequences
from ..errors import InputError
from ..models.base import Batch, Histories
from ..models.layout import LengthStatistics
from ..settings import Settings


class BatchSampler:
    """Draws users uniformly, then a cut in each one's sequence, then a target among the next `horizon` events.

    With several processes, each process draws its share of the batch, and all have the same negatives.
    """

    def __init__(self, train: Sequences, n_items: int, settings: Settings, device: torch.device) -> None:
        check_batches(train, settings)
        usable = train.lengths >= 2
        self.n_items, self.settings, self.device = n_items, settings, device
        self.items = torch.as_tensor(train.items, device=device)
        bounds = np.stack([train.offsets[:-1], train.offsets[1:]], axis=1)[usable]
        self.bounds = torch.as_tensor(bounds, device=device)
        self.history_lengths = _history_lengths(train.lengths[usable], settings.max_history)

    def __call__(self) -> Batch:
        s = self.settings
        user_draw, cut_draw, target_draw = below(2**62, 3, s.batch_size // distributed.world_size, device=self.device)
        starts, stops = self.bounds[user_draw % len(self.bounds)].unbind(1)
        cuts = starts + 1 + cut_draw % (stops - starts - 1)
        targets = self.items[cuts + target_draw % (stops - cuts).clamp(max=s.horizon)].long()
        negatives = distributed.broadcast(below(self.n_items, count_negatives(s), device=self.device))
        return Batch(Histories.ending_at(self.items, starts, cuts, s.max_history), targets, negatives)


def check_batches(train: Sequences, settings: Settings) -> None:
    if not (train.lengths >= 2).any():
        raise InputError("No user has two training events, so there is no next item to learn from.")
    if settings.batch_size % (processes := distributed.world_size):
        raise InputError(f"batch_size ({settings.batch_size}) must be a multiple of the {processes} processes.")


def count_negatives(settings: Settings) -> int:
    return math.ceil(settings.negatives * settings.batch_size)


def below(limit: int, *shape: int, device: torch.device) -> Tensor:
    return torch.randint(limit, shape, device=device)


def _history_lengths(sequence_lengths: Integers, max_history: int) -> LengthStatistics:
    """A sequence of n events has the cuts 1 to n − 1, and a history is as long as its cut, up to `max_history`."""
    cuts = sequence_lengths - 1.0
    whole = np.minimum(cuts, max_history)
    shortened = cuts - whole
    mean = np.mean((whole * (whole + 1) / 2 + shortened * max_history) / cuts)
    mean_square = np.mean((whole * (whole + 1) * (2 * whole + 1) / 6 + shortened * max_history**2) / cuts)
    return LengthStatistics(float(mean), float(max(mean_square - mean**2, 0)))
