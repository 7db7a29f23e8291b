"""The steps that the losses' formulas share."""

import torch.nn.functional as F
from torch import Tensor


def cross_entropy(logits: Tensor, targets: Tensor, valid: Tensor | None, reduction: str) -> Tensor:
    """For logits [N, M] or [G, N, M] and targets [N]: a loss for each group, over its valid rows."""
    if logits.ndim == 2 and valid is None and logits.shape[0]:
        return F.cross_entropy(logits, targets, reduction=reduction)
    rows = logits.shape[:-1]
    losses = F.cross_entropy(logits.flatten(0, -2), targets.expand(rows).flatten(), reduction="none").view(rows)
    return reduced(losses, valid, reduction)


def reduced(losses: Tensor, valid: Tensor | None, reduction: str) -> Tensor:
    """Over the valid rows of the last axis. The mean of none is 0."""
    if valid is not None:
        losses = losses.where(valid, 0)
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum(-1)
    return losses.sum(-1) / (max(losses.shape[-1], 1) if valid is None else valid.sum(-1).clamp(min=1))


def without_padding(rows: Tensor, valid: Tensor | None) -> Tensor:
    """Zeros in place of the rows that are not valid, so that a NaN there reaches no gradient."""
    return rows if valid is None else rows.where(valid.unsqueeze(-1), 0)
