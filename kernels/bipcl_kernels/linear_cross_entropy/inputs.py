"""The op's arguments."""

from typing import NamedTuple

from torch import Tensor


class Inputs(NamedTuple):
    input: Tensor
    linear_weight: Tensor
    target: Tensor
    linear_bias: Tensor | None


class Options(NamedTuple):
    ignore_index: int
    label_smoothing: float
    reduction: str
    backend: str | None
