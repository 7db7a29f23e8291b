"""The step that the formulas on cosines share."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .inputs import SMALLEST_NORM


def lengths(rows: Tensor) -> Tensor:
    """[..., 1]: what takes the rows to unit length when they are divided by it. A row that counts as zero has inf."""
    return F.threshold(torch.linalg.vector_norm(rows, dim=-1, keepdim=True), SMALLEST_NORM, math.inf)


def unit_rows(rows: Tensor) -> Tensor:
    return rows / lengths(rows)
