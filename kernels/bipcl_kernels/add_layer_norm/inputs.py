"""The op's arguments."""

from typing import NamedTuple

from torch import Tensor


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
