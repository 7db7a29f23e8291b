"""Argument checks that every op runs before it launches anything."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INDICES = (torch.int32, torch.int64)
REALS, INTEGERS = (float, numbers.Real), (int, numbers.Integral)


def check_tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...], device: torch.device | None) -> None:
    """`value` is a dense tensor of one of `dtypes`, on `device` if that is given."""
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        kind = value.layout if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} must be a dense torch.Tensor, got {kind}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on device {value.device}, but the other inputs are on {device}")


def check_floats(**tensors: Any) -> None:
    """The tensors share a device and a float dtype."""
    device = None
    for name, tensor in tensors.items():
        check_tensor(name, tensor, FLOATS, device)
        device = tensor.device
    if len({tensor.dtype for tensor in tensors.values()}) > 1:
        found = ", ".join(f"{name} is {tensor.dtype}" for name, tensor in tensors.items())
        raise TypeError(f"inputs must share one dtype: {found}")


def check_shape(name: str, tensor: Tensor, *allowed: tuple[int, ...]) -> None:
    for shape in allowed:
        if tensor.ndim == len(shape) and tensor.shape == shape:
            return
    shapes = " or ".join(dict.fromkeys(str(list(shape)) for shape in allowed))
    raise ValueError(f"{name} must have shape {shapes}, got {list(tensor.shape)}")


def check_optional(
    name: str, value: Tensor | None, dtypes: tuple[torch.dtype, ...], device: torch.device, *allowed: tuple[int, ...]
) -> None:
    if value is not None:
        check_tensor(name, value, dtypes, device)
        check_shape(name, value, *allowed)


def check_integer(name: str, value: Any) -> int:
    """Returns the value as Python's int."""
    if not isinstance(value, INTEGERS):
        raise ValueError(f"{name} must be an integer, got {value!r}")
    return value if isinstance(value, int) else int(value)


def check_count(name: str, value: Any, least: int) -> int:
    if not isinstance(value, INTEGERS) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
    return check_integer(name, value)


def check_number(name: str, value: Any, most: float = math.inf) -> float:
    """Returns the value, which is finite and lies in [0, most], as Python's float."""
    if not isinstance(value, REALS) or not 0 <= float(value) <= most or value == math.inf:
        bounds = "of at least 0" if most == math.inf else f"from 0 to {most:g}"
        raise ValueError(f"{name} must be a number {bounds}, got {value!r}")
    return float(value)


def check_temperature(temperature: Any) -> float:
    if not isinstance(temperature, REALS) or not 0 < float(temperature) < math.inf:
        raise ValueError(f"temperature must be a positive number, got {temperature!r}")
    return float(temperature)


def extremes(indices: Tensor) -> tuple[int, int]:
    """The least and the greatest of some integers. On a GPU this waits for the device."""
    if indices.numel() > 128:
        indices = torch.stack(torch.aminmax(indices))
    values = (indices if indices.ndim == 1 else indices.flatten()).tolist()
    return min(values), max(values)


def check_range(name: str, indices: Tensor, size: int) -> None:
    """Every index is in [0, size)."""
    if indices.numel():
        low, high = extremes(indices)
        if low < 0 or high >= size:
            raise IndexError(f"{name} must lie in [0, {size}), got {low if low < 0 else high}")
