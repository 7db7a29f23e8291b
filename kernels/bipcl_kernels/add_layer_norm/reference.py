"""The formula."""

import torch.nn.functional as F
from torch import Tensor


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    dropout: float = 0.0,
    eps: float = 1e-5,
    factors: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`factors` stand in for dropout's draw."""
    total = residual + (F.dropout(x, dropout) if factors is None else x * factors)
    weight, bias = weight.to(total.dtype), None if bias is None else bias.to(total.dtype)
    return F.layer_norm(total, weight.shape, weight, bias, eps), total
