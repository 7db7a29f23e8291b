"""The formula."""

import math

import torch
from torch import Tensor

from ..contrast.reference import unit_rows
from ..cross_entropy.reference import cross_entropy, without_padding


def nt_xent(
    a: Tensor,
    b: Tensor,
    temperature: float | Tensor = 0.5,
    valid: Tensor | None = None,
    ids: Tensor | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    n = a.shape[-2]
    valid = None if valid is None else valid.tile(2)
    views = unit_rows(without_padding(torch.cat([a, b], dim=-2), valid))
    is_self = torch.eye(2 * n, dtype=torch.bool, device=a.device)
    left_out = is_self
    if ids is not None:
        ids = ids.tile(2)
        left_out = left_out | (ids[..., :, None] == ids[..., None, :])
    if valid is not None:
        left_out = left_out | ~valid[..., None, :]
    if ids is not None or valid is not None:
        left_out = left_out & ~is_self.roll(n, 1)
    logits = (views / temperature @ views.mT).masked_fill(left_out, -math.inf)
    return cross_entropy(logits, torch.arange(2 * n, device=a.device).roll(n), valid, reduction)
