"""The formula."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor


def linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, linear_bias: Tensor | None = None, **options: Any
) -> Tensor:
    """For input [N, d]. The options are those of `F.cross_entropy`."""
    return F.cross_entropy(F.linear(input, linear_weight, linear_bias), target, **options)
