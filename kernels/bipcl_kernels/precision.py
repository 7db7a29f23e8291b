"""Autocast, and the dtypes that the PyTorch fallbacks compute in."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from . import compat

LOG2_E = math.log2(math.e)
SAFE_EXPONENT = 40


def is_bounded(*logits: float) -> bool:
    """Whether a softmax can exponentiate such base-2 logits as they are, without a shift by their maximum."""
    return all(abs(logit) <= SAFE_EXPONENT for logit in logits)


def in_autocast(x: Any) -> bool:
    """Whether autocast is on for the device of x."""
    if not isinstance(x, Tensor):
        return False
    if x.is_cpu or x.is_cuda:  # These take a tenth of the time of `device.type`.
        return torch.is_autocast_enabled("cpu" if x.is_cpu else "cuda")
    return torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type)


def without_autocast(x: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)


def autocast_inputs(inputs: Any, names: tuple[str, ...]) -> Any:
    """The NamedTuple `inputs`, with the named fields cast as autocast would cast them for a matrix product."""
    return type(inputs)(*[autocast(x) if name in names else x for name, x in zip(inputs._fields, inputs, strict=True)])


def autocast(x: Any) -> Any:
    if not in_autocast(x) or not x.is_floating_point() or x.dtype == torch.float64:
        return x
    return x.to(torch.get_autocast_dtype(x.device.type))


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, without its microsecond where there is nothing to do."""
    return x if x.dtype == dtype else x.to(dtype)


def widened(inputs: Any) -> Any:
    """The NamedTuple `inputs`, with its floats in the dtype in which the first of them is summed."""
    dtype = sum_dtype(inputs[0])
    return inputs._make([cast(x, dtype) if x is not None and x.is_floating_point() else x for x in inputs])


@functools.cache
def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 in hardware. Elsewhere it is emulated, and slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and compat.cpu_has_bfloat16()


def sum_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def product_dtype(x: Tensor) -> torch.dtype:
    """bfloat16 stays where it is fast. float16 widens: softmax weights of long rows underflow in it."""
    return x.dtype if x.dtype == torch.bfloat16 and has_fast_bfloat16(x.device) else sum_dtype(x)
