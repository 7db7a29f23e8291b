"""The formula."""

import math

import torch
from torch import Tensor


def sampled_softmax(
    queries: Tensor,
    positives: Tensor,
    negatives: Tensor,
    temperature: float = 1.0,
    positive_ids: Tensor | None = None,
    negative_ids: Tensor | None = None,
) -> Tensor:
    queries = queries / temperature
    own = (queries * positives).sum(1, keepdim=True)
    others = queries @ negatives.T if negatives.ndim == 2 else torch.einsum("nd,nmd->nm", queries, negatives)
    if positive_ids is not None and negative_ids is not None:
        others = others.masked_fill(positive_ids[:, None] == negative_ids, -math.inf)
    return -torch.log_softmax(torch.cat([own, others], dim=1), dim=1)[:, 0].mean()
