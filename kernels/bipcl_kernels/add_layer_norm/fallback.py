"""Dropout, the residual and layer norm in PyTorch: one pass for the first two, and torch's own layer norm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..dropout import ByteDropout
from ..op import Gradients, Plan
from ..precision import cast, sum_dtype
from .inputs import Inputs, Options


class FallbackPlan(Plan):
    def __init__(self, inputs: Inputs, options: Options) -> None:
        self.dropout, self.eps = ByteDropout(options.dropout), options.eps
        self.dtype = inputs.x.dtype
        self.shape = inputs.weight.shape
        # Only the CPU takes weights that are wider than the rows. They also make its statistics fp32.
        self.weight_dtype = sum_dtype(inputs.x) if inputs.x.is_cpu else inputs.x.dtype

    def forward(self, inputs: Inputs) -> Sequence[Tensor]:
        x, residual = inputs.x, inputs.residual
        if inputs.draws is None:
            total = residual + x
        else:
            total = torch.addcmul(residual, x, self.dropout.kept(inputs.draws, self.dtype), value=self.dropout.scale)
        total = total.contiguous()
        normed, mean, rstd = torch.native_layer_norm(total, self.shape, *self._weights(inputs), self.eps)
        return normed, total, mean, rstd

    def backward(self, inputs: Inputs, saved: Sequence[Tensor], grad_outputs: Sequence[Any]) -> Gradients:
        total, mean, rstd = saved
        grad_normed, grad_total = grad_outputs
        grad_normed = torch.zeros_like(total) if grad_normed is None else grad_normed
        weight, bias = self._weights(inputs)
        # On the CPU, torch would sum the weights' gradients in the dtype of the rows.
        grad_normed, total = cast(grad_normed, self.weight_dtype), cast(total, self.weight_dtype)
        grad_residual, grad_weight, grad_bias = torch.ops.aten.native_layer_norm_backward.default(
            grad_normed, total, self.shape, mean, rstd, weight, bias, [True, True, bias is not None]
        )
        if grad_total is not None:
            grad_residual += grad_total
        grad_residual = cast(grad_residual, self.dtype)
        grad_x = grad_residual
        if inputs.draws is not None:
            grad_x = self.dropout.kept(inputs.draws, self.dtype).mul_(grad_residual).mul_(self.dropout.scale)
        return grad_x, grad_residual, grad_weight, grad_bias, None

    def _weights(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        bias = None if inputs.bias is None else cast(inputs.bias, self.weight_dtype)
        return cast(inputs.weight, self.weight_dtype), bias
