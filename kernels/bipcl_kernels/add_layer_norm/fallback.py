"""Dropout, the residual and layer norm in PyTorch: one pass for the first two, and torch's own layer norm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..op import Gradients, Plan
from ..precision import sum_dtype
from .inputs import DRAW_LEVELS, Inputs, Options

SHORTCUT_ELEMENTS = 1 << 16
"""Up to this size the time goes to dispatch, where torch's own backward pass is the faster."""


class FallbackPlan(Plan):
    def __init__(self, inputs: Inputs, options: Options) -> None:
        self.options = options
        self.dtype = inputs.x.dtype
        self.shape = inputs.weight.shape
        # Only the CPU takes weights that are wider than the rows. They also make its statistics fp32.
        self.weight_dtype = sum_dtype(inputs.x) if inputs.x.is_cpu else inputs.x.dtype
        if inputs.x.numel() <= SHORTCUT_ELEMENTS and self.dtype == self.weight_dtype:
            self.shortcut = self._by_autograd

    def _by_autograd(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        normed, total, _, _ = self.forward(inputs)
        return normed, total

    def forward(self, inputs: Inputs) -> Sequence[Tensor]:
        x, residual = inputs.x, inputs.residual
        if inputs.draws is None:
            total = residual + x
        else:
            total = torch.addcmul(residual, x, self._kept(inputs), value=self.options.scale)
        total = total.contiguous()
        normed, mean, rstd = torch.native_layer_norm(total, self.shape, *self._weights(inputs), self.options.eps)
        return normed, total, mean, rstd

    def backward(self, inputs: Inputs, saved: Sequence[Tensor], grad_outputs: Sequence[Any]) -> Gradients:
        total, mean, rstd = saved
        grad_normed, grad_total = grad_outputs
        grad_normed = torch.zeros_like(total) if grad_normed is None else grad_normed
        weight, bias = self._weights(inputs)
        # On the CPU, torch would sum the weights' gradients in the dtype of the rows.
        grad_normed, total = grad_normed.to(self.weight_dtype), total.to(self.weight_dtype)
        grad_residual, grad_weight, grad_bias = torch.ops.aten.native_layer_norm_backward.default(
            grad_normed, total, self.shape, mean, rstd, weight, bias, [True, True, bias is not None]
        )
        if grad_total is not None:
            grad_residual += grad_total
        grad_residual = grad_residual.to(self.dtype)
        grad_x = (
            grad_residual if inputs.draws is None else self._kept(inputs).mul_(grad_residual).mul_(self.options.scale)
        )
        return grad_x, grad_residual, grad_weight, grad_bias, None

    def _kept(self, inputs: Any) -> Tensor:
        """1 or 0, in the dtype of x. Comparing into bytes is vectorised, and into booleans is not."""
        if self.options.threshold == DRAW_LEVELS:
            return torch.zeros_like(inputs.draws, dtype=self.dtype)
        kept = torch.ge(inputs.draws, self.options.threshold, out=torch.empty_like(inputs.draws))
        return kept.to(self.dtype)

    def _weights(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        return inputs.weight.to(self.weight_dtype), None if inputs.bias is None else inputs.bias.to(self.weight_dtype)
