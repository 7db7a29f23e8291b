"""Layers whose fp32 weights are cast to the activations' dtype where they are used."""

import torch.nn.functional as F
from torch import Tensor, nn

from bipcl_kernels.dropout import dropout


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype))


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu:  # There, torch would sum the weights' gradients in the dtype of x.
            return super().forward(x.to(self.weight.dtype)).to(x.dtype)
        return F.layer_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps)


class Dropout(nn.Dropout):
    """On the CPU torch draws 64 bits for each element. This draws 8, so the rate is rounded to 256ths."""

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p) if self.training else x
