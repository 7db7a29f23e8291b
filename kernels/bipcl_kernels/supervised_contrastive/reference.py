"""The formula."""

import math

import torch
from torch import Tensor

from ..contrast.reference import unit_rows


def supervised_contrastive(features: Tensor, labels: Tensor, temperature: float | Tensor = 0.1) -> Tensor:
    units, is_self = unit_rows(features), torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    log_shares = (units / temperature @ units.T).masked_fill(is_self, -math.inf).log_softmax(1)
    is_positive = (labels[:, None] == labels) & ~is_self
    n_positives = is_positive.sum(1)
    losses = -log_shares.where(is_positive, 0).sum(1) / n_positives.clamp(min=1)
    return losses.sum() / (n_positives > 0).sum().clamp(min=1)
