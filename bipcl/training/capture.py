"""Finds out whether a step can be a CUDA graph before trying, since a failed capture leaks its memory pool."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


class CaptureCheck(TorchDispatchMode):
    """Watches an eager step. `obstacle` then names its first operation that a graph could not replay, if any."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device_type = device.type
        self.obstacle: str | None = None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        devices = {x.device.type for x in tree_leaves((args, result)) if isinstance(x, Tensor)}
        if self.obstacle is None and self.device_type in devices:
            if _reads_values(func, args, kwargs or {}):
                self.obstacle = f"{func} waits for the device"
            elif _copies_across(func, args, devices):
                self.obstacle = f"{func} copies between the host and the device"
        return result


def _reads_values(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the host needs the values of an input, for a number or for the result's shape."""
    if func.overloadpacket in (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if func.overloadpacket is aten.repeat_interleave:
        return kwargs.get("output_size") is None
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


def _copies_across(func: Any, args: Sequence[Any], devices: set[str]) -> bool:
    if func is aten.lift_fresh.default:  # A tensor made from a Python list.
        return args[0].ndim > 0
    return func.overloadpacket in (aten._to_copy, aten.copy_) and len(devices) > 1
