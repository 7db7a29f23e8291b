"""Argument checks that every op runs before it launches anything."""

import math

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INDICES = (torch.int32, torch.int64)


def check_tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...], device: torch.device | None) -> None:
    """`value` is a dense tensor of one of `dtypes`, on `device` if that is given."""
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        kind = value.layout if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} must be a dense torch.Tensor, got {kind}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on device {value.device}, but the other inputs are on {device}")


def matching_floats(**tensors: Tensor) -> list[Tensor]:
    """The tensors, checked to share a device and a float dtype. Under autocast they take its dtype first."""
    device = None
    for name, tensor in tensors.items():
        check_tensor(name, tensor, FLOATS, device)
        device = tensor.device
    values = list(tensors.values())
    if autocast_is_on(values[0]):
        dtype = torch.get_autocast_dtype(values[0].device.type)
        values = [value if value.dtype == torch.float64 else value.to(dtype) for value in values]
    if any(value.dtype != values[0].dtype for value in values):
        found = ", ".join(f"{name} is {tensor.dtype}" for name, tensor in tensors.items())
        raise TypeError(f"inputs must share one dtype: {found}")
    return values


def autocast_is_on(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def check_shape(name: str, tensor: Tensor, *allowed: tuple[int, ...]) -> None:
    if tensor.shape not in allowed:
        shapes = " or ".join(dict.fromkeys(str(list(shape)) for shape in allowed))
        raise ValueError(f"{name} must have shape {shapes}, got {list(tensor.shape)}")


def check_count(name: str, value: int, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")


def check_temperature(temperature: float) -> None:
    if not isinstance(temperature, int | float) or not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be a positive number, got {temperature!r}")


def check_range(name: str, indices: Tensor, size: int) -> None:
    """Every index is in [0, size). On a GPU this waits for the device."""
    if indices.numel():
        low, high = torch.stack(torch.aminmax(indices)).tolist()
        if low < 0 or high >= size:
            raise IndexError(f"{name} must lie in [0, {size}), got {low if low < 0 else high}")
