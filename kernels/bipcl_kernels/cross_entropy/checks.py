"""The checks that the losses share."""

import torch
from torch import Tensor

from .. import compat
from ..checks import extremes


def check_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")


def valid_negatives(ids: Tensor) -> Tensor | None:
    """Which negatives are no padding; None if all are."""
    return None if ids.is_cpu and (not ids.numel() or ids.min().item() >= 0) else ids >= 0


def valid_targets(ids: Tensor, valid: Tensor | None, ignore_index: int, n_classes: int | None = None) -> Tensor | None:
    """Which rows are valid and not ignored; None if all are. Refuses an id out of range, on a GPU without waiting."""
    most = torch.iinfo(ids.dtype).max if n_classes is None else n_classes - 1
    if ids.is_cpu and ids.numel():
        low, high = extremes(ids)
        if low >= 0 and high <= most and not low <= ignore_index <= high:
            return valid

    valid = ids != ignore_index if valid is None else valid & (ids != ignore_index)
    is_wrong = valid & (ids.clamp(0, most) != ids)
    rule = "positive_ids must be at least 0" if n_classes is None else f"target must lie in [0, {n_classes})"
    message = f"{rule} or equal ignore_index ({ignore_index})"
    if not ids.is_cpu:
        compat.assert_on_device(~is_wrong.any(), message)
    elif is_wrong.any():
        raise IndexError(f"{message}, got {int(ids[is_wrong][0])}")
    return valid
