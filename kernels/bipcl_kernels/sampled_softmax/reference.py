"""The formula."""

import math

import torch
from torch import Tensor

from ..cross_entropy.reference import cross_entropy


def sampled_softmax(
    queries: Tensor,
    positives: Tensor,
    negatives: Tensor,
    temperature: float | Tensor = 1.0,
    positive_ids: Tensor | None = None,
    negative_ids: Tensor | None = None,
    *,
    positive_log_q: Tensor | None = None,
    negative_log_q: Tensor | None = None,
    valid: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """For queries [N, d]."""
    queries = queries / temperature
    own = (queries * positives).sum(1, keepdim=True)
    others = queries @ negatives.T if negatives.ndim == 2 else torch.einsum("nd,nmd->nm", queries, negatives)
    if positive_log_q is not None:
        own = own - positive_log_q[:, None]
    if negative_log_q is not None:
        others = others - negative_log_q
    if positive_ids is not None and negative_ids is not None:
        others = others.masked_fill(positive_ids[:, None] == negative_ids, -math.inf)
    first = torch.zeros(len(queries), dtype=torch.int64, device=queries.device)
    return cross_entropy(torch.cat([own, others], dim=1), first, valid, reduction)
