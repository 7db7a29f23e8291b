"""The views in PyTorch, with one temporary."""

import torch
from torch import Tensor


def forward(x: Tensor, epsilon: float, noise: Tensor) -> Tensor:
    length = torch.linalg.vector_norm(noise, dim=-1, keepdim=True).clamp_(min=1e-12)
    directions = torch.div(noise, length, out=x.new_empty(noise.shape))
    return torch.addcmul(x, directions, x.sign(), value=epsilon, out=directions)
