"""The op's tensors."""

from typing import NamedTuple

from torch import Tensor


class Inputs(NamedTuple):
    x: Tensor
    prototypes: Tensor
    gate_weight: Tensor


def intent_unit(n_intents: int) -> int:
    """What the kernels may assume K is a multiple of. With 16, they load the prototypes in whole vectors."""
    return 1 if n_intents % 16 else 16
