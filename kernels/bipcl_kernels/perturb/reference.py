"""The formula."""

import torch.nn.functional as F
from torch import Tensor


def perturb(x: Tensor, epsilon: float, noise: Tensor) -> Tensor:
    return x + epsilon * x.sign() * F.normalize(noise, dim=-1)
