"""The dtypes that the PyTorch fallbacks compute in."""

import contextlib
import functools

import torch
from torch import Tensor

from .checks import autocast_is_on

SAFE_EXPONENT = 40
"""A softmax of base-2 logits within ±this needs no shift by their maximum."""


@functools.cache
def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 in hardware. Elsewhere it is emulated, and slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def sum_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def product_dtype(x: Tensor) -> torch.dtype:
    """bfloat16 stays where it is fast. float16 widens: softmax weights of long rows underflow in it."""
    return x.dtype if x.dtype == torch.bfloat16 and has_fast_bfloat16(x.device) else sum_dtype(x)


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[object]:
    return torch.autocast(x.device.type, enabled=False) if autocast_is_on(x) else contextlib.nullcontext()
