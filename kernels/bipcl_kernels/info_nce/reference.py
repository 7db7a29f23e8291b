"""The formula."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def info_nce(a: Tensor, b: Tensor, temperature: float = 0.2, valid: Tensor | None = None) -> Tensor:
    logits = F.normalize(a, dim=-1) / temperature @ F.normalize(b, dim=-1).mT
    if valid is None:
        return -torch.log_softmax(logits, dim=-1).diagonal(0, -2, -1).mean(-1)
    logits = logits.masked_fill(valid[..., :, None] & ~valid[..., None, :], -math.inf)
    losses = -torch.log_softmax(logits, dim=-1).diagonal(0, -2, -1)
    return (losses * valid).sum(-1) / valid.sum(-1).clamp(min=1)
