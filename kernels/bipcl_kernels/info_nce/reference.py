"""The formula."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def info_nce(
    a: Tensor, b: Tensor, temperature: float | Tensor = 0.2, valid: Tensor | None = None, ids: Tensor | None = None
) -> Tensor:
    """Rows of b past those of a are extra negatives. `valid` and `ids` cover all of b."""
    logits, n = F.normalize(a, dim=-1) / temperature @ F.normalize(b, dim=-1).mT, a.shape[-2]
    if ids is not None:
        is_own = torch.eye(n, b.shape[-2], dtype=torch.bool, device=a.device)
        logits = logits.masked_fill((ids[..., :n, None] == ids[..., None, :]) & ~is_own, -math.inf)
    if valid is None:
        return -torch.log_softmax(logits, dim=-1).diagonal(0, -2, -1).mean(-1)
    logits = logits.masked_fill(valid[..., :n, None] & ~valid[..., None, :], -math.inf)
    losses = -torch.log_softmax(logits, dim=-1).diagonal(0, -2, -1)
    return (losses * valid[..., :n]).sum(-1) / valid[..., :n].sum(-1).clamp(min=1)
