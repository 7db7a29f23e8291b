"""The step that the losses' formulas share."""

import torch.nn.functional as F
from torch import Tensor


def cross_entropy(logits: Tensor, targets: Tensor, valid: Tensor | None, reduction: str) -> Tensor:
    """For logits [N, M] or [G, N, M] and targets [N]: a loss for each group, over its valid rows."""
    if logits.ndim == 2 and valid is None:
        return F.cross_entropy(logits, targets, reduction=reduction)
    rows = logits.shape[:-1]
    losses = F.cross_entropy(logits.flatten(0, -2), targets.expand(rows).flatten(), reduction="none").view(rows)
    if valid is not None:
        losses = losses.where(valid, 0)
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum(-1)
    return losses.mean(-1) if valid is None else losses.sum(-1) / valid.sum(-1).clamp(min=1)
