"""The views in PyTorch, with one temporary."""

import torch
from torch import Tensor


def forward(x: Tensor, epsilon: float, noise: Tensor) -> Tensor:
    length = torch.linalg.vector_norm(noise, dim=-1, keepdim=True).clamp_(min=1e-12)
    steps = torch.mul(noise, epsilon / length, out=torch.empty_like(noise, dtype=x.dtype))
    return torch.addcmul(x, steps, x.sign(), out=steps)
