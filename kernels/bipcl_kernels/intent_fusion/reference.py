"""The formula."""

import torch
from torch import Tensor


def intent_fusion(x: Tensor, prototypes: Tensor, gate_weight: Tensor) -> tuple[Tensor, Tensor]:
    z = torch.softmax(x @ prototypes, dim=-1) @ prototypes.T
    gate = torch.sigmoid(torch.cat([x, z], dim=-1) @ gate_weight)
    return x + gate * z, z
