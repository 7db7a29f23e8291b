"""The op's arguments."""

from typing import NamedTuple

from torch import Tensor

DRAW_LEVELS = 256
"""Dropout draws a byte for each element, so its rate is rounded to 256ths."""


class Inputs(NamedTuple):
    x: Tensor
    residual: Tensor
    weight: Tensor
    bias: Tensor | None
    draws: Tensor | None
    """A random byte for each element of x."""


class Options(NamedTuple):
    dropout: float
    eps: float
    backend: str | None

    @property
    def threshold(self) -> int:
        """An element is kept if its draw is at least this."""
        return DRAW_LEVELS if self.dropout == 1 else min(round(self.dropout * DRAW_LEVELS), DRAW_LEVELS - 1)

    @property
    def scale(self) -> float:
        """What keeps the mean."""
        return DRAW_LEVELS / max(DRAW_LEVELS - self.threshold, 1)
