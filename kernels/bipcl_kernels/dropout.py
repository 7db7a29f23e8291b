"""Dropout by one random byte for each element, where torch draws eight on the CPU. Rates are rounded to 256ths."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import backends

DRAW_LEVELS = 256


class ByteDropout(NamedTuple):
    rate: float

    @property
    def threshold(self) -> int:
        """An element is kept if its draw is at least this."""
        return DRAW_LEVELS if self.rate == 1 else min(round(self.rate * DRAW_LEVELS), DRAW_LEVELS - 1)

    @property
    def scale(self) -> float:
        """What keeps the mean."""
        return DRAW_LEVELS / max(DRAW_LEVELS - self.threshold, 1)

    def kept(self, draws: Tensor, dtype: torch.dtype) -> Tensor:
        """1 or 0. Comparing into bytes is vectorised, and into booleans is not."""
        if self.threshold == DRAW_LEVELS:
            return torch.zeros_like(draws, dtype=dtype)
        return torch.ge(draws, self.threshold, out=torch.empty_like(draws)).to(dtype)

    def factors(self, draws: Tensor, dtype: torch.dtype) -> Tensor:
        return self.kept(draws, dtype).mul_(self.scale)


def draw_bytes(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Random bytes on the device of x, from torch's generator."""
    if backends.on_gpu(x):
        return torch.randint(DRAW_LEVELS, shape, dtype=torch.uint8, device=x.device)
    # The CPU's generator takes as long for a byte as for eight.
    count = math.prod(shape)
    words = torch.randint(-(2**63), 2**63 - 1, ((count + 7) // 8,), device=x.device)
    return words.view(torch.uint8)[:count].view(shape)


def dropout(x: Tensor, rate: float) -> Tensor:
    """Dropout in training. Off the CPU, torch's own is one kernel and the faster."""
    if not (rate and x.is_cpu):
        return F.dropout(x, rate)
    by_bytes = ByteDropout(rate)
    return (x * by_bytes.kept(draw_bytes(x, x.shape), x.dtype)).mul_(by_bytes.scale)
