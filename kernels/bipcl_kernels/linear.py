"""A linear layer whose three products take the faster of the CPU's libraries. Not public."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .precision import in_autocast
from .products import product


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` for x [N, d]. Round N with `products.size_unit` if it changes from call to call."""
    if x.is_cpu and x.dtype == torch.float32 and not in_autocast(x):
        return _Linear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight.T, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        x_needs, weight_needs, bias_needs = ctx.needs_input_grad
        grad_out = grad_out.contiguous()
        return (
            product(grad_out, weight) if x_needs else None,
            product(grad_out.T, x) if weight_needs else None,
            grad_out.sum(0) if bias_needs else None,
        )
