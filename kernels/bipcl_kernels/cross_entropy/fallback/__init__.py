"""The core in PyTorch, a cache-sized tile of logits at a time. On a GPU nothing here waits for the device."""

from typing import Any

from torch import Tensor


def mean_factor(valid: Tensor | None, n_rows: int) -> Any:
    """Each valid row's share of a mean."""
    return 1 / n_rows if valid is None else 1 / valid.sum().clamp(min=1).double()
