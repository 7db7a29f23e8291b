"""Layers whose fp32 weights are cast to the activations' dtype where they are used."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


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
        if not (x.is_cpu and self.training and self.p):
            return super().forward(x)
        words = torch.randint(-(2**63), 2**63 - 1, (-(-x.numel() // 8),))
        dropped = min(round(self.p * 256), 255)
        kept = words.view(torch.uint8)[: x.numel()].view(x.shape).ge_(dropped).to(x.dtype)
        return (x * kept).mul_(256 / (256 - dropped))
