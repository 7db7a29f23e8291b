"""Randomly perturbed views of embeddings, all at once."""

import math
from typing import Any

import torch
from torch import Tensor

from ..backends import choose_backend, triton_row_obstacle
from ..checks import FLOATS, check_count, check_shape, check_tensor
from ..precision import sum_dtype
from ..registry import is_traced, register
from . import fallback

BACKENDS = {"triton": triton_row_obstacle}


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
    if noise is None:
        options: dict[str, Any] = {} if generator is None else {"generator": generator}
        noise = torch.randn((views, *x.shape), device=x.device, dtype=sum_dtype(x), **options)
    else:
        check_tensor("noise", noise, FLOATS, x.device)
        check_shape("noise", noise, (views, *x.shape))
    arguments = (x, noise.detach(), float(epsilon), backend)
    return _operator(*arguments)[0] if is_traced(x) else _Perturb.apply(*arguments)


def _forward(x: Tensor, noise: Tensor, epsilon: float, backend: str | None) -> list[Tensor]:
    if choose_backend(backend, x, **BACKENDS) == "torch":
        return [fallback.forward(x, epsilon, noise.contiguous())]
    from . import kernel

    return [kernel.forward(x.contiguous(), epsilon, noise.contiguous())]


class _Perturb(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        return _forward(*arguments)[0]

    @staticmethod
    def backward(ctx: Any, grad_views: Tensor) -> tuple[Tensor | None, ...]:
        return grad_views.sum(0), None, None, None  # The step has no gradient.


_operator = register(
    "perturb",
    "Tensor x, Tensor noise, float epsilon, str? backend",
    _forward,
    lambda x, noise, *_: [x.new_empty(noise.shape)],
)
_operator.register_autograd(lambda ctx, gradients: _Perturb.backward(ctx, *gradients))
