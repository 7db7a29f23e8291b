"""Randomly perturbed views of embeddings, all at once."""

import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..backends import choose_backend, triton_row_obstacle
from ..checks import FLOATS, check_count, check_shape, check_tensor
from ..precision import sum_dtype
from . import fallback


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
        backend: "torch", "triton", or None for the fastest that can run.
    """
    check_tensor("x", x, FLOATS, None)
    check_count("views", views, 1)
    if x.ndim == 0:
        raise ValueError("x must have shape [..., d], got a scalar")
    if not isinstance(epsilon, int | float) or not 0 <= epsilon < math.inf:
        raise ValueError(f"epsilon must be a number of at least 0, got {epsilon!r}")
    implementation: ModuleType = fallback
    if choose_backend(backend, x, triton=triton_row_obstacle) == "triton":
        from . import kernel

        implementation = kernel
    if noise is None:
        noise = torch.randn((views, *x.shape), generator=generator, device=x.device, dtype=sum_dtype(x))
    else:
        check_tensor("noise", noise, FLOATS, x.device)
        check_shape("noise", noise, (views, *x.shape))
    return _Perturb.apply(x.contiguous(), float(epsilon), noise.detach().contiguous(), implementation)


class _Perturb(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, epsilon: float, noise: Tensor, implementation: ModuleType) -> Tensor:
        return implementation.forward(x, epsilon, noise)

    @staticmethod
    def backward(ctx: Any, grad_views: Tensor) -> tuple[Tensor | None, ...]:
        return grad_views.sum(0), None, None, None  # The step has no gradient.
