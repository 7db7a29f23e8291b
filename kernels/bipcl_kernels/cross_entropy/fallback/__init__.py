"""The core in PyTorch, a cache-sized tile of logits at a time. On a GPU nothing here waits for the device."""

from typing import Any

from torch import Tensor

from ...precision import sum_dtype


def mean_factor(valid: Tensor | None, rows: Tensor) -> Any:
    """Each valid row's share of a mean."""
    return 1 / rows.shape[0] if valid is None else valid.sum().clamp(min=1).to(sum_dtype(rows)).reciprocal()
