"""CLIP's loss, with its learnt temperature."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import bipcl_kernels as bk


class Original(nn.Module):
    def __init__(self, dim: int = 128) -> None:
        super().__init__()
        self.image_head, self.text_head = nn.Linear(dim, dim), nn.Linear(dim, dim)
        self.logit_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))

    def forward(self, images: Tensor, texts: Tensor) -> Tensor:
        return self.loss(self.image_head(images), self.text_head(texts))

    def loss(self, images: Tensor, texts: Tensor) -> Tensor:
        logits = self.logit_scale.exp() * F.normalize(images) @ F.normalize(texts).T
        labels = torch.arange(len(logits), device=logits.device)
        return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


class Swapped(Original):
    def loss(self, images: Tensor, texts: Tensor) -> Tensor:
        return bk.info_nce(images, texts, (-self.logit_scale).exp(), symmetric=True)


def make_batch(size: int) -> tuple[Tensor, ...]:
    return torch.randn(2, size, 128).unbind()
