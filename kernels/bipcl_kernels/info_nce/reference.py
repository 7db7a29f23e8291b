"""The formula."""

import math

import torch
from torch import Tensor

from ..contrast.reference import unit_rows
from ..cross_entropy.reference import cross_entropy, without_padding


def info_nce(
    a: Tensor,
    b: Tensor,
    temperature: float | Tensor = 0.2,
    valid: Tensor | None = None,
    ids: Tensor | None = None,
    *,
    normalize: bool = True,
    symmetric: bool = False,
    in_batch: bool = True,
    reduction: str = "mean",
) -> Tensor:
    """Rows of b past those of a are extra negatives. `valid` and `ids` cover all of b."""
    n, m = a.shape[-2], b.shape[-2]
    valid_queries = None if valid is None else valid[..., :n]
    a, b = without_padding(a, valid_queries), without_padding(b, valid)
    logits = unit_rows(a) / temperature @ unit_rows(b).mT if normalize else a / temperature @ b.mT
    if ids is not None or valid is not None or not in_batch:
        is_negative = torch.arange(m, device=a.device) >= (0 if in_batch else n)
        if ids is not None:
            is_negative = is_negative & (ids[..., :n, None] != ids[..., None, :])
        if valid is not None:
            is_negative = is_negative & valid[..., :n, None] & valid[..., None, :]
        is_positive = torch.eye(n, m, dtype=torch.bool, device=a.device)
        logits = logits.masked_fill(~(is_negative | is_positive), -math.inf)
    targets = torch.arange(n, device=a.device)
    loss = cross_entropy(logits, targets, valid_queries, reduction)
    if symmetric:
        loss = (
            loss + cross_entropy(logits.mT if m == n else logits[..., :n].mT, targets, valid_queries, reduction)
        ) / 2
    return loss
