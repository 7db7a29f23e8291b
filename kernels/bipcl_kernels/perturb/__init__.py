"""Randomly perturbed views of embeddings, all at once."""

import math

import torch
from torch import Tensor

from ..backends import choose_backend
from ..checks import FLOATS, check_count, check_shape, check_tensor
from ..precision import sum_dtype


def perturb(
    x: Tensor,
    epsilon: float = 0.1,
    views: int = 2,
    *,
    generator: torch.Generator | None = None,
    noise: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Returns [views, ..., d]: `x + epsilon · sign(x) ⊙ ξ / ‖ξ‖`, with a Gaussian ξ for each view and row.

    Args:
        x: [..., d].
        generator: the source of ξ; by default torch's global one, which `torch.manual_seed` seeds.
        noise: ξ itself, [views, ..., d], in place of a draw.
        backend: "torch" or None.
    """
    check_tensor("x", x, FLOATS, None)
    check_count("views", views, 1)
    if x.ndim == 0:
        raise ValueError("x must have shape [..., d], got a scalar")
    if not isinstance(epsilon, int | float) or not 0 <= epsilon < math.inf:
        raise ValueError(f"epsilon must be a number of at least 0, got {epsilon!r}")
    choose_backend(backend, x)
    if noise is None:
        noise = torch.randn((views, *x.shape), generator=generator, device=x.device, dtype=sum_dtype(x))
    else:
        check_tensor("noise", noise, FLOATS, x.device)
        check_shape("noise", noise, (views, *x.shape))
        noise = noise.detach().clone()
    length = torch.linalg.vector_norm(noise, dim=-1, keepdim=True).clamp_(min=1e-12)
    # The step has no gradient, so backward is one sum over the views.
    return noise.mul_(epsilon / length).to(x.dtype).mul_(x.detach().sign()).add_(x)
