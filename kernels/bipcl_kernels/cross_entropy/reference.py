"""The step that the losses' formulas share."""

from torch import Tensor


def reduce(losses: Tensor, valid: Tensor | None, reduction: str) -> Tensor:
    """Reduces the last dimension, over the valid rows."""
    if valid is not None:
        losses = losses.where(valid, 0)
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum(-1)
    return losses.mean(-1) if valid is None else losses.sum(-1) / valid.sum(-1).clamp(min=1)
