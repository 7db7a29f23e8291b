"""The formula."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cross_entropy.reference import cross_entropy


def info_nce(
    a: Tensor,
    b: Tensor,
    temperature: float | Tensor = 0.2,
    valid: Tensor | None = None,
    ids: Tensor | None = None,
    *,
    symmetric: bool = False,
    in_batch: bool = True,
    reduction: str = "mean",
) -> Tensor:
    """Rows of b past those of a are extra negatives. `valid` and `ids` cover all of b."""
    n, m = a.shape[-2], b.shape[-2]
    logits = F.normalize(a, dim=-1) / temperature @ F.normalize(b, dim=-1).mT
    if ids is not None or valid is not None or not in_batch:
        is_negative = torch.arange(m, device=a.device) >= (0 if in_batch else n)
        if ids is not None:
            is_negative = is_negative & (ids[..., :n, None] != ids[..., None, :])
        if valid is not None:
            is_negative = is_negative & valid[..., :n, None] & valid[..., None, :]
        is_positive = torch.eye(n, m, dtype=torch.bool, device=a.device)
        logits = logits.masked_fill(~(is_negative | is_positive), -math.inf)
    targets, valid = torch.arange(n, device=a.device), None if valid is None else valid[..., :n]
    loss = cross_entropy(logits, targets, valid, reduction)
    if symmetric:
        loss = (loss + cross_entropy(logits.mT if m == n else logits[..., :n].mT, targets, valid, reduction)) / 2
    return loss
