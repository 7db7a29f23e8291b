"""The op's tensors."""

from typing import NamedTuple

from torch import Tensor


class Inputs(NamedTuple):
    x: Tensor
    prototypes: Tensor
    gate_weight: Tensor
