"""Finds out whether a step can be a CUDA graph before trying, since a failed capture leaks its memory pool."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from bipcl_kernels.compat import DispatchMode

aten = torch.ops.aten


class CaptureCheck(DispatchMode):
    """Watches an eager step. `obstacle` then names its first operation that a graph could not replay, if any."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device_type = device.type
        self.obstacle: str | None = None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        devices = {x.device.type for x in _tensors_in((args, result))}
        if self.obstacle is None and self.device_type in devices:
            if _reads_values(func, args, kwargs or {}):
                self.obstacle = f"{func} waits for the device"
            elif _copies_across(func, args, devices):
                self.obstacle = f"{func} copies between the host and the device"
        return result


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _tensors_in(part)


def _reads_values(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the host needs the values of an input, for a number or for the result's shape."""
    if func.overloadpacket is aten.index or "index_put" in func.name():
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if func.overloadpacket is aten.repeat_interleave:
        return kwargs.get("output_size") is None
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


def _copies_across(func: Any, args: Sequence[Any], devices: set[str]) -> bool:
    if func is aten.lift_fresh.default:  # A tensor made from a Python list.
        return args[0].ndim > 0
    return "copy" in func.name() and len(devices) > 1
